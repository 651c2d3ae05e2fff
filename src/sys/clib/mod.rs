//! The C library. Whatever differs between glibc and musl, or between versions of glibc, is here.

#[cfg_attr(target_env = "musl", path = "musl.rs")]
#[cfg_attr(not(target_env = "musl"), path = "glibc.rs")]
mod host;
mod malloc_h;
pub mod pthread;
pub mod thread_exit;

use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

pub use host::*;
pub use malloc_h::*;

use super::elf::{self, Object, Symbols};

pub type Handler = extern "C" fn();

/// The C library's dynamic symbols. `None` in a static program.
pub fn symbols() -> Option<Symbols> {
    let object = Object::containing(host::landmark())?;
    (!object.holds_kerf()).then(|| object.symbols())?
}

/// Whether a function of the C library loads libraries or looks names up. Name-service modules may do
/// either, so the functions that load those count too.
fn is_loading(name: &[u8]) -> bool {
    let starts_with_one_of = |name: &[u8], starts: &str| {
        let mut starts = starts.split_ascii_whitespace();
        starts.any(|start| name.starts_with(start.as_bytes()))
    };
    match name {
        [b'd', b'l', rest @ ..] => starts_with_one_of(rest, "open mopen sym vsym"),
        [b'g', b'e', b't', rest @ ..] => starts_with_one_of(
            rest,
            "pw grg grn gre groupl sp sg login hostby hostent addrinfo nameinfo net serv proto rpc alias",
        ),
        b"initgroups" | b"innetgr" | b"glob" | b"glob64" | b"wordexp" | b"cuserid" => true,
        _ => name.starts_with(b"__libc_dl") || name.starts_with(b"ether_"),
    }
}

/// Whether anything in the process could come to look a name up in the C library itself.
pub fn may_be_searched(libc: &Symbols) -> bool {
    let user = elf::find_map(|object| {
        let symbols = object.symbols().filter(|_| object != libc.object)?;
        symbols.imports().find(|name| is_loading(name))
    });
    user.is_some()
}

pub fn standard_error() -> *mut libc::FILE {
    unsafe extern "C" {
        safe static stderr: AtomicPtr<libc::FILE>;
    }
    stderr.load(Relaxed)
}

pub fn without_cancellation(work: impl FnOnce()) {
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    const DISABLE: c_int = 1;
    let mut state = 0;
    pthread_setcancelstate(DISABLE, &mut state);
    work();
    pthread_setcancelstate(state, &mut 0);
}
