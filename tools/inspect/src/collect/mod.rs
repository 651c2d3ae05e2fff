//! The collector: an allocator that frees what the program keeps on leaking.
//!
//! It marks with the other threads stopped and sweeps with them running, since none of them can
//! reach garbage. Blocks are handed out zeroed, or stale pointers in them would keep garbage alive.

mod epoll;
mod garbage;
mod sites;
mod verdicts;

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kerf::Kerf;
use kerf::tool::{Allocator, MIN_CHUNK, WORD};

use self::garbage::Mark;
use self::verdicts::Verdicts;
use crate::mark::{Graph, world};
use crate::memory::private;
use crate::sys::{self, Environment, Freeze, Line, Mutex, cpu, errno};
use crate::{process, stack};

/// Sets a fixed growth of the heap between collections, in bytes.
const GROWTH_VARIABLE: &str = "KERF_COLLECT_GROWTH";
/// Otherwise the heap may grow by as much as survived, and at least by this.
const LEAST_GROWTH: usize = 32 << 20;
/// A thread pays in advance for this much, so that most allocations touch nothing shared.
const ALLOWANCE: usize = 64 << 10;

struct Collections {
    graph: Graph,
    verdicts: Verdicts,
    /// Live bytes after the last collection.
    survived: usize,
    growth: usize,
    count: u64,
    freed: usize,
    /// Bytes that the last collection found lost, and did not free.
    spared: usize,
    paused: Duration,
    longest_pause: Duration,
    has_failed: bool,
}

/// Threads that allocate beyond the limit wait here, which keeps them from outrunning the sweep.
static COLLECTIONS: Mutex<Collections> = Mutex::new(Collections {
    graph: Graph::new(),
    verdicts: Verdicts::new(),
    survived: 0,
    growth: LEAST_GROWTH,
    count: 0,
    freed: 0,
    spared: 0,
    paused: Duration::ZERO,
    longest_pause: Duration::ZERO,
    has_failed: false,
});
/// What may be allocated before the heap is measured again. Frees are not counted.
static BUDGET: AtomicIsize = AtomicIsize::new(0);
static FIXED_GROWTH: OnceLock<usize> = OnceLock::new();

thread_local!(static PAID: Cell<usize> = const { Cell::new(0) });

/// It comes before the world's.
pub fn lock() -> &'static dyn Freeze {
    &COLLECTIONS
}

pub fn configure(environment: Environment) {
    private::set_spare_aside();
    sites::configure();
    // Each arena would grow to hold a whole period's garbage, as the threads take turns to make it.
    kerf::tool::prefer_one_arena();
    if let Some(text) = environment.get(GROWTH_VARIABLE.as_bytes()) {
        let Some(growth) = str::from_utf8(text).ok().and_then(|text| text.parse().ok()) else {
            let text = text.escape_ascii();
            sys::fatal(format_args!(
                "{GROWTH_VARIABLE}={text} is not a number of bytes"
            ));
        };
        _ = FIXED_GROWTH.set(growth);
    }
}

pub fn finish() {
    if kerf::tool::wants_stats_at_exit()
        && let Some(all) = COLLECTIONS.try_lock()
    {
        Line::print(format_args!(
            "kerf: {} collections freed {} KiB and spared {} KiB; threads stopped for {} ms in all, {} ms at most",
            all.count,
            all.freed >> 10,
            all.spared >> 10,
            all.paused.as_millis(),
            all.longest_pause.as_millis(),
        ));
    }
}

/// Collects first if the heap has grown enough, and again if there is no memory.
#[inline(always)]
fn paced(size: usize, allocate: impl Fn() -> Option<NonNull<u8>>) -> Option<NonNull<u8>> {
    let cost = size.saturating_add(MIN_CHUNK);
    match PAID.get().checked_sub(cost) {
        Some(left) => PAID.set(left),
        None => pay(cost),
    }
    attempt(&allocate).or_else(|| {
        collect(Some(size));
        attempt(&allocate)
    })
}

#[inline(always)]
fn attempt(allocate: &impl Fn() -> Option<NonNull<u8>>) -> Option<NonNull<u8>> {
    process::uninterrupted(|| {
        let site = stack::capture();
        allocate().inspect(|&block| sites::note_made(block, site))
    })
}

#[cold]
#[inline(never)]
fn pay(cost: usize) {
    PAID.set(ALLOWANCE);
    let price = (cost.min(1 << 40) + ALLOWANCE) as isize;
    if BUDGET.fetch_sub(price, Relaxed) <= 0 {
        collect(None);
        BUDGET.fetch_sub(price, Relaxed);
    }
}

/// `refused` is the size of an allocation that has just failed.
#[cold]
#[inline(never)]
fn collect(refused: Option<usize>) {
    if process::is_inside_allocator() || !process::owns_memory() || COLLECTIONS.is_frozen() {
        return;
    }
    // A handler that allocated would wait for this very collection.
    sys::without_handlers(|| collect_if_due(&mut COLLECTIONS.lock(), refused));
}

fn collect_if_due(all: &mut Collections, refused: Option<usize>) {
    let is_forced = refused.is_some();
    if !is_forced && BUDGET.load(Relaxed) > 0 {
        return;
    }
    let growth = |all: &Collections| FIXED_GROWTH.get().copied().unwrap_or(all.growth);
    let mut grown = kerf::stats().live.saturating_sub(all.survived);
    if is_forced || grown >= growth(all) {
        errno::preserve(|| cpu::with_registers_spilled(&mut |sp| all.run(sp, refused)));
        grown = 0;
    }
    let budget = (growth(all) - grown).max(growth(all) / 16);
    BUDGET.store(budget.min(isize::MAX as usize) as isize, Relaxed);
}

impl Collections {
    fn run(&mut self, sp: usize, refused: Option<usize>) {
        let began = Instant::now();
        let marked = world::stop(sp, &[], |world| {
            garbage::survey(world, &mut self.graph, &mut self.verdicts, refused)
        });
        self.paused += began.elapsed();
        self.longest_pause = self.longest_pause.max(began.elapsed());
        match marked.flatten() {
            Ok(survey) => {
                let before = kerf::stats().live;
                self.sweep(&survey.marks);
                self.survived = kerf::stats().live;
                self.growth = match self.verdicts.is_undecided() {
                    // A leak is to be known before it has doubled the heap.
                    true => LEAST_GROWTH.max(self.survived.saturating_sub(survey.spared)) / 3,
                    false => LEAST_GROWTH.max(self.survived + survey.roots / 2),
                };
                self.spared = survey.spared;
                self.freed += before.saturating_sub(self.survived);
                self.count += 1;
            }
            Err(error) => {
                self.survived = kerf::stats().live;
                self.growth = LEAST_GROWTH.max(self.survived);
                if !std::mem::replace(&mut self.has_failed, true) {
                    Line::print(format_args!("kerf: cannot collect: {error}"));
                }
            }
        }
    }

    fn sweep(&self, marks: &[Mark]) {
        const LOOKAHEAD: usize = 16;
        let blocks = self.graph.blocks();
        for number in (0..blocks.len()).filter(|&number| marks[number] == Mark::Garbage) {
            if let Some(later) = blocks.get(number + LOOKAHEAD) {
                sys::prefetch(later.start - WORD);
            }
            // SAFETY: nothing points at it.
            unsafe { Kerf::free(blocks[number].start as *mut u8) };
        }
    }
}

pub struct Collector;

impl Allocator for Collector {
    #[inline(never)]
    fn allocate(size: usize) -> Option<NonNull<u8>> {
        paced(size, || Kerf::allocate_zeroed(size))
    }

    #[inline(always)]
    fn allocate_zeroed(size: usize) -> Option<NonNull<u8>> {
        Self::allocate(size)
    }

    #[inline(never)]
    fn allocate_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
        paced(size.saturating_add(align), || {
            Kerf::allocate_aligned(size, align).inspect(|&block| clear_from(block, 0))
        })
    }

    #[inline(never)]
    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Option<NonNull<u8>> {
        // SAFETY: by the caller's contract.
        let old = unsafe { Kerf::usable_size(block) };
        sites::note_released(block.addr().get());
        // SAFETY: by the caller's contract, and a failure leaves the block as it was.
        let resize = || unsafe { Kerf::reallocate(block, size) };
        paced(size.saturating_sub(old), || {
            resize().inspect(|&new| clear_from(new, old))
        })
    }

    #[inline(never)]
    unsafe fn free(block: *mut u8) {
        sites::note_released(block.addr());
        // SAFETY: by the caller's contract.
        process::uninterrupted(|| unsafe { Kerf::free(block) });
    }

    unsafe fn usable_size(block: NonNull<u8>) -> usize {
        // SAFETY: by the caller's contract.
        unsafe { Kerf::usable_size(block) }
    }
}

/// Zeroes the rest of a block that has just been made. Whole pages of a large one are given back
/// instead, so that they stay untouched.
fn clear_from(block: NonNull<u8>, offset: usize) {
    const LARGE: usize = 256 << 10;
    // SAFETY: the block is the caller's, and only its usable bytes are changed.
    unsafe {
        let start = block.addr().get() + offset;
        let end = start.max(block.addr().get() + Kerf::usable_size(block));
        let page = sys::page_size();
        let whole = sys::round_up(start, page)..sys::round_down(end, page);
        let is_purged = end - start >= LARGE && sys::purge(whole.start, whole.len());
        let skipped = if is_purged { whole } else { end..end };
        (start as *mut u8).write_bytes(0, skipped.start - start);
        (skipped.end as *mut u8).write_bytes(0, end - skipped.end);
    }
}
