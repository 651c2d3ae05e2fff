//! Allocation functions that other allocators export and glibc lacks.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::api::{Allocator, c, jemalloc};
use crate::exports::replaced;
use crate::size::{MAX_REQUEST, WORD, chunk_size};
use crate::sys::errno;
use crate::toolbox::pool::Host;

/// # Safety
/// The block is null or in use.
pub unsafe extern "C" fn sallocx<A: Host>(block: *mut c_void) -> usize {
    // SAFETY: by the caller's contract.
    let usable_size = unsafe { c::usable_size::<A>(block) };
    // The checker reports the requested size, which must not be rounded down.
    if A::has_blocks_elsewhere() {
        return usable_size;
    }
    jemalloc::round_usable_size(usable_size)
}

/// tcmalloc's virtual method `MallocExtension::GetAllocatedSize`.
///
/// # Safety
/// The block is null or in use.
pub unsafe extern "C" fn get_allocated_size<A: Allocator>(
    _this: *const c_void,
    block: *mut c_void,
) -> usize {
    // SAFETY: by the caller's contract.
    unsafe { c::usable_size::<A>(block) }
}

/// The minimum usable size of `malloc(size)` at any mmap threshold, or 0 if `size` is too large.
pub extern "C" fn malloc_good_size(size: usize) -> usize {
    if size > MAX_REQUEST {
        return 0;
    }
    chunk_size(size) - WORD
}

/// FreeBSD's `realloc` that frees the block on failure.
///
/// # Safety
/// As for `realloc`.
pub unsafe extern "C" fn reallocf<A: Allocator>(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: by the caller's contract. With a nonzero size, null means that the block is unchanged.
    unsafe {
        let resized = replaced::realloc::<A>(block, size);
        if resized.is_null() && size != 0 {
            replaced::free::<A>(block.cast(), None);
        }
        resized
    }
}

/// NetBSD's `reallocarray` that updates `*block`, returns an error code and preserves `errno`.
///
/// # Safety
/// `block` is null, or points to a pointer that `realloc` accepts.
pub unsafe extern "C" fn reallocarr<A: Allocator>(
    block: Option<&mut *mut c_void>,
    count: usize,
    element_size: usize,
) -> c_int {
    let Some(block) = block else {
        return libc::EINVAL;
    };
    let Some(size) = count.checked_mul(element_size) else {
        return libc::EOVERFLOW;
    };
    if size == 0 {
        // SAFETY: by the caller's contract.
        unsafe { replaced::free::<A>(block.cast(), None) };
        *block = ptr::null_mut();
        return 0;
    }
    // SAFETY: by the caller's contract.
    let resized = errno::preserve(|| unsafe { replaced::realloc::<A>(*block, size) });
    if resized.is_null() {
        return libc::ENOMEM;
    }
    *block = resized;
    0
}

/// `_aligned_malloc`, which takes `(alignment, size)` in mimalloc 2.0 and `(size, alignment)` in
/// later versions. The block satisfies both orders.
pub extern "C" fn aligned_malloc<A: Allocator>(first: usize, second: usize) -> *mut c_void {
    let alignments = [first, second]
        .into_iter()
        .filter(|value| value.is_power_of_two());
    c::or_null(match alignments.max() {
        Some(align) => A::allocate_aligned(first.max(second), align),
        None => errno::fail(libc::EINVAL),
    })
}
