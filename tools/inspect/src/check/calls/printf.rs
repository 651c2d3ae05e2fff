//! The `printf` family: its format, its strings and numbers, and the buffer that it fills.
//!
//! Each export looks at its arguments and then jumps to the original, so that a block allocated in
//! there has the stack that it would have had.

use std::ffi::{c_char, c_int};
use std::{mem, ptr, slice};

use libc::wchar_t;

use super::call::{ANY, Call, Character, is_checking};
use super::format::{Format, MOST_ARGUMENTS, Precision};
use crate::check::{annotations, shade, variables};
use crate::sys::variadic::{Arguments, Class, inspect_then_forward};
use crate::sys::{Next, errno};

/// How far `sprintf` is assumed to reach. Red zones are left to catch a longer text.
const LONGEST_OUTPUT: usize = 16 << 10;

/// Where the text goes. A buffer is the first argument, and its size the second.
#[derive(Clone, Copy)]
enum Output {
    Elsewhere,
    Buffer,
    SizedBuffer,
}

/// How a function gets what follows its format.
#[derive(Clone, Copy)]
enum Rest {
    Variadic,
    InList,
}

impl Call {
    /// `before` arguments come ahead of the format.
    unsafe fn prints(self, arguments: &mut Arguments, output: Output, before: usize, rest: Rest) {
        // SAFETY: the program has passed these arguments, and those that the format names.
        unsafe {
            let mut fixed = [0; 5];
            fixed[..=before].fill_with(|| arguments.next(Class::Word));
            let format = fixed[before] as *const c_char;
            if format.is_null() {
                return;
            }
            let list = match rest {
                Rest::Variadic => *arguments,
                Rest::InList => *(arguments.next(Class::Word) as *const Arguments),
            };
            self.will_read_string(format, ANY);
            self.inserts(
                slice::from_raw_parts(format.cast(), c_char::length(format, ANY)),
                list,
            );
            match output {
                Output::Elsewhere => {}
                Output::Buffer => self.fills(fixed[0], ANY, format, list),
                Output::SizedBuffer => self.fills(fixed[0], fixed[1], format, list),
            }
        }
    }

    unsafe fn inserts(self, format: &[u8], mut list: Arguments) {
        if !format.contains(&b'%') {
            return;
        }
        let Format {
            classes,
            insertions,
            numbers,
        } = &Format::parse(format);
        let mut values = [None; MOST_ARGUMENTS];
        for (value, class) in values
            .iter_mut()
            .zip(classes.iter().map_while(|&class| class))
        {
            // SAFETY: the format says that it is there.
            *value = Some(unsafe { list.next(class) });
        }
        for (index, value) in values.iter().map_while(|&value| value).enumerate() {
            if let Some(number) = numbers[index] {
                self.prints_number(number, value, format.as_ptr().addr() + index);
            }
            let (Some(insertion), text) = (insertions[index], value) else {
                continue;
            };
            let limit = match insertion.precision {
                None => ANY,
                Some(Precision::Given(limit)) => limit,
                // A negative one is as none.
                Some(Precision::InArgument(at)) => {
                    values[at].map_or(0, |limit| usize::try_from(limit as c_int).unwrap_or(ANY))
                }
            };
            // SAFETY: the program was about to read as much. For wide characters a precision counts
            // the bytes that they become, so only the first is certain.
            unsafe {
                match insertion.is_wide {
                    false => self.prints_string(text as *const c_char, limit),
                    true if limit == ANY => _ = self.will_read_string(text as *const wchar_t, ANY),
                    true => _ = self.will_read_string(text as *const wchar_t, limit.min(1)),
                }
            }
        }
    }

    /// The text is measured only if the buffer could be too short for it.
    unsafe fn fills(self, buffer: usize, size: usize, format: *const c_char, mut list: Arguments) {
        type Measurer =
            unsafe extern "C" fn(*mut u8, usize, *const c_char, &mut Arguments) -> c_int;
        let reach = if size == ANY { LONGEST_OUTPUT } else { size };
        if shade::first_forbidden(buffer, reach).is_none()
            && !variables::may_overrun(buffer, reach)
            && !annotations::is_active()
        {
            return;
        }
        // SAFETY: this is the function's type, and the arguments are the program's.
        let len = errno::preserve(|| unsafe {
            mem::transmute::<usize, Measurer>(vsnprintf::address())(
                ptr::null_mut(),
                0,
                format,
                &mut list,
            )
        });
        if let Ok(len) = usize::try_from(len) {
            self.writes(buffer as *const u8, size.min(len + 1));
        }
    }
}

/// Each row is a function, its form with a `va_list`, where the text goes, and how many arguments
/// come before the format. A row with `as` is the `_FORTIFY_SOURCE` form of the function named.
macro_rules! printers {
    ($($name:ident, $listed:ident $(as $plain:ident)?: $output:ident, $before:literal;)*) => {
        $(
            printers!(@one $name, [$(stringify!($plain),)? stringify!($name)][0], $output, $before, Variadic);
            printers!(@one $listed, [$(concat!("v", stringify!($plain)),)? stringify!($listed)][0], $output, $before, InList);
        )*

        pub fn find_originals() {
            $($name::address(); $listed::address();)*
        }
    };
    (@one $name:ident, $shown:expr, $output:ident, $before:literal, $rest:ident) => {
        mod $name {
            use super::*;

            pub fn address() -> usize {
                static FOUND: Next = Next::new();
                FOUND.get(concat!(stringify!($name), "\0"))
            }

            unsafe fn inspect(arguments: &mut Arguments) -> usize {
                if is_checking() {
                    // SAFETY: the row describes the function.
                    unsafe { Call($shown).prints(arguments, Output::$output, $before, Rest::$rest) };
                }
                address()
            }

            inspect_then_forward!($name, inspect);
        }
    };
}

printers! {
    printf, vprintf: Elsewhere, 0;
    fprintf, vfprintf: Elsewhere, 1;
    dprintf, vdprintf: Elsewhere, 1;
    asprintf, vasprintf: Elsewhere, 1;
    syslog, vsyslog: Elsewhere, 1;
    sprintf, vsprintf: Buffer, 1;
    snprintf, vsnprintf: SizedBuffer, 2;
    __printf_chk, __vprintf_chk as printf: Elsewhere, 1;
    __fprintf_chk, __vfprintf_chk as fprintf: Elsewhere, 2;
    __dprintf_chk, __vdprintf_chk as dprintf: Elsewhere, 2;
    __asprintf_chk, __vasprintf_chk as asprintf: Elsewhere, 2;
    __syslog_chk, __vsyslog_chk as syslog: Elsewhere, 2;
    __sprintf_chk, __vsprintf_chk as sprintf: Buffer, 3;
    __snprintf_chk, __vsnprintf_chk as snprintf: SizedBuffer, 4;
}
