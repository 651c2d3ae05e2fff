//! The allocator's symbols, served by the chosen tool, and the tools' part in a process's life.

mod exits;
mod inspector;
mod lifecycle;
mod operators;

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys;

#[cfg(not(test))]
kerf::export_c_names!(inspector::Inspector);
#[cfg(not(test))]
kerf::export_cxx_operators!(inspector::Inspector);
#[cfg(not(test))]
kerf::export_as_shared_library!(exits::wrap_main);

/// Serves the programs that have a copy of kerf compiled in.
#[cfg(not(test))]
#[unsafe(export_name = "kerf_tool_allocator_v1")]
static ALLOCATOR_TABLE: kerf::tool::parts::AllocatorTable =
    kerf::tool::parts::AllocatorTable::new::<inspector::Inspector>();

ctor::declarative::ctor! {
    #[ctor(unsafe, naked, link_section = ".init_array.00101")]
    fn at_load() {
        start();
    }
}

static STARTED: AtomicBool = AtomicBool::new(false);

fn start() {
    if STARTED.swap(true, Relaxed) {
        return;
    }
    // SAFETY: the library is linked never to be unloaded.
    let environment = unsafe { kerf::tool::start_for_good() };
    kerf::tool::sys::allow_uncounted_threads();
    sys::errno::preserve(|| {
        #[cfg(not(test))]
        sys::clib::symbols().inspect(replace_in);
        lifecycle::start(environment);
    });
}

/// The loader runs only one library's constructor first, and `libkerf.so` or another may have taken
/// that place. A tool then starts with the first allocation of any constructor.
#[inline(always)]
fn start_if_overtaken() {
    if !STARTED.load(Relaxed) && has_loader_finished() {
        start();
    }
}

#[cold]
fn has_loader_finished() -> bool {
    /// The start of `struct r_debug`.
    #[repr(C)]
    struct Loader {
        version: c_int,
        objects: usize,
        breakpoint: usize,
        state: c_int,
    }
    const CONSISTENT: c_int = 0;
    unsafe extern "C" {
        static _r_debug: Loader;
    }
    // SAFETY: no other thread can be running the loader before this library has started.
    unsafe { _r_debug.version != 0 && _r_debug.state == CONSISTENT }
}
