//! A pool under the checker: each object is a block, with its own red zones, stack and quarantine.

use std::alloc::Layout;
use std::ptr::NonNull;

use kerf::tool::{Allocator, Blocks, Objects};
use rustc_hash::FxHashMap;

use crate::sys::errno;

pub struct Watched<A: Allocator> {
    objects: Blocks<A>,
    /// Each object's index, by address. This is in the tools' memory, which no scan reads.
    indexes: FxHashMap<usize, usize>,
}

impl<A: Allocator> Watched<A> {
    pub fn new() -> Self {
        Self {
            objects: Blocks::new(),
            indexes: FxHashMap::default(),
        }
    }
}

impl<A: Allocator> Objects for Watched<A> {
    fn allocate(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        if self.indexes.try_reserve(1).is_err() {
            return errno::fail(libc::ENOMEM);
        }
        let object = self.objects.add(layout.size(), layout.align())?;
        (self.indexes).insert(object.addr().get(), self.indexes.len());
        Some(object)
    }

    fn free(&mut self, object: usize) -> Result<(), &'static str> {
        let fault = "double free, or invalid pointer: not an object that this pool has in use";
        let index = self.indexes.remove(&object).ok_or(fault)?;
        self.objects.free(index);
        let moved = self.objects.as_slice().get(index);
        if let Some(place) = moved.and_then(|moved| self.indexes.get_mut(&moved.addr().get())) {
            *place = index;
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.objects.free_all_but(None);
        self.indexes = FxHashMap::default();
    }
}
