//! Memory for the heap's own records, apart from any block. It is bump-allocated and never freed.
//!
//! Allocating makes no system call, so it may be done under a lock. Growing is a separate step.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::size::{KIB, SLICE};
use crate::sys::{self, round_up};

/// Holds a leaf of the address map, a thread cache and a small process's other records.
const MIN_REGION_LEN: usize = 896 * KIB;
/// Keeps the records of different threads out of each other's cache lines.
const RECORD_ALIGN: usize = 64;
/// The resident part of a larger record. Those are tables, which stay almost wholly untouched.
const MAX_TOUCHED_LEN: usize = 16 * KIB;

/// The start of each mapping.
struct Region {
    older: *mut Region,
    range: Range<usize>,
    /// The offsets of the unallocated part: its start, and above that its end.
    unused: AtomicUsize,
}

const OFFSET_BITS: u32 = usize::BITS / 2;
const MAX_REGION_LEN: usize = 1 << (OFFSET_BITS - 1);

fn pack_offsets(offsets: Range<usize>) -> usize {
    offsets.start | offsets.end << OFFSET_BITS
}

fn unpack_offsets(word: usize) -> Range<usize> {
    word % (1 << OFFSET_BITS)..word >> OFFSET_BITS
}

/// Tables take whole pages from a region's end, so that they share none with the small records.
fn get_record_len(size: usize) -> usize {
    match size > MAX_TOUCHED_LEN {
        true => round_up(size, sys::page_size()),
        false => round_up(size, RECORD_ALIGN),
    }
}

#[repr(align(64))]
pub struct Metadata {
    /// The Release that publishes a region pairs with each Acquire of it.
    newest: AtomicPtr<Region>,
    /// An estimate.
    resident_bytes: AtomicUsize,
    mapped_bytes: AtomicUsize,
}

impl Metadata {
    pub const RESIDENT_OFFSET: usize = offset_of!(Self, resident_bytes);
    pub const MAPPED_OFFSET: usize = offset_of!(Self, mapped_bytes);

    fn get_newest(&self) -> Option<&'static Region> {
        // SAFETY: regions are never unmapped.
        unsafe { self.newest.load(Acquire).as_ref() }
    }

    /// Ensures space for a record of `len` bytes, unless another thread takes it first.
    #[cold]
    pub fn grow(&self, len: usize) -> Option<()> {
        let len = get_record_len(len);
        let has_space = |region: &Region| unpack_offsets(region.unused.load(Relaxed)).len() >= len;
        if self.get_newest().is_some_and(has_space) {
            return Some(());
        }
        let min_len = round_up(len + 2 * RECORD_ALIGN, SLICE);
        // Threads' stacks come between the regions, so growing geometrically bounds the number of VMAs.
        let preferred_len = min_len
            .max(MIN_REGION_LEN)
            .max(self.get_resident_bytes().min(MAX_REGION_LEN));
        let map = |len| sys::map(len).map(|start| start..start + len);
        let range = map(round_up(preferred_len, SLICE)).or_else(|| map(min_len))?;
        if self.get_newest().is_some_and(has_space) {
            // SAFETY: the mapping is new. Another thread has added a region meanwhile.
            unsafe { sys::unmap(range.start, range.len()) };
            return Some(());
        }
        // Where huge pages are the default, one would make 2 MiB of sparse records resident.
        sys::allow_huge_pages(range.start, range.len(), false);
        self.mapped_bytes.fetch_add(range.len(), Relaxed);
        self.newest.update(Release, Relaxed, |older| {
            let unused = AtomicUsize::new(pack_offsets(RECORD_ALIGN..range.len()));
            // SAFETY: the mapping is new, and not yet published.
            unsafe {
                let region = sys::at::<Region>(range.start);
                region.write(Region {
                    older,
                    range: range.clone(),
                    unused,
                });
                region.as_ptr()
            }
        });
        Some(())
    }

    /// Zeroed memory for a `T`, unless that needs [`Self::grow`].
    pub fn try_allocate<T>(&self) -> Option<NonNull<T>> {
        const { assert!(align_of::<T>() <= RECORD_ALIGN) };
        let (region, len) = (self.get_newest()?, get_record_len(size_of::<T>()));
        let mut address = region.range.start;
        let advance = |word| {
            let unused = Some(unpack_offsets(word)).filter(|unused| unused.len() >= len)?;
            let (offset, rest) = match len > MAX_TOUCHED_LEN {
                true => (unused.end - len, unused.start..unused.end - len),
                false => (unused.start, unused.start + len..unused.end),
            };
            address = region.range.start + offset;
            Some(pack_offsets(rest))
        };
        region.unused.try_update(Relaxed, Relaxed, advance).ok()?;
        (self.resident_bytes).fetch_add(len.min(MAX_TOUCHED_LEN), Relaxed);
        // SAFETY: the address is in the region.
        Some(unsafe { sys::at(address) })
    }

    /// The caller holds no lock.
    pub fn allocate<T>(&self) -> Option<NonNull<T>> {
        loop {
            if let Some(record) = self.try_allocate() {
                return Some(record);
            }
            self.grow(size_of::<T>())?;
        }
    }

    pub fn get_resident_bytes(&self) -> usize {
        self.resident_bytes.load(Relaxed)
    }

    pub fn get_mapped_bytes(&self) -> usize {
        self.mapped_bytes.load(Relaxed)
    }

    pub fn regions(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        // SAFETY: regions are never unmapped.
        let get_older = |region: &&Region| unsafe { region.older.as_ref() };
        std::iter::successors(self.get_newest(), get_older).map(|region| region.range.clone())
    }
}
