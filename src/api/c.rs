//! The malloc family over any [`Allocator`], with the C library's edge cases.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use super::{Allocator, Site};
use crate::size::{ALIGN, WORD};
use crate::sys::{clib, errno, page_size, return_address};

#[inline(always)]
pub fn or_null<T, U>(block: Option<NonNull<T>>) -> *mut U {
    block.map_or(ptr::null_mut(), |block| block.as_ptr().cast())
}

#[inline(always)]
pub fn malloc<A: Allocator>(size: usize) -> *mut c_void {
    or_null(A::allocate_for(size, Site::of(return_address())))
}

#[inline(always)]
pub fn calloc<A: Allocator>(count: usize, size: usize) -> *mut c_void {
    or_null(A::allocate_zeroed(count.saturating_mul(size)))
}

/// # Safety
/// The block is null or the caller's.
#[inline(always)]
pub unsafe fn realloc<A: Allocator>(block: *mut c_void, size: usize) -> *mut c_void {
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn to_nothing<A: Allocator>(block: NonNull<u8>) -> *mut c_void {
        // SAFETY: by the caller's contract.
        unsafe { A::free(block.as_ptr()) };
        ptr::null_mut()
    }
    // SAFETY: by the caller's contract.
    unsafe {
        match NonNull::new(block.cast()) {
            None => malloc::<A>(size),
            Some(block) if size == 0 && clib::REALLOC_TO_ZERO_FREES => to_nothing::<A>(block),
            Some(block) => or_null(A::reallocate(block, size)),
        }
    }
}

/// # Safety
/// The block is null or in use.
#[inline(always)]
pub unsafe fn usable_size<A: Allocator>(block: *mut c_void) -> usize {
    // SAFETY: by the caller's contract.
    NonNull::new(block.cast()).map_or(0, |block| unsafe { A::usable_size(block) })
}

#[inline(always)]
pub fn memalign<A: Allocator>(align: usize, size: usize) -> *mut c_void {
    let align = if align.is_power_of_two() {
        Some(align)
    } else {
        align.max(ALIGN).checked_next_power_of_two()
    };
    or_null(align.map_or_else(
        || errno::fail(libc::EINVAL),
        |align| A::allocate_aligned(size, align),
    ))
}

#[inline(always)]
pub fn aligned_alloc<A: Allocator>(align: usize, size: usize) -> *mut c_void {
    if !align.is_power_of_two() && clib::glibc_version() >= 38 {
        return or_null(errno::fail::<NonNull<u8>>(libc::EINVAL));
    }
    memalign::<A>(align, size)
}

/// # Safety
/// `result` is a place for a pointer.
#[inline(always)]
pub unsafe fn posix_memalign<A: Allocator>(
    result: *mut *mut c_void,
    align: usize,
    size: usize,
) -> c_int {
    if !align.is_power_of_two() || align < WORD {
        return libc::EINVAL;
    }
    let Some(block) = A::allocate_aligned(size, align) else {
        return libc::ENOMEM;
    };
    // SAFETY: by the caller's contract.
    unsafe { result.write(block.as_ptr().cast()) };
    0
}

pub fn valloc<A: Allocator>(size: usize) -> *mut c_void {
    or_null(A::allocate_aligned(size, page_size()))
}

pub fn pvalloc<A: Allocator>(size: usize) -> *mut c_void {
    valloc::<A>(size.saturating_add(page_size() - 1) & !(page_size() - 1))
}
