//! musl, from 1.1.20, the first that lets its malloc be replaced.

use std::ffi::c_char;

use super::Handler;
use super::pthread::Functions;

/// `realloc(block, 0)` returns a block, as `malloc(0)` does, so callers treat null as a failure.
pub const REALLOC_TO_ZERO_FREES: bool = false;

/// musl allocates nothing while it holds its list of streams.
pub fn lock_streams() {}

/// # Safety
/// As on glibc.
pub unsafe fn unlock_streams() {}

/// # Safety
/// As on glibc.
pub unsafe fn reset_streams_lock() {}

pub fn at_fork(before: Handler, in_parent: Handler, in_child: Handler, _is_for_good: bool) {
    // SAFETY: musl never unloads a library.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Whether the process is known to have one thread.
///
/// From 1.1.22 a thread's third word links it into a ring of all threads. Before that it is zero.
pub fn is_single_threaded() -> bool {
    // SAFETY: the record is this thread's own, and others write the word whole.
    unsafe {
        let thread = libc::pthread_self() as *const usize;
        thread.add(2).read_volatile() == thread.addr()
    }
}

/// musl registers no `rseq` area.
pub fn get_rseq_cpu() -> Option<u32> {
    None
}

/// The `N` of the glibc 2.`N` whose answers kerf gives. This one's `aligned_alloc` refuses what
/// musl's does, and its sizes are those of every version before.
pub fn glibc_version() -> u32 {
    38
}

/// An address inside the C library.
pub(super) fn landmark() -> usize {
    // SAFETY: musl returns a static string.
    unsafe { libc::strsignal(libc::SIGKILL) }.addr()
}

/// musl sets `environ` before any constructor runs, so it is null only after `clearenv`.
///
/// # Safety
/// As on glibc.
pub unsafe fn initial_environment() -> *const *const c_char {
    std::ptr::null()
}

/// musl's own call asks the kernel for support, which only mutexes shared between processes need.
///
/// # Safety
/// `attributes` is a place for them.
pub unsafe fn robust_attributes(_: Functions, attributes: *mut libc::pthread_mutexattr_t) {
    const ROBUST: u32 = 4;
    // SAFETY: musl's attributes are one word of flags.
    unsafe { attributes.cast::<u32>().write(ROBUST) };
}

/// Takes a robust mutex off the list of a thread that has forked, and so has a new number.
///
/// # Safety
/// The thread held the mutex in the parent.
pub unsafe fn let_go_after_fork(mutex: *mut libc::pthread_mutex_t) {
    // SAFETY: a mutex's second word is its owner's number, and the child has no other thread.
    unsafe {
        let thread = crate::sys::syscall(libc::SYS_gettid, [0; 6]).unwrap_or(0);
        mutex.cast::<u32>().add(1).write(thread as u32);
        libc::pthread_mutex_unlock(mutex);
    }
}
