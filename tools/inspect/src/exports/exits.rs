//! The ways out of a process, and what its stack held when it took one.
//!
//! The frames of `exit` are laid over dead ones, and their unused words would hide leaks. So the
//! stack pointer is noted on the way in, which takes a hand in both `exit` and the return from `main`.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use kerf::tool::parts::Main;

use super::inspector::tool;
use super::lifecycle;
use crate::process::Tool;
use crate::sys::{cpu, interpose};

static MAIN: OnceLock<Main> = OnceLock::new();

thread_local!(static SP_AT_EXIT: Cell<Option<usize>> = const { Cell::new(None) });
thread_local!(static SP_AT_DAEMON: Cell<Option<usize>> = const { Cell::new(None) });

pub fn wrap_main(main: Main) -> Main {
    match tool() == Tool::Check && MAIN.set(main).is_ok() {
        true => main_then_exit,
        false => main,
    }
}

pub unsafe extern "C" fn main_then_exit(
    argc: c_int,
    argv: *mut *mut c_char,
    environment: *mut *mut c_char,
) -> c_int {
    // SAFETY: it is called as glibc would have called it.
    let status = unsafe { MAIN.wait()(argc, argv, environment) };
    // SAFETY: as glibc would have.
    unsafe { exit(status) };
    status
}

interpose! {
    original;

    /// Not declared to diverge, so that it jumps to `spill` and leaves no frame of its own.
    fn exit(status: c_int) {
        let _ = original;
        cpu::spill(status as usize, exit_from);
    }

    /// Its parent leaves by a call that is glibc's own.
    fn daemon(keeps_folder: c_int, keeps_files: c_int) -> c_int {
        let mut outcome = -1;
        cpu::with_registers_spilled(&mut |sp| {
            SP_AT_DAEMON.set((tool() == Tool::Check).then_some(sp));
            outcome = original(keeps_folder, keeps_files);
            SP_AT_DAEMON.set(None);
        });
        outcome
    }
}

pub fn after_fork_in_parent() {
    if let Some(sp) = SP_AT_DAEMON.take() {
        lifecycle::finish(sp);
    }
}

extern "C" fn exit_from(status: usize, sp: usize) {
    SP_AT_EXIT.set(Some(sp));
    // SAFETY: the program has asked for it.
    unsafe { exit::original()(status as c_int) }
}

/// An exit handler that runs after every other.
pub extern "C" fn last_handler(_: *mut c_void) {
    extern "C" fn finish(_: usize, sp: usize) {
        lifecycle::finish(SP_AT_EXIT.get().unwrap_or(sp));
    }
    cpu::spill(0, finish);
}

#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) {
    extern "C" fn leave(status: usize, sp: usize) {
        lifecycle::finish(sp);
        loop {
            // SAFETY: the process ends here.
            unsafe { libc::syscall(libc::SYS_exit_group, status) };
        }
    }
    cpu::spill(status as usize, leave);
}

#[unsafe(no_mangle)]
extern "C" fn _Exit(status: c_int) {
    _exit(status);
}
