//! What the toolbox needs of the allocator under it.

use std::alloc::Layout;
use std::convert::Infallible;
use std::ptr::NonNull;

use crate::api::{Allocator, Kerf};

/// An allocator that pools and counted blocks can be made of.
///
/// # Safety
/// If `has_blocks_elsewhere`, a wild read is caught and reported by the allocator.
pub unsafe trait Host: Allocator {
    type Objects: Objects;

    /// A store for a new pool, if the allocator wants to keep the pool's objects itself.
    fn objects() -> Option<Self::Objects> {
        None
    }

    /// Whether some of its blocks lie outside the heap.
    fn has_blocks_elsewhere() -> bool {
        false
    }
}

/// The objects of one pool, which are freed when this is dropped.
pub trait Objects {
    fn allocate(&mut self, layout: Layout) -> Option<NonNull<u8>>;

    /// The error says what is wrong with the address.
    fn free(&mut self, object: usize) -> Result<(), &'static str>;

    fn reset(&mut self);
}

// SAFETY: it has no blocks elsewhere.
unsafe impl Host for Kerf {
    type Objects = Infallible;
}

impl Objects for Infallible {
    fn allocate(&mut self, _: Layout) -> Option<NonNull<u8>> {
        match *self {}
    }

    fn free(&mut self, _: usize) -> Result<(), &'static str> {
        match *self {}
    }

    fn reset(&mut self) {}
}
