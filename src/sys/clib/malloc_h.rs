//! What glibc's `<malloc.h>` declares and musl's lacks.

use std::ffi::c_int;

pub const M_MXFAST: c_int = 1;
pub const M_TRIM_THRESHOLD: c_int = -1;
pub const M_TOP_PAD: c_int = -2;
pub const M_MMAP_THRESHOLD: c_int = -3;
pub const M_MMAP_MAX: c_int = -4;
pub const M_PERTURB: c_int = -6;
pub const M_ARENA_MAX: c_int = -8;

/// `struct mallinfo` with `c_int`, and `struct mallinfo2` with `usize`.
#[repr(C)]
pub struct Mallinfo<T> {
    pub arena: T,
    pub ordblks: T,
    pub smblks: T,
    pub hblks: T,
    pub hblkhd: T,
    pub usmblks: T,
    pub fsmblks: T,
    pub uordblks: T,
    pub fordblks: T,
    pub keepcost: T,
}
