//! How often each mechanism has acted. `docs/settings.md` defines the names, which are released.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

macro_rules! define_counters {
    ($($counter:ident $name:literal,)*) => {
        /// A name that ends in `_bytes` sums bytes; the others count events.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Counter {
            $($counter,)*
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$counter),*];
            /// Not a table of pointers, which the loader would have to relocate.
            pub const NAMES: &str = concat!($($name, " "),*);
        }
    };
}

define_counters! {
    CachesGranted "caches_granted",
    CachesReclaimed "caches_taken",
    CachesFlushed "caches_flushed",
    BinsGrown "stacks_deepened",
    BinsLimited "stacks_limited",
    PartitionsOpened "lanes_opened",
    ArenaSwitches "arenas_left",
    ArenasCreated "arenas_made",
    ArenasInherited "arenas_inherited",
    DeferredFrees "deferred_frees",
    DenseSamples "blocks_seen_dense",
    SparseSamples "blocks_seen_sparse",
    HugePageBytes "huge_page_bytes",
    HugePagesSplit "huge_pages_split",
    PurgedOverLimit "idle_excess_bytes",
    PurgedAtPeak "idle_at_peak_bytes",
    PurgedExpired "idle_stale_bytes",
    PurgedByTrim "trimmed_bytes",
    CrossClassBytes "gaps_filled_bytes",
    LimitRaisedBytes "allowance_earned_bytes",
    UnmappedBytes "unmapped_bytes",
    PurgesRefused "purges_refused",
    ForkFallbacks "fork_detours",
}

impl Counter {
    pub fn name(self) -> &'static str {
        let mut names = Self::NAMES.as_bytes().split(|&byte| byte == b' ');
        str::from_utf8(names.nth(self as usize).unwrap_or_default()).unwrap_or_default()
    }
}

/// Each arena has a set, so that counting writes no process-wide cache line.
#[repr(transparent)]
pub struct Counters([AtomicUsize; Counter::ALL.len()]);

impl Counters {
    pub fn add(&self, counter: Counter, amount: usize) {
        if amount != 0 {
            self.0[counter as usize].fetch_add(amount, Relaxed);
        }
    }

    pub fn get(&self, counter: Counter) -> usize {
        self.0[counter as usize].load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_counter_has_its_own_name() {
        assert_eq!(Counter::CachesGranted.name(), "caches_granted");
        assert_eq!(Counter::ForkFallbacks.name(), "fork_detours");
        let names: std::collections::HashSet<_> = Counter::ALL.iter().map(|it| it.name()).collect();
        assert_eq!(names.len(), Counter::ALL.len());
    }
}
