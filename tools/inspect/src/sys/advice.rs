//! Advice for many pages apart, in one call.

use super::{page_size, syscall};

/// Whether [`advise_each`] is safe to try. A sandbox may kill a process for so rare a call.
pub fn may_advise_each() -> bool {
    // SAFETY: the call only answers.
    unsafe {
        syscall(
            libc::SYS_prctl,
            [libc::PR_GET_SECCOMP as usize, 0, 0, 0, 0, 0],
        ) == Ok(0)
    }
}

/// Gives the advice for the page at each address, and says whether all took it. Before Linux 6.15
/// none does.
///
/// # Safety
/// The caller can bear what the advice does to them.
pub unsafe fn advise_each<const N: usize>(pages: [usize; N], advice: i32) -> bool {
    const OWN_PROCESS: isize = -10_000;
    let ranges = pages.map(|page| [page, page_size()]);
    let list = ranges.as_ptr().expose_provenance();
    let arguments = [OWN_PROCESS as usize, list, N, advice as usize, 0, 0];
    // SAFETY: the list has the layout of `iovec`s, and the rest is the caller's contract.
    unsafe { syscall(libc::SYS_process_madvise, arguments) == Ok(N * page_size()) }
}
