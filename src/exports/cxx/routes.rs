//! Who has replaced which operator. The first call of any operator finds out.
//!
//! A replacement is a definition that the loader would have preferred to the C++ library's. Those of
//! an allocator whose `malloc` kerf hides are hidden with it.

use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use super::{Form, Library};
use crate::exports::{hidden, replaced};
use crate::sys::elf::{self, Object, Symbols};
use crate::sys::errno;

const UNKNOWN: u8 = 0;
const DIRECT: u8 = 1;
const STANDING_ASIDE: u8 = 2;

/// Its Release, after the tables are filled, pairs with the Acquire in `are_replaced`.
static STATE: AtomicU8 = AtomicU8::new(UNKNOWN);
/// By form: the replacement that everyone calls, or zero.
static FIRST: Table = [const { AtomicUsize::new(0) }; _];
/// The same among those that kerf hides. A replacement that hides kerf's may be what is calling it.
static NEXT: Table = [const { AtomicUsize::new(0) }; _];
type Table = [AtomicUsize; Form::INDICES];

/// How many objects came with the program, and so are never unloaded.
static INITIAL_OBJECTS: AtomicUsize = AtomicUsize::new(usize::MAX);

/// What the linker made of each operator's name. In `libkerf.a` they are weak.
pub struct Linked {
    pub addresses: [usize; Form::COUNT],
    pub own: Range<usize>,
}

pub fn note_initial_objects() {
    let mut count = 0;
    elf::for_each(|_| count += 1);
    INITIAL_OBJECTS.store(count, Relaxed);
}

/// Whether nothing is replaced, as far as is known yet.
#[inline(always)]
pub fn are_direct() -> bool {
    STATE.load(Relaxed) == DIRECT
}

#[inline]
pub fn are_replaced<L: Library>() -> bool {
    if STATE.load(Acquire) == UNKNOWN {
        errno::preserve(|| find(L::linked));
    }
    STATE.load(Acquire) == STANDING_ASIDE
}

/// Valid after `are_replaced`.
#[inline]
pub fn replacement(form: Form) -> Option<usize> {
    let table = if form.has(Form::PASSED_ON) {
        &FIRST
    } else {
        &NEXT
    };
    Some(table[form.index()].load(Relaxed)).filter(|&address| address != 0)
}

#[cold]
#[inline(never)]
fn find(linked: fn() -> Linked) {
    let Linked { addresses, own } = linked();
    for ((form, _), address) in Form::all().zip(addresses) {
        if !own.contains(&address) {
            FIRST[form.index()].store(address, Relaxed);
        }
    }
    let (mut position, mut is_after_kerf) = (0, false);
    // One bit for each form that a C++ library has defined, or that has its entry in `NEXT`.
    let mut settled = 0_u32;
    let mut plugins = [None; Form::INDICES];
    elf::for_each(|object| {
        position += 1;
        is_after_kerf |= object.holds_kerf();
        let Some(symbols) = object.symbols().filter(|_| !object.holds_kerf()) else {
            return;
        };
        if settled.count_ones() as usize == Form::COUNT
            || is_after_kerf && hidden::is_allocator(&symbols)
        {
            return;
        }
        for (form, name) in Form::all().filter(move |(form, _)| settled >> form.index() & 1 == 0) {
            let Some(address) = symbols.address(name) else {
                continue;
            };
            if is_cxx_library(&symbols) {
                settled |= 1 << form.index();
                continue;
            }
            _ = FIRST[form.index()].compare_exchange(0, address, Relaxed, Relaxed);
            if is_after_kerf {
                NEXT[form.index()].store(address, Relaxed);
                settled |= 1 << form.index();
            }
            if position > INITIAL_OBJECTS.load(Relaxed) {
                plugins[form.index()] = Some(object);
            }
        }
    });
    plugins.into_iter().flatten().for_each(keep_loaded);
    let is_any = replaced::is_any() || FIRST.iter().any(|address| address.load(Relaxed) != 0);
    STATE.store(if is_any { STANDING_ASIDE } else { DIRECT }, Release);
}

pub fn is_cxx_library(symbols: &Symbols) -> bool {
    let name = symbols.soname();
    name.starts_with(b"libstdc++") || name.starts_with(b"libc++") || name.starts_with(b"libcxxrt")
}

/// A plugin of a C program may bring the process's first operators. The loader would keep it for as
/// long as the C++ library was bound to them.
fn keep_loaded(plugin: Object) {
    if let Some(dlopen) = elf::first_definition("dlopen") {
        // SAFETY: this is its type, and it loads nothing.
        unsafe {
            let dlopen: unsafe extern "C" fn(*const c_char, c_int) -> usize =
                std::mem::transmute(dlopen);
            dlopen(
                plugin.path().as_ptr(),
                libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
            );
        }
    }
}
