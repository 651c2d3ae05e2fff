//! The process's life: loading, each thread's start and exit, forking, and exit.
//!
//! The heap works before `start` has run. Nothing here is a precondition of an allocation.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::background;
use crate::cache::{Placeholder, Thread};
use crate::heap::{Caller, HEAP, Heap};
use crate::sys::clib::{self, thread_exit};
use crate::sys::{Environment, tls};

/// The record of a thread that has not needed one yet.
static UNATTACHED: Placeholder = Placeholder::new();
/// The record of a thread whose exit hook has run.
static DETACHED: Placeholder = Placeholder::new();
tls::define_word!(UNATTACHED);

/// # Safety
/// The loader is still relocating, and has not filled in the first thread's word.
pub unsafe extern "C" fn set_first_word() {
    tls::set((&raw const UNATTACHED).cast());
}

#[derive(Clone, Copy)]
pub struct Process;

impl Caller for Process {
    #[inline(always)]
    fn heap(self) -> &'static Heap {
        &HEAP
    }

    #[inline(always)]
    fn thread(self) -> &'static Thread {
        // SAFETY: the word always holds a record or a placeholder, and neither is ever freed.
        unsafe { &*tls::get().cast() }
    }

    #[inline(always)]
    fn attached(self) -> &'static Thread {
        if ptr::eq(self.thread(), UNATTACHED.thread()) {
            attach();
        }
        self.thread()
    }

    #[inline(always)]
    fn after_slow_allocation(self) {
        background::start_if_requested();
    }
}

#[cold]
#[inline(never)]
fn attach() {
    let Some(thread) = HEAP.threads.attach(&HEAP.arenas) else {
        return;
    };
    // First, because setting a key may allocate.
    tls::set(ptr::from_ref(thread).cast());
    thread_exit::watch_this_thread();
}

extern "C" fn at_thread_exit(_: *mut c_void) {
    let thread = Process.thread();
    tls::set(ptr::from_ref(DETACHED.thread()).cast());
    // SAFETY: only a thread with a record sets the key, and it has just let go of that.
    unsafe { HEAP.detach(thread) };
}

/// Whether a fork takes the list of streams before the heap, as glibc's does: a thread that holds a
/// stream may call `mallinfo`, which waits for a fork. Only the last handler to run may, as a later one
/// could wait for a thread that is in `fopen`.
static LOCKS_STREAMS: AtomicBool = AtomicBool::new(false);

/// A lone thread may fork from a signal handler that interrupted malloc, so it takes no lock.
extern "C" fn before_fork() {
    if !clib::is_single_threaded() {
        if LOCKS_STREAMS.load(Relaxed) {
            clib::lock_streams();
        }
        HEAP.prefork();
    }
}

extern "C" fn in_parent() {
    if HEAP.postfork() && LOCKS_STREAMS.load(Relaxed) {
        // SAFETY: `before_fork` locked it.
        unsafe { clib::unlock_streams() };
    }
}

extern "C" fn in_child() {
    // SAFETY: the child has one thread.
    unsafe {
        HEAP.inherit(Process.thread());
        background::request_start();
        if HEAP.postfork() && LOCKS_STREAMS.load(Relaxed) {
            clib::reset_streams_lock();
        }
    }
}

/// Sets the process up, before any other library's constructor where the loader allows.
/// `is_for_good` says that this code is never unloaded.
pub fn start(environment: Environment, is_for_good: bool) {
    HEAP.options().read(environment);
    HEAP.apply_settings(Process.thread());
    background::request_start();
    // Before glibc 2.34, libpthread takes the one place at the head of the constructors.
    LOCKS_STREAMS.store(is_for_good && clib::glibc_version() >= 34, Relaxed);
    // SAFETY: the handlers stay loaded or are removed.
    unsafe {
        clib::at_fork(before_fork, in_parent, in_child, is_for_good);
        thread_exit::set_hook(at_thread_exit);
        if !is_for_good && cfg!(not(feature = "malloc")) {
            libc::atexit(thread_exit::forget_hook);
        }
        if HEAP.options().stats_at_exit.is_on() {
            libc::atexit(super::report::print_summary);
        }
    }
}
