//! A fast, checked, glibc-compatible malloc for Linux.
//!
//! ```
//! #[global_allocator]
//! static ALLOCATOR: kerf::Kerf = kerf::Kerf;
//!
//! let block = vec![0_u8; 1 << 20];
//! assert!(kerf::stats().live >= block.len());
//! ```
//!
//! That serves Rust's allocations. The default feature, `malloc`, also replaces C's.
//!
//! A module imports only from those before it: `sys`, `options`, `collections`, `size`, `policy`,
//! `pages`, `segment` or `mapped`, `slab`, `arena`, `cache`, `heap`, `api`, `toolbox`, `exports`, `model`.
//! `docs/architecture.md` has the pictures.

mod api;
mod arena;
mod cache;
mod collections;
mod exports;
mod heap;
mod mapped;
#[cfg(any(test, fuzzing))]
pub mod model;
mod options;
mod pages;
mod policy;
mod segment;
mod size;
mod slab;
mod sys;
mod toolbox;

pub use api::{Kerf, stats};
pub use heap::Stats;

/// For building a library on kerf's heap, as `libkerf.so` and `libkerf_inspect.so` are built.
///
/// A tool is an [`Allocator`](tool::Allocator) that wraps [`Kerf`]. It depends on this crate
/// without the `malloc` feature, takes C's names with [`export_c_names!`], and looks at the heap
/// through the functions here. Unlike the rest of the crate, this may change in any release.
pub mod tool {
    pub use crate::api::tool::*;
    pub use crate::exports::cxx::Operators;
    pub use crate::exports::start_for_good;
    pub use crate::toolbox::counted::is_payload as is_counted_payload;
    pub use crate::toolbox::pool::{Blocks, Host, Objects};

    /// What the exporting macros are written in.
    #[doc(hidden)]
    pub use crate::exports::parts;
}
