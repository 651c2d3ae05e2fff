//! LeakSanitizer's entry points, for programs that declare them weak or look them up.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kerf_records::check::Event;

use super::calls::is_checking;
use super::leaks::{self, Occasion};
use super::ledger::{self, Block, Excuse};
use super::{report, stop_world};
use crate::process;
use crate::records::Draft;
use crate::sys::{cpu, errno};

/// The program has had its one leak check.
static IS_DONE: AtomicBool = AtomicBool::new(false);

thread_local!(static DISABLED: Cell<u32> = const { Cell::new(0) });

pub fn is_turned_off() -> bool {
    IS_DONE.load(Relaxed)
}

#[inline(always)]
pub fn excuse_if_disabled(block: &Block) {
    if DISABLED.get() > 0 {
        ledger::excuse(block, Excuse::Ignored);
    }
}

/// Reports what is newly lost, and says whether the command counts any of it as an error.
fn check(sp: usize) -> bool {
    if !is_checking() || process::is_inside_allocator() || !process::owns_memory() {
        return false;
    }
    let outcome = stop_world(sp, |world| leaks::survey(world, &[], Occasion::Request)).flatten();
    process::uninterrupted(|| match outcome {
        Ok((_, lost)) => {
            let mut draft = Draft::new();
            let event = Event::Leaked(lost.listed(&mut draft));
            draft.ask(&event) == Some(true)
        }
        Err(error) => {
            report::send(|_| Event::Unfinished(error.to_string()));
            false
        }
    })
}

/// The frame is as small as can be, since stale words in it would hide leaks.
#[unsafe(no_mangle)]
extern "C" fn __lsan_do_recoverable_leak_check() -> c_int {
    extern "C" fn run(verdict: usize, sp: usize) {
        // SAFETY: it is the variable below.
        unsafe { *(verdict as *mut usize) = errno::preserve(|| check(sp)).into() };
    }
    let mut verdict = 0_usize;
    cpu::spill((&raw mut verdict).expose_provenance(), run);
    verdict as c_int
}

/// Takes the place of the check at exit, and ends the process if it finds leaks.
#[unsafe(no_mangle)]
extern "C" fn __lsan_do_leak_check() {
    extern "C" fn run(_: usize, sp: usize) {
        const LEAKED: c_int = 23;
        let has_leaked = errno::preserve(|| check(sp));
        IS_DONE.store(true, Relaxed);
        if has_leaked {
            // SAFETY: the call has no preconditions.
            unsafe { libc::_exit(LEAKED) };
        }
    }
    cpu::spill(0, run);
}

#[unsafe(no_mangle)]
extern "C" fn __lsan_ignore_object(pointer: *const c_void) {
    if is_checking()
        && let Some(block) = ledger::find(pointer.addr()).or_else(|| ledger::around(pointer.addr()))
    {
        ledger::excuse(&block, Excuse::Ignored);
    }
}

#[unsafe(no_mangle)]
extern "C" fn __lsan_disable() {
    DISABLED.set(DISABLED.get() + 1);
}

#[unsafe(no_mangle)]
extern "C" fn __lsan_enable() {
    DISABLED.set(DISABLED.get().saturating_sub(1));
}

/// Every anonymous or private writable mapping is a root already.
#[unsafe(no_mangle)]
extern "C" fn __lsan_register_root_region(_start: *const c_void, _len: usize) {}

#[unsafe(no_mangle)]
extern "C" fn __lsan_unregister_root_region(_start: *const c_void, _len: usize) {}
