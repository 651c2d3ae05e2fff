//! A heap as threads call it: the fast paths, the choice of a tier, and whole-heap operations.

mod allocate;
mod decay;
mod fork;
mod free;
mod plain;
mod published;
mod reallocate;
mod relocate;
mod stats;

pub use allocate::{
    allocate, allocate_aligned, allocate_aligned_from_cache, allocate_aligned_zeroed,
    allocate_from_cache, allocate_zeroed,
};
pub use fork::Frozen;
pub use free::{free, get_usable_size};
pub use plain::PlainHeap;
pub use reallocate::{reallocate, reallocate_aligned};
pub use relocate::relocate;
pub use stats::{ArenaStats, Stats};

use crate::arena::Arenas;
use crate::cache::{Thread, Threads};
use crate::options::Options;
use decay::Decay;
use fork::ForkState;

/// All zeros to begin with, so it works before any constructor and takes no space in the file.
#[repr(C)]
pub struct Heap {
    pub arenas: Arenas,
    pub threads: Threads,
    decay: Decay,
    fork: ForkState,
}

/// The process's heap.
// SAFETY: zeros are an empty heap.
pub static HEAP: Heap = unsafe { std::mem::zeroed() };

impl Heap {
    #[inline(always)]
    pub fn options(&self) -> &Options {
        &self.arenas.pages.options
    }
}

/// Who is calling. For the process's heap this has no size, and the thread comes from TLS.
pub trait Caller: Copy {
    fn heap(self) -> &'static Heap;

    /// The calling thread's record, or a placeholder.
    fn thread(self) -> &'static Thread;

    /// The same, after trying to give a new thread a record.
    fn attached(self) -> &'static Thread;

    /// Called at the end of an allocation that has left the fast path, with no lock held.
    #[inline(always)]
    fn after_slow_allocation(self) {}
}
