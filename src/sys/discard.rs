//! Releasing pages that have belonged to a block.
//!
//! These call the C library's functions, which MPI and UCX hook to invalidate pinned buffers. A hook
//! may allocate, so the caller holds no heap lock. It may also take a lock under which its library
//! calls `malloc`, so a small allocation never comes here.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as to_pointer;

use super::errno;
use super::memory::purging_works;

/// Calls `function`, which performs the system call `number` and returns -1 on failure.
#[inline]
#[cfg_attr(not(any(test, fuzzing)), expect(unused_variables))]
fn call_hookable(
    number: libc::c_long,
    arguments: [usize; 4],
    function: impl FnOnce() -> isize,
) -> Option<usize> {
    #[cfg(any(test, fuzzing))]
    if let Some(result) = super::simulated::call_c_library(number, arguments) {
        return result.ok();
    }
    usize::try_from(errno::preserve(function)).ok()
}

/// Returns whether the kernel unmapped the range.
///
/// # Safety
/// The caller owns the range, and on success nothing accesses it again.
pub unsafe fn unmap(range: Range<usize>) -> bool {
    let (start, len) = (range.start, range.len());
    // SAFETY: by the caller's contract.
    let munmap = || unsafe { libc::munmap(to_pointer(start), len) } as isize;
    len == 0 || call_hookable(libc::SYS_munmap, [start, len, 0, 0], munmap).is_some()
}

/// Unmaps the range. If the kernel refuses, as at `vm.max_map_count`, only its pages are released.
///
/// # Safety
/// The caller owns the range, and nothing accesses it again.
pub unsafe fn unmap_or_purge(range: Range<usize>) {
    // SAFETY: by the caller's contract.
    _ = unsafe { unmap(range.clone()) || purge(range) == Purged::Zeroed };
}

/// Resizes a range without copying it, and returns its new address. On failure it is unchanged.
///
/// # Safety
/// The caller owns the range, and on success uses only the new address.
pub unsafe fn remap(range: Range<usize>, new_len: usize) -> Option<usize> {
    let (start, len, flags) = (range.start, range.len(), libc::MREMAP_MAYMOVE);
    // SAFETY: by the caller's contract.
    let mremap = || unsafe { libc::mremap(to_pointer(start), len, new_len, flags) };
    let arguments = [start, len, new_len, flags as usize];
    call_hookable(libc::SYS_mremap, arguments, || {
        mremap().expose_provenance() as isize
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purged {
    Zeroed,
    /// The pages are locked, or an emulator ignores the advice. Their contents are unknown.
    Refused,
}

/// Releases the pages of a range that stays mapped.
///
/// # Safety
/// The caller owns the range and no longer needs its contents.
pub unsafe fn purge(range: Range<usize>) -> Purged {
    let (start, len, advice) = (range.start, range.len(), libc::MADV_DONTNEED);
    // SAFETY: by the caller's contract.
    let madvise = || unsafe { libc::madvise(to_pointer(start), len, advice) } as isize;
    match call_hookable(libc::SYS_madvise, [start, len, advice as usize, 0], madvise) {
        Some(_) if purging_works() => Purged::Zeroed,
        _ => Purged::Refused,
    }
}
