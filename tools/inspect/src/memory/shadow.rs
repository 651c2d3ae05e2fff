//! A sparse table with an entry for every few bytes of the address space.
//!
//! Any thread may use one at any time, without a lock. Entries start as zeros and never move.

use std::hint::select_unpredictable;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};
use std::{ptr, slice};

use kerf::tool::HUGE_PAGE;

use crate::memory::private;
use crate::sys;

/// A leaf holds the entries for this many bits of key, and each of two levels above it 12 more.
const LEAF_BITS: u32 = 24;
const BRANCH_BITS: u32 = 12;
const FAN_OUT: usize = 1 << BRANCH_BITS;

/// # Safety
/// All zeros is a valid value of the type.
pub unsafe trait Zeroed: Sync {}

macro_rules! zeroed {
    // SAFETY: zero is an integer.
    ($($atomic:ty),*) => { $(unsafe impl Zeroed for $atomic {})* };
}
zeroed!(AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize);
// SAFETY: an array is nothing but its elements.
unsafe impl<T: Zeroed, const N: usize> Zeroed for [T; N] {}

type Branch<T> = [AtomicPtr<T>; FAN_OUT];

/// One `T` for every `1 << SHIFT` keys below 2^48.
pub struct Shadow<T, const SHIFT: u32> {
    root: Branch<Branch<T>>,
    /// The address of the leaf that was mapped last, or zero.
    latest: AtomicUsize,
}

impl<T: Zeroed, const SHIFT: u32> Shadow<T, SHIFT> {
    const LEAF_ENTRIES: usize = 1 << (LEAF_BITS - SHIFT);

    pub const fn new() -> Self {
        Self {
            root: [const { AtomicPtr::new(ptr::null_mut()) }; FAN_OUT],
            latest: AtomicUsize::new(0),
        }
    }

    /// The entry for `key`, unless no key near it has been mapped.
    #[inline(always)]
    pub fn get(&self, key: usize) -> Option<&T> {
        let branch = self.root.get(key >> (LEAF_BITS + BRANCH_BITS))?;
        // SAFETY: `install` published a whole branch and a whole leaf, and neither is ever freed.
        unsafe {
            let leaf = branch.load(Acquire).as_ref()?[(key >> LEAF_BITS) % FAN_OUT].load(Acquire);
            (!leaf.is_null()).then(|| &*leaf.add((key >> SHIFT) % Self::LEAF_ENTRIES))
        }
    }

    /// The eight bytes from the entry for `key` on, mapped or not, unless its leaf ends before them.
    /// No branch depends on which, for a program's pointers are now to the heap and now to the stack.
    #[inline(always)]
    pub fn word_at(&self, key: usize) -> Option<u64> {
        static ZERO: AtomicU64 = AtomicU64::new(0);
        #[inline(always)]
        fn or_zero<T, U>(table: *mut T, index: usize) -> *const U {
            let entry = table.wrapping_add(index).cast_const().cast();
            select_unpredictable(table.is_null(), ptr::from_ref(&ZERO).cast(), entry)
        }
        let index = (key >> SHIFT) % Self::LEAF_ENTRIES;
        if index > Self::LEAF_ENTRIES - size_of::<u64>().div_ceil(size_of::<T>()) {
            return None;
        }
        let branch = self.root[(key >> (LEAF_BITS + BRANCH_BITS)) % FAN_OUT].load(Acquire);
        // SAFETY: as in `get`, and `ZERO` passes for a null pointer.
        unsafe {
            let slot: *const AtomicPtr<T> =
                or_zero(branch.cast::<AtomicPtr<T>>(), (key >> LEAF_BITS) % FAN_OUT);
            Some(or_zero::<T, u64>((*slot).load(Acquire), index).read_unaligned())
        }
    }

    /// The entry for `key`, unless memory has run out.
    #[inline(always)]
    pub fn get_or_map(&self, key: usize) -> Option<&T> {
        self.get(key).or_else(|| self.map(key))
    }

    /// Every mapped entry with its first key, in order.
    pub fn entries(&self) -> impl Iterator<Item = (usize, &T)> {
        self.leaves().flat_map(|(first, leaf)| {
            (leaf.iter().enumerate()).map(move |(at, entry)| (first + (at << SHIFT), entry))
        })
    }

    #[cold]
    fn map(&self, key: usize) -> Option<&T> {
        let branch = install(self.root.get(key >> (LEAF_BITS + BRANCH_BITS))?, 1)?;
        // SAFETY: zeros are a branch of null pointers.
        let branch = unsafe { &*branch };
        let leaf = install(&branch[(key >> LEAF_BITS) % FAN_OUT], Self::LEAF_ENTRIES)?;
        // A table that has filled a leaf is read all over, and would miss the TLB each time. One
        // for large blocks has a few entries to a leaf.
        let len = Self::LEAF_ENTRIES * size_of::<T>();
        let before = self.latest.swap(leaf.addr(), Relaxed);
        let is_dense = || sys::residency::bytes_in(before..before + len) >= len / 8;
        if len >= HUGE_PAGE && before != 0 && is_dense() {
            sys::allow_huge_pages(leaf.addr(), len, true);
        }
        self.get(key)
    }

    /// The entries from `key` to the end of its leaf, which is at [`Self::leaf_end`].
    #[inline(always)]
    pub fn rest_of_leaf(&self, key: usize) -> Option<&[T]> {
        let len = Self::LEAF_ENTRIES - (key >> SHIFT) % Self::LEAF_ENTRIES;
        // SAFETY: so many entries follow in the same leaf.
        Some(unsafe { slice::from_raw_parts(self.get(key)?, len) })
    }

    #[inline(always)]
    pub const fn leaf_end(&self, key: usize) -> usize {
        (key | ((1 << LEAF_BITS) - 1)) + 1
    }

    /// Every mapped leaf with its first key, in order.
    pub fn leaves(&self) -> impl Iterator<Item = (usize, &[T])> {
        fn present<T>(branch: &Branch<T>) -> impl Iterator<Item = (usize, *mut T)> {
            let children = branch.iter().map(|child| child.load(Acquire));
            children.enumerate().filter(|(_, child)| !child.is_null())
        }
        present(&self.root).flat_map(|(high, branch)| {
            // SAFETY: as in `get`.
            present(unsafe { &*branch }).map(move |(low, leaf)| {
                // SAFETY: as in `get`.
                let leaf = unsafe { slice::from_raw_parts(leaf, Self::LEAF_ENTRIES) };
                ((high * FAN_OUT + low) << LEAF_BITS, leaf)
            })
        })
    }
}

/// Points `slot` at `count` zeroed values unless it has some. The loser of a race wastes only
/// untouched address space.
fn install<T>(slot: &AtomicPtr<T>, count: usize) -> Option<*mut T> {
    if slot.load(Acquire).is_null() {
        let fresh = private::zeros(count * size_of::<T>())? as *mut T;
        _ = slot.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire);
    }
    Some(slot.load(Acquire))
}
