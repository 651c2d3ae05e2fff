//! Sorting small blocks by call site as well as by size.
//!
//! An interpreter creates its tuples, strings and lists in different functions, and its collector
//! traverses one kind at a time. Blocks from one site are also likely to be freed together.

use crate::size::SizeClass;

/// Where a block was requested. Any value is correct, and affects only the block's address.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Site(usize);

impl Site {
    /// For callers that cannot be distinguished.
    pub const ANY: Self = Self(0);

    #[inline(always)]
    pub fn of(return_address: usize) -> Self {
        Self(return_address)
    }

    /// A Fibonacci hash of the site's offset in its page, which is the same in every run. Mixing in
    /// the stack pointer would see through wrappers, but scatters what a recursion builds.
    #[inline(always)]
    pub fn partition(self) -> usize {
        const PAGE_OFFSET_BITS: u32 = 12;
        const MULTIPLIER: u32 =
            ((crate::sys::GOLDEN_RATIO >> (u64::BITS - PAGE_OFFSET_BITS)) as u32 | 1)
                << (u32::BITS - PAGE_OFFSET_BITS);
        let shift = u32::BITS - SizeClass::PARTITION_COUNT.ilog2();
        ((self.0 as u32).wrapping_mul(MULTIPLIER) >> shift) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sites_at_any_stride_spread_over_partitions_wherever_they_are_loaded() {
        for stride in [4, 5, 16, 64] {
            let get_partitions =
                |base: usize| (0..16).map(move |call| Site::of(base + call * stride).partition());
            let used = get_partitions(0x1000).fold(0_u32, |used, index| used | 1 << index);
            assert!(used.count_ones() >= 6, "stride {stride}");
            assert!(get_partitions(0x1000).eq(get_partitions(0x7f12_3456_7000)));
        }
    }
}
