//! The blocks that a pool owns, listed apart from them so that no overflow can reach a link.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::slice;

use crate::api::Allocator;

/// A growing array of blocks from `A`, which it frees when it is cleared or dropped.
pub struct Blocks<A: Allocator> {
    items: NonNull<NonNull<u8>>,
    len: usize,
    capacity: usize,
    allocator: PhantomData<A>,
}

impl<A: Allocator> Blocks<A> {
    const FIRST_CAPACITY: usize = 8;

    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self {
            items: NonNull::dangling(),
            len: 0,
            capacity: 0,
            allocator: PhantomData,
        }
    }

    #[inline]
    pub fn as_slice(&self) -> &[NonNull<u8>] {
        // SAFETY: the first `len` items have been written.
        unsafe { slice::from_raw_parts(self.items.as_ptr(), self.len) }
    }

    /// Allocates a block and lists it last.
    pub fn add(&mut self, size: usize, align: usize) -> Option<NonNull<u8>> {
        if self.len == self.capacity {
            self.grow()?;
        }
        let block = A::allocate_aligned(size, align)?;
        // SAFETY: there is room for one more.
        unsafe { self.items.add(self.len).write(block) };
        self.len += 1;
        Some(block)
    }

    /// The same, for a list that is kept in address order.
    pub fn add_in_order(&mut self, size: usize, align: usize) -> Option<NonNull<u8>> {
        let block = self.add(size, align)?;
        let earlier = self.as_slice().split_last()?.1;
        let index = earlier.partition_point(|&other| other < block);
        // SAFETY: `index` is less than `len`, and the items move up over the last.
        unsafe {
            let place = self.items.add(index);
            place.copy_to(place.add(1), self.len - 1 - index);
            place.write(block);
        }
        Some(block)
    }

    fn grow(&mut self) -> Option<()> {
        let capacity = Self::FIRST_CAPACITY.max(2 * self.capacity);
        let bytes = capacity * size_of::<NonNull<u8>>();
        let items = match self.capacity {
            0 => A::allocate(bytes),
            // SAFETY: the array is this value's block.
            _ => unsafe { A::reallocate(self.items.cast(), bytes) },
        }?;
        (self.items, self.capacity) = (items.cast(), capacity);
        Some(())
    }

    /// Frees the block at `index`, if there is one, and moves the last into its place.
    pub fn free(&mut self, index: usize) {
        let Some(&block) = self.as_slice().get(index) else {
            return;
        };
        self.len -= 1;
        // SAFETY: both places were in use. A stale address would hide a leak of its next block.
        unsafe {
            let last = self.items.add(self.len);
            last.copy_to(self.items.add(index), 1);
            last.write_bytes(0, 1);
            A::free(block.as_ptr());
        }
    }

    /// Frees every block but `kept`.
    pub fn free_all_but(&mut self, kept: Option<NonNull<u8>>) {
        for index in (0..self.len).rev() {
            if self.as_slice().get(index).copied() != kept {
                self.free(index);
            }
        }
    }
}

impl<A: Allocator> Drop for Blocks<A> {
    fn drop(&mut self) {
        self.free_all_but(None);
        if self.capacity != 0 {
            // SAFETY: the array is this value's block.
            unsafe { A::free(self.items.as_ptr().cast()) };
        }
    }
}
