//! The functions that copy or fill memory and strings.

use std::ffi::c_int;

use libc::wchar_t;

use super::call::{ANY, Bytes, Call, Text, Wide, checked};

/// The C library's `memset`, for memory that has shade.
///
/// # Safety
/// The range is the caller's to write.
#[inline(always)]
pub unsafe fn unchecked_fill(start: usize, byte: u8, len: usize) {
    // SAFETY: the caller's contract is passed on.
    unsafe { memset::original()(start as Bytes, byte.into(), len) };
}

/// The same for `memcpy`.
///
/// # Safety
/// As for that.
#[inline(always)]
pub unsafe fn unchecked_copy(to: usize, from: usize, len: usize) {
    // SAFETY: the caller's contract is passed on.
    unsafe { memcpy::original()(to as Bytes, from as Bytes, len) };
}

checked! {
  [
    memcpy, __memcpy_chk(to: Bytes, from: Bytes, len: usize) -> Bytes: copies(to, from, len);
    memmove, __memmove_chk(to: Bytes, from: Bytes, len: usize) -> Bytes: moves(to, from, len);
    mempcpy, __mempcpy_chk(to: Bytes, from: Bytes, len: usize) -> Bytes: copies(to, from, len);
    memset, __memset_chk(to: Bytes, byte: c_int, len: usize) -> Bytes: writes(to, len);
    explicit_bzero, __explicit_bzero_chk(to: Bytes, len: usize) -> (): writes(to, len);
    wmemcpy, __wmemcpy_chk(to: Wide, from: Wide, len: usize) -> Wide: copies(to, from, len);
    wmemmove, __wmemmove_chk(to: Wide, from: Wide, len: usize) -> Wide: moves(to, from, len);
    wmemset, __wmemset_chk(to: Wide, value: wchar_t, len: usize) -> Wide: writes(to, len);

    strcpy, __strcpy_chk(to: Text, from: Text) -> Text: copies_string(to, from);
    stpcpy, __stpcpy_chk(to: Text, from: Text) -> Text: copies_string(to, from);
    strncpy, __strncpy_chk(to: Text, from: Text, len: usize) -> Text: copies_and_pads(to, from, len);
    stpncpy, __stpncpy_chk(to: Text, from: Text, len: usize) -> Text: copies_and_pads(to, from, len);
    strcat, __strcat_chk(to: Text, from: Text) -> Text: appends(to, from, ANY);
    strncat, __strncat_chk(to: Text, from: Text, len: usize) -> Text: appends(to, from, len);
    wcscpy, __wcscpy_chk(to: Wide, from: Wide) -> Wide: copies_string(to, from);
    wcsncpy, __wcsncpy_chk(to: Wide, from: Wide, len: usize) -> Wide: copies_and_pads(to, from, len);
    wcscat, __wcscat_chk(to: Wide, from: Wide) -> Wide: appends(to, from, ANY);
    wcsncat, __wcsncat_chk(to: Wide, from: Wide, len: usize) -> Wide: appends(to, from, len);
  ]

    original;
}
