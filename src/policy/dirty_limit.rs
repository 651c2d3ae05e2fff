//! How many dirty bytes (free, and still resident) an arena may keep.
//!
//! The limit starts at a floor. It rises by the bytes that were purged for exceeding it and then
//! faulted in again, and it halves in each epoch that does not need it. Separately, growth past the
//! recent peak makes as many dirty bytes due for purging, since they could not be reused for it.

use super::tuning::{
    DIRTY_DIVISOR, LIMIT_GROWTH_FACTOR, LONG_DELAY_DIRTY_LIMIT, MIN_DIRTY_LIMIT,
    MIN_HUGE_PAGE_USAGE,
};
use crate::options::Options;

/// An arena's size, in bytes.
#[derive(Clone, Copy)]
pub struct Usage {
    /// In chunks that are not free, slabs included.
    pub used: usize,
    /// In free chunks.
    pub dirty: usize,
    /// In free slots of slabs that are at least half empty.
    pub sparse: usize,
    /// Resident in the arena and in all mapped blocks, if every page of a block is written.
    pub footprint: usize,
}

/// What the settings ask of purging.
#[derive(Clone, Copy)]
pub struct Retention {
    /// Dirty bytes that only a trim may purge.
    pub reserved: usize,
    /// Replaces the adaptive limit.
    pub fixed_limit: Option<usize>,
}

impl Retention {
    /// With a background thread, free memory expires even if the program makes no more calls.
    #[inline]
    pub fn new(options: &Options, used: usize, has_background_thread: bool) -> Self {
        let trim_threshold = options.trim_threshold();
        let reserved = options.top_pad.get().max(trim_threshold.unwrap_or(0));
        let fixed_limit = if trim_threshold.is_some() || !options.purge_delay_ms.is_on() {
            Some(MIN_DIRTY_LIMIT)
        } else if has_background_thread {
            Some(usize::MAX)
        } else {
            (options.has_long_purge_delay()).then(|| LONG_DELAY_DIRTY_LIMIT.max(used))
        };
        Self {
            reserved,
            fixed_limit,
        }
    }
}

/// A level that follows a maximum up at once, and down by halves.
#[derive(Default)]
struct DecayingMax {
    level: usize,
    epoch_max: usize,
}

impl DecayingMax {
    fn end_epoch(&mut self, current: usize) {
        self.level = self.epoch_max.max(self.level / 2).min(self.level);
        self.epoch_max = current;
    }
}

#[derive(Default)]
pub struct DirtyLimit {
    /// What refaults have added to the floor. Its maximum is that of the dirty bytes.
    raised: DecayingMax,
    /// The most that the current cycle of refaults may raise it to; zero between cycles.
    ceiling: usize,
    /// Bytes purged early and not yet refaulted, in this epoch and the previous one.
    refaultable: [usize; 2],
    peak: DecayingMax,
    /// Bytes to purge for growth past the peak.
    pub peak_debt: usize,
    /// Whether purging in less than huge pages might split them.
    pub has_huge_pages: bool,
}

impl DirtyLimit {
    #[inline(always)]
    fn get_floor(&self, used: usize) -> usize {
        let huge_page_slack = usize::from(self.has_huge_pages) * MIN_HUGE_PAGE_USAGE;
        MIN_DIRTY_LIMIT + (used / DIRTY_DIVISOR).max(huge_page_slack)
    }

    /// Records the level after a free, and returns how many bytes exceed the limit. It then asks for
    /// half of the floor too, so that the next frees do not each purge a little.
    #[inline(always)]
    pub fn get_excess(&mut self, dirty: usize, used: usize, retention: Retention) -> usize {
        self.raised.epoch_max = self.raised.epoch_max.max(dirty);
        let floor = self.get_floor(used);
        let limit = retention.fixed_limit.unwrap_or(floor + self.raised.level);
        if dirty <= limit.max(retention.reserved) {
            return 0;
        }
        dirty - (limit - floor.min(limit) / 2).max(retention.reserved)
    }

    /// Records a purge of memory that had not expired.
    pub fn record_early_purge(&mut self, bytes: usize) {
        self.refaultable[0] += bytes;
        self.peak_debt = self.peak_debt.saturating_sub(bytes);
        self.ceiling = 0;
    }

    /// Records an allocation of `clean_bytes` that are not resident, and returns how much that
    /// raised the limit. `was_purged` is set if those bytes are known to have been used before.
    pub fn record_growth(&mut self, clean_bytes: usize, was_purged: bool, usage: Usage) -> usize {
        let past_peak = clean_bytes.min(usage.footprint.saturating_sub(self.peak.level));
        let mut refaulted = 0;
        for refaultable in self.refaultable.iter_mut().rev() {
            let candidates = clean_bytes - if was_purged { 0 } else { past_peak };
            let bytes = (candidates - refaulted).min(*refaultable);
            *refaultable -= bytes;
            refaulted += bytes;
        }
        self.record_footprint(past_peak.min(clean_bytes - refaulted), usage);
        if refaulted == 0 {
            return 0;
        }
        let old_level = self.raised.level;
        if self.ceiling == 0 {
            self.ceiling = (old_level + 2 * MIN_DIRTY_LIMIT) * LIMIT_GROWTH_FACTOR;
        }
        // A loop over one block needs only one cycle, as in glibc.
        self.ceiling = self.ceiling.max(refaulted);
        self.raised.level = (old_level + refaulted).min(self.ceiling);
        self.raised.epoch_max = self.raised.epoch_max.max(self.raised.level);
        self.raised.level - old_level
    }

    /// Records `new_bytes` of growth that is no refault, such as a mapped block.
    pub fn record_footprint(&mut self, new_bytes: usize, usage: Usage) {
        let past_peak = new_bytes.min(usage.footprint.saturating_sub(self.peak.level));
        let purgeable = (usage.dirty + usage.sparse).saturating_sub(self.get_floor(usage.used));
        self.peak_debt = (self.peak_debt + past_peak).min(purgeable);
        let footprint = usage.footprint.saturating_sub(self.peak_debt);
        self.peak.level = self.peak.level.max(footprint);
        self.peak.epoch_max = self.peak.epoch_max.max(footprint);
    }

    pub fn end_epoch(&mut self, usage: Usage) {
        self.raised.end_epoch(usage.dirty);
        self.peak.end_epoch(usage.footprint);
        self.refaultable = [0, self.refaultable[0]];
    }

    /// For a program that is asking to shrink.
    pub fn reset(&mut self) {
        *self = Self {
            peak: std::mem::take(&mut self.peak),
            ..Self::default()
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::MIB;

    const DEFAULT: Retention = Retention {
        reserved: 0,
        fixed_limit: None,
    };

    /// Allocates `total` in blocks of 1 MiB, frees them all, and returns the bytes that stay dirty.
    fn run_burst(limit: &mut DirtyLimit, dirty: usize, total: usize) -> usize {
        for used in (dirty..total).step_by(MIB).map(|used| used + MIB) {
            let usage = Usage {
                used,
                dirty: 0,
                sparse: 0,
                footprint: used,
            };
            limit.record_growth(MIB, false, usage);
        }
        let excess = limit.get_excess(total, 0, DEFAULT);
        limit.record_early_purge(excess);
        total - excess
    }

    #[test]
    fn three_bursts_retain_little_and_a_loop_retains_everything() {
        let (mut limit, mut dirty) = (DirtyLimit::default(), 0);
        let retained = [(); 7].map(|()| {
            dirty = run_burst(&mut limit, dirty, 200 * MIB);
            dirty
        });
        assert!(retained[2] < 8 * MIB, "{retained:?}");
        assert!(retained[5] > 199 * MIB, "{retained:?}");
    }

    #[test]
    fn an_unused_limit_decays() {
        let mut limit = DirtyLimit::default();
        (0..7).fold(0, |dirty, _| run_burst(&mut limit, dirty, 200 * MIB));
        let usage = Usage {
            used: 0,
            dirty: 0,
            sparse: 0,
            footprint: 0,
        };
        (0..10).for_each(|_| limit.end_epoch(usage));
        assert!(limit.get_excess(200 * MIB, 0, DEFAULT) > 199 * MIB);
    }
}
