//! glibc's `<mcheck.h>`. Its own functions would take kerf's blocks for the debugging library's.
//!
//! kerf's checks are always on, and abort with their own message instead of calling a handler.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Allocator, c};

const DISABLED: c_int = -1;
const OK: c_int = 0;

static WAS_ASKED_FOR: AtomicBool = AtomicBool::new(false);

pub fn mcheck() -> c_int {
    WAS_ASKED_FOR.store(true, Relaxed);
    0
}

/// # Safety
/// If it is a block, it is the caller's.
pub unsafe fn mprobe<A: Allocator>(block: *mut c_void) -> c_int {
    if !WAS_ASKED_FOR.load(Relaxed) {
        return DISABLED;
    }
    // SAFETY: by the caller's contract.
    unsafe { c::usable_size::<A>(block) };
    OK
}
