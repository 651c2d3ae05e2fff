//! The optional thread that purges expired memory while the program makes no calls.
//!
//! It is started by an allocation, because the C library calls `free` under locks that
//! `pthread_create` takes, and so that a child which only calls `exec` starts none. It ends when the
//! thread that started it has, so it never keeps a process alive; the next allocation restarts it.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::cache::Placeholder;
use crate::heap::HEAP;
use crate::policy::tuning::MIN_EPOCH_MS;
use crate::policy::{Retention, WorkBudget};
use crate::sys::{self, Lease, elf, errno};

/// The Release that sets it pairs with the Acquire that clears it, and hands `STARTER` over.
static IS_REQUESTED: AtomicBool = AtomicBool::new(false);
/// Held by the thread that started the background thread.
static STARTER: Lease = Lease::new();

/// For a process that has no background thread: at load, in a forked child, or as one ends.
pub fn request_start() {
    if HEAP.options().background_thread.is_on() {
        IS_REQUESTED.store(true, Release);
    }
}

#[inline(always)]
pub fn start_if_requested() {
    if IS_REQUESTED.load(Relaxed) {
        errno::preserve(start);
    }
}

/// If the thread cannot be created, the heap purges as it does by default.
#[cold]
fn start() {
    type Run = extern "C" fn(*mut c_void) -> *mut c_void;
    type Create =
        unsafe extern "C" fn(*mut libc::pthread_t, *const c_void, Run, *mut c_void) -> c_int;
    type Detach = unsafe extern "C" fn(libc::pthread_t) -> c_int;
    let (create, detach) = (
        elf::optional_import!(pthread_create),
        elf::optional_import!(pthread_detach),
    );
    if create.is_null()
        || detach.is_null()
        || sys::clib::pthread::functions().is_none()
        || !IS_REQUESTED.swap(false, Acquire)
    {
        return;
    }
    let mut thread = MaybeUninit::uninit();
    // SAFETY: these are the functions' types, and no other thread is using the lease.
    unsafe {
        STARTER.renew();
        // The new thread inherits the mask, so it never takes a signal that is meant for the program.
        let old_mask = set_signal_mask(u64::MAX);
        let create = std::mem::transmute::<*const (), Create>(create);
        if create(thread.as_mut_ptr(), ptr::null(), run, ptr::null_mut()) == 0 {
            std::mem::transmute::<*const (), Detach>(detach)(thread.assume_init());
        }
        set_signal_mask(old_mask);
    }
}

/// Returns the old mask. `pthread_create` unblocks the C library's own signals in the new thread.
fn set_signal_mask(mask: u64) -> u64 {
    let mut old_mask = 0_u64;
    let [new, old] = [&raw const mask, &raw mut old_mask].map(|mask| mask.expose_provenance());
    let arguments = [libc::SIG_SETMASK as usize, new, old, size_of::<u64>(), 0, 0];
    // SAFETY: both pointers are valid for a signal set of the kernel's size.
    _ = unsafe { sys::syscall(libc::SYS_rt_sigprocmask, arguments) };
    old_mask
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    static PLACEHOLDER: Placeholder = Placeholder::new();
    HEAP.arenas.has_background_thread.store(true, Relaxed);
    while !STARTER.try_take() {
        sys::sleep(Duration::from_millis(2 * MIN_EPOCH_MS));
        HEAP.run_decay_step(sys::now_ms(), &mut { WorkBudget::UNLIMITED });
    }
    HEAP.arenas.has_background_thread.store(false, Relaxed);
    HEAP.trim(
        PLACEHOLDER.thread(),
        Retention::new(HEAP.options(), 0, false).reserved,
    );
    // SAFETY: the lease was taken just now.
    unsafe { STARTER.release() };
    request_start();
    ptr::null_mut()
}
