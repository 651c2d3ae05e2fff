//! Size classes: the block sizes that slabs and thread caches sort by.
//!
//! | Block sizes | Step | From |
//! |---|---|---|
//! | 32 to 1040 | 16, as in glibc | slabs |
//! | to 3840 | the largest slots that fit a slab a whole number of times | slabs |
//! | 4096 | for aligned requests only | slabs |
//! | 32 to 256 again | the other call-site partitions of each | slabs |
//! | to 256 KiB | an eighth of a power of two | chunks |
//!
//! Above 1040 a class always has space for the canary. Slabs stop where page-sized requests start,
//! which are common and would waste a sixteenth of each slab.

use std::ops::Range;

use super::{ALIGN, IN_HEAP, KIB, MIN_CHUNK, SLICE, WORD};
use crate::sys::{round_down, round_up};

/// An index into the class tables. It is stored as a byte, and used as a word.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[repr(transparent)]
pub struct SizeClass(usize);

const MAX_EXACT_SIZE: usize = 1040;
const EXACT_END: usize = MAX_EXACT_SIZE / ALIGN + 1;
/// A slab starts with its own boundary tag and the first slot's header.
const SLAB_CAPACITY: usize = SLICE - ALIGN;
/// Every larger block size is a multiple of this, which suits cache-line alignment.
const COARSE_STEP: usize = 64;

const fn get_slot_size(slot_count: usize) -> usize {
    round_down(SLAB_CAPACITY / slot_count, COARSE_STEP)
}

/// The powers of two are for aligned requests.
#[rustfmt::skip]
const MEDIUM_SIZES: [usize; 17] = [
    get_slot_size(60), get_slot_size(56), get_slot_size(51), get_slot_size(48),
    get_slot_size(44), get_slot_size(39), get_slot_size(35), 2048,
    get_slot_size(31), get_slot_size(28), get_slot_size(26), get_slot_size(24),
    get_slot_size(22), get_slot_size(20), get_slot_size(18), get_slot_size(17),
    4096,
];
const MEDIUM_END: usize = EXACT_END + MEDIUM_SIZES.len();
const ALIGNED_ONLY: Range<usize> = MEDIUM_END - 1..MEDIUM_END;
/// The classes that have call-site partitions. Each is its own partition 0.
const PARTITIONED: Range<usize> = MIN_CHUNK / ALIGN..256 / ALIGN + 1;
const EXTRA_PARTITIONS: usize = SizeClass::PARTITION_COUNT - 1;
const SLAB_END: usize = MEDIUM_END + (PARTITIONED.end - PARTITIONED.start) * EXTRA_PARTITIONS;

const CHUNK_SIZES: Range<usize> = 4 * KIB..256 * KIB;
const STEPS_PER_DOUBLING: usize = 8;

const fn compute_block_size(index: usize) -> usize {
    if index < EXACT_END {
        index * ALIGN
    } else if index < MEDIUM_END {
        MEDIUM_SIZES[index - EXACT_END]
    } else if index < SLAB_END {
        (PARTITIONED.start + (index - MEDIUM_END) / EXTRA_PARTITIONS) * ALIGN
    } else {
        let step = index - SLAB_END;
        let power = CHUNK_SIZES.start << (step / STEPS_PER_DOUBLING);
        // The extra step fits a round request with its overhead, and varies the cache sets.
        power + power / STEPS_PER_DOUBLING * (step % STEPS_PER_DOUBLING) + COARSE_STEP
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ClassInfo {
    /// 2^32 / block size, rounded up; zero if the class has no slabs.
    reciprocal: u32,
    /// The header of a block that fills its block size.
    exact_header: u32,
}

/// One static, so that the fast paths reach every table from one base address.
#[repr(C)]
struct Tables {
    classes: [ClassInfo; SizeClass::TABLE_LEN],
    /// The first class for unaligned requests with at least a given block size / `COARSE_STEP`.
    coarse: [u8; SizeClass::MAX_BLOCK_SIZE / COARSE_STEP + 1],
    /// The first slab class with at least a given block size / `ALIGN`.
    fine: [u8; SizeClass::MAX_SLOT_SIZE / ALIGN + 1],
}

static TABLES: Tables = {
    // SAFETY: the tables are all integers.
    let mut tables: Tables = unsafe { std::mem::zeroed() };
    let mut index = SizeClass::SMALLEST.0;
    while index < SizeClass::COUNT {
        let block_size = compute_block_size(index) as u32;
        tables.classes[index].exact_header = block_size + IN_HEAP as u32;
        if index < SLAB_END {
            tables.classes[index].reciprocal = u32::MAX / block_size + 1;
        }
        index += 1;
    }
    let (mut size, mut coarse, mut fine) = (0, EXACT_END, SizeClass::SMALLEST.0);
    while size <= SizeClass::MAX_BLOCK_SIZE {
        while compute_block_size(coarse) < size || coarse == ALIGNED_ONLY.start {
            coarse = if coarse == ALIGNED_ONLY.start {
                SLAB_END
            } else {
                coarse + 1
            };
        }
        if size % COARSE_STEP == 0 {
            tables.coarse[size / COARSE_STEP] = coarse as u8;
        }
        if size <= SizeClass::MAX_SLOT_SIZE {
            fine += (compute_block_size(fine) < size) as usize;
            tables.fine[size / ALIGN] = fine as u8;
        }
        size += ALIGN;
    }
    tables
};

impl SizeClass {
    /// In the address map: a slice outside any segment.
    pub const NONE: Self = Self(0);
    /// In the address map: a slice of chunks.
    pub const CHUNKS: Self = Self(1);
    /// In the address map: a slab that also has blocks of its earlier classes.
    pub const MIXED: Self = Self(Self::COUNT);
    const SMALLEST: Self = Self(MIN_CHUNK / ALIGN);

    pub const SLAB_COUNT: usize = SLAB_END;
    pub const COUNT: usize =
        SLAB_END + (CHUNK_SIZES.end / CHUNK_SIZES.start).ilog2() as usize * STEPS_PER_DOUBLING + 1;
    /// The length of a table that any byte can index.
    pub const TABLE_LEN: usize = 1 << u8::BITS;
    pub const PARTITION_COUNT: usize = 8;
    /// The largest request whose block size is its chunk size.
    pub const MAX_EXACT_REQUEST: usize = MAX_EXACT_SIZE - WORD;
    /// The largest chunk size that slabs serve without an alignment.
    pub const MAX_SLAB_CHUNK: usize = compute_block_size(ALIGNED_ONLY.start - 1) - ALIGN;
    pub const MAX_SLOT_SIZE: usize = compute_block_size(MEDIUM_END - 1);
    pub const MAX_BLOCK_SIZE: usize = compute_block_size(Self::COUNT - 1);

    /// For constant tables, at an `index` below [`Self::COUNT`].
    pub const fn get_block_size_at(index: usize) -> usize {
        compute_block_size(index)
    }

    /// The slots in one slab of the class at `index`, or 0 if it has no slabs.
    pub const fn get_slot_count_at(index: usize) -> usize {
        if index >= Self::SMALLEST.0 && index < SLAB_END {
            SLAB_CAPACITY / compute_block_size(index)
        } else {
            0
        }
    }

    /// Every class that holds blocks.
    pub fn all() -> impl Iterator<Item = Self> {
        (Self::SMALLEST.0..Self::COUNT).map(Self)
    }

    pub fn all_slab_classes() -> impl Iterator<Item = Self> + Clone {
        (Self::SMALLEST.0..SLAB_END).map(Self)
    }

    #[inline(always)]
    pub fn from_chunk_size(chunk_size: usize) -> Option<Self> {
        if chunk_size <= MAX_EXACT_SIZE {
            return Some(Self(chunk_size / ALIGN));
        }
        Self::from_large_chunk_size(chunk_size)
    }

    /// `chunk_size` is too large for an exact class.
    #[inline(always)]
    pub fn from_large_chunk_size(chunk_size: usize) -> Option<Self> {
        let index = TABLES.coarse.get(chunk_size / COARSE_STEP + 1)?;
        Some(Self::from_byte(*index))
    }

    /// The class as which a boundary-tag chunk can be cached. The chunk may have absorbed a remainder.
    #[inline(always)]
    pub fn from_chunk_block_size(block_size: usize) -> Option<Self> {
        let class = Self::from_byte(*TABLES.coarse.get(block_size / COARSE_STEP)?);
        (class.block_size() <= block_size && !class.is_slab()).then_some(class)
    }

    /// The smallest slab class whose every slot holds `chunk_size` at this alignment. Slots are
    /// packed against the end of their slab, so they have whatever alignment their size has.
    #[inline(always)]
    pub fn from_aligned(chunk_size: usize, align: usize) -> Option<Self> {
        let mut class = Self::from_byte(*TABLES.fine.get(round_up(chunk_size, align) / ALIGN)?);
        while class.block_size() & (align - 1) != 0 {
            class.0 += 1; // The last one is a power of two, and at least `align`.
        }
        Some(class)
    }

    /// The class with this one's block size for each call-site partition, if it has partitions.
    pub fn get_partitions(self) -> Option<[Self; Self::PARTITION_COUNT]> {
        let base = self.block_size() / ALIGN;
        let get_partition = |partition| match partition {
            0 => Self(base),
            _ => Self(MEDIUM_END + (base - PARTITIONED.start) * EXTRA_PARTITIONS + partition - 1),
        };
        (PARTITIONED.contains(&base)).then(|| std::array::from_fn(get_partition))
    }

    #[inline(always)]
    pub fn from_byte(byte: u8) -> Self {
        Self(byte.into())
    }

    #[inline(always)]
    pub fn to_byte(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        // SAFETY: every class is created from a byte, or from an index below `COUNT`.
        unsafe { std::hint::assert_unchecked(self.0 < Self::TABLE_LEN) };
        self.0
    }

    #[inline(always)]
    pub fn exact_header(self) -> usize {
        TABLES.classes[self.index()].exact_header as usize
    }

    #[inline(always)]
    pub fn block_size(self) -> usize {
        self.exact_header() - IN_HEAP
    }

    /// For a class that holds blocks: whether they are slots and not chunks.
    #[inline(always)]
    pub fn is_slab(self) -> bool {
        self.0 < SLAB_END
    }

    /// How many whole slots of a slab class fit in `bytes`, which is less than a slab.
    #[inline(always)]
    pub fn count_slots_in(self, bytes: usize) -> usize {
        (bytes * TABLES.classes[self.index()].reciprocal as usize) >> u32::BITS
    }

    #[inline]
    pub fn slots_per_slab(self) -> usize {
        self.count_slots_in(SLAB_CAPACITY)
    }

    /// Whether a slot starts `distance` bytes before the end of a slab of this class. Always false
    /// if the class has no slabs.
    #[inline(always)]
    pub fn is_slot_boundary(self, distance: u16) -> bool {
        let reciprocal = TABLES.classes[self.index()].reciprocal;
        u32::from(distance).wrapping_mul(reciprocal) < reciprocal
    }
}

const _: () = assert!(SizeClass::MIXED.0 < SizeClass::TABLE_LEN);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_chunk_size_gets_the_first_class_that_holds_it_and_its_canary() {
        for chunk_size in (MIN_CHUNK..SizeClass::MAX_BLOCK_SIZE).step_by(ALIGN) {
            let required = chunk_size + if chunk_size > MAX_EXACT_SIZE { WORD } else { 0 };
            let expected = SizeClass::all()
                .find(|class| class.block_size() >= required && !ALIGNED_ONLY.contains(&class.0));
            assert_eq!(SizeClass::from_chunk_size(chunk_size), expected);
            assert!(expected.unwrap().block_size() <= chunk_size + chunk_size / 7);
        }
        assert_eq!(SizeClass::from_chunk_size(SizeClass::MAX_BLOCK_SIZE), None);
    }

    #[test]
    fn reciprocals_are_exact_at_every_offset() {
        for class in SizeClass::all_slab_classes() {
            for offset in 0..SLICE {
                assert_eq!(class.count_slots_in(offset), offset / class.block_size());
                let is_boundary = offset % class.block_size() == 0;
                assert_eq!(class.is_slot_boundary(offset as u16), is_boundary);
            }
        }
        for marker in [SizeClass::NONE, SizeClass::CHUNKS, SizeClass::MIXED] {
            assert!(!marker.is_slot_boundary(0));
        }
    }

    #[test]
    fn aligned_classes_are_the_smallest_multiples() {
        for align in (5..16).map(|power| 1 << power) {
            for chunk_size in (MIN_CHUNK..9000).step_by(ALIGN) {
                let expected = SizeClass::all_slab_classes().find(|class| {
                    class.block_size() >= chunk_size && class.block_size().is_multiple_of(align)
                });
                assert_eq!(SizeClass::from_aligned(chunk_size, align), expected);
            }
        }
    }
}
