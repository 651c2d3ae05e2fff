//! What a `new` that fails needs of the C++ library, by the names of the Itanium ABI.
//!
//! The imports are weak, so a C program needs no such library, and a program that has it linked in
//! exports them. One that comes later, with a plugin, is searched for.

use std::ffi::c_int;
use std::mem::transmute;
use std::ptr::with_exposed_provenance_mut;

use crate::size::WORD;
use crate::sys::elf;

macro_rules! symbol {
    ($name:ident) => {
        match elf::optional_import!($name).expose_provenance() {
            0 => elf::first_definition(stringify!($name)),
            address => Some(address),
        }
    };
}

/// `std::get_new_handler()`.
pub fn new_handler() -> Option<usize> {
    // SAFETY: these are the functions' types.
    let handler = unsafe {
        if let Some(get) = symbol!(_ZSt15get_new_handlerv) {
            transmute::<usize, extern "C" fn() -> usize>(get)()
        } else {
            // GCC 4.8's library has only `std::set_new_handler`.
            let set = elf::first_definition("_ZSt15set_new_handlerPFvvE")?;
            let set = transmute::<usize, extern "C" fn(usize) -> usize>(set);
            let handler = set(0);
            set(handler);
            handler
        }
    };
    (handler != 0).then_some(handler)
}

/// `__cxa_throw`, and the arguments with which it throws a `std::bad_alloc`.
pub fn bad_alloc() -> Option<(usize, [usize; 3])> {
    let (throw, kind) = (symbol!(__cxa_throw)?, symbol!(_ZTISt9bad_alloc)?);
    let (allocate, methods) = (
        symbol!(__cxa_allocate_exception)?,
        symbol!(_ZTVSt9bad_alloc)?,
    );
    // SAFETY: this is its type. The object is one pointer, which skips the table's first two words.
    let exception = unsafe {
        let exception = transmute::<usize, extern "C" fn(usize) -> usize>(allocate)(WORD);
        with_exposed_provenance_mut::<usize>(exception).write(methods + 2 * WORD);
        exception
    };
    let no_destructor = 0;
    Some((throw, [exception, kind, no_destructor]))
}

/// Reads a frame's table of handlers for the unwinder.
pub extern "C" fn personality(
    version: c_int,
    actions: c_int,
    a: usize,
    b: usize,
    c: usize,
) -> c_int {
    const CONTINUE_UNWIND: c_int = 8;
    type Personality = extern "C" fn(c_int, c_int, usize, usize, usize) -> c_int;
    match symbol!(__gxx_personality_v0) {
        // SAFETY: this is its type.
        Some(found) => unsafe { transmute::<usize, Personality>(found)(version, actions, a, b, c) },
        None => CONTINUE_UNWIND,
    }
}

/// The body of `catch (...) { return nullptr; }`.
pub extern "C" fn discard(exception: usize) -> usize {
    if let (Some(begin), Some(end)) = (symbol!(__cxa_begin_catch), symbol!(__cxa_end_catch)) {
        // SAFETY: these are their types.
        unsafe {
            transmute::<usize, extern "C" fn(usize) -> usize>(begin)(exception);
            transmute::<usize, extern "C" fn()>(end)();
        }
    }
    0
}
