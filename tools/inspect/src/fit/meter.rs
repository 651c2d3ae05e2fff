//! The tool that measures a policy: how many bytes were asked for, against how many that took.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use kerf::tool::Allocator;
use kerf_records::fit::Outcome;

use super::{HEAP, Placed};
use crate::memory::shadow::Shadow;
use crate::records::Draft;
use crate::sys::{Freeze, Mutex};

#[derive(Clone, Copy)]
struct Bytes {
    requested: u64,
    room: u64,
}

struct Levels {
    now: Bytes,
    peak: Bytes,
}

const NONE: Bytes = Bytes {
    requested: 0,
    room: 0,
};

static LEVELS: Mutex<Levels> = Mutex::new(Levels {
    now: NONE,
    peak: NONE,
});

/// For each chunk in use, its requested size and its room. No two chunks start within 32 bytes.
static SIZES: Shadow<[AtomicU32; 2], 5> = Shadow::new();

pub fn lock() -> &'static dyn Freeze {
    &LEVELS
}

fn add(block: NonNull<u8>, bytes: Bytes) {
    let Some([requested, room]) = SIZES.get_or_map(block.addr().get()) else {
        return;
    };
    requested.store(bytes.requested as u32, Relaxed);
    room.store(bytes.room as u32, Relaxed);
    let levels = &mut *LEVELS.lock();
    levels.now.requested += bytes.requested;
    levels.now.room += bytes.room;
    if levels.now.requested > levels.peak.requested {
        levels.peak = levels.now;
    }
}

/// Comes before the block is freed, after which its entry may be another thread's.
fn subtract(block: NonNull<u8>) -> Bytes {
    let Some(entry) = SIZES.get(block.addr().get()) else {
        return NONE;
    };
    let [requested, room] = entry.each_ref().map(|size| size.swap(0, Relaxed).into());
    let now = &mut LEVELS.lock().now;
    now.requested -= requested;
    now.room -= room;
    Bytes { requested, room }
}

fn counted(size: usize, block: Option<NonNull<u8>>) -> Option<NonNull<u8>> {
    block.inspect(|&block| {
        if kerf::tool::is_chunk(block) {
            // SAFETY: the block has just been made.
            let (requested, room) = (size as u64, unsafe { kerf::tool::room(block) } as u64);
            add(block, Bytes { requested, room });
        }
    })
}

pub struct Meter;

impl Allocator for Meter {
    fn allocate(size: usize) -> Option<NonNull<u8>> {
        counted(size, Placed::allocate(size))
    }

    fn allocate_zeroed(size: usize) -> Option<NonNull<u8>> {
        counted(size, Placed::allocate_zeroed(size))
    }

    fn allocate_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
        counted(size, Placed::allocate_aligned(size, align))
    }

    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Option<NonNull<u8>> {
        let old = subtract(block);
        // SAFETY: by the caller's contract.
        let moved = counted(size, unsafe { Placed::reallocate(block, size) });
        if moved.is_none() {
            add(block, old);
        }
        moved
    }

    unsafe fn free(block: *mut u8) {
        NonNull::new(block).map(subtract);
        // SAFETY: by the caller's contract.
        unsafe { Placed::free(block) }
    }

    unsafe fn usable_size(block: NonNull<u8>) -> usize {
        // SAFETY: by the caller's contract.
        unsafe { Placed::usable_size(block) }
    }
}

/// Records the outcome, unless this is `_exit` in a signal handler that has interrupted the meter.
pub fn finish() {
    const TRIES: usize = 10_000;
    let outcome = (0..TRIES).find_map(|_| {
        std::thread::yield_now();
        let (levels, placement) = (LEVELS.try_lock()?, HEAP.index().0.try_lock()?);
        Some(Outcome {
            peak_requested: levels.peak.requested,
            room_at_peak: levels.peak.room,
            // The heap's size is noted as the top shrinks, which misses a block that takes it all.
            peak_heap: levels.peak.room.max(placement.peak_heap as u64),
            searches: placement.searches,
            chunks_examined: placement.examined,
        })
    });
    outcome.inspect(|outcome| Draft::new().append(outcome));
}
