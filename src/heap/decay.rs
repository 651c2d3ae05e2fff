//! Returning memory over time, with no thread of the heap's own, and on request.
//!
//! Every so many frees a thread reads the clock. The first to notice that an epoch has ended starts
//! a decay pass: over the caches, and then over each arena. One call does a bounded step of it, never
//! waits for a lock, and leaves the rest to the next call by any thread.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::Heap;
use crate::arena::{Arena, TrimMode};
use crate::cache::Thread;
use crate::policy::tuning::MAX_BATCH_SIZE;
use crate::policy::{Epoch, WorkBudget, get_epoch_ms};
use crate::sys::{self, Mutex};

/// All zeros is one that has not started.
#[repr(align(64))]
pub struct Decay {
    /// Zero until the first tick.
    epoch_start_ms: AtomicU64,
    is_pass_pending: AtomicBool,
    /// Guards the cells. Not a lock: no thread waits for it, and it is held across system calls.
    is_running: AtomicBool,
    epoch: Cell<Epoch>,
    unvisited_cache_count: Cell<usize>,
    next_arena: Cell<Option<&'static Arena>>,
}

// SAFETY: only the thread that has set `is_running` uses the cells.
unsafe impl Sync for Decay {}

impl Decay {
    /// In a forked child, whose parent may have had a thread in the middle of a step.
    pub(super) fn reset_after_fork(&self) {
        self.is_running.store(false, Relaxed);
    }
}

impl Heap {
    #[cold]
    pub fn tick(&'static self, thread: &Thread) {
        let now_ms = sys::now_ms();
        let budget = &mut WorkBudget::for_call(0);
        if let Some(arena) = thread
            .with_home(Cell::get)
            .filter(|arena| arena.has_peak_debt())
        {
            self.arenas.purge(arena, false, budget);
        }
        thread.restart_tick(now_ms, self.run_decay_step(now_ms, budget));
    }

    /// Does a step of the decay pass if one is due, and returns whether more work is pending.
    pub fn run_decay_step(&'static self, now_ms: u64, budget: &mut WorkBudget) -> bool {
        let decay = &self.decay;
        // A child in another time namespace may find that the clock has gone back.
        let has_epoch_ended =
            || now_ms.abs_diff(decay.epoch_start_ms.load(Relaxed)) >= get_epoch_ms(self.options());
        // The Acquire pairs with the Release below.
        if !(decay.is_pass_pending.load(Relaxed) || has_epoch_ended())
            || decay.is_running.swap(true, Acquire)
        {
            return false;
        }
        if has_epoch_ended() {
            // Only elapsed time starts an epoch: the first tick and a clock that went back do not.
            if (1..now_ms).contains(&decay.epoch_start_ms.swap(now_ms, Relaxed)) {
                decay.epoch.update(|epoch| Epoch(epoch.0.wrapping_add(1)));
                decay
                    .unvisited_cache_count
                    .set(self.threads.cache_count.load(Relaxed));
                decay
                    .next_arena
                    .update(|arena| arena.or(Some(&self.arenas.first)));
            }
        }
        let is_pending = !self.continue_pass(budget);
        decay.is_pass_pending.store(is_pending, Relaxed);
        decay.is_running.store(false, Release);
        is_pending
    }

    /// Returns whether the pass is complete.
    fn continue_pass(&'static self, budget: &mut WorkBudget) -> bool {
        let decay = &self.decay;
        if decay.unvisited_cache_count.get() != 0
            && let Some(mut registry) = self.threads.registry.try_lock()
        {
            let count = decay.unvisited_cache_count.get().min(MAX_BATCH_SIZE);
            self.threads
                .visit_owners(&mut registry, count, &self.arenas);
            decay
                .unvisited_cache_count
                .update(|unvisited| unvisited - count);
        }
        if decay.next_arena.get().is_some()
            && !self
                .threads
                .release_orphaned(&self.arenas, budget, Mutex::try_lock)
        {
            return false;
        }
        while let Some(arena) = decay.next_arena.get() {
            self.arenas.advance_epoch(arena, decay.epoch.get());
            if !self.arenas.purge(arena, true, budget) {
                return false;
            }
            budget.charge(0);
            decay.next_arena.set(arena.get_next());
        }
        decay.unvisited_cache_count.get() == 0
    }

    /// Empties every cache and returns every free page. Returns whether any page was released.
    #[cold]
    pub(super) fn release_all(&'static self, thread: &Thread, mode: TrimMode) -> bool {
        self.threads.flush_own(thread, &self.arenas);
        self.threads.reclaim_all(thread, &self.arenas);
        self.arenas
            .iter()
            .map(|arena| self.arenas.trim(arena, mode))
            .sum::<usize>()
            != 0
    }

    /// `malloc_trim`. Each arena keeps `pad` dirty bytes.
    pub fn trim(&'static self, thread: &Thread, pad: usize) -> bool {
        self.release_all(thread, TrimMode::Pad(pad))
    }

    /// Empties the calling thread's cache.
    pub fn flush(&'static self, thread: &Thread) {
        if let Some(arena) = self.threads.flush_own(thread, &self.arenas) {
            self.arenas
                .purge(arena, false, &mut WorkBudget::for_call(0));
        }
    }

    /// Makes every thread flush its cache, which then grows by the new settings.
    pub fn apply_settings(&'static self, thread: &Thread) {
        self.threads.flush_own(thread, &self.arenas);
        self.threads
            .revoke_others(&self.threads.registry.lock(), thread);
    }

    /// # Safety
    /// The record is the calling thread's, which will not use it again.
    pub unsafe fn detach(&'static self, thread: &'static Thread) {
        self.flush(thread);
        // SAFETY: by the caller's contract.
        unsafe { self.threads.detach(thread) };
    }
}
