//! kerf as Rust's global allocator.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;

use super::c::or_null;
use super::forward::KerfOrTool;
use super::{Allocator, Kerf};
use crate::size::ALIGN;

// SAFETY: blocks have the size and alignment asked for, and nothing here unwinds.
unsafe impl GlobalAlloc for Kerf {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        or_null(match layout.align() {
            ..=ALIGN => KerfOrTool::allocate(layout.size()),
            align => KerfOrTool::allocate_aligned(layout.size(), align),
        })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        or_null(match layout.align() {
            ..=ALIGN => KerfOrTool::allocate_zeroed(layout.size()),
            align => KerfOrTool::allocate_aligned_zeroed(layout.size(), align),
        })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: by the caller's contract.
        unsafe { KerfOrTool::free(block) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: by the caller's contract `block` is theirs, and has `layout`.
        or_null(unsafe {
            match layout.align() {
                ..=ALIGN => KerfOrTool::reallocate(NonNull::new_unchecked(block), size),
                align => KerfOrTool::reallocate_aligned(NonNull::new_unchecked(block), size, align),
            }
        })
    }
}
