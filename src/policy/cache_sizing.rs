//! The capacity of a thread cache's bins: slow start under one byte budget.
//!
//! A slab class doubles on each miss until it holds two full batches. Beyond that, and for chunks
//! from the start, a bin doubles only after underflows that follow overflows, because only those
//! would have been hits in a larger one. So a thread that only allocates or only frees caches little.

use super::tuning::{
    CAPACITY_PER_MISS, MAX_BATCH_BYTES, MAX_BATCH_SIZE, MIN_BATCH_BYTES, PROBE_COUNT,
    TOTAL_CACHE_BUDGET,
};
use crate::size::SizeClass;

#[derive(Clone, Copy, PartialEq)]
pub enum Miss {
    Underflow,
    Overflow,
}

#[derive(Clone, Copy, Default)]
pub struct BinStats {
    /// Overflows that no underflow has followed yet.
    overflow_count: u16,
    /// Underflows that followed one, since the last attempt to grow.
    avoidable_miss_count: u16,
}

/// The most bytes that each of `cache_count` caches may have capacity for.
pub fn get_cache_budget(cache_count: usize) -> usize {
    TOTAL_CACHE_BUDGET / cache_count.max(2)
}

fn get_max_batch_size(class: SizeClass) -> usize {
    (class.count_slots_in(MAX_BATCH_BYTES)).min(MAX_BATCH_SIZE)
}

/// How many blocks a refill or a flush moves for a bin with this capacity.
#[inline]
pub fn get_batch_size(class: SizeClass, capacity: usize) -> usize {
    // Each chunk costs a search or a merge, so only its share of the lock is saved.
    let max = if class.is_slab() {
        MAX_BATCH_SIZE
    } else {
        PROBE_COUNT
    };
    (capacity / 2).clamp(1, max)
}

impl BinStats {
    /// Records a miss, and returns the capacity that the bin should grow to, if it should.
    #[inline]
    pub fn record_miss(&mut self, miss: Miss, class: SizeClass, capacity: usize) -> Option<usize> {
        if class.is_slab() && capacity <= get_max_batch_size(class) {
            let min_batch_size = class.count_slots_in(MIN_BATCH_BYTES).max(1);
            return Some(2 * capacity.max(min_batch_size));
        }
        if miss == Miss::Overflow {
            self.overflow_count = self.overflow_count.saturating_add(1);
            return None;
        }
        self.overflow_count = self.overflow_count.checked_sub(1)?;
        self.avoidable_miss_count = self.avoidable_miss_count.saturating_add(1);
        let added_capacity = capacity.max(1);
        let justified_bytes = usize::from(self.avoidable_miss_count) * CAPACITY_PER_MISS;
        if justified_bytes < added_capacity * class.block_size() {
            return None;
        }
        self.avoidable_miss_count = 0;
        Some(capacity + added_capacity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_final_bytes(chunk_size: usize, misses: &[Miss]) -> usize {
        let (class, mut stats) = (SizeClass::from_chunk_size(chunk_size), BinStats::default());
        let capacity = (misses.iter().cycle().take(2000)).fold(0, |capacity, &miss| {
            (stats.record_miss(miss, class.unwrap(), capacity)).unwrap_or(capacity)
        });
        capacity * class.unwrap().block_size()
    }

    #[test]
    fn only_alternating_misses_grow_a_bin_past_two_batches() {
        for chunk_size in [32, 1024, 3008, 20_000] {
            for miss in [Miss::Underflow, Miss::Overflow] {
                assert!(get_final_bytes(chunk_size, &[miss]) <= 32 << 10);
            }
            assert!(get_final_bytes(chunk_size, &[Miss::Overflow, Miss::Underflow]) > 1 << 20);
        }
    }
}
