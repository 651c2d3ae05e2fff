//! All that a tool can ask of the process's heap.

use std::ops::Range;
use std::ptr::NonNull;

use super::process::Process;
use crate::arena::{Call, Live};
use crate::heap::{Caller, HEAP};
use crate::size::SizeClass;

pub use super::{Allocator, Site};
pub use crate::arena::{Area, Entry, State, Tier};
pub use crate::heap::{Frozen, PlainHeap};
pub use crate::segment::Index;
pub use crate::size::{ALIGN, HUGE_PAGE, MIN_CHUNK, WORD};

/// Calls to the kernel and the C library that may be made inside `malloc`.
pub mod sys {
    pub use crate::sys::{
        Environment, Line, advise, allow_huge_pages, allow_uncounted_threads, at, clib, elf, errno,
        fatal, futex, is_one_mapping, map, map_aligned, map_at, page_size, prefetch, purge, remap,
        round_down, round_up, stack_pointer, syscall, tls::thread_pointer, unmap, unprotect,
    };
}

/// Shuts other threads out of the heap, so that it can be walked. This is the only call that a
/// thread which the C library does not know of may make, after [`sys::allow_uncounted_threads`].
///
/// # Safety
/// The thread has not frozen the heap already, and does not use it while it holds an [`Area`].
#[must_use]
pub unsafe fn freeze() -> Frozen {
    HEAP.freeze()
}

/// The mappings that hold the heap's own records.
pub fn metadata_regions() -> impl Iterator<Item = Range<usize>> {
    HEAP.arenas.pages.metadata.regions()
}

/// The bytes set aside for a block in use, overhead included.
///
/// # Safety
/// The block is the caller's.
pub unsafe fn room(block: NonNull<u8>) -> usize {
    (HEAP.arenas.get_live(block.addr().get(), Call::UsableSize)).block_size()
}

/// A block's usable size, unless freeing it would stop the program.
///
/// # Safety
/// If it is a block, it is the caller's.
#[inline(always)]
pub unsafe fn usable_size_if_intact(block: usize) -> Option<usize> {
    HEAP.arenas.find_live(block).map(Live::usable_size)
}

/// Whether a block is a boundary-tag chunk.
pub fn is_chunk(block: NonNull<u8>) -> bool {
    HEAP.arenas.pages.map.get_entry(block.addr().get()).0 == SizeClass::CHUNKS
}

/// An allocator to use instead of [`Kerf`](crate::Kerf), on the same pages, with the tool's own
/// choice of free chunks.
///
/// # Safety
/// If it is ever used, nothing else in the process allocates from kerf, before or after.
pub const unsafe fn plain_heap<I: Index + 'static>(index: I) -> PlainHeap<I> {
    // SAFETY: by the caller's contract.
    unsafe { PlainHeap::new(&HEAP, || Process.attached(), index) }
}

/// Returns the blocks in the calling thread's cache to their arenas.
pub fn flush_cache() {
    HEAP.flush(Process.thread());
}

/// Makes all threads share an arena, unless the user has set their number.
pub fn prefer_one_arena() {
    if HEAP.options().arena_max.get() == 0 {
        HEAP.options().arena_max.set(1);
    }
}

/// Whether the user has asked for totals at exit.
pub fn wants_stats_at_exit() -> bool {
    HEAP.options().stats_at_exit.is_on()
}
