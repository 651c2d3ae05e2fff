//! Sizes: what glibc would report for a request, what kerf reserves for it, and the header word.
//!
//! A block's *chunk size* is glibc's figure, which the header word reports. Its *block size* is the
//! distance to the next block, which only the heap's own metadata defines.

mod block;
mod class;
mod glibc;

pub use block::Block;
pub use class::SizeClass;
pub use glibc::*;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// The granularity of segments and of the address map, and the size of a slab.
pub const SLICE: usize = 64 * KIB;
/// The size of a transparent huge page where base pages are 4 KiB. kerf uses no larger ones.
pub const HUGE_PAGE: usize = 2 * MIB;
