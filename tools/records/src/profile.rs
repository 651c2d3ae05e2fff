//! The logbook: the file in which one process keeps its profile.
//!
//! The process maps the file and counts in place, so the figures outlive a crash, a kill or an
//! `exec`, and the command can read them at any time. It is sparse:
//!
//! ```text
//! | Header, request | Sites | Journal | Peak | Latest |
//! 0                 FRONT   each of these windows is `Header::window` bytes long
//! ```

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

pub const VERSION: u64 = 2;

/// The folder in which each process makes its logbook.
pub const FOLDER_VARIABLE: &str = "KERF_PROFILE_DIR";
/// Bytes between samples, or 0 to record every block. Unset, it grows as the program runs.
pub const INTERVAL_VARIABLE: &str = "KERF_PROFILE_INTERVAL";
/// A sample's weight has 32 bits.
pub const WIDEST_FIXED_INTERVAL: u64 = 256 << 20;
pub const DEPTH_VARIABLE: &str = "KERF_PROFILE_DEPTH";
pub const EXTENSION: &str = "logbook";

/// A multiple of every page size.
pub const FRONT: u64 = 64 << 10;
/// The only word that the command writes. Raising it above [`Header::served`] asks for a survey.
pub const REQUEST: usize = size_of::<Header>();

pub const SIZE_BUCKETS: usize = 48;
pub const MOMENTS: usize = 512;

#[derive(Clone, Copy)]
pub enum Window {
    /// An array of [`Site`].
    Sites,
    /// A stream of [`Entry`], in postcard.
    Journal,
    /// A [`Survey`] from near the peak of live memory, in postcard.
    Peak,
    /// The most recent other survey.
    Latest,
}

impl Window {
    pub const ALL: [Self; 4] = [Self::Sites, Self::Journal, Self::Peak, Self::Latest];

    pub fn offset(self, window: u64) -> u64 {
        FRONT + self as u64 * window
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// Zero until the logbook is ready.
    pub version: u64,
    pub pid: u64,
    /// Milliseconds since 1970.
    pub started: u64,
    /// The process that loaded this program, which is an ancestor after `fork`, and when it did.
    pub loaded_by: u64,
    pub loaded: u64,
    /// Rises several times a second while the process runs.
    pub beat: u64,
    pub window: u64,
    /// How much of each window is complete.
    pub filled: [u64; 4],
    /// Odd while a survey is being replaced.
    pub rewrites: u64,
    pub served: u64,
    pub flags: u64,
    pub total: Site,
    pub peak_microseconds: u64,
    pub moments: u64,
    /// Allocations by [`size_bucket`].
    pub sizes: [Amount; SIZE_BUCKETS],
    pub timeline: [Moment; MOMENTS],
}

/// Some blocks went unsampled, so the figures are estimates.
pub const ESTIMATED: u64 = 1;
/// The process called `exit` or `_exit`, and [`Window::Latest`] is from then.
pub const EXITED: u64 = 2;
/// Memory or disk space ran out, and some blocks went uncounted.
pub const INCOMPLETE: u64 = 4;
/// PYTHONMALLOC tells Python to take its objects from `malloc`.
pub const PYTHON_ON_MALLOC: u64 = 8;

/// Bucket `n` holds the sizes up to `1 << n`.
pub fn size_bucket(size: u64) -> usize {
    (size.next_power_of_two().ilog2() as usize).min(SIZE_BUCKETS - 1)
}

#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Amount {
    pub bytes: u64,
    /// A sample stands for a fractional number of blocks.
    pub blocks: f64,
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.blocks += other.blocks;
    }
}

/// The counters of one call stack.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    pub allocated: Amount,
    pub live: Amount,
    /// What was live at the process's peak number `peaks`.
    pub noted_at_peak: Amount,
    pub peaks: u64,
}

impl Site {
    /// A site that has not changed since the latest peak still holds what it held then. So a new
    /// peak costs one increment, and not a pass over all sites.
    pub fn at_peak(&self, total: &Site) -> Amount {
        if self.peaks == total.peaks {
            self.noted_at_peak
        } else {
            self.live
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Moment {
    pub microseconds: u64,
    pub live: u64,
    pub resident: u64,
}

/// `Module` and `Frame` are those of the records' format.
#[derive(Serialize, Deserialize)]
pub enum Entry<Command, Module, Frames> {
    Command(Command),
    /// A module and the index by which frames know it. It precedes them.
    Module(usize, Module),
    /// The stack of the next site.
    Stack(Frames),
}

/// Where resident memory was at one moment.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub microseconds: u64,
    pub split: Split,
    pub holders: Vec<Holder>,
    pub map: HeapMap,
}

/// Resident bytes, each counted once. The profiler's own are left out.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Split {
    /// What the program asked for and has not freed.
    pub live: u64,
    /// Headers and rounding around that.
    pub internal: u64,
    /// Free space in pages that also hold a live block.
    pub external: u64,
    /// Pages that hold no live block.
    pub returnable: u64,
    /// The allocator's descriptors and caches.
    pub bookkeeping: u64,
    /// Not heap: code and mapped files.
    pub files: u64,
    /// Not heap: stacks, globals and the program's own mappings.
    pub other: u64,
}

/// A site with live blocks, which may have been inherited through `fork`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Holder {
    pub site: u32,
    pub live: Amount,
    /// Its share of [`Split::external`].
    pub pinned: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HeapMap {
    /// In address order.
    pub spans: Vec<Span>,
    /// Bytes to a cell. Each span starts a new cell.
    pub cell: u64,
    /// For each cell, the share of it that is in use, out of 255.
    pub used: Vec<u8>,
    /// For each cell, the share of it that is resident, out of 255.
    pub resident: Vec<u8>,
    /// The address and room of every used block, if they are few.
    pub blocks: Option<Vec<(u64, u64)>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Span {
    pub address: u64,
    pub len: u64,
    pub kind: SpanKind,
    pub arena: Option<u32>,
    /// The room of each block, in a run.
    pub slot: u64,
    pub used: u64,
    pub resident: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SpanKind {
    Run,
    Chunks,
    Mapped,
    Pool,
}
