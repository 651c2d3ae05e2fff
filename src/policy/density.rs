//! Predicting whether a large block will be densely written, from samples of earlier ones of its size.
//!
//! A block is sampled only when it is freed or resized, so one that is kept never corrects a wrong
//! prediction. Predictions therefore spend credits, which only samples replenish: a confirmed one
//! returns two, and unpredicted dense blocks add a logarithmic number.
//!
//! Any thread may update an entry. A lost update only changes a prediction.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::tuning::SPARSE_SAMPLE_INTERVAL;

/// Two entries for each power of two.
const ENTRY_COUNT: usize = 2 * usize::BITS as usize;

struct Entry {
    /// Consecutive dense samples.
    dense_count: u8,
    /// Consecutive sparse samples, up to `SPARSE_STREAK`.
    sparse_count: u8,
    credit_count: u8,
    /// Blocks that were not sampled since the last one that was.
    skipped_count: u8,
}

/// One sparse block among dense ones does not make a size sparse.
const SPARSE_STREAK: u8 = 2;

pub struct DensityPredictor([AtomicU32; ENTRY_COUNT]);

impl DensityPredictor {
    /// Blocks whose sizes have the same index predict each other.
    pub fn get_index(size: usize) -> usize {
        let power = (size | 2).ilog2() as usize;
        2 * power + (size >> (power - 1) & 1)
    }

    fn update<T>(&self, size: usize, change: impl FnOnce(&mut Entry) -> T) -> T {
        let word = &self.0[Self::get_index(size) % ENTRY_COUNT];
        let old = word.load(Relaxed).to_ne_bytes();
        let [dense_count, sparse_count, credit_count, skipped_count] = old;
        let mut entry = Entry {
            dense_count,
            sparse_count,
            credit_count,
            skipped_count,
        };
        let result = change(&mut entry);
        let new = [
            entry.dense_count,
            entry.sparse_count,
            entry.credit_count,
            entry.skipped_count,
        ];
        // The counts saturate, so a steady state does not write this shared line.
        if new != old {
            word.store(u32::from_ne_bytes(new), Relaxed);
        }
        result
    }

    /// Whether a new block should get huge pages. If so, a credit is spent.
    pub fn predict_dense(&self, size: usize) -> bool {
        self.update(size, |entry| {
            let has_credit = entry.credit_count != 0;
            entry.credit_count -= u8::from(has_credit);
            has_credit
        })
    }

    /// Whether no recent sample was dense.
    pub fn predict_sparse(&self, size: usize) -> bool {
        self.update(size, |entry| {
            entry.dense_count == 0 && entry.sparse_count != 1
        })
    }

    /// Whether a mapped block is worth the system calls that a sample takes.
    pub fn should_sample(&self, size: usize) -> bool {
        self.update(size, |entry| {
            entry.skipped_count = match entry.sparse_count {
                SPARSE_STREAK => (entry.skipped_count + 1) % SPARSE_SAMPLE_INTERVAL,
                _ => 0,
            };
            entry.skipped_count == 0
        })
    }

    pub fn record_sample(&self, size: usize, is_dense: bool, was_predicted_dense: bool) {
        self.update(size, |entry| {
            if !is_dense {
                entry.sparse_count = (entry.sparse_count + 1).min(SPARSE_STREAK);
                (entry.dense_count, entry.credit_count) = (0, 0);
                return;
            }
            (entry.dense_count, entry.sparse_count) = (entry.dense_count.saturating_add(1), 0);
            let new_credits = match was_predicted_dense {
                true => 2,
                false => entry.dense_count.is_power_of_two().into(),
            };
            entry.credit_count = entry.credit_count.saturating_add(new_credits);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 40 << 20;

    /// Allocates, fills and frees a block, and returns whether it got huge pages.
    fn use_dense_block(predictor: &DensityPredictor) -> bool {
        let was_predicted = predictor.predict_dense(SIZE);
        predictor.record_sample(SIZE, true, was_predicted);
        was_predicted
    }

    #[test]
    fn a_dense_loop_gets_huge_pages_from_its_second_block() {
        let predictor = DensityPredictor([const { AtomicU32::new(0) }; _]);
        assert!(!use_dense_block(&predictor));
        assert!((0..1000).all(|_| use_dense_block(&predictor)));
        predictor.record_sample(SIZE, false, true);
        assert!(!predictor.predict_dense(SIZE));
    }

    #[test]
    fn few_blocks_that_are_never_freed_get_huge_pages() {
        let predictor = DensityPredictor([const { AtomicU32::new(0) }; _]);
        let huge_count = (0..1000).filter(|_| {
            use_dense_block(&predictor);
            predictor.predict_dense(SIZE)
        });
        assert!(huge_count.count() <= 10);
    }
}
