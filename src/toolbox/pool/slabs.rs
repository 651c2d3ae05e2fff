//! A pool for one size: slabs of equal objects with no headers between them.
//!
//! ```text
//!   | record, with a bit for each object | object 0 | object 1 | ... |
//! ```
//!
//! Nothing is kept in a free object, so a write to one cannot steer the pool. A pointer is found
//! among the slabs before anything near it is read.

use std::alloc::Layout;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use super::blocks::Blocks;
use super::bump::next_len;
use crate::api::Allocator;
use crate::size::ALIGN;
use crate::sys::round_up;

const BITS: usize = u64::BITS as usize;

struct Slab {
    /// Meaningful while the slab has a free object.
    next_open: Option<NonNull<Slab>>,
    capacity: usize,
    /// A bit for each word of `free` that is not zero.
    summary: u64,
    free: [u64; BITS],
}

/// A word with its lowest `count` bits set, or all of them.
fn low_bits(count: usize) -> u64 {
    if count < BITS { (1 << count) - 1 } else { !0 }
}

impl Slab {
    const MAX_CAPACITY: usize = BITS * BITS;

    fn empty(capacity: usize) -> Self {
        Self {
            next_open: None,
            capacity,
            summary: low_bits(capacity.div_ceil(BITS)),
            free: std::array::from_fn(|word| low_bits(capacity.saturating_sub(word * BITS))),
        }
    }

    /// The lowest free object, of which there is one.
    #[inline]
    fn take(&mut self) -> usize {
        let word = self.summary.trailing_zeros() as usize % BITS;
        let bit = self.free[word].trailing_zeros() as usize;
        self.free[word] &= self.free[word].wrapping_sub(1);
        self.summary &= !(u64::from(self.free[word] == 0) << word);
        word * BITS + bit
    }

    /// False if it was free already.
    #[inline]
    fn put(&mut self, index: usize) -> bool {
        let (word, bit) = (index / BITS % BITS, 1 << (index % BITS));
        let was_taken = self.free[word] & bit == 0;
        self.free[word] |= bit;
        self.summary |= 1 << word;
        was_taken
    }
}

pub struct Slabs<A: Allocator> {
    stride: NonZeroUsize,
    align: usize,
    /// From a slab's start to its first object.
    offset: usize,
    /// Heads the list of slabs with a free object.
    open: Option<NonNull<Slab>>,
    /// About how many bytes of objects the newest slab has.
    newest_len: usize,
    /// In address order.
    slabs: Blocks<A>,
}

impl<A: Allocator> Slabs<A> {
    pub fn new(object: Layout) -> Self {
        Self {
            stride: NonZeroUsize::new(object.pad_to_align().size()).unwrap_or(NonZeroUsize::MIN),
            align: object.align().max(ALIGN),
            offset: round_up(size_of::<Slab>(), object.align()),
            open: None,
            newest_len: 0,
            slabs: Blocks::new(),
        }
    }

    #[inline]
    pub fn allocate(&mut self) -> Option<NonNull<u8>> {
        let mut place = self.open.or_else(|| self.add_slab())?;
        // SAFETY: a listed slab is this pool's, and starts with its record.
        let slab = unsafe { place.as_mut() };
        let distance = self.offset + slab.take() * self.stride.get();
        if slab.summary == 0 {
            self.open = slab.next_open;
        }
        // SAFETY: only the objects within its capacity are ever free.
        Some(unsafe { place.cast::<u8>().add(distance) })
    }

    #[inline(never)]
    fn add_slab(&mut self) -> Option<NonNull<Slab>> {
        self.newest_len = next_len(self.newest_len);
        let capacity = (self.newest_len.saturating_sub(self.offset) / self.stride)
            .clamp(1, Slab::MAX_CAPACITY);
        let len = self.offset + capacity * self.stride.get();
        let place = self.slabs.add_in_order(len, self.align)?.cast();
        // SAFETY: the block is this pool's, and longer than a record.
        unsafe { place.write(Slab::empty(capacity)) };
        self.open = Some(place);
        self.open
    }

    /// The error says what is wrong with `object`.
    #[inline]
    pub fn free(&mut self, object: usize) -> Result<(), &'static str> {
        const FOREIGN: &str = "invalid pointer: not from this pool";
        let slabs = self.slabs.as_slice();
        let below = slabs.partition_point(|slab| slab.addr().get() <= object);
        let mut place = (slabs.get(below.wrapping_sub(1)).ok_or(FOREIGN)?).cast::<Slab>();
        // SAFETY: a listed slab is this pool's, and starts with its record.
        let slab = unsafe { place.as_mut() };
        let distance = (object - place.addr().get()).wrapping_sub(self.offset);
        let index = distance / self.stride;
        if index >= slab.capacity {
            return Err(FOREIGN);
        }
        if distance % self.stride != 0 {
            return Err("invalid pointer: not the start of an object");
        }
        if slab.summary == 0 {
            slab.next_open = self.open.replace(place);
        }
        slab.put(index)
            .then_some(())
            .ok_or("double free of an object")
    }

    pub fn reset(&mut self) {
        self.slabs.free_all_but(None);
        self.open = None;
    }
}
