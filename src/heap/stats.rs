//! Totals, summed on request from what the arenas keep for their own use.

use super::Heap;
use crate::arena::Arena;
use crate::cache::Thread;
use crate::policy::Counter;
use crate::segment::{Chunk, OVERHEAD};
use crate::size::{SLICE, SizeClass};

/// Bytes, except for `free_count`.
#[derive(Clone, Copy, Default)]
pub struct ArenaStats {
    pub mapped: usize,
    pub max_mapped: usize,
    /// In blocks that are in use or in a thread's cache.
    pub taken: usize,
    /// Free, and not resident.
    pub clean: usize,
    /// In free chunks that are resident.
    pub dirty: usize,
    pub free_count: usize,
}

/// The heap's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Stats {
    /// In blocks that are in use, with their overhead, or in other threads' caches.
    pub live: usize,
    /// Free, and not yet returned to the kernel.
    pub idle: usize,
    /// Live, idle and the heap's own records. Pages that were never touched count too.
    pub resident: usize,
    /// Address space.
    pub mapped: usize,
}

/// Free blocks of about one size.
#[derive(Clone, Copy, Default)]
pub struct FreeBlocks {
    pub min_size: usize,
    pub max_size: usize,
    pub count: usize,
    pub bytes: usize,
}

impl Heap {
    pub fn get_count(&'static self, counter: Counter) -> usize {
        self.arenas
            .iter()
            .map(|arena| arena.counters.get(counter))
            .sum()
    }

    /// The free blocks of each slab class and then of each bin of chunks. The lock is taken for
    /// each, so the caller may allocate in between.
    pub fn list_free_blocks(arena: &Arena) -> impl Iterator<Item = FreeBlocks> {
        let slots = SizeClass::all_slab_classes().map(|class| {
            let (size, count) = (
                class.block_size(),
                arena.state.lock().slabs.get_free_count(class),
            );
            FreeBlocks {
                min_size: size,
                max_size: size,
                count,
                bytes: count * size,
            }
        });
        let chunks = (0..).map_while(|index| {
            let none = FreeBlocks {
                min_size: usize::MAX,
                ..FreeBlocks::default()
            };
            Some(
                arena
                    .state
                    .lock()
                    .segments
                    .list_bin(index)?
                    .fold(none, |sum, size| FreeBlocks {
                        min_size: sum.min_size.min(size),
                        max_size: sum.max_size.max(size),
                        count: sum.count + 1,
                        bytes: sum.bytes + size,
                    }),
            )
        });
        slots.chain(chunks).filter(|blocks| blocks.count != 0)
    }

    /// What glibc would count in this arena.
    pub fn get_arena_stats(&self, arena: &Arena) -> ArenaStats {
        let mut state = arena.state.lock();
        self.arenas.drain_deferred(arena, &mut state);
        let (segments, slabs) = (&state.segments, &state.slabs);
        let mut stats = ArenaStats {
            mapped: segments.mapped_bytes,
            max_mapped: state.max_mapped_bytes,
            taken: segments.get_used_bytes() - slabs.slab_count * SLICE,
            clean: segments.free_bytes - segments.dirty_bytes + slabs.purged_bytes,
            dirty: segments.dirty_bytes,
            free_count: segments.free_count,
        };
        for class in SizeClass::all_slab_classes().filter(|_| slabs.slab_count != 0) {
            let free_count = slabs.get_free_count(class);
            stats.taken += (slabs.get_slab_count(class) * class.slots_per_slab() - free_count)
                * class.block_size();
            stats.free_count += free_count;
        }
        stats
    }

    /// The sum over all arenas. Blocks in the cache of `thread` count as free.
    pub fn get_totals(&'static self, thread: Option<&Thread>) -> ArenaStats {
        let all = self.arenas.iter().map(|arena| self.get_arena_stats(arena));
        let mut totals = all.fold(ArenaStats::default(), |sum, one| ArenaStats {
            mapped: sum.mapped + one.mapped,
            max_mapped: sum.max_mapped + one.max_mapped,
            taken: sum.taken + one.taken,
            clean: sum.clean + one.clean,
            dirty: sum.dirty + one.dirty,
            free_count: sum.free_count + one.free_count,
        });
        let get_block_size = |class: SizeClass, block: usize| match class.is_slab() {
            true => class.block_size(),
            // SAFETY: the blocks of such a class are chunks.
            false => unsafe { Chunk::starting_at(block - OVERHEAD) }
                .tag()
                .block_size(),
        };
        let cached_bytes = thread.map_or(0, |thread| {
            self.threads.count_cached_bytes(thread, get_block_size)
        });
        totals.taken = totals.taken.saturating_sub(cached_bytes);
        totals
    }

    /// Blocks in the cache of `thread` count as idle.
    pub fn get_stats(&'static self, thread: Option<&Thread>) -> Stats {
        let (totals, mapped_blocks) = (self.get_totals(thread), self.arenas.mapped.bytes.get());
        let metadata = &self.arenas.pages.metadata;
        let live = totals.taken + mapped_blocks;
        let idle = totals.mapped.saturating_sub(totals.taken + totals.clean);
        Stats {
            live,
            idle,
            resident: live + idle + metadata.get_resident_bytes(),
            mapped: totals.mapped + mapped_blocks + metadata.get_mapped_bytes(),
        }
    }
}
