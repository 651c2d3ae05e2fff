//! glibc's calls that steer the heap.

use std::ffi::c_int;

use super::Process;
use crate::heap::{Caller, HEAP};
use crate::sys::clib;

/// The limit that glibc dropped in 2.43, with its fast bins.
const MAX_FAST: c_int = 160;
/// The one that it dropped in 2.35.
const MAX_MMAP_THRESHOLD: c_int = 32 << 20;

pub fn mallopt(parameter: c_int, value: c_int) -> c_int {
    if parameter == clib::M_MXFAST {
        return ((0..=MAX_FAST).contains(&value) || clib::glibc_version() >= 43).into();
    }
    if parameter == clib::M_MMAP_THRESHOLD
        && clib::glibc_version() < 35
        && !(0..=MAX_MMAP_THRESHOLD).contains(&value)
    {
        return 0;
    }
    if parameter != clib::M_ARENA_MAX || value > 0 {
        // A negative value becomes a huge one, as it does in glibc.
        HEAP.options().set(parameter, value as usize);
        HEAP.apply_settings(Process.thread());
    }
    1
}

pub fn trim(pad: usize) -> c_int {
    HEAP.trim(Process.thread(), pad).into()
}
