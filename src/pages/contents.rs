//! Copying and sampling a block's contents, without making untouched pages resident.
//!
//! glibc resizes most large blocks with no copy, so programs rely on a buffer's unused pages costing
//! nothing however often it grows. Reading such a page makes nothing resident.

use std::ops::Range;
use std::ptr::NonNull;

use crate::policy::tuning::{DENSITY_SAMPLE_COUNT, MAX_DENSE_BLOCK_SIZE};
use crate::sys::{self, GOLDEN_RATIO, is_all_zeros, page_size, round_down};

/// # Safety
/// The caller owns `len` bytes at each address, and the two do not overlap.
#[inline(always)]
pub unsafe fn copy_contents(target: NonNull<u8>, source: NonNull<u8>, len: usize) {
    // SAFETY: by the caller's contract.
    unsafe {
        if len <= 2 * MAX_DENSE_BLOCK_SIZE {
            return target.copy_from_nonoverlapping(source, len);
        }
        copy_written_pages(target, source, len);
    }
}

/// Skips the pages of `target` that hold zeros and would get zeros.
///
/// # Safety
/// As for [`copy_contents`].
#[inline(never)]
unsafe fn copy_written_pages(target: NonNull<u8>, source: NonNull<u8>, len: usize) {
    // SAFETY: both closures are given offsets within `len`.
    let (copy, is_zeroed) = unsafe {
        (
            |part: Range<usize>| {
                (target.add(part.start))
                    .copy_from_nonoverlapping(source.add(part.start), part.len())
            },
            |block: NonNull<u8>, part: Range<usize>| {
                is_all_zeros(
                    NonNull::slice_from_raw_parts(block.add(part.start), part.len()).as_ref(),
                )
            },
        )
    };
    let (base, mut start, mut copied_end) = (target.addr().get(), 0, 0);
    while start < len {
        let end = len.min(round_down(base + start, page_size()) + page_size() - base);
        if is_zeroed(source, start..end) && is_zeroed(target, start..end) {
            copy(copied_end..start);
            copied_end = end;
        }
        start = end;
    }
    copy(copied_end..len);
}

/// Whether every sampled page of a block holds something other than zeros.
///
/// The samples avoid the block's ends, where a stack has its guard page, and follow the golden ratio
/// so that no stride of a table matches them.
///
/// # Safety
/// The caller owns the block, and can read every address that `is_readable` accepts.
pub unsafe fn is_densely_written(block: Range<usize>, is_readable: fn(usize) -> bool) -> bool {
    let Some(span) = block.len().checked_sub(page_size()) else {
        return true;
    };
    (1..=DENSITY_SAMPLE_COUNT).all(|sample| {
        let fraction = u128::from(sample.wrapping_mul(GOLDEN_RATIO));
        let start = block.start + ((span as u128 * fraction) >> u64::BITS) as usize;
        let start = round_down(start, page_size()).max(block.start);
        // SAFETY: the bytes are within the block, and by the caller's contract can be read.
        let get_page =
            || unsafe { std::slice::from_raw_parts(sys::at(start).as_ptr(), page_size()) };
        is_readable(start) && !is_all_zeros(get_page())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_byte_anywhere_is_copied_or_overwritten() {
        let len = 2 * MAX_DENSE_BLOCK_SIZE + page_size() + 11;
        for offset in (0..len).step_by(61).chain([len - 1]) {
            for is_in_source in [true, false] {
                let (mut source, mut target) = (vec![0u8; len], vec![0u8; len + 2]);
                (target[0], target[len + 1]) = (7, 7);
                match is_in_source {
                    true => source[offset] = 1,
                    false => target[offset + 1] = 1,
                }
                let [to, from] = [&mut target[1..], &mut source].map(|it| NonNull::from(it).cast());
                // SAFETY: both have `len` bytes.
                unsafe { copy_contents(to, from, len) };
                assert!(
                    target == [&[7], &source[..], &[7]].concat(),
                    "byte {offset}"
                );
            }
        }
    }
}
