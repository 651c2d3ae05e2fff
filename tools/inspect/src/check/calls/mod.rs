//! Bounds checks in the C library's functions.
//!
//! Each checks what it reads and writes, and does it regardless, so that a program behaves as it
//! would have. Unlike guard pages, this covers every block, and what the kernel touches.

mod call;
mod copies;
mod cursor;
mod format;
mod io;
mod paths;
mod printf;
mod scanf;
mod searches;
mod shortcuts;

use std::ffi::c_char;

use call::Character;
pub use call::is_checking;
pub use copies::{unchecked_copy, unchecked_fill};
pub use searches::unchecked_are_equal;
pub use shortcuts::{open as open_shortcuts, route_by_caller};

pub fn find_originals() {
    c_char::measurer();
    libc::wchar_t::measurer();
    copies::find_originals();
    io::find_originals();
    paths::find_originals();
    printf::find_originals();
    searches::find_originals();
}

pub fn step_aside() {
    copies::step_aside();
    io::step_aside();
    paths::step_aside();
    scanf::step_aside();
    searches::step_aside();
}
