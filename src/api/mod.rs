//! The process's heap, as C and Rust programs use it.

mod background;
pub mod c;
pub mod control;
pub mod forward;
pub mod jemalloc;
pub mod mcheck;
mod process;
pub mod report;
mod rust;
pub mod tool;
pub mod walk;

use std::ptr::NonNull;

use crate::heap::{self, Caller, HEAP, Stats};
pub use crate::policy::Site;
use crate::size::{ALIGN, Block};
use process::Process;
pub use process::{set_first_word, start};

/// What the C functions are made of. A method that fails sets `errno`.
pub trait Allocator {
    fn allocate(size: usize) -> Option<NonNull<u8>>;

    /// The same, with a hint of who is asking.
    #[inline(always)]
    fn allocate_for(size: usize, _site: Site) -> Option<NonNull<u8>> {
        Self::allocate(size)
    }

    /// A block if one can be had without a call, and with `errno` left alone. Lets a caller that
    /// has more to do after a failure keep its fast path free of a frame.
    #[inline(always)]
    fn allocate_at_once(_size: usize, _align: usize, _site: Site) -> Option<NonNull<u8>> {
        None
    }

    fn allocate_zeroed(size: usize) -> Option<NonNull<u8>>;

    /// `align` is a power of two.
    fn allocate_aligned(size: usize, align: usize) -> Option<NonNull<u8>>;

    /// `align` is a power of two. All usable bytes are zero.
    fn allocate_aligned_zeroed(size: usize, align: usize) -> Option<NonNull<u8>> {
        let block = Self::allocate_aligned(size, align)?;
        // SAFETY: the block is new, and only its usable bytes are written.
        unsafe { block.write_bytes(0, Self::usable_size(block)) };
        Some(block)
    }

    /// On failure the block is unchanged.
    ///
    /// # Safety
    /// The block is the caller's. On success only the result is.
    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Option<NonNull<u8>>;

    /// `align` is a power of two. On failure the block is unchanged.
    ///
    /// # Safety
    /// As for `reallocate`.
    unsafe fn reallocate_aligned(
        block: NonNull<u8>,
        size: usize,
        align: usize,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the caller's contract is passed on.
        unsafe { move_to_aligned::<Self>(block, size, align) }
    }

    /// # Safety
    /// The block is null, or the caller's and finished with.
    unsafe fn free(block: *mut u8);

    /// # Safety
    /// As for `free`.
    #[inline(always)]
    unsafe fn free_sized(block: *mut u8, _size: usize) {
        // SAFETY: by the caller's contract.
        unsafe { Self::free(block) }
    }

    /// # Safety
    /// The block is in use.
    unsafe fn usable_size(block: NonNull<u8>) -> usize;

    /// Moves a block if that helps to release memory. A tool checks it and leaves it where it is.
    ///
    /// # Safety
    /// The block is the caller's. Afterwards only the result is.
    unsafe fn relocate(block: NonNull<u8>) -> NonNull<u8> {
        // SAFETY: by the caller's contract.
        unsafe { Self::usable_size(block) };
        block
    }
}

/// # Safety
/// As for [`Allocator::reallocate`].
unsafe fn move_to_aligned<A: Allocator + ?Sized>(
    block: NonNull<u8>,
    size: usize,
    align: usize,
) -> Option<NonNull<u8>> {
    let new_block = A::allocate_aligned(size, align)?;
    // SAFETY: both blocks are the caller's, and only bytes that are usable in both are copied.
    unsafe {
        let len = A::usable_size(block).min(A::usable_size(new_block));
        crate::pages::copy_contents(new_block, block, len);
        A::free(block.as_ptr());
    }
    Some(new_block)
}

/// The kerf allocator. It stops the program on any pointer that is not a block in use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kerf;

impl Allocator for Kerf {
    #[inline(always)]
    fn allocate(size: usize) -> Option<NonNull<u8>> {
        Self::allocate_for(size, Site::ANY)
    }

    #[inline(always)]
    fn allocate_for(size: usize, site: Site) -> Option<NonNull<u8>> {
        heap::allocate(Process, size, site).map(Block::pointer)
    }

    #[inline(always)]
    fn allocate_at_once(size: usize, align: usize, site: Site) -> Option<NonNull<u8>> {
        let block = match align {
            ..=ALIGN => heap::allocate_from_cache(Process, size, site),
            _ => heap::allocate_aligned_from_cache(Process, size, align),
        };
        block.map(Block::pointer)
    }

    #[inline(always)]
    fn allocate_zeroed(size: usize) -> Option<NonNull<u8>> {
        heap::allocate_zeroed(Process, size).map(Block::pointer)
    }

    #[inline(always)]
    fn allocate_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
        heap::allocate_aligned(Process, size, align).map(Block::pointer)
    }

    #[inline(always)]
    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Option<NonNull<u8>> {
        // SAFETY: by the caller's contract.
        unsafe { heap::reallocate(Process, block.addr().get(), size) }.map(Block::pointer)
    }

    fn allocate_aligned_zeroed(size: usize, align: usize) -> Option<NonNull<u8>> {
        heap::allocate_aligned_zeroed(Process, size, align).map(Block::pointer)
    }

    unsafe fn reallocate_aligned(
        block: NonNull<u8>,
        size: usize,
        align: usize,
    ) -> Option<NonNull<u8>> {
        // SAFETY: by the caller's contract.
        unsafe { heap::reallocate_aligned(Process, block.addr().get(), size, align) }
            .map(Block::pointer)
    }

    #[inline(always)]
    unsafe fn free(block: *mut u8) {
        // SAFETY: by the caller's contract.
        unsafe { heap::free(Process, block.addr()) }
    }

    #[inline(always)]
    unsafe fn usable_size(block: NonNull<u8>) -> usize {
        heap::get_usable_size(Process, block.addr().get())
    }

    unsafe fn relocate(block: NonNull<u8>) -> NonNull<u8> {
        // SAFETY: by the caller's contract.
        unsafe { heap::relocate(Process, block.addr().get()) }.pointer()
    }
}

/// How much memory the heap has, and what for.
pub fn stats() -> Stats {
    HEAP.get_stats(Some(Process.thread()))
}
