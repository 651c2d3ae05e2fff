//! The `scanf` family and `gets`: what each conversion stores.
//!
//! The length of a string is known only afterwards, when an overrun may have destroyed the callers'
//! frames. So the bounds and the stack are taken before the call, and compared after it.

use std::ffi::{c_char, c_int, c_void};
use std::{mem, ptr, slice};

use libc::wchar_t;

use super::call::{ANY, Call, Character, Text, is_checking};
use super::cursor::Cursor;
use super::format::MOST_ARGUMENTS;
use crate::check::full_stack;
use crate::check::ledger::Access;
use crate::check::variables::{self, Bounds};
use crate::process;
use crate::stack::StackId;
use crate::sys::variadic::{Arguments, Class};
use crate::sys::{Next, interpose};

#[derive(Clone, Copy)]
enum Stored {
    Bytes(usize),
    String { is_wide: bool },
}

/// A conversion that takes an argument.
#[derive(Clone, Copy)]
struct Conversion {
    position: Option<usize>,
    stored: Stored,
    /// All but `%n` count towards the function's result.
    is_counted: bool,
}

/// The next one. `None` also at a conversion that is unknown or ambiguous.
fn parse_conversion(cursor: &mut Cursor) -> Option<Conversion> {
    loop {
        cursor.take_while(|byte| byte != b'%');
        cursor.take_byte()?;
        let position = cursor.parse_position();
        let is_suppressed = cursor
            .take_while(|byte| b"*'I".contains(&byte))
            .contains(&b'*');
        let width = cursor.parse_number();
        let is_allocated = cursor.skip_byte(b'm');
        let size = cursor.take_while(|byte| b"hlLqjzt".contains(&byte));
        let letter = cursor.take_byte()?;
        let is_wide = !size.is_empty() || letter.is_ascii_uppercase();
        if letter == b'[' {
            cursor.skip_byte(b'^');
            cursor.skip_byte(b']');
            cursor.take_while(|byte| byte != b']');
        }
        let stored = match (letter, size) {
            (b'%', _) => continue,
            // Before C99, `%as` allocates a string.
            (b'a', b"") if matches!(cursor.0, [b's' | b'S' | b'[', ..]) => return None,
            (b'p', _) => Stored::Bytes(size_of::<usize>()),
            _ if is_allocated => Stored::Bytes(size_of::<usize>()),
            (b's' | b'S' | b'[', _) => Stored::String { is_wide },
            (b'c' | b'C', _) if is_wide => {
                Stored::Bytes(width.max(1).saturating_mul(size_of::<wchar_t>()))
            }
            (b'c', _) => Stored::Bytes(width.max(1)),
            _ if b"diouxXbn".contains(&letter) => Stored::Bytes(match size {
                b"hh" => 1,
                b"h" => 2,
                b"" => 4,
                _ => 8,
            }),
            _ if b"aAeEfFgG".contains(&letter) => Stored::Bytes(match size {
                b"" => 4,
                b"l" => 8,
                _ => 16,
            }),
            _ => return None,
        };
        if !is_suppressed {
            return Some(Conversion {
                position,
                stored,
                is_counted: letter != b'n',
            });
        }
    }
}

/// A buffer that a call is about to fill.
struct Destination {
    address: usize,
    /// Its bounds and the call's stack, if it is a variable.
    variable: Option<(Bounds, StackId)>,
}

impl Destination {
    fn new(address: usize) -> Self {
        let bounds = variables::find_bounds(address);
        Self {
            address,
            variable: bounds.map(|bounds| (bounds, process::uninterrupted(full_stack))),
        }
    }

    /// # Safety
    /// The call has stored such a value.
    unsafe fn check(&self, call: Call, stored: Stored) {
        // SAFETY: by the caller's contract.
        let len = unsafe {
            match stored {
                Stored::Bytes(len) => len,
                Stored::String { is_wide: false } => c_char::length(self.address as _, ANY) + 1,
                Stored::String { is_wide: true } => {
                    (wchar_t::length(self.address as _, ANY) + 1) * size_of::<wchar_t>()
                }
            }
        };
        match &self.variable {
            Some((bounds, stack)) if bounds.is_overrun(Access::Write, len) => {
                bounds.report(call.0, Access::Write, len, *stack)
            }
            _ => call.writes(self.address as *const u8, len),
        }
    }
}

/// Runs `scan`, and checks the conversions that it has assigned.
///
/// # Safety
/// `format` and `list` are the arguments of a call of the `scanf` family, which `scan` makes.
#[inline(never)]
unsafe fn check_scan(
    call: Call,
    format: *const c_char,
    mut list: Arguments,
    scan: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: by the caller's contract. Every argument is a pointer.
    unsafe {
        let Some(format_len) = call.will_read_string(format, ANY) else {
            return scan();
        };
        let (mut cursor, first_argument) = (
            Cursor(slice::from_raw_parts(format.cast(), format_len)),
            list,
        );
        let mut pending = [const { None }; MOST_ARGUMENTS];
        let mut counted = 0;
        for slot in &mut pending {
            let Some(conversion) = parse_conversion(&mut cursor) else {
                break;
            };
            if let Some(position) = conversion.position {
                list = first_argument;
                (0..position).for_each(|_| _ = list.next(Class::Word));
            }
            let address = list.next(Class::Word);
            // The result does not tell whether a `%n` was reached.
            if conversion.is_counted {
                *slot = Some((counted, conversion.stored, Destination::new(address)));
                counted += 1;
            }
        }
        let assigned_count = scan();
        for (index, stored, destination) in pending.iter().flatten() {
            if *index < assigned_count {
                destination.check(call, *stored);
            }
        }
        assigned_count
    }
}

/// Each row is a function, its form with a `va_list`, its name in reports, and any argument that
/// comes before the format. The originals are found when called, as glibc before 2.38 lacks some.
macro_rules! scanners {
    ($($name:ident, $listed:ident: $shown:literal $(, $source:ident)?;)*) => {$(
        mod $name {
            use super::*;

            unsafe fn scan(
                call: Call, $($source: *mut c_void,)? format: *const c_char, list: *mut Arguments
            ) -> c_int {
                static FOUND: Next = Next::new();
                // SAFETY: this is the function's type, and the caller's contract is passed on.
                unsafe {
                    let original: unsafe extern "C" fn(
                        $(scanners!(@type $source),)? *const c_char, *mut Arguments,
                    ) -> c_int =
                        mem::transmute(FOUND.get(concat!(stringify!($listed), "\0")));
                    if !is_checking() {
                        return original($($source,)? format, list);
                    }
                    $(scanners!(@check call, $source, $source);)?
                    check_scan(call, format, *list, || original($($source,)? format, list))
                }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $listed(
                $($source: *mut c_void,)? format: *const c_char, list: *mut Arguments
            ) -> c_int {
                // SAFETY: the caller's contract is passed on.
                unsafe { scan(Call(concat!("v", $shown)), $($source,)? format, list) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name(
                $($source: *mut c_void,)? format: *const c_char, mut list: ...
            ) -> c_int {
                // SAFETY: the same, and `list` is a `va_list`.
                unsafe { scan(Call($shown), $($source,)? format, ptr::from_mut(&mut list).cast()) }
            }
        }
    )*};
    (@type $source:ident) => { *mut c_void };
    (@check $call:ident, stream, $source:ident) => {};
    (@check $call:ident, text, $source:ident) => { $call.will_read_string($source.cast::<c_char>(), ANY) };
}

scanners! {
    scanf, vscanf: "scanf";
    fscanf, vfscanf: "fscanf", stream;
    sscanf, vsscanf: "sscanf", text;
    __isoc99_scanf, __isoc99_vscanf: "scanf";
    __isoc99_fscanf, __isoc99_vfscanf: "fscanf", stream;
    __isoc99_sscanf, __isoc99_vsscanf: "sscanf", text;
    __isoc23_scanf, __isoc23_vscanf: "scanf";
    __isoc23_fscanf, __isoc23_vfscanf: "fscanf", stream;
    __isoc23_sscanf, __isoc23_vsscanf: "sscanf", text;
}

interpose! {
    original;

    fn gets(to: Text) -> Text {
        let destination = Destination::new(to.addr());
        let line = original(to);
        if !line.is_null() {
            destination.check(Call("gets"), Stored::String { is_wide: false });
        }
        line
    }
}
