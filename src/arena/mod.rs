//! Arenas: segments and slabs behind one lock each, and what all of them share.
//!
//! Any thread may lock any arena, so no memory waits for its owner to wake. No system call is made
//! under an arena's lock. The lock order is
//!
//! ```text
//!   thread registry -> arena list -> one arena -> (try only) a second arena -> mapped blocks
//! ```
//!
//! except that a freeze takes every arena, oldest first.

mod allocate;
mod live;
mod misuse;
mod purge;
mod release;
mod select;
mod walk;

pub use allocate::AllocationError;
pub use live::{Live, LiveChunk, LiveSlot};
pub use misuse::Call;
pub use purge::TrimMode;
pub use select::Home;
pub use walk::{Area, Entry, State, Tier};

use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use crate::mapped::MappedBlocks;
use crate::pages::Pages;
use crate::policy::{Counters, DirtyLimit, Usage};
use crate::segment::Segments;
use crate::size::SizeClass;
use crate::slab::Slabs;
use crate::sys::{Mutex, MutexGuard};

/// Bounds the arenas that a process allocates from.
const SLOT_COUNT: usize = 256;

/// All zeros is an empty one.
#[repr(C, align(64))]
pub struct Arena {
    number: u32,
    /// Its used bytes at a fork, if the child leaves its free memory alone so as to share the pages.
    inherited_bytes: AtomicUsize,
    /// Whether an allocation has left purging to the next free.
    has_peak_debt: AtomicBool,
    next: AtomicPtr<Arena>,
    /// Blocks that were freed while the lock was held, linked through their first words.
    deferred: AtomicUsize,
    /// Bytes freed since the arena's own threads last allocated. A hint, so updates may be lost.
    surplus_bytes: AtomicUsize,
    pub counters: Counters,
    pub state: Mutex<ArenaState>,
}

#[repr(C)]
pub struct ArenaState {
    /// The arena to borrow from first: the last one that had a surplus.
    victim: Option<&'static Arena>,
    /// Whether its own threads have allocated in this epoch.
    is_active: bool,
    pub max_mapped_bytes: usize,
    limit: DirtyLimit,
    pub segments: Segments,
    pub slabs: Slabs,
}

// SAFETY: the chunks and descriptors in it belong to whoever holds the lock.
unsafe impl Send for ArenaState {}

pub type ArenaGuard = MutexGuard<'static, ArenaState>;

/// All zeros is an empty one.
#[repr(C)]
pub struct Arenas {
    pub pages: Pages,
    /// Whether a thread purges expired memory even if the program makes no calls.
    pub has_background_thread: AtomicBool,
    /// By chunk size / 16 and call-site partition: the class for a small request. An entry is
    /// `SizeClass::NONE`, whose bin is always empty, until its size is first refilled.
    routes: [[std::sync::atomic::AtomicU8; SizeClass::PARTITION_COUNT]; allocate::ROUTE_COUNT],
    pub mapped: MappedBlocks,
    /// The newest arena. Held while one is added.
    pub list: Mutex<Option<&'static Arena>>,
    /// Heads the list, and serves slot 0 until a forked child replaces it.
    pub first: Arena,
    slots: [AtomicPtr<Arena>; SLOT_COUNT],
}

impl Arena {
    pub const NEXT_OFFSET: usize = offset_of!(Self, next);

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn get_next(&self) -> Option<&'static Self> {
        // SAFETY: arenas are never freed. Acquire pairs with the store in `create_arena`.
        unsafe { self.next.load(Acquire).as_ref() }
    }

    fn address(&self) -> usize {
        ptr::from_ref(self).expose_provenance()
    }

    pub fn is_inherited(&self) -> bool {
        self.inherited_bytes.load(Relaxed) != 0
    }

    pub fn has_peak_debt(&self) -> bool {
        self.has_peak_debt.load(Relaxed)
    }
}

impl Arenas {
    /// Every arena, oldest first.
    pub fn iter(&'static self) -> impl Iterator<Item = &'static Arena> {
        std::iter::successors(Some(&self.first), |arena| arena.get_next())
    }

    /// The arena that has a taken block. Only a double free can find none.
    #[inline(always)]
    pub fn get_owner(&self, address: usize) -> &'static Arena {
        let owner = match self.pages.map.get_entry(address) {
            (SizeClass::NONE, _) => crate::pages::report_corruption("double free", address),
            (SizeClass::CHUNKS, arena) => arena,
            // SAFETY: the entry is a slab's.
            (_, slab) => unsafe { crate::slab::Slab::at(slab) }.owner.get(),
        };
        // SAFETY: an owner is the address of an arena, and those are never freed.
        unsafe { &*ptr::with_exposed_provenance(owner) }
    }

    fn get_usage(&self, state: &ArenaState) -> Usage {
        let (used, dirty) = (state.segments.get_used_bytes(), state.segments.dirty_bytes);
        Usage {
            used,
            dirty,
            sparse: state.slabs.get_sparse_bytes(),
            footprint: used + dirty - state.slabs.purged_bytes + self.mapped.bytes.get(),
        }
    }
}
