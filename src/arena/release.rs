//! Returning blocks to the arenas that they came from. This never blocks and never purges.
//!
//! A block whose arena is locked goes on that arena's deferred list, which the next holder drains.
//! The list is a lock-free stack, so it also takes the frees that meet a fork.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Arena, ArenaState, Arenas, LiveChunk};
use crate::pages::{is_densely_written, report_corruption};
use crate::policy::Counter;
use crate::policy::tuning::MAX_DENSE_BLOCK_SIZE;
use crate::segment::{Chunk, OVERHEAD, Tag, read_link, write_link};
use crate::size::{HUGE_PAGE, SLICE, SizeClass};
use crate::slab::Slab;
use crate::sys::lock_spinning;

impl Arena {
    /// Pushes the address of a block with a zero header, or of a slab's descriptor after its purge.
    #[cold]
    pub(super) fn defer(&self, address: usize) {
        // Release pairs with the swap in `drain`.
        self.deferred.update(Release, Relaxed, |next| {
            // SAFETY: the heap owns the block or the descriptor, and its first word is unused.
            unsafe { write_link(address, next) };
            address
        });
    }

    /// The caller holds the lock.
    #[inline(always)]
    fn add_surplus(&self, bytes: usize) {
        let surplus_bytes = self.surplus_bytes.load(Relaxed).saturating_add(bytes);
        self.surplus_bytes.store(surplus_bytes, Relaxed);
    }
}

impl Arenas {
    #[inline(always)]
    pub fn drain_deferred(&self, arena: &Arena, state: &mut ArenaState) {
        if arena.deferred.load(Relaxed) != 0 {
            self.drain(arena, state);
        }
    }

    #[cold]
    fn drain(&self, arena: &Arena, state: &mut ArenaState) {
        let (mut address, mut count) = (arena.deferred.swap(0, Acquire), 0);
        while address != 0 {
            // SAFETY: `defer` wrote the link, and the swap made the list this thread's.
            let next = unsafe { read_link(address) };
            if self.pages.map.get_entry(address).0 == SizeClass::NONE {
                // SAFETY: only descriptors are deferred outside the segments.
                self.finish_slab_purge(state, unsafe { Slab::at(address) });
            } else {
                self.put(arena, state, &[Cell::new(address)]);
            }
            (address, count) = (next, count + 1);
        }
        arena.counters.add(Counter::DeferredFrees, count);
    }

    pub(super) fn finish_slab_purge(&self, state: &mut ArenaState, slab: &'static Slab) {
        if let Some(chunk) = state.slabs.finish_purge(slab, &self.pages) {
            Self::free_chunk_in(state, chunk);
        }
    }

    #[inline(never)]
    pub(super) fn free_chunk_in(state: &mut ArenaState, chunk: Chunk) -> usize {
        state.segments.free(chunk)
    }

    /// Frees the `blocks` that a locked arena has, moves the others to the front, and counts those.
    #[inline(never)]
    fn put(&self, arena: &Arena, state: &mut ArenaState, blocks: &[Cell<usize>]) -> usize {
        let (mut remaining, mut other_count, mut freed_bytes) = (blocks, 0, 0);
        while let Some(address) = remaining.first().map(Cell::get) {
            let mut count = 1;
            match self.pages.map.get_entry(address) {
                (SizeClass::NONE, _) => report_corruption("double free", address),
                (SizeClass::CHUNKS, owner) if owner == arena.address() => {
                    // SAFETY: the map says that the block is in a segment.
                    freed_bytes += Self::free_chunk_in(state, unsafe {
                        Chunk::starting_at(address - OVERHEAD)
                    });
                }
                (class, slab)
                    if class != SizeClass::CHUNKS
                        // SAFETY: the entry is a slab's.
                        && unsafe { Slab::at(slab) }.owner.get() == arena.address() =>
                {
                    // SAFETY: as above.
                    let slab = unsafe { Slab::at(slab) };
                    let empty_slab;
                    (count, empty_slab) = state.slabs.put(slab, remaining, &self.pages);
                    freed_bytes += count * slab.class().block_size();
                    if let Some(chunk) = empty_slab {
                        Self::free_chunk_in(state, chunk);
                    }
                }
                _ => {
                    blocks.get(other_count).inspect(|entry| entry.set(address));
                    other_count += 1;
                }
            }
            remaining = remaining.get(count.max(1)..).unwrap_or_default();
        }
        arena.add_surplus(freed_bytes);
        other_count
    }

    /// A teardown in random order would otherwise wait for each block's descriptor in turn.
    #[inline(always)]
    fn prefetch_if_scattered(&self, blocks: &[Cell<usize>]) {
        let are_apart = |one: &Cell<usize>, other: &Cell<usize>| one.get() ^ other.get() >= SLICE;
        if let [first, second, .., second_last, last] = blocks
            && are_apart(first, second)
            && are_apart(second_last, last)
        {
            for address in blocks.iter().map(Cell::get) {
                let (class, descriptor) = self.pages.map.get_entry(address);
                Slab::prefetch_for_put(descriptor, class, address);
            }
        }
    }

    /// Frees blocks with zero headers, locking each arena once, and overwrites `blocks`. Returns an
    /// arena that is now due a purge.
    pub fn release(&self, mut blocks: &[Cell<usize>]) -> Option<&'static Arena> {
        self.prefetch_if_scattered(blocks);
        let mut due_arena = None;
        while let Some(first) = blocks.first() {
            let arena = self.get_owner(first.get());
            let other_count = match arena.state.try_lock() {
                Some(mut state) => {
                    self.drain_deferred(arena, &mut state);
                    let other_count = self.put(arena, &mut state, blocks);
                    due_arena = self.is_purge_due(&mut state).then_some(arena).or(due_arena);
                    other_count
                }
                None => self.defer_all(arena, blocks),
            };
            blocks = blocks.get(..other_count).unwrap_or_default();
        }
        due_arena
    }

    /// Like `put`, for an arena that is busy.
    #[cold]
    fn defer_all(&self, arena: &Arena, blocks: &[Cell<usize>]) -> usize {
        let mut other_count = 0;
        for address in blocks.iter().map(Cell::get) {
            if ptr::eq(self.get_owner(address), arena) {
                arena.defer(address);
            } else if let Some(entry) = blocks.get(other_count) {
                entry.set(address);
                other_count += 1;
            }
        }
        other_count
    }

    /// [`Self::release`] for one chunk.
    #[inline(always)]
    pub fn release_chunk(&self, chunk: Chunk) -> Option<&'static Arena> {
        let arena = self.get_owner(chunk.block().address());
        let Some(mut state) = arena.state.try_lock() else {
            arena.defer(chunk.block().address());
            return None;
        };
        arena.add_surplus(state.segments.free(chunk));
        self.drain_deferred(arena, &mut state);
        self.is_purge_due(&mut state).then_some(arena)
    }

    /// Frees all but `len` bytes of a chunk, unless its arena stays busy. Returns its block size, and
    /// its arena if that is now due a purge.
    pub fn shrink_chunk(&self, old: LiveChunk, len: usize) -> (usize, Option<&'static Arena>) {
        let arena = self.get_owner(old.chunk.block().address());
        let Some(mut state) = lock_spinning(&arena.state) else {
            return (old.tag.block_size(), None);
        };
        let block_size = state.segments.shrink(old.chunk, len);
        arena.add_surplus(old.tag.block_size() - block_size);
        (block_size, self.is_purge_due(&mut state).then_some(arena))
    }

    /// Samples a chunk that its owner is freeing or shrinking, if its allocation asked for that.
    #[inline(always)]
    pub fn sample_if_requested(&self, live: LiveChunk) {
        if live.tag.has(Tag::SAMPLED) && live.tag.block_size() > MAX_DENSE_BLOCK_SIZE {
            self.sample(live);
        }
    }

    #[cold]
    fn sample(&self, live: LiveChunk) {
        let bytes = live.get_usable_bytes();
        // SAFETY: the caller owns the block. Heap blocks are reused, so they must be accessible when freed.
        let is_dense = unsafe { is_densely_written(bytes.clone(), |_| true) };
        let was_predicted = self
            .pages
            .map
            .is_huge(bytes.end.min(bytes.start + HUGE_PAGE));
        (self.pages.density).record_sample(live.tag.block_size(), is_dense, was_predicted);
        let counter = if is_dense {
            Counter::DenseSamples
        } else {
            Counter::SparseSamples
        };
        self.get_owner(bytes.start).counters.add(counter, 1);
    }
}
