//! The table by which another process can add up the heap's figures. `docs/stats.md` specifies it.
//!
//! Any change to it needs a new [`VERSION`].

/// The type of the ELF note, whose name is "kerf".
pub const VERSION: u32 = 1;
/// In place of an offset.
pub const NONE: u32 = u32::MAX;

/// Unused entries are zeros.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    pub chains: [Chain; 8],
    pub terms: [Term; 48],
    pub classes: [SizeClass; 256],
    /// Those of the counters, each followed by a space.
    pub names: [u8; 1024],
}

/// A list of records of one kind.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Chain {
    /// In the heap: the first link if `is_embedded` is 1, and otherwise a pointer to it.
    pub first: u32,
    pub is_embedded: u32,
    /// In a link: a pointer to the next.
    pub next: u32,
    /// In a link: a pointer to the record, unless the link is the record.
    pub record: u32,
    /// In a record: 32 bits that are not zero while it is being changed.
    pub lock: u32,
}

/// For each record of a chain, `count` unsigned numbers, each of which adds to a figure.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Term {
    pub figure: u32,
    pub chain: u32,
    pub offset: u32,
    /// 4 or 8 bytes.
    pub width: u32,
    pub count: u32,
    pub stride: u32,
    pub factor: i32,
    pub scale: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SizeClass {
    pub room: u32,
    /// 0 if its blocks are chunks.
    pub slots_per_run: u32,
}

/// What a term's number `n` is multiplied by, besides its factor.
pub mod scale {
    pub const ONE: u32 = 0;
    /// The room of class `n`.
    pub const ROOM: u32 = 1;
    /// The room of all the slots in a run of class `n`.
    pub const RUN: u32 = 2;
}

pub mod figure {
    /// By class: bytes in slots that are in use or in a cache.
    pub const SLOTS: u32 = 1;
    pub const CHUNKS: u32 = 2;
    pub const LARGE: u32 = 3;
    /// By class: bytes in all caches.
    pub const CACHED: u32 = 4;
    /// By class: bytes in the caches of threads that have ended.
    pub const ORPHANED: u32 = 5;
    /// Live and idle bytes.
    pub const HELD: u32 = 6;
    pub const METADATA: u32 = 7;
    pub const MAPPED: u32 = 8;
    /// How many threads have a cache.
    pub const CACHES: u32 = 9;
    /// Counts its chain's records, and reads nothing.
    pub const ARENAS: u32 = 10;
    /// By name.
    pub const COUNTERS: u32 = 11;
}

#[cfg(feature = "bytemuck")]
// SAFETY: it is `repr(C)` and made of 32-bit integers and a whole number of words of bytes.
unsafe impl bytemuck::Zeroable for Table {}
#[cfg(feature = "bytemuck")]
// SAFETY: as above.
unsafe impl bytemuck::Pod for Table {}
