//! Free ranges sorted by size into two levels of bins, as in TLSF: a power of two, then an eighth.
//!
//! One bit per bin records whether it has items, so finding the next one is a bit scan.

use super::{Linked, List};

const WORD_BITS: usize = u64::BITS as usize;
const WORD_COUNT: usize = 3;
const BIN_COUNT: usize = WORD_COUNT * WORD_BITS;
const BINS_PER_DOUBLING: usize = 8;
/// Every size is a multiple of this.
const GRANULE: usize = 16;

/// All zeros is an empty one.
pub struct Bins<T> {
    occupied: [u64; WORD_COUNT],
    lists: [List<T>; BIN_COUNT],
}

/// The last bin also takes every size beyond it.
#[inline]
fn get_bin_index(size: usize) -> usize {
    let granules = size / GRANULE;
    let shift = (granules | BINS_PER_DOUBLING).ilog2() - BINS_PER_DOUBLING.ilog2();
    (shift as usize * BINS_PER_DOUBLING + (granules >> shift)).min(BIN_COUNT - 1)
}

impl<T: Linked> Bins<T> {
    #[inline(always)]
    pub fn insert(&mut self, item: T, size: usize, at_front: bool) {
        let index = get_bin_index(size);
        if at_front {
            self.lists[index].push_front(item)
        } else {
            self.lists[index].push_back(item)
        }
        self.occupied[index / WORD_BITS] |= 1 << (index % WORD_BITS);
    }

    #[inline(always)]
    pub fn remove(&mut self, item: T, size: usize) {
        let index = get_bin_index(size);
        self.lists[index].remove(item);
        let is_empty = self.lists[index].front().is_none();
        self.occupied[index / WORD_BITS] &= !(u64::from(is_empty) << (index % WORD_BITS));
    }

    /// The non-empty bins in ascending order, from the one that `size` belongs to.
    #[inline(always)]
    pub fn iter_from(&self, size: usize) -> impl Iterator<Item = &List<T>> {
        let mut index = get_bin_index(size);
        std::iter::from_fn(move || {
            loop {
                match self.occupied.get(index / WORD_BITS)? >> (index % WORD_BITS) {
                    0 => index = (index / WORD_BITS + 1) * WORD_BITS,
                    bits => {
                        index += bits.trailing_zeros() as usize + 1;
                        return self.lists.get(index - 1);
                    }
                }
            }
        })
    }

    /// The non-empty bin of the largest sizes.
    pub fn get_last_bin(&self) -> Option<&List<T>> {
        let word = self.occupied.iter().rposition(|&bits| bits != 0)?;
        let bit = self.occupied.get(word)?.checked_ilog2()?;
        self.lists.get(word * WORD_BITS + bit as usize)
    }

    /// Every bin, in ascending order.
    pub fn lists(&self) -> &[List<T>] {
        &self.lists
    }

    #[cfg(any(test, fuzzing))]
    pub fn audit(&self, get_size: impl Fn(T) -> usize) {
        for (index, list) in self.lists.iter().enumerate() {
            let is_occupied = self.occupied[index / WORD_BITS] >> (index % WORD_BITS) & 1 == 1;
            assert_eq!(is_occupied, list.front().is_some());
            for item in list.iter() {
                assert!(item.next().map_or(list.back(), T::previous) == Some(item));
                assert_eq!(get_bin_index(get_size(item)), index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_are_consecutive_and_at_most_an_eighth_wide() {
        let mut bin_start = GRANULE;
        for size in (2 * GRANULE..1 << 26).step_by(GRANULE) {
            match get_bin_index(size) - get_bin_index(size - GRANULE) {
                0 => assert!(size - bin_start < bin_start / BINS_PER_DOUBLING),
                step => (_, bin_start) = (assert_eq!(step, 1), size),
            }
        }
        assert_eq!(get_bin_index(usize::MAX), BIN_COUNT - 1);
    }
}
