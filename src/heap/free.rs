//! Freeing: check the block, zero its header, and push it on the thread's cache.
//!
//! It makes no difference whose block it is until the cache overflows.

use std::cell::Cell;
use std::hint::cold_path;

use super::{Caller, Heap};
use crate::arena::{Arena, Call, Live, LiveChunk, LiveSlot};
use crate::cache::Thread;
use crate::mapped::{MappedBlocks, Mapping};
use crate::pages::Position;
use crate::policy::tuning::SHORT_TICK_INTERVAL;
use crate::policy::{Miss, WorkBudget, get_batch_size};
use crate::segment::{Chunk, OVERHEAD, Tag};
use crate::size::{Block, SizeClass, WORD};

/// The slot at `address`, if it is in use and fills its block size, as every small `malloc` does.
#[inline(always)]
pub(super) fn find_exact_slot(address: usize, position: Position) -> Option<Block> {
    let Position {
        class,
        distance_to_end,
    } = position;
    // SAFETY: it is a slot, or the end of a slab, where the header is zero.
    let block = class
        .is_slot_boundary(distance_to_end)
        .then(|| unsafe { Block::at(address) })?;
    (block.header() == class.exact_header()).then_some(block)
}

#[inline(always)]
pub fn get_usable_size(caller: impl Caller, address: usize) -> usize {
    #[inline(never)]
    extern "C" fn get_inexact_size(address: usize, caller: impl Caller) -> usize {
        (caller.heap().arenas.get_live(address, Call::UsableSize)).usable_size()
    }
    if let Some(position) = caller.heap().arenas.pages.map.get_window_position(address)
        && find_exact_slot(address, position).is_some()
    {
        return position.class.block_size() - WORD;
    }
    get_inexact_size(address, caller)
}

/// # Safety
/// If `address` is a block in use, the caller has finished with it.
#[inline(always)]
pub unsafe fn free(caller: impl Caller, address: usize) {
    let Some(position) = caller.heap().arenas.pages.map.get_window_position(address) else {
        cold_path();
        if address != 0 {
            free_general(address, caller);
        }
        return;
    };
    match find_exact_slot(address, position) {
        Some(block) => push_cached(caller, block, position.class),
        None => {
            cold_path();
            free_inexact(address, position.class, caller)
        }
    }
}

#[inline(always)]
pub(super) fn push_cached(caller: impl Caller, block: Block, class: SizeClass) {
    let thread = caller.thread();
    block.mark_free();
    if !thread.with_cache(|cache| cache.push(class, block)) {
        cold_path();
        return handle_overflow(block, class, caller);
    }
    if thread.count_frees(1) {
        cold_path();
        tick(caller);
    }
}

// The exits from the fast path cannot unwind, so it needs no frame and jumps to them.

/// Blocks with a canary. `class` is the map's for the address.
#[inline(never)]
extern "C" fn free_inexact(address: usize, class: SizeClass, caller: impl Caller) {
    let position = Position {
        class,
        distance_to_end: address.wrapping_neg() as u16,
    };
    // SAFETY: the position is the map's.
    unsafe {
        if class == SizeClass::CHUNKS
            && let Some(live) = LiveChunk::at(address)
        {
            return match SizeClass::from_chunk_block_size(live.tag.block_size()) {
                Some(class) if !live.tag.has(Tag::SAMPLED) => {
                    push_cached(caller, live.chunk.block(), class)
                }
                _ => free_chunk(live.chunk, live.chunk_size, caller),
            };
        }
        match LiveSlot::at(address, position) {
            Some(slot) => push_cached(caller, slot.block, class),
            None => free_general(address, caller),
        }
    }
}

#[inline(never)]
extern "C" fn free_general(address: usize, caller: impl Caller) {
    // Null is in the window until the first segment places that.
    if address != 0 {
        release(
            caller,
            caller.heap().arenas.get_live(address, Call::Free),
            Call::Free,
        );
    }
}

#[cold]
#[inline(never)]
extern "C" fn tick(caller: impl Caller) {
    caller.heap().tick(caller.thread());
}

#[cold]
#[inline(never)]
extern "C" fn handle_overflow(block: Block, class: SizeClass, caller: impl Caller) {
    let (heap, thread) = (caller.heap(), caller.attached());
    let due_arena = heap.with_cache(thread, |cache| {
        thread.with_home(|home| heap.record_miss(cache, home, Miss::Overflow, class));
        let capacity = cache.get_capacity(class);
        if capacity == 0 {
            heap.perturb(block, class.block_size());
            return heap.arenas.release(&[Cell::new(block.address())]);
        }
        if cache.push(class, block) {
            return None;
        }
        let due_arena = cache.evict(class, get_batch_size(class, capacity), |blocks| {
            heap.arenas.release(blocks)
        });
        _ = cache.push(class, block); // A batch is at least one block.
        due_arena
    });
    heap.finish_slow_free(thread, due_arena, class.block_size());
}

/// Frees a block that the caller has finished with.
#[inline(always)]
pub(super) fn release(caller: impl Caller, live: Live, call: Call) {
    match live {
        Live::Slot(slot) => push_cached(caller, slot.block, slot.class),
        // A chunk that `realloc` has outgrown may be in the way of the next one's growth.
        Live::Chunk(live) if call == Call::Realloc => {
            caller.heap().release_chunk(caller.thread(), live)
        }
        Live::Chunk(live) => match SizeClass::from_chunk_block_size(live.tag.block_size()) {
            Some(class) => push_cached(caller, live.chunk.block(), class),
            None => free_chunk(live.chunk, live.chunk_size, caller),
        },
        Live::Foreign(slot) => caller.heap().release_slot(caller.thread(), slot),
        Live::Mapped(mapping) => caller.heap().release_mapped(caller.thread(), mapping, call),
    }
}

/// For a chunk of no class. If its size keeps being freed and allocated, it will be rounded to one.
#[inline(never)]
extern "C" fn free_chunk(chunk: Chunk, chunk_size: usize, caller: impl Caller) {
    let (heap, thread) = (caller.heap(), caller.thread());
    if let Some(class) = SizeClass::from_chunk_size(chunk_size).filter(|class| !class.is_slab()) {
        let thread = caller.attached();
        heap.with_cache(thread, |cache| {
            thread.with_home(|home| heap.record_miss(cache, home, Miss::Overflow, class))
        });
    }
    heap.release_chunk_inline(
        thread,
        LiveChunk {
            chunk,
            tag: chunk.tag(),
            chunk_size,
        },
    );
}

impl Heap {
    /// Fills a block that is being freed, if the program has asked for that.
    #[inline(always)]
    fn perturb(&self, block: Block, block_size: usize) {
        if self.options().perturb.is_on() {
            // SAFETY: the block is not yet free, and no tier keeps more of its block size.
            unsafe { block.fill(self.options().perturb.get() as u8, block_size - OVERHEAD) };
        }
    }

    /// Does the housekeeping that is due after a call has returned `freed_bytes` to an arena.
    #[inline(always)]
    pub(super) fn finish_slow_free(
        &'static self,
        thread: &'static Thread,
        due_arena: Option<&'static Arena>,
        freed_bytes: usize,
    ) {
        if let Some(arena) = due_arena {
            self.arenas
                .purge(arena, false, &mut WorkBudget::for_call(freed_bytes));
        }
        if !thread.is_placeholder() && thread.count_frees(SHORT_TICK_INTERVAL) {
            self.tick(thread);
        }
    }

    #[inline(never)]
    pub(super) fn release_chunk(&'static self, thread: &'static Thread, live: LiveChunk) {
        self.release_chunk_inline(thread, live);
    }

    #[inline(always)]
    fn release_chunk_inline(&'static self, thread: &'static Thread, live: LiveChunk) {
        self.arenas.sample_if_requested(live);
        live.chunk.block().mark_free();
        self.perturb(live.chunk.block(), live.tag.block_size());
        self.finish_slow_free(
            thread,
            self.arenas.release_chunk(live.chunk),
            live.tag.block_size(),
        );
    }

    /// Frees a slot without caching it.
    #[inline(never)]
    pub(super) fn release_slot(&'static self, thread: &'static Thread, slot: LiveSlot) {
        slot.block.mark_free();
        self.perturb(slot.block, slot.class.block_size());
        self.finish_slow_free(
            thread,
            self.arenas.release(&[Cell::new(slot.block.address())]),
            0,
        );
    }

    #[inline(never)]
    pub(super) fn release_mapped(
        &'static self,
        thread: &'static Thread,
        mapping: Mapping,
        call: Call,
    ) {
        let arenas = &self.arenas;
        // SAFETY: the caller has finished with the block.
        if !unsafe {
            arenas
                .mapped
                .free(mapping, &arenas.pages, &arenas.first.counters)
        } {
            arenas.report_misuse(call, mapping.block);
        }
        // glibc's realloc leaves its threshold alone.
        if call == Call::Free {
            MappedBlocks::raise_threshold(mapping, &arenas.pages);
        }
        self.finish_slow_free(thread, None, 0);
    }
}
