//! One call into the C library, and the checks that it can make of its arguments.

use std::ffi::c_char;

use kerf_records::check::Act;
use libc::wchar_t;

use crate::check::ledger::{self, Access, Block};
use crate::check::numbers::{self, Number};
use crate::check::{annotations, exact, fills, full_stack, report, shade, slots, variables};
use crate::process::{self, Tool};
use crate::sys::Next;

pub type Bytes = *mut u8;
pub type Text = *mut c_char;
pub type Wide = *mut wchar_t;

#[inline(always)]
pub fn is_checking() -> bool {
    Tool::chosen() == Tool::Check
}

/// The function that the program called.
#[derive(Clone, Copy)]
pub struct Call(pub &'static str);

impl Call {
    #[inline(always)]
    fn touches<T>(self, access: Access, start: *const T, count: usize) {
        let len = count.saturating_mul(size_of::<T>());
        if is_checking() && !shade::is_plainly_allowed(start.addr(), len) {
            self.look_closer(access, start.addr(), len);
        }
        self.check_non_heap(access, start.addr(), len);
    }

    /// Checks the bounds that the shade does not have: those of variables and of annotated pools.
    #[inline(always)]
    fn check_non_heap(self, access: Access, start: usize, len: usize) {
        #[inline(never)]
        fn check(name: &str, access: Access, start: usize, len: usize) {
            if len > 0 && !process::is_inside_allocator() {
                variables::check_access(name, access, start, len);
                annotations::check_access(name, access, start, len);
            }
        }
        if variables::is_enabled() {
            check(self.0, access, start, len);
        }
    }

    #[inline(never)]
    fn look_closer(self, access: Access, start: usize, len: usize) {
        if let Some(address) = shade::first_forbidden(start, len) {
            self.report(access, address, len, len - (address - start));
        }
    }

    /// The call touches `len` bytes in all, and at most `rest` from `address` on.
    #[cold]
    #[inline(never)]
    fn report(self, access: Access, address: usize, len: usize, rest: usize) {
        process::uninterrupted(|| {
            if let Some(block) = ledger::around(address) {
                let act = Act::Call(self.0.to_owned(), len);
                report::access(&block, address, access, act, full_stack());
                slots::lend(&block, address, rest, access);
            }
        });
    }

    #[inline(always)]
    pub fn reads<T>(self, start: *const T, count: usize) {
        self.touches(Access::Read, start, count);
    }

    #[inline(always)]
    pub fn writes<T>(self, start: *const T, count: usize) {
        self.touches(Access::Write, start, count);
    }

    #[inline(always)]
    pub fn moves<T>(self, to: *const T, from: *const T, count: usize) {
        self.reads(from, count);
        self.writes(to, count);
    }

    /// The two may be the same, as compilers copy a structure onto itself that way.
    #[inline(always)]
    pub fn copies<T>(self, to: *const T, from: *const T, count: usize) {
        self.moves(to, from, count);
        self.keeps_apart(to, from, count);
    }

    #[inline(always)]
    fn keeps_apart<T>(self, to: *const T, from: *const T, count: usize) {
        #[cold]
        #[inline(never)]
        fn report(name: &str, address: usize, len: usize) {
            process::uninterrupted(|| {
                report::overlap(address, Act::Call(name.to_owned(), len), full_stack());
            });
        }
        let len = count.saturating_mul(size_of::<T>());
        if (1..len).contains(&to.addr().abs_diff(from.addr())) && is_checking() {
            report(self.0, to.addr().max(from.addr()), len);
        }
    }

    /// For bytes that leave the process.
    #[inline(always)]
    pub fn sends(self, start: *const u8, len: usize) {
        if is_checking() {
            self.looks_for_junk(start.addr(), len);
            self.check_non_heap(Access::Read, start.addr(), len);
        }
    }

    /// `site` is any number that tells this argument from those of other calls.
    #[inline(always)]
    pub fn prints_number(self, number: Number, bits: usize, site: usize) {
        if let Some(block) = numbers::find_source(number, bits, site) {
            self.report_printed_junk(&block, block.address);
        }
    }

    /// Checks a string that may be null, and that no whole word of it is junk.
    pub unsafe fn prints_string(self, text: *const c_char, limit: usize) {
        // SAFETY: the caller's contract is passed on.
        if let Some(len) = unsafe { self.will_read_string(text, limit) }
            && let Some((block, address)) = fills::find_junk_in_string(text.addr(), len)
        {
            self.report_printed_junk(&block, address);
        }
    }

    #[cold]
    #[inline(never)]
    fn report_printed_junk(self, block: &Block, address: usize) {
        process::uninterrupted(|| {
            report::uninitialised(block, address, Act::Format(self.0.to_owned()))
        });
    }

    #[inline(never)]
    fn looks_for_junk(self, start: usize, len: usize) {
        exact::end_all();
        // Databases write whole pages, and never read the unused part of one.
        let is_pages = len.is_multiple_of(4096) && self.0.starts_with("pwrite");
        if shade::first_forbidden(start, len).is_some() {
            self.look_closer(Access::Read, start, len);
        } else if !is_pages && let Some((block, address)) = fills::first_junk(start, len) {
            let act = || Act::Call(self.0.to_owned(), len);
            process::uninterrupted(|| report::uninitialised(&block, address, act()));
        }
    }

    /// Checks a string that may be null without touching a forbidden byte of it, so that a guard
    /// does not get in first. Returns its length if all of it may be read.
    pub unsafe fn will_read_string<T: Character>(
        self,
        text: *const T,
        limit: usize,
    ) -> Option<usize> {
        const STEP: usize = 256;
        if text.is_null() || !is_checking() {
            return None;
        }
        let mut done = 0;
        while done < limit {
            let (rest, step) = (text.wrapping_add(done), STEP.min(limit - done));
            let forbidden = shade::first_forbidden(rest.addr(), step * size_of::<T>());
            let allowed = forbidden.map_or(step, |end| (end - rest.addr()) / size_of::<T>());
            // SAFETY: the program was about to read as much.
            let len = unsafe { T::length(rest, allowed) };
            done += len;
            if len < allowed {
                break;
            }
            if let Some(address) = forbidden {
                self.report(
                    Access::Read,
                    address,
                    (done + 1) * size_of::<T>(),
                    libc::PATH_MAX as usize,
                );
                return None;
            }
        }
        self.check_non_heap(
            Access::Read,
            text.addr(),
            limit.min(done + 1) * size_of::<T>(),
        );
        Some(done)
    }

    /// The kernel answers a wild pointer with `EFAULT`, so only one near a block is followed.
    pub unsafe fn reads_path(self, path: *const c_char) {
        const LONGEST: usize = libc::PATH_MAX as usize;
        if is_checking() && shade::first_forbidden(path.addr(), LONGEST).is_some() {
            // SAFETY: as above.
            unsafe { self.will_read_string(path, LONGEST) };
        }
    }

    /// Checks a read of a string, or of `limit` characters if it is longer. Returns its length.
    #[inline(always)]
    pub unsafe fn reads_string<T: Character>(self, text: *const T, limit: usize) -> usize {
        if !is_checking() {
            return 0;
        }
        // SAFETY: the program was about to read as much.
        let len = unsafe { T::length(text, limit) };
        self.has_read(text, limit.min(len + 1));
        len
    }

    /// For a read that is over, and may have met a guard on its way.
    #[inline(always)]
    pub fn has_read<T>(self, start: *const T, count: usize) {
        #[inline(never)]
        fn has_no_news(start: usize, len: usize) -> bool {
            let block = shade::first_forbidden(start, len).and_then(ledger::around);
            block.is_none_or(|block| block.is_live() && block.was_reported(Access::Read))
        }
        let (address, len) = (start.addr(), count.saturating_mul(size_of::<T>()));
        if is_checking() && !shade::is_plainly_allowed(address, len) && !has_no_news(address, len) {
            self.look_closer(Access::Read, address, len);
        }
        self.check_non_heap(Access::Read, address, len);
    }

    #[inline(always)]
    pub unsafe fn copies_string<T: Character>(self, to: *const T, from: *const T) {
        // SAFETY: as above.
        let count = unsafe { self.reads_string(from, ANY) } + 1;
        self.writes(to, count);
        self.keeps_apart(to, from, count);
    }

    #[inline(always)]
    pub unsafe fn copies_and_pads<T: Character>(self, to: *const T, from: *const T, count: usize) {
        // SAFETY: as above.
        let len = unsafe { self.reads_string(from, count) };
        self.writes(to, count);
        self.keeps_apart(to, from, count.min(len + 1));
    }

    #[inline(always)]
    pub unsafe fn appends<T: Character>(self, to: *const T, from: *const T, limit: usize) {
        // SAFETY: as above.
        let (old, new) = unsafe { (self.reads_string(to, ANY), self.reads_string(from, limit)) };
        self.writes(to.wrapping_add(old), new + 1);
        self.keeps_apart(to.wrapping_add(old), from, limit.min(new + 1));
    }
}

/// No limit on a string's length.
pub const ANY: usize = usize::MAX >> 4;

pub trait Character: Copy + PartialEq + Default {
    /// The C library's function for [`Self::length`], which this library hides.
    fn measurer() -> usize;

    /// # Safety
    /// As for `strnlen`.
    #[inline(always)]
    unsafe fn length(text: *const Self, limit: usize) -> usize {
        type Measurer = unsafe extern "C" fn(usize, usize) -> usize;
        // SAFETY: this is the function's type, and the caller's contract is passed on.
        unsafe { std::mem::transmute::<usize, Measurer>(Self::measurer())(text.addr(), limit) }
    }
}

impl Character for c_char {
    #[inline(always)]
    fn measurer() -> usize {
        static FOUND: Next = Next::new();
        FOUND.get("strnlen\0")
    }
}

impl Character for wchar_t {
    #[inline(always)]
    fn measurer() -> usize {
        static FOUND: Next = Next::new();
        FOUND.get("wcsnlen\0")
    }
}

/// Each row is a function, its form under `_FORTIFY_SOURCE`, and what both do. The second takes the
/// size of the destination after the other arguments.
macro_rules! checked {
    (
        [$($name:ident, $fortified:ident($($argument:ident: $type:ty),*) -> $result:ty:
            $check:ident $range:tt;)*]
        $original:ident; $($others:tt)*
    ) => {
        $crate::sys::interpose! {
            $original;
            $(
                fn $name($($argument: $type),*) -> $result {
                    Call(stringify!($name)).$check $range;
                    $original($($argument),*)
                }

                fn $fortified($($argument: $type,)* room: usize) -> $result {
                    Call(stringify!($name)).$check $range;
                    $original($($argument,)* room)
                }
            )*
            $($others)*
        }
    };
}

pub(super) use checked;
