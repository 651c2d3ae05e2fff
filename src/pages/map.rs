//! From any address to what the heap has there: a two-level table with an entry for each slice.
//!
//! An entry is a size class and an owner: the address of a slab's descriptor, or of the arena that
//! has a slice of chunks. It is written under that arena's lock and read with none. A program can
//! only pass a block between threads by synchronising them, which orders these relaxed accesses.
//!
//! The classes of the *window*, where segments are placed, are repeated in a flat table that `free`
//! reads in one step.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize};

use super::Metadata;
use crate::size::{HUGE_PAGE, SLICE, SizeClass};
use crate::sys::round_up;

/// The kernel goes beyond this only for a program that asks.
const ADDRESS_BITS: u32 = if cfg!(target_arch = "x86_64") { 47 } else { 48 };
const LEAF_BYTES: usize = 1 << 32;
pub(super) const WINDOW_BYTES: usize = 1 << 35;
/// Not a round number, which would make the bounds check longer.
const WINDOW_SLICES: usize = WINDOW_BYTES / SLICE - 1;

#[repr(C)]
struct Leaf {
    /// Whether each huge page's range has been advised to use one.
    is_huge: [AtomicBool; LEAF_BYTES / HUGE_PAGE],
    /// The owner, shifted above a byte for the class.
    entries: [AtomicUsize; LEAF_BYTES / SLICE],
}

/// Where a pointer is. One at the very end of a slice counts as in it, as its header is.
#[derive(Clone, Copy)]
pub struct Position {
    pub class: SizeClass,
    pub distance_to_end: u16,
}

#[repr(C)]
pub struct AddressMap {
    /// Set once. Until then the window is empty wherever it lies.
    window_end: AtomicUsize,
    /// From the highest slice down.
    window: [AtomicU8; WINDOW_SLICES],
    leaves: [AtomicPtr<Leaf>; (1 << ADDRESS_BITS) / LEAF_BYTES],
    /// Every segment has been within these addresses. The first is inverted, so zeros are no range.
    bounds: [AtomicUsize; 2],
}

impl AddressMap {
    #[inline(always)]
    fn get_leaf(&self, address: usize) -> Option<&'static Leaf> {
        let leaf = self.leaves.get(address / LEAF_BYTES)?;
        // SAFETY: leaves are never freed. Acquire pairs with the exchange in `cover`.
        unsafe { leaf.load(Acquire).as_ref() }
    }

    /// The end of the window. The first call places it just above `anchor`.
    pub(super) fn get_window_end(&self, anchor: usize) -> usize {
        let end = round_up(anchor + 1, HUGE_PAGE);
        let exchange = self.window_end.compare_exchange(0, end, Relaxed, Relaxed);
        exchange.err().unwrap_or(end)
    }

    /// Creates the leaves for `range`. The caller holds no lock.
    pub(super) fn cover(&self, range: Range<usize>, metadata: &Metadata) -> Option<()> {
        for leaf in (self.leaves).get(range.start / LEAF_BYTES..=(range.end - 1) / LEAF_BYTES)? {
            if leaf.load(Acquire).is_null() {
                let new = metadata.allocate()?.as_ptr();
                _ = leaf.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire);
            }
        }
        self.bounds[0].fetch_max(!range.start, Relaxed);
        self.bounds[1].fetch_max(range.end, Relaxed);
        Some(())
    }

    #[inline(always)]
    fn get_window_entry(&self, pointer: usize) -> Option<(&AtomicU8, u16)> {
        let distance = self.window_end.load(Relaxed).wrapping_sub(pointer);
        Some((self.window.get(distance / SLICE)?, distance as u16))
    }

    /// Like [`Self::get_position`], but `None` outside the window.
    #[inline(always)]
    pub fn get_window_position(&self, pointer: usize) -> Option<Position> {
        let (class, distance_to_end) = self.get_window_entry(pointer)?;
        Some(Position {
            class: SizeClass::from_byte(class.load(Relaxed)),
            distance_to_end,
        })
    }

    #[inline(always)]
    pub fn get_position(&self, pointer: usize) -> Position {
        Position {
            class: self.get_entry(pointer).0,
            distance_to_end: pointer.wrapping_neg() as u16,
        }
    }

    /// The class and the owner of the slice that holds the header before `pointer`.
    #[inline(always)]
    pub fn get_entry(&self, pointer: usize) -> (SizeClass, usize) {
        let address = pointer.wrapping_sub(1);
        let entry = (self.get_leaf(address)).map_or(0, |leaf| {
            leaf.entries[address % LEAF_BYTES / SLICE].load(Relaxed)
        });
        (SizeClass::from_byte(entry as u8), entry >> u8::BITS)
    }

    /// Sets the entries of whole slices, which have been covered.
    pub fn set_entries(&self, range: Range<usize>, class: SizeClass, owner: usize) {
        for address in (range.start / SLICE..range.end / SLICE).map(|slice| slice * SLICE) {
            if let Some(leaf) = self.get_leaf(address) {
                let entry = owner << u8::BITS | class.index();
                leaf.entries[address % LEAF_BYTES / SLICE].store(entry, Relaxed);
            }
            if let Some((entry, _)) = self.get_window_entry(address + 1) {
                entry.store(class.to_byte(), Relaxed);
            }
        }
    }

    fn get_huge_flag(&self, address: usize) -> Option<&AtomicBool> {
        Some(&self.get_leaf(address)?.is_huge[address % LEAF_BYTES / HUGE_PAGE])
    }

    /// Whether `address` has been advised to use a huge page. The kernel may not have given one.
    pub fn is_huge(&self, address: usize) -> bool {
        (self.get_huge_flag(address)).is_some_and(|flag| flag.load(Relaxed))
    }

    pub(super) fn set_huge(&self, address: usize, is_huge: bool) {
        if let Some(flag) = self.get_huge_flag(address) {
            flag.store(is_huge, Relaxed);
        }
    }

    /// The first slice of a segment at or after `address`, which starts a slice.
    pub fn find_slice(&self, mut address: usize) -> Option<usize> {
        address = address.max(!self.bounds[0].load(Relaxed));
        while address < self.bounds[1].load(Relaxed) {
            if self.get_leaf(address).is_none() {
                address = round_up(address + 1, LEAF_BYTES);
            } else if self.get_entry(address + 1).0 == SizeClass::NONE {
                address += SLICE;
            } else {
                return Some(address);
            }
        }
        None
    }
}
