//! glibc, from 2.17.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use super::Handler;
use super::pthread::Functions;
use crate::sys::elf;

/// `realloc(block, 0)` frees the block and returns null.
pub const REALLOC_TO_ZERO_FREES: bool = true;

unsafe extern "C" {
    /// Takes the lock on the list of all streams, which `fork` takes too. It is recursive.
    #[link_name = "_IO_list_lock"]
    pub safe fn lock_streams();
    #[link_name = "_IO_list_unlock"]
    pub fn unlock_streams();
    #[link_name = "_IO_list_resetlock"]
    pub fn reset_streams_lock();
}

/// Sets fork handlers. Those of `pthread_atfork` are dropped with the library's destructors, while
/// other threads may still fork: one that is between two handlers would keep the locks for good.
pub fn at_fork(before: Handler, in_parent: Handler, in_child: Handler, is_for_good: bool) {
    unsafe extern "C" {
        fn __register_atfork(_: Handler, _: Handler, _: Handler, library: usize) -> c_int;
        safe static __dso_handle: usize;
    }
    let is_never_unloaded = is_for_good || elf::kerf_is_in_the_program();
    let library = if is_never_unloaded { 0 } else { __dso_handle };
    // SAFETY: the handlers stay loaded, or glibc removes them with the library.
    unsafe { __register_atfork(before, in_parent, in_child, library) };
}

/// Whether the process is known to have one thread.
#[inline]
pub fn is_single_threaded() -> bool {
    let flag: *const AtomicU8 = elf::optional_import!(__libc_single_threaded).cast();
    // SAFETY: glibc has this byte from 2.32.
    match unsafe { flag.as_ref() } {
        Some(flag) => flag.load(Relaxed) != 0,
        None => has_never_started_a_thread(),
    }
}

/// An older glibc keeps the answer in each thread's control block, at a fixed place only on x86-64.
fn has_never_started_a_thread() -> bool {
    const MULTIPLE_THREADS: usize = 0x18;
    let flag = crate::sys::tls::thread_pointer() + MULTIPLE_THREADS;
    // SAFETY: the block is this thread's own.
    cfg!(target_arch = "x86_64") && unsafe { *std::ptr::with_exposed_provenance::<u32>(flag) } == 0
}

/// The CPU index that the kernel writes to this thread's `rseq` area, from glibc 2.35.
pub fn get_rseq_cpu() -> Option<u32> {
    const CPU_ID_OFFSET: isize = 4;
    let offset: *const isize = elf::optional_import!(__rseq_offset).cast();
    // SAFETY: the area is at that offset from every thread's pointer.
    let cpu = unsafe {
        let offset = offset.as_ref()? + CPU_ID_OFFSET;
        let address = crate::sys::tls::thread_pointer().wrapping_add_signed(offset);
        std::ptr::with_exposed_provenance::<i32>(address).read_volatile()
    };
    // It is negative if the area is not registered.
    cpu.try_into().ok()
}

/// The `N` of the glibc 2.`N` whose answers kerf gives.
pub fn glibc_version() -> u32 {
    static MINOR: AtomicU32 = AtomicU32::new(0);
    if MINOR.load(Relaxed) == 0 {
        // SAFETY: glibc returns a static C string.
        let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_bytes();
        let digits = version
            .iter()
            .skip("2.".len())
            .map_while(|&byte| char::from(byte).to_digit(10));
        MINOR.store(digits.fold(0, |number, digit| number * 10 + digit), Relaxed);
    }
    MINOR.load(Relaxed)
}

/// An address inside the C library.
pub(super) fn landmark() -> usize {
    // Data is a better landmark than a function, whose address may be the program's own stub.
    // SAFETY: the call has no preconditions.
    unsafe { libc::gnu_get_libc_version() }.addr()
}

/// The environment where the kernel put it, for code that runs before glibc has been told of it.
///
/// # Safety
/// The program is not static.
pub unsafe fn initial_environment() -> *const *const c_char {
    unsafe extern "C" {
        static __libc_stack_end: *const usize;
    }
    // SAFETY: the loader points it at `argc`, which the arguments, a null and the environment follow.
    unsafe { __libc_stack_end.add(*__libc_stack_end + 2).cast() }
}

/// # Safety
/// `attributes` is a place for them.
pub unsafe fn robust_attributes(pthread: Functions, attributes: *mut libc::pthread_mutexattr_t) {
    // SAFETY: by the caller's contract.
    unsafe {
        (pthread.pthread_mutexattr_init)(attributes);
        (pthread.pthread_mutexattr_setrobust)(attributes, libc::PTHREAD_MUTEX_ROBUST);
    }
}

/// Takes a robust mutex off the list of a thread that has forked. glibc has emptied the list.
///
/// # Safety
/// The thread held the mutex in the parent.
pub unsafe fn let_go_after_fork(_: *mut libc::pthread_mutex_t) {}
