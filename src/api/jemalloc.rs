//! jemalloc's `mallocx` family over any [`Allocator`]. Of the flags, alignment and zeroing apply,
//! and the choice of arena and cache is ignored.
//!
//! `nallocx` must predict `sallocx`, although the usable size of a large request depends on whether
//! it is mapped, and so on the dynamic mmap threshold. Such a request is therefore rounded up until
//! a heap block and a mapped block differ by at most one word, which `sallocx` does not report.

use std::ffi::c_int;
use std::ptr::NonNull;

use super::Allocator;
use crate::size::{ALIGN, MAX_REQUEST, MIN_CHUNK, WORD, chunk_size};
use crate::sys::{self, errno, page_size, round_down, round_up};

const LOG2_ALIGN_MASK: c_int = 0x3f;
const ZERO_FLAG: c_int = 0x40;

/// The initial mmap threshold. By default the threshold only rises.
const MIN_MAPPED_SIZE: usize = 128 << 10;
/// Longer ranges are zeroed by a purge, which leaves them non-resident.
const MIN_PURGED_SIZE: usize = 64 << 10;

fn get_alignment(flags: c_int) -> usize {
    ALIGN.max(1 << (flags & LOG2_ALIGN_MASK))
}

/// `size` and `align` are at most `MAX_REQUEST`.
fn may_be_mapped(size: usize, align: usize) -> bool {
    // glibc compares the threshold with a chunk that is padded for alignment.
    let padding = if align > ALIGN { align + MIN_CHUNK } else { 0 };
    chunk_size(size) + padding >= MIN_MAPPED_SIZE
}

/// The size that `sallocx` reports for `mallocx(size, flags)`, or 0 if the request is too large.
pub extern "C" fn nallocx(size: usize, flags: c_int) -> usize {
    let align = get_alignment(flags);
    if size.max(align) > MAX_REQUEST {
        return 0;
    }
    if !may_be_mapped(size, align) {
        return chunk_size(size) - WORD;
    }
    let page_offset = align.min(page_size());
    round_up(page_offset + chunk_size(size), page_size()) - page_offset - WORD
}

/// The size that `sallocx` reports. Only a mapped block's usable size is a multiple of `ALIGN`.
pub fn round_usable_size(usable_size: usize) -> usize {
    round_down(usable_size + WORD, ALIGN).saturating_sub(WORD)
}

pub extern "C" fn mallocx<A: Allocator>(size: usize, flags: c_int) -> Option<NonNull<u8>> {
    let size = nallocx(size, flags).max(size);
    let block = match (get_alignment(flags), flags & ZERO_FLAG != 0) {
        (ALIGN, true) => return A::allocate_zeroed(size),
        (align, true) => return A::allocate_aligned_zeroed(size, align),
        (ALIGN, false) => A::allocate(size)?,
        (align, false) => A::allocate_aligned(size, align)?,
    };
    // SAFETY: the block is new.
    unsafe { clear_unreported_word::<A>(block) };
    Some(block)
}

/// # Safety
/// The block is the caller's. On success only the result is.
pub unsafe extern "C" fn rallocx<A: Allocator>(
    block: NonNull<u8>,
    size: usize,
    flags: c_int,
) -> Option<NonNull<u8>> {
    let (size, align) = (nallocx(size, flags).max(size), get_alignment(flags));
    if size > MAX_REQUEST {
        return errno::fail(libc::ENOMEM);
    }
    // SAFETY: by the caller's contract. Only usable bytes of the result are written.
    unsafe {
        let old_size = A::usable_size(block);
        // A mapped block stays mapped when it shrinks, and would be larger than `nallocx` predicts.
        let leaves_mapping =
            size < old_size && may_be_mapped(old_size, ALIGN) && !may_be_mapped(size, align);
        let resized = if leaves_mapping && let Some(new_block) = mallocx::<A>(size, flags) {
            new_block.copy_from_nonoverlapping(block, size);
            A::free(block.as_ptr());
            new_block
        } else if align == ALIGN {
            A::reallocate(block, size)?
        } else {
            A::reallocate_aligned(block, size, align)?
        };
        if flags & ZERO_FLAG != 0 && size > old_size {
            zero_range(resized.add(old_size), A::usable_size(resized) - old_size);
        } else {
            clear_unreported_word::<A>(resized);
        }
        Some(resized)
    }
}

/// Also `sdallocx`, whose size may be anything from the requested size to the usable size.
///
/// # Safety
/// As for `free`.
pub unsafe extern "C" fn dallocx<A: Allocator>(block: *mut u8) {
    // SAFETY: by the caller's contract.
    unsafe { A::free(block) }
}

/// `rallocx` preserves every usable byte, for callers of `malloc_usable_size`, but callers of
/// `sallocx` expect zeros from the size that it reported. So the word between the two starts as 0.
///
/// # Safety
/// The block is the caller's, and its requested size came from `nallocx`.
unsafe fn clear_unreported_word<A: Allocator>(block: NonNull<u8>) {
    // SAFETY: the word is usable and aligned.
    unsafe {
        let usable_size = A::usable_size(block);
        let reported_size = round_usable_size(usable_size);
        let word = block.add(reported_size).cast::<usize>();
        // A read leaves an untouched page non-resident. Volatile, so that it is not optimized out.
        if reported_size < usable_size && word.read_volatile() != 0 {
            word.write(0);
        }
    }
}

/// # Safety
/// The range is part of a block that is the caller's.
unsafe fn zero_range(start: NonNull<u8>, len: usize) {
    let address = start.addr().get();
    let pages_start = round_up(address, page_size());
    let pages_len = round_down(address + len, page_size()).saturating_sub(pages_start);
    // SAFETY: the purged pages, and the bytes before and after them, are within the range.
    unsafe {
        if pages_len < MIN_PURGED_SIZE || !sys::purge(pages_start, pages_len) {
            return start.write_bytes(0, len);
        }
        let head_len = pages_start - address;
        start.write_bytes(0, head_len);
        (start.add(head_len + pages_len)).write_bytes(0, len - head_len - pages_len);
    }
}
