//! Anonymous memory, by direct system calls. Addresses are integers here; [`at`] converts one to a
//! pointer. Pages that have belonged to a block are released through [`discard`](super::discard).

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::{errno, syscall};

const READ_WRITE: usize = (libc::PROT_READ | libc::PROT_WRITE) as usize;
const PRIVATE_ZEROS: usize = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;

#[inline]
pub fn page_size() -> usize {
    #[cfg(any(test, fuzzing))]
    if let Some(size) = super::simulated::with(|kernel| kernel.space.page_size) {
        return size;
    }
    static SHIFT: AtomicU8 = AtomicU8::new(0);
    #[cold]
    fn ask() {
        // SAFETY: `getauxval` has no preconditions.
        let size = errno::preserve(|| unsafe { libc::getauxval(libc::AT_PAGESZ) });
        SHIFT.store(size.trailing_zeros() as u8, Relaxed);
    }
    if SHIFT.load(Relaxed) == 0 {
        ask();
    }
    1 << SHIFT.load(Relaxed)
}

/// Rounds down to a multiple of `unit`, a power of two.
pub const fn round_down(value: usize, unit: usize) -> usize {
    value & !(unit - 1)
}

/// Rounds up to a multiple of `unit`, a power of two.
pub const fn round_up(value: usize, unit: usize) -> usize {
    round_down(value + (unit - 1), unit)
}

/// A pointer to `address`.
///
/// # Safety
/// `address` lies in a mapping that [`map`] made.
#[inline(always)]
pub unsafe fn at<T>(address: usize) -> NonNull<T> {
    // SAFETY: the kernel never places a mapping at zero unasked.
    unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(address)) }
}

/// Maps `len` bytes of zeros.
pub fn map(len: usize) -> Option<usize> {
    map_near(0, len)
}

fn map_near(hint: usize, len: usize) -> Option<usize> {
    // SAFETY: without `MAP_FIXED` no existing mapping is replaced.
    unsafe {
        syscall(
            libc::SYS_mmap,
            [hint, len, READ_WRITE, PRIVATE_ZEROS, usize::MAX, 0],
        )
    }
    .ok()
}

/// Maps `len` bytes at `address`, if that is free.
pub fn map_at(address: usize, len: usize) -> bool {
    map_at_hint(address, len) == Some(true)
}

/// The same, but `None` if the kernel has no memory anywhere.
pub fn map_at_hint(address: usize, len: usize) -> Option<bool> {
    let mapped = map_near(address, len)?;
    if mapped != address {
        // SAFETY: the mapping was created just now.
        unsafe { unmap(mapped, len) };
    }
    Some(mapped == address)
}

/// Maps `len` bytes at a multiple of `align`.
pub fn map_aligned(len: usize, align: usize) -> Option<usize> {
    let first = map(len)?;
    if first & (align - 1) == 0 {
        return Some(first);
    }
    // SAFETY: only parts of the mappings made here are unmapped.
    unsafe {
        unmap(first, len);
        let padding = align - page_size();
        let padded = map(len.checked_add(padding)?)?;
        // The kernel fills the address space downward, so the high end adjoins the last mapping.
        let start = round_down(padded + padding, align);
        unmap(padded, start - padded);
        unmap(start + len, padded + padding - start);
        Some(start)
    }
}

/// Unmaps a range, and says whether the kernel agreed.
///
/// # Safety
/// The caller owns the range and nothing will touch it again.
pub unsafe fn unmap(address: usize, len: usize) -> bool {
    // SAFETY: by the caller's contract.
    len == 0 || unsafe { syscall(libc::SYS_munmap, [address, len, 0, 0, 0, 0]) }.is_ok()
}

/// Resizes a range without copying it, moving it if need be. On failure it is unchanged.
///
/// # Safety
/// The caller owns the range, and on success uses only the new address.
pub unsafe fn remap(address: usize, len: usize, new_len: usize) -> Option<usize> {
    let flags = libc::MREMAP_MAYMOVE as usize;
    // SAFETY: by the caller's contract.
    unsafe { syscall(libc::SYS_mremap, [address, len, new_len, flags, 0, 0]) }.ok()
}

/// Whether a range lies within one of the kernel's mappings, and so has the same file, protection,
/// lock and advice throughout. The kernel checks that before it considers growing a range.
///
/// # Safety
/// The caller owns the range.
pub unsafe fn is_one_mapping(address: usize, len: usize) -> bool {
    // SAFETY: the range cannot move, and a page that is added to it goes again.
    unsafe {
        match syscall(libc::SYS_mremap, [address, len, len + page_size(), 0, 0, 0]) {
            Ok(_) => unmap(address + len, page_size()),
            Err(error) => error == libc::ENOMEM,
        }
    }
}

/// Grows a range without moving it. Success proves that it lies within one VMA.
///
/// # Safety
/// The caller owns the range.
pub unsafe fn grow_in_place(address: usize, len: usize, new_len: usize) -> bool {
    // SAFETY: the range cannot move, and no existing mapping is replaced.
    unsafe { syscall(libc::SYS_mremap, [address, len, new_len, 0, 0, 0]) }.is_ok()
}

/// Gives the kernel advice about a range. The error is an `errno` value.
///
/// # Safety
/// The caller can bear what the advice does to the range's contents.
pub unsafe fn advise(address: usize, len: usize, advice: i32) -> Result<usize, i32> {
    // SAFETY: by the caller's contract.
    unsafe { syscall(libc::SYS_madvise, [address, len, advice as usize, 0, 0, 0]) }
}

/// Gives a range's pages back, and says whether the kernel agreed. It refuses for locked pages.
///
/// # Safety
/// The caller owns the range and no longer needs its contents.
pub unsafe fn purge_if_possible(address: usize, len: usize) -> bool {
    // SAFETY: by the caller's contract.
    unsafe { advise(address, len, libc::MADV_DONTNEED) }.is_ok()
}

/// Gives a range's pages back. Only if this returns true does it read as zeros.
///
/// # Safety
/// The caller owns the range and no longer needs its contents.
pub unsafe fn purge(address: usize, len: usize) -> bool {
    // SAFETY: by the caller's contract.
    unsafe { purge_if_possible(address, len) && purging_works() }
}

/// Some emulators agree to a purge and do nothing, so the first one is tried on a page of its own.
pub(super) fn purging_works() -> bool {
    static VERDICT: AtomicU8 = AtomicU8::new(UNTRIED);
    const UNTRIED: u8 = 2;
    #[cfg(any(test, fuzzing))]
    if let Some(works) = super::simulated::with(|kernel| kernel.space.purges) {
        return works;
    }
    if VERDICT.load(Relaxed) == UNTRIED
        && let Some(page) = map(page_size())
    {
        // SAFETY: the page was mapped just now.
        unsafe {
            let marker = at::<u8>(page);
            marker.write_volatile(1);
            if purge_if_possible(page, page_size()) {
                VERDICT.store((marker.read_volatile() == 0).into(), Relaxed);
            }
            unmap(page, page_size());
        }
    }
    // With no page to try it on, the kernel is believed.
    VERDICT.load(Relaxed) != 0
}

/// Breaks up the huge page that holds the small one at `address`. Until then, dropping part of it
/// lowers the process's resident size but frees nothing.
pub fn split_huge_page(address: usize) {
    // SAFETY: this advice never changes what memory holds.
    _ = unsafe { advise(address, page_size(), libc::MADV_COLD) };
}

/// Whether reading `address` would succeed. The kernel does the read, through a futex comparison,
/// because sandboxes kill a process for `mincore`. It blocks on a page that `userfaultfd` handles.
pub fn is_readable(address: usize) -> bool {
    let requeue = (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG) as usize;
    let arguments = [address, requeue, 0, 0, address + size_of::<u32>(), 0];
    // SAFETY: this compares the word with zero, and wakes and moves no thread.
    let result = unsafe { syscall(libc::SYS_futex, arguments) };
    matches!(result, Ok(_) | Err(libc::EAGAIN))
}

pub fn is_all_zeros(bytes: &[u8]) -> bool {
    // Long enough that the branch costs less than the loads, and short enough to stop soon.
    let (pieces, rest) = bytes.as_chunks::<256>();
    let is_zero = |piece: &[u8; 256]| {
        let words = piece.as_chunks().0.iter();
        words.fold(0, |all, &word| all | u64::from_ne_bytes(word)) == 0
    };
    pieces.iter().all(is_zero) && rest.iter().fold(0, |all, byte| all | byte) == 0
}

/// Allows or forbids new transparent huge pages in a range. Existing ones stay either way.
pub fn allow_huge_pages(address: usize, len: usize, allow: bool) -> bool {
    let advice = if allow {
        libc::MADV_HUGEPAGE
    } else {
        libc::MADV_NOHUGEPAGE
    };
    // SAFETY: this advice never changes what memory holds.
    unsafe { advise(address, len, advice) }.is_ok()
}

/// Makes a range readable and writable again.
pub fn unprotect(address: usize, len: usize) -> bool {
    // SAFETY: more access breaks no existing use.
    unsafe { syscall(libc::SYS_mprotect, [address, len, READ_WRITE, 0, 0, 0]) }.is_ok()
}
