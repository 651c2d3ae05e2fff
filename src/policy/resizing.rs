//! When `realloc` keeps a block's size, and how much slack a growing block gets.

use super::tuning::SLACK_DIVISOR;
use crate::size::{ALIGN, MIN_CHUNK};
use crate::sys::round_up;

/// Whether a block with space for `capacity` keeps it at the chunk size `new_size`. The comparison
/// is with the capacity and not the last size, so that small steps down add up.
#[inline(always)]
pub fn fits_capacity(new_size: usize, capacity: usize) -> bool {
    capacity.wrapping_sub(new_size) <= capacity / SLACK_DIVISOR + MIN_CHUNK
}

/// The chunk size to reserve. A string that is appended to will probably grow again; a vector that
/// the program doubles has its slack already.
#[inline(always)]
pub fn get_reserved_size(old_size: usize, new_size: usize) -> usize {
    if new_size <= old_size {
        return new_size;
    }
    new_size.max(round_up(old_size + old_size / SLACK_DIVISOR, ALIGN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appending_moves_a_block_a_logarithmic_number_of_times() {
        let (mut capacity, mut move_count) = (MIN_CHUNK, 0);
        for size in (MIN_CHUNK..1 << 20).step_by(ALIGN) {
            if !fits_capacity(size + ALIGN, capacity) {
                capacity = get_reserved_size(size, size + ALIGN);
                move_count += 1;
            }
        }
        assert!(move_count < 50, "{move_count}");
    }

    #[test]
    fn doubling_gets_no_slack_and_halving_keeps_none() {
        assert_eq!(get_reserved_size(1024, 2048), 2048);
        assert!(!fits_capacity(50_000, 100_000) && !fits_capacity(100_016, 100_000));
    }
}
