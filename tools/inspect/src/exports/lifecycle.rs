//! What the tools do when a process loads, forks and exits.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::exits;
use super::inspector::tool;
use crate::mark::{stacks, waits, world};
use crate::process::{self, Tool, signal_stack, signals};
use crate::sys::{Environment, Freeze, clib};
use crate::{check, collect, fit, profile, records, stack};

/// Runs before any other library's constructor, so the exit handler runs after every destructor.
pub fn start(environment: Environment) {
    unsafe extern "C" {
        fn __cxa_atexit(run: extern "C" fn(*mut c_void), _: *mut c_void, _: *mut c_void) -> c_int;
        fn __cxa_at_quick_exit(run: extern "C" fn(*mut c_void), _: *mut c_void) -> c_int;
    }
    process::claim_memory();
    let chosen = tool();
    check::find_originals();
    signals::find_originals();
    signal_stack::find_originals();
    stacks::find_originals();
    waits::find_originals();
    stack::start(exits::main_then_exit as *const ());
    records::start(environment);
    clib::at_fork(before_fork, in_parent, in_child, true);
    // SAFETY: the handler lasts as long as the process, for this library is never unloaded.
    unsafe {
        __cxa_atexit(exits::last_handler, ptr::null_mut(), ptr::null_mut());
        __cxa_at_quick_exit(exits::last_handler, ptr::null_mut());
    }
    match chosen {
        Tool::Profile => {
            signals::start(None);
            profile::start(environment);
        }
        Tool::Collect => signals::start(None),
        Tool::Check => check::start(environment),
        Tool::Fit | Tool::None | Tool::Unchosen => {}
    }
}

/// Lets the tool have its last word, once. All the thread's pointers are above `sp`.
pub fn finish(sp: usize) {
    if process::take_last_turn() {
        match tool() {
            Tool::Profile => profile::finish(),
            Tool::Fit => fit::finish(),
            Tool::Check => check::finish_at_exit(sp),
            Tool::Collect => collect::finish(),
            Tool::None | Tool::Unchosen => {}
        }
        process::end_last_turn();
    }
}

/// The tools' locks, in the order in which they are taken. The heap's come after them.
fn all_locks() -> impl Iterator<Item = &'static dyn Freeze> {
    ([collect::lock(), world::lock()].into_iter())
        .chain(check::locks())
        .chain([fit::lock(), profile::lock()])
        .chain(world::common_locks())
}

/// The list of streams comes first, because a thread may allocate while it holds that.
extern "C" fn before_fork() {
    clib::lock_streams();
    check::before_fork();
    all_locks().for_each(Freeze::freeze);
}

extern "C" fn in_parent() {
    all_locks().for_each(Freeze::thaw);
    // SAFETY: `before_fork` locked it.
    unsafe { clib::unlock_streams() };
    exits::after_fork_in_parent();
}

extern "C" fn in_child() {
    process::claim_memory();
    records::begin_life();
    all_locks().for_each(Freeze::thaw);
    // SAFETY: the child has one thread.
    unsafe { clib::reset_streams_lock() };
    check::in_child();
    profile::open_logbook();
}
