//! Returning an arena's free memory to the kernel, one job at a time with the arena unlocked.
//!
//! Only a trim waits for the lock. The caller holds no lock and is not using its cache, because the
//! C library's functions may be hooked by code that allocates.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{Arena, ArenaGuard, ArenaState, Arenas};
use crate::policy::tuning::{FORK_TIMEOUT, MIN_DIRTY_LIMIT, PURGE_STEP};
use crate::policy::{Counter, Epoch, PurgeCause, Retention, WorkBudget};
use crate::segment::PurgeJob;
use crate::slab::SlabPurgeJob;
use crate::sys::{discard, lock_unless_frozen};

#[derive(Clone, Copy, PartialEq)]
pub enum TrimMode {
    /// `malloc_trim`: keeps this many dirty bytes.
    Pad(usize),
    /// The kernel has refused a mapping, so holes inside segments are unmapped too.
    OutOfMemory,
}

enum Job {
    Chunk(PurgeJob),
    Slab(SlabPurgeJob),
    Unmap(Range<usize>),
}

impl Arenas {
    #[inline(always)]
    fn get_retention(&self, state: &ArenaState) -> Retention {
        let has_background_thread = self.has_background_thread.load(Relaxed);
        Retention::new(
            &self.pages.options,
            state.segments.get_used_bytes(),
            has_background_thread,
        )
    }

    #[inline(always)]
    fn get_excess(&self, state: &mut ArenaState) -> usize {
        let (retention, segments) = (self.get_retention(state), &state.segments);
        state
            .limit
            .get_excess(segments.dirty_bytes, segments.get_used_bytes(), retention)
    }

    #[inline(always)]
    pub(super) fn is_purge_due(&self, state: &mut ArenaState) -> bool {
        state.limit.peak_debt != 0
            || state.segments.dirty_bytes > MIN_DIRTY_LIMIT
                && self.get_excess(state) != 0
                && state.segments.has_large_dirty_chunk()
    }

    /// A job for up to about `max_bytes`, if the arena has more than `reserved` dirty bytes.
    fn begin_job(
        &self,
        state: &mut ArenaState,
        cause: PurgeCause,
        max_bytes: usize,
        reserved: usize,
    ) -> Option<Job> {
        let purgeable = state.segments.dirty_bytes.saturating_sub(reserved);
        if purgeable == 0 && reserved != 0 {
            return None;
        }
        let max_bytes = max_bytes.min(if reserved == 0 { usize::MAX } else { purgeable });
        let job = state
            .segments
            .begin_purge(cause, max_bytes, &self.pages.map);
        if let Some(job) = &job
            && matches!(cause, PurgeCause::OverLimit | PurgeCause::AtPeak)
        {
            state.limit.record_early_purge(job.dirty_bytes);
        }
        job.map(Job::Chunk)
            .or_else(|| state.slabs.begin_purge(cause).map(Job::Slab))
    }

    /// Unlocks the arena and runs a job. Returns how many bytes of pages it released.
    fn run_job(
        &self,
        arena: &Arena,
        state: ArenaGuard,
        job: Job,
        budget: &mut WorkBudget,
    ) -> usize {
        drop(state);
        let (pages, counters) = (&self.pages, &arena.counters);
        match job {
            Job::Chunk(job) => {
                let bytes = job.pages.len().min(job.dirty_bytes);
                budget.charge(bytes);
                // SAFETY: the job has the chunk, and these pages hold none of its metadata.
                let result = unsafe { pages.purge(job.pages.clone(), counters) };
                let chunk = job.finish(result);
                match arena.state.try_lock() {
                    Some(mut state) => _ = Self::free_chunk_in(&mut state, chunk),
                    None => arena.defer(chunk.block().address()),
                }
                bytes
            }
            Job::Slab(job) => {
                let (slab, mut bytes) = (job.slab, 0);
                budget.charge(0);
                for range in job {
                    bytes += range.len();
                    budget.charge(range.len());
                    // SAFETY: only free slots touch these pages, and zeros are valid for them.
                    unsafe { pages.purge(range, counters) };
                }
                match arena.state.try_lock() {
                    Some(mut state) => {
                        state.limit.peak_debt = state.limit.peak_debt.saturating_sub(bytes);
                        self.finish_slab_purge(&mut state, slab);
                    }
                    None => arena.defer(slab.address()),
                }
                bytes
            }
            Job::Unmap(range) => {
                budget.charge(0);
                counters.add(Counter::UnmappedBytes, range.len());
                pages.prepare_release(&range, counters);
                // SAFETY: the range has left its segment.
                unsafe { discard::unmap_or_purge(range) };
                0
            }
        }
    }

    /// Purges what is over the limit, what growth has made due and, if `includes_expired`, what has
    /// expired. Returns whether it finished within the budget.
    #[inline(never)]
    pub fn purge(
        &self,
        arena: &'static Arena,
        includes_expired: bool,
        budget: &mut WorkBudget,
    ) -> bool {
        while !budget.is_exhausted() {
            let Some(mut guard) = arena.state.try_lock() else {
                return true;
            };
            let state = &mut *guard;
            self.drain_deferred(arena, state);
            let reserved = self.get_retention(state).reserved;
            let causes = [
                (PurgeCause::OverLimit, self.get_excess(state)),
                (PurgeCause::AtPeak, state.limit.peak_debt),
                (
                    PurgeCause::Expired,
                    if includes_expired { usize::MAX } else { 0 },
                ),
            ];
            let job =
                (causes.into_iter().filter(|&(_, bytes)| bytes != 0)).find_map(|(cause, bytes)| {
                    Some((
                        cause,
                        self.begin_job(state, cause, bytes.min(budget.remaining()), reserved)?,
                    ))
                });
            let Some((cause, job)) = job else {
                state.limit.peak_debt = 0;
                arena.has_peak_debt.store(false, Relaxed);
                let slack = state.segments.get_growth_len(0);
                if let Some(tail) = state.segments.take_clean_tail(slack, &self.pages.map) {
                    self.run_job(arena, guard, Job::Unmap(tail), budget);
                }
                return true;
            };
            (arena.counters).add(cause.counter(), self.run_job(arena, guard, job, budget));
        }
        false
    }

    /// Purges for a mapped block of `bytes` that has taken the process past its peak.
    pub fn record_mapped_growth(&self, arena: &'static Arena, bytes: usize) {
        let Some(mut state) = arena.state.try_lock() else {
            return;
        };
        let usage = self.get_usage(&state);
        state.limit.record_footprint(bytes, usage);
        arena
            .has_peak_debt
            .store(state.limit.peak_debt != 0, Relaxed);
    }

    /// Keeps the next allocation in its own arena, so that compaction does not refill the others.
    pub fn cancel_lending(&'static self) {
        self.iter()
            .for_each(|arena| arena.surplus_bytes.store(0, Relaxed));
    }

    /// For a program that is compacting: forgets what the arena's limit has learned, and makes its
    /// dirty chunks of every size due for purging.
    pub fn request_shrink(&self, arena: &Arena) {
        if let Some(mut state) = arena.state.try_lock() {
            state.limit.reset();
            state.limit.peak_debt = state.segments.dirty_bytes.saturating_sub(MIN_DIRTY_LIMIT);
        }
    }

    /// Starts a new epoch in an arena, unless it is busy. An idle arena lends all that it has.
    pub fn advance_epoch(&self, arena: &Arena, epoch: Epoch) {
        let Some(mut state) = arena
            .state
            .try_lock()
            .filter(|state| state.segments.epoch != epoch)
        else {
            return;
        };
        (state.segments.epoch, state.slabs.epoch) = (epoch, epoch);
        let usage = self.get_usage(&state);
        state.limit.end_epoch(usage);
        if !std::mem::take(&mut state.is_active) && !arena.is_inherited() {
            arena.surplus_bytes.store(usize::MAX, Relaxed);
        }
    }

    /// Returns every free page of an arena to the kernel, and counts their bytes.
    pub fn trim(&self, arena: &'static Arena, mode: TrimMode) -> usize {
        let (mut purged_bytes, map) = (0, &self.pages.map);
        let pad = if let TrimMode::Pad(pad) = mode {
            pad
        } else {
            0
        };
        // Other threads may go on freeing, so the work is bounded by what is free now.
        let mut budget = None;
        while let Some(mut guard) = lock_unless_frozen(&arena.state, FORK_TIMEOUT) {
            let state = &mut *guard;
            self.drain_deferred(arena, state);
            state.limit.reset();
            let job_count = budget.get_or_insert(
                2 * (state.segments.free_count + state.slabs.slab_count + 1)
                    + state.segments.free_bytes / MIN_DIRTY_LIMIT,
            );
            let Some(remaining) = job_count.checked_sub(1) else {
                break;
            };
            *job_count = remaining;
            // In steps, so that one locked page does not keep all the others resident.
            let job = (self.begin_job(state, PurgeCause::Trim, PURGE_STEP, pad))
                .or_else(|| state.segments.take_clean_tail(0, map).map(Job::Unmap))
                .or_else(|| {
                    (pad == 0).then(|| {
                        state
                            .segments
                            .take_hole(mode == TrimMode::OutOfMemory, map)
                            .map(Job::Unmap)
                    })?
                });
            let Some(job) = job else {
                break;
            };
            purged_bytes += self.run_job(arena, guard, job, &mut { WorkBudget::UNLIMITED });
        }
        arena.counters.add(Counter::PurgedByTrim, purged_bytes);
        purged_bytes
    }
}
