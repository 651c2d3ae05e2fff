//! Freezing the heap, to fork it or to walk it.
//!
//! The C library takes locks of its own after the last fork handler, and their holders allocate. So
//! no allocation waits for a fork for longer than `FORK_TIMEOUT`: it maps its block instead, and a
//! free goes on its arena's deferred list. A fork therefore leaves mapped blocks unfrozen.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::Heap;
use crate::arena::{Area, Entry};
use crate::cache::Thread;
use crate::sys::{self, Freeze};

/// Written by the thread that has frozen the registry.
pub struct ForkState {
    forking_thread: AtomicUsize,
    /// Whether it froze the heap for this fork. A tool may have done so already.
    has_frozen: AtomicBool,
}

/// While this lives, other threads can use only their caches. The thread that has it may allocate.
pub struct Frozen {
    heap: &'static Heap,
    /// Each is false within another freeze, as when a fork handler walks the heap.
    thaws_arenas: bool,
    thaws_mapped: bool,
}

impl Heap {
    /// In the lock order. No arena is added while the list is frozen.
    fn for_each_lock(&'static self, apply: impl Fn(&dyn Freeze)) {
        apply(&self.threads.registry);
        apply(&self.arenas.list);
        self.arenas.iter().for_each(|arena| apply(&arena.state));
    }

    /// Returns whether it was not frozen by this thread already.
    fn freeze_arenas(&'static self) -> bool {
        let is_new = !self.threads.registry.is_frozen();
        if is_new {
            self.for_each_lock(|lock| lock.freeze());
        }
        is_new
    }

    #[must_use]
    pub fn freeze(&'static self) -> Frozen {
        let (thaws_arenas, mapped_lock) = (self.freeze_arenas(), self.arenas.mapped.get_lock());
        let thaws_mapped = !mapped_lock.is_frozen();
        if thaws_mapped {
            mapped_lock.freeze();
        }
        Frozen {
            heap: self,
            thaws_arenas,
            thaws_mapped,
        }
    }

    pub fn prefork(&'static self) {
        self.fork.has_frozen.store(self.freeze_arenas(), Relaxed);
        self.fork.forking_thread.store(sys::this_thread(), Relaxed);
    }

    /// Undoes this thread's [`Self::prefork`], and returns whether there was one.
    pub fn postfork(&'static self) -> bool {
        let was_prepared = self.fork.forking_thread.load(Relaxed) == sys::this_thread();
        if was_prepared {
            self.fork.forking_thread.store(0, Relaxed);
            if self.fork.has_frozen.load(Relaxed) {
                self.for_each_lock(|lock| lock.thaw());
            }
        }
        was_prepared
    }

    /// Makes the heap a forked child's own, before [`Self::postfork`].
    ///
    /// # Safety
    /// The process has only this thread, and the record is its own.
    pub unsafe fn inherit(&'static self, thread: &'static Thread) {
        self.decay.reset_after_fork();
        self.arenas.has_background_thread.store(false, Relaxed);
        // SAFETY: by the caller's contract.
        unsafe {
            self.arenas.mapped.reset_after_fork();
            self.threads.keep_only(thread, self.arenas.mark_inherited());
        }
    }

    /// Checks every invariant of a heap that no other thread is using.
    #[cfg(any(test, fuzzing))]
    pub fn audit(&'static self) {
        let frozen = self.freeze();
        for arena in self.arenas.iter() {
            let areas = Vec::from_iter(
                frozen
                    .list_areas()
                    .filter(|area| area.arena == Some(arena.number())),
            );
            let state = arena.state.lock();
            state.segments.audit(&Vec::from_iter(
                areas
                    .iter()
                    .flat_map(Area::list_chunks)
                    .map(|(chunk, _)| chunk),
            ));
            state
                .slabs
                .audit(&Vec::from_iter(areas.iter().filter_map(Area::get_slab)));
        }
        self.threads.audit();
    }
}

impl Frozen {
    /// Every area, in address order.
    pub fn list_areas(&self) -> impl Iterator<Item = Area<'_>> {
        // SAFETY: the heap stays frozen for as long as `self` is borrowed.
        unsafe { self.heap.arenas.list_areas() }
    }

    pub fn spans<'a>(&'a self, visit: impl FnMut(Area<'a>)) {
        self.list_areas().for_each(visit);
    }

    /// Visits every block in address order. `visit` must not allocate or free.
    pub fn walk(&self, mut visit: impl FnMut(Entry)) {
        self.spans(|area| area.walk(&mut visit));
    }

    /// Visits all the address space that the heap has: its areas, joined where they touch, and then
    /// the mappings of its metadata.
    pub fn regions(&self, mut visit: impl FnMut(Range<usize>)) {
        let mut areas = self
            .list_areas()
            .map(|area| area.address..area.address + area.len)
            .peekable();
        while let Some(mut region) = areas.next() {
            while let Some(next) = areas.next_if(|next| next.start == region.end) {
                region.end = next.end;
            }
            visit(region);
        }
        self.heap.arenas.pages.metadata.regions().for_each(visit);
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if self.thaws_mapped {
            self.heap.arenas.mapped.get_lock().thaw();
        }
        if self.thaws_arenas {
            self.heap.for_each_lock(|lock| lock.thaw());
        }
    }
}
