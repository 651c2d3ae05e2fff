//! What `kerf stats` needs to read the heap from outside: an ELF note that leads to the heap and to
//! a constant table of where it keeps its totals. No code runs here, so it costs a process nothing.
//!
//! The terms add up to what [`Heap::get_stats`] gives. Every record that a chain leads to is never freed.

use std::mem::offset_of;

use super::{HEAP, Heap};
use crate::arena::{Arena, ArenaState};
use crate::cache::{CacheHandle, Registry, ThreadCache};
use crate::mapped::MappedBlocks;
use crate::pages::Metadata;
use crate::policy::Counter;
use crate::segment::Segments;
use crate::size::{self, SLICE, WORD};
use crate::slab::Slabs;
use crate::sys::guarded_offset;
use kerf_table::figure::*;
use kerf_table::{Chain, NONE, SizeClass, Table, Term, VERSION, scale};

// Being used brings the note along when the crate is linked from an archive.
#[used]
static HEAP_ADDRESS: &Heap = &HEAP;

std::arch::global_asm!(
    ".pushsection .note.kerf, \"aR\", @note",
    ".balign 4",
    ".long 5, 8, {version}",
    ".asciz \"kerf\"",
    ".balign 4",
    ".long {table} - .",
    ".long {heap} - .",
    ".popsection",
    version = const VERSION,
    table = sym TABLE,
    heap = sym HEAP_ADDRESS,
);

const THE_HEAP: u32 = 0;
const EACH_ARENA: u32 = 1;
const EACH_CACHE: u32 = 2;

const REGISTRY: usize = offset_of!(Heap, threads.registry) + guarded_offset::<Registry>();
const STATE: usize = offset_of!(Arena, state) + guarded_offset::<ArenaState>();
const SLABS: usize = STATE + offset_of!(ArenaState, slabs);
const SEGMENTS: usize = STATE + offset_of!(ArenaState, segments);
const MAPPED_BLOCKS: usize = offset_of!(Heap, arenas.mapped) + MappedBlocks::BYTES_OFFSET;
const RECORDS: usize = offset_of!(Heap, arenas.pages.metadata);

const CHAINS: [Chain; 3] = [
    Chain {
        first: 0,
        is_embedded: 1,
        next: NONE,
        record: NONE,
        lock: NONE,
    },
    Chain {
        first: offset_of!(Heap, arenas.first) as u32,
        is_embedded: 1,
        next: Arena::NEXT_OFFSET as u32,
        record: NONE,
        lock: (offset_of!(Arena, state) + crate::sys::STATE_OFFSET) as u32,
    },
    Chain {
        first: (REGISTRY + Registry::NEWEST_HANDLE_OFFSET) as u32,
        is_embedded: 0,
        next: CacheHandle::OLDER_OFFSET as u32,
        record: CacheHandle::CACHE_OFFSET as u32,
        lock: NONE,
    },
];

const fn read_word(figure: u32, chain: u32, offset: usize, factor: i32) -> Term {
    Term {
        figure,
        chain,
        offset: offset as u32,
        width: WORD as u32,
        count: 1,
        stride: 0,
        factor,
        scale: scale::ONE,
    }
}

const fn read_slab_bins(offset: usize, width: usize, factor: i32, scale: u32) -> Term {
    Term {
        width: width as u32,
        count: size::SizeClass::SLAB_COUNT as u32,
        stride: Slabs::BIN_STRIDE as u32,
        scale,
        ..read_word(SLOTS, EACH_ARENA, SLABS + offset, factor)
    }
}

const fn read_cache_bins((offset, stride): (usize, usize), factor: i32) -> Term {
    Term {
        width: size_of::<u32>() as u32,
        count: size::SizeClass::COUNT as u32,
        stride: stride as u32,
        scale: scale::ROOM,
        ..read_word(CACHED, EACH_CACHE, offset, factor)
    }
}

#[rustfmt::skip]
const TERMS: &[Term] = &[
    read_slab_bins(Slabs::BIN_SLAB_COUNT_OFFSET, size_of::<u32>(), 1, scale::RUN),
    read_slab_bins(Slabs::BIN_FREE_COUNT_OFFSET, WORD, -1, scale::ROOM),
    read_word(CHUNKS, EACH_ARENA, SEGMENTS + Segments::MAPPED_OFFSET, 1),
    read_word(CHUNKS, EACH_ARENA, SEGMENTS + Segments::FREE_OFFSET, -1),
    read_word(CHUNKS, EACH_ARENA, SLABS + Slabs::COUNT_OFFSET, -(SLICE as i32)),
    read_word(LARGE, THE_HEAP, MAPPED_BLOCKS, 1),
    read_cache_bins(ThreadCache::TOPS, 1),
    read_cache_bins(ThreadCache::FLOORS, -1),
    read_word(HELD, EACH_ARENA, SEGMENTS + Segments::MAPPED_OFFSET, 1),
    read_word(HELD, EACH_ARENA, SEGMENTS + Segments::FREE_OFFSET, -1),
    read_word(HELD, EACH_ARENA, SEGMENTS + Segments::DIRTY_OFFSET, 1),
    read_word(HELD, EACH_ARENA, SLABS + Slabs::PURGED_OFFSET, -1),
    read_word(HELD, THE_HEAP, MAPPED_BLOCKS, 1),
    read_word(METADATA, THE_HEAP, RECORDS + Metadata::RESIDENT_OFFSET, 1),
    read_word(MAPPED, EACH_ARENA, SEGMENTS + Segments::MAPPED_OFFSET, 1),
    read_word(MAPPED, THE_HEAP, MAPPED_BLOCKS, 1),
    read_word(MAPPED, THE_HEAP, RECORDS + Metadata::MAPPED_OFFSET, 1),
    read_word(CACHES, THE_HEAP, offset_of!(Heap, threads.cache_count), 1),
    Term { count: 0, ..read_word(ARENAS, EACH_ARENA, STATE, 1) },
    Term {
        count: Counter::ALL.len() as u32,
        stride: WORD as u32,
        ..read_word(COUNTERS, EACH_ARENA, offset_of!(Arena, counters), 1)
    },
];

static TABLE: Table = {
    const fn fill<T: Copy>(to: &mut [T], from: &[T]) {
        to.split_at_mut(from.len()).0.copy_from_slice(from);
    }
    // SAFETY: it is all integers.
    let mut table: Table = unsafe { std::mem::zeroed() };
    fill(&mut table.chains, &CHAINS);
    fill(&mut table.terms, TERMS);
    fill(&mut table.names, Counter::NAMES.as_bytes());
    let mut index = 0;
    while index < size::SizeClass::COUNT {
        table.classes[index] = SizeClass {
            room: size::SizeClass::get_block_size_at(index) as u32,
            slots_per_run: size::SizeClass::get_slot_count_at(index) as u32,
        };
        index += 1;
    }
    table
};
