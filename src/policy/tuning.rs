//! The tuning constants. `docs/architecture.md` explains the mechanisms that use them.

use std::time::Duration;

use crate::size::{HUGE_PAGE, KIB, MIB};

// Purging

/// Dirty bytes that an arena may always keep. It is glibc's initial trim threshold.
pub const MIN_DIRTY_LIMIT: usize = 128 * KIB;
/// An arena may also keep its used bytes divided by this, which covers ordinary fragmentation.
pub const DIRTY_DIVISOR: usize = 16;
/// The most that one cycle of purging and refaulting multiplies the dirty limit by. A loop of any
/// size then stops faulting within a few iterations, and a few bursts retain little.
pub const LIMIT_GROWTH_FACTOR: usize = 4;
/// Dirty bytes that an arena may keep when the purge delay is longer than the default.
pub const LONG_DELAY_DIRTY_LIMIT: usize = 64 * MIB;
/// Epochs that free memory stays unused before it is purged. They add up to the purge delay.
pub const EXPIRY_EPOCHS: u16 = 2;
/// The shortest epoch. Thread caches are flushed in each, however short the purge delay is.
pub const MIN_EPOCH_MS: u64 = 50;
/// Bytes that one call may purge, beyond what it has itself freed or allocated.
pub const PURGE_STEP: usize = 4 * MIB;
/// The fixed cost of a purge, in bytes that take as long. Smaller chunks are not purged eagerly.
pub const PURGE_CALL_COST: usize = 64 * KIB;
/// Frees between two readings of the clock in a busy thread.
pub const TICK_INTERVAL: i32 = 1024;
/// The same while the clock advances between readings, or a decay pass is unfinished. A call that
/// leaves the fast path counts as this many frees.
pub const SHORT_TICK_INTERVAL: i32 = 16;

// Segments and huge pages

/// The bounds of a segment's growth step. Between them it is the arena's size / `SLACK_DIVISOR`.
pub const MIN_SEGMENT_GROWTH: usize = MIB;
pub const MAX_SEGMENT_GROWTH: usize = 64 * MIB;
/// Anything that grows in small steps reserves its size divided by this, to amortise them.
pub const SLACK_DIVISOR: usize = 4;
/// Candidates that a search examines in each bin, among arenas or among addresses.
pub const PROBE_COUNT: usize = 4;
/// Used bytes from which an arena gets huge pages, so that an unfilled one is a small share.
pub const MIN_HUGE_PAGE_USAGE: usize = 2 * HUGE_PAGE;
/// Blocks up to this size are dense by construction: their headers touch half of all pages.
pub const MAX_DENSE_BLOCK_SIZE: usize = 8 * KIB;
/// Pages that must all be written for a block to count as dense.
pub const DENSITY_SAMPLE_COUNT: u64 = 4;
/// One in this many mapped blocks is sampled while those of its size are sparse.
pub const SPARSE_SAMPLE_INTERVAL: u8 = 128;
/// Distinct page offsets of mapped blocks in huge pages, so that they use different cache sets.
pub const CACHE_COLOR_COUNT: usize = 16;

// Slabs

/// Bytes of a class that a single-threaded process gets as chunks before its first slab.
pub const SLAB_THRESHOLD: usize = 2 * KIB;
/// Slabs that a class has before it gets call-site partitions. Each leaves part of a slab empty.
pub const PARTITION_SLAB_COUNT: usize = 16;
/// Slabs that an arena adds while a class is not refilled, before other classes may reuse its slabs.
pub const IDLE_CLASS_SLAB_COUNT: u16 = 16;
/// Free bytes from which a partition or an arena has a surplus for others to use.
pub const MIN_SURPLUS: usize = 256 * KIB;

// Thread caches

/// Bytes that all thread caches may hold together. One may hold half of it.
pub const TOTAL_CACHE_BUDGET: usize = 16 * MIB;
/// Bytes of capacity that a miss justifies, if a larger bin would have avoided it.
pub const CAPACITY_PER_MISS: usize = 4 * KIB;
/// The first and the largest refill of a slab class. The first keeps threads off each other's lines.
pub const MIN_BATCH_BYTES: usize = 256;
pub const MAX_BATCH_BYTES: usize = 4 * KIB;
/// The most blocks that one refill or flush moves, which bounds its latency.
pub const MAX_BATCH_SIZE: usize = 128;
/// Calls that a thread makes for each existing cache before it gets one, so that thousands of
/// short-lived threads create few.
pub const CALLS_PER_CACHE: usize = 4;

// Fork

/// How long a call waits for a fork, which may need a C library lock that the caller holds.
pub const FORK_TIMEOUT: Duration = Duration::from_millis(2);
