//! An alternate signal stack for each checked thread, so that a stack overflow can be reported.
//!
//! It is installed whenever the program has none of its own, and `sigaltstack` does not reveal it.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use libc::{SS_DISABLE, stack_t};

use super::owns_memory;
use crate::sys::{self, errno, interpose, page_size};

/// Enough for a handler of the program's that has `SA_ONSTACK` and expects the thread's stack.
const STACK_BYTES: usize = 256 << 10;
const DISABLED: stack_t = stack_t {
    ss_sp: ptr::null_mut(),
    ss_flags: SS_DISABLE,
    ss_size: 0,
};

pub type StartRoutine = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

/// A mapping for one thread, named by the lowest address above its guard page.
#[derive(Clone, Copy)]
struct SignalStack(usize);

static EXIT_KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

thread_local!(static OWN: Cell<Option<SignalStack>> = const { Cell::new(None) });

impl SignalStack {
    fn map() -> Option<Self> {
        let start = sys::map(STACK_BYTES + page_size())?;
        // SAFETY: the page was mapped above.
        _ = unsafe { sys::syscall(libc::SYS_mprotect, [start, page_size(), 0, 0, 0, 0]) };
        Some(Self(start + page_size()))
    }

    /// # Safety
    /// No thread has it installed.
    unsafe fn unmap(self) {
        // SAFETY: by the caller's contract.
        unsafe { sys::unmap(self.0 - page_size(), STACK_BYTES + page_size()) };
    }

    fn adopt(self) {
        OWN.set(Some(self));
        if get_current().ss_flags == SS_DISABLE {
            self.install();
        }
        if let Some(&key) = EXIT_KEY.get() {
            // SAFETY: the key is among the process's first, which need no allocation.
            unsafe { libc::pthread_setspecific(key, ptr::dangling()) };
        }
    }

    fn install(self) {
        exchange(Some(&stack_t {
            ss_sp: self.0 as *mut c_void,
            ss_flags: 0,
            ss_size: STACK_BYTES,
        }));
    }

    fn is(self, stack: &stack_t) -> bool {
        stack.ss_sp.addr() == self.0
    }
}

/// Gives the calling thread its stack. Other threads get theirs by [`wrap_routine`].
pub fn start() {
    extern "C" fn release_stack(_: *mut c_void) {
        if let Some(own) = OWN.take()
            && (!own.is(&get_current()) || exchange(Some(&DISABLED)).is_some())
        {
            // SAFETY: it is not installed.
            unsafe { own.unmap() };
        }
    }
    let mut key = 0;
    // SAFETY: the destructor lasts as long as the process.
    if unsafe { libc::pthread_key_create(&mut key, Some(release_stack)) } == 0 {
        _ = EXIT_KEY.set(key);
    }
    install_new_stack();
}

#[inline(never)]
fn install_new_stack() {
    if let Some(stack) = SignalStack::map() {
        stack.adopt();
    }
}

/// A routine that gives its thread a signal stack and then runs `routine`, unless every wrapper is
/// taken. Each distinct routine has its own wrapper, so that the argument stays the program's: the leak
/// scan finds it in glibc's record of the thread.
pub fn wrap_routine(routine: StartRoutine) -> StartRoutine {
    static ROUTINES: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; _];
    unsafe extern "C" fn start_thread<const INDEX: usize>(argument: *mut c_void) -> *mut c_void {
        install_new_stack();
        // SAFETY: the entry was set to a start routine before this thread was created.
        unsafe { mem::transmute::<usize, StartRoutine>(ROUTINES[INDEX].load(Relaxed))(argument) }
    }
    macro_rules! list_wrappers {
        ($($row:literal)*) => { [$(list_wrappers!(@row $row: 0 1 2 3 4 5 6 7)),*] };
        (@row $row:literal: $($column:literal)*) => { [$(start_thread::<{ $row * 8 + $column }>),*] };
    }
    static WRAPPERS: [[StartRoutine; 8]; 8] = list_wrappers!(0 1 2 3 4 5 6 7);
    let address = routine as usize;
    let claim = |entry: &AtomicUsize| {
        entry
            .compare_exchange(0, address, Relaxed, Relaxed)
            .err()
            .is_none_or(|other| other == address)
    };
    ROUTINES
        .iter()
        .position(claim)
        .map_or(routine, |index| WRAPPERS.as_flattened()[index])
}

/// The signal stack that the kernel has for this thread, whoever installed it.
pub fn get_current() -> stack_t {
    exchange(None).unwrap_or(DISABLED)
}

fn exchange(new: Option<&stack_t>) -> Option<stack_t> {
    // SAFETY: zeros are a valid `stack_t`, which is all that the call writes.
    unsafe {
        let mut old: stack_t = mem::zeroed();
        let new = new.map_or(0, |new| ptr::from_ref(new).expose_provenance());
        let arguments = [new, (&raw mut old).expose_provenance(), 0, 0, 0, 0];
        sys::syscall(libc::SYS_sigaltstack, arguments).ok()?;
        Some(old)
    }
}

interpose! {
    original;

    fn sigaltstack(new: *const stack_t, old: *mut stack_t) -> c_int {
        let status = original(new, old);
        let Some(own) = OWN.get().filter(|_| status == 0) else {
            return status;
        };
        if let Some(old) = old.as_mut().filter(|old| own.is(old)) {
            *old = DISABLED;
        }
        if !new.is_null() && owns_memory() {
            errno::preserve(|| match get_current().ss_flags {
                SS_DISABLE => own.install(),
                // The leak scan skips only the installed stack, and stale frames would hide leaks.
                _ => _ = sys::purge(own.0, STACK_BYTES),
            });
        }
        status
    }
}
