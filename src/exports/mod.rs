//! The library's symbols and its constructor.
//!
//! The symbols are macros, so that a tool's library can have the same ones over its own allocator.
//! Nothing inside kerf calls an exported name: LLVM knows what they mean, and a program may replace
//! them.

pub mod cxx;
mod glibc;
pub mod hidden;
mod kerf;
pub mod replaced;
mod shared;
mod toolbox;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::api::forward::{self, KerfOrTool};
use crate::sys::{Environment, clib, errno};

/// What the macros' bodies refer to.
pub mod parts {
    pub use super::shared::{Main, start_main};
    pub use super::{cxx, hidden, replaced};
    pub use crate::api::forward::AllocatorTable;
    pub use crate::api::{c, control, mcheck, report, set_first_word, walk};
    pub use crate::sys::clib::{self, Mallinfo};
    pub use crate::sys::elf::Symbols;
    pub use crate::toolbox::{Call, counted, pool::Pool};
    pub use libc;
}

/// Exports glibc's allocation functions and those of `kerf.h`, served by a
/// [`Host`](crate::tool::Host). Also defines `replace_in`, for the library's constructor.
#[macro_export]
macro_rules! export_c_names {
    ($served:ty) => {
        type Served = $served;

        mod glibc_names {
            $crate::export_glibc_names!();
        }
        #[allow(non_camel_case_types, clippy::missing_safety_doc)]
        mod kerf_names {
            $crate::export_kerf_names!();
        }
        #[allow(non_camel_case_types, clippy::missing_safety_doc)]
        mod toolbox_names {
            $crate::export_toolbox_names!();
        }
        use glibc_names::replace_in;
    };
}

#[cfg(all(feature = "malloc", not(any(test, fuzzing))))]
export_c_names!(KerfOrTool);

// SAFETY: only a tool has blocks elsewhere, and it reports a fault.
unsafe impl crate::toolbox::pool::Host for KerfOrTool {
    type Objects = std::convert::Infallible;

    fn has_blocks_elsewhere() -> bool {
        forward::has_tool()
    }
}

/// Sets the heap up for a library that is never unloaded, and returns the process's environment.
///
/// # Safety
/// The caller is a constructor of that library, which runs before those that have no priority.
pub unsafe fn start_for_good() -> Environment {
    cxx::note_initial_objects();
    replaced::find();
    start(true)
}

fn start(is_for_good: bool) -> Environment {
    STARTED.store(true, Relaxed);
    errno::preserve(|| {
        let libc = clib::symbols();
        let environment = Environment::current(libc.is_some());
        crate::api::start(environment, is_for_good);
        #[cfg(all(feature = "malloc", not(any(test, fuzzing))))]
        libc.inspect(replace_in);
        environment
    })
}

static STARTED: AtomicBool = AtomicBool::new(false);

// The first fork handler to be registered is the last to run before a fork, and the heap must not
// be locked until then. So kerf's own libraries start earlier than this.
ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn at_load() {
        if !STARTED.load(Relaxed) {
            start(false);
        }
    }
}
