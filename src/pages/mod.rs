//! Address space and pages: the address map, metadata, new segments, huge pages and purging.
//!
//! Nothing here takes a lock, and any thread may call anything.

mod contents;
mod huge;
mod map;
mod metadata;
mod placement;

pub use contents::{copy_contents, is_densely_written};
pub use huge::{advise_huge_pages, get_whole_huge_pages, uses_huge_pages};
pub use map::{AddressMap, Position};
pub use metadata::Metadata;

use std::sync::atomic::AtomicUsize;

use crate::options::Options;
use crate::policy::DensityPredictor;
use crate::sys;

#[repr(C)]
pub struct Pages {
    pub map: AddressMap,
    pub options: Options,
    /// How many addresses have been tried for new segments.
    placement_count: AtomicUsize,
    pub metadata: Metadata,
    pub density: DensityPredictor,
}

/// Reports damage that the heap has found by itself, possibly with an arena locked.
#[cold]
#[inline(never)]
pub fn report_corruption(description: &str, address: usize) -> ! {
    sys::abandon_locks();
    sys::fatal(format_args!("block {address:#x}: {description}"))
}
