//! Compaction: moving a block out of sparse memory, so that the rest of that can be purged.
//!
//! Neither its old nor its new address passes through a thread's cache.

use std::cell::Cell;

use super::{Caller, Heap};
use crate::arena::{Call, Live, LiveChunk, LiveSlot};
use crate::cache::Thread;
use crate::pages::copy_contents;
use crate::policy::tuning::SLACK_DIVISOR;
use crate::segment::{Chunk, Layout, MIN_BLOCK_SIZE, OVERHEAD, Stage, Tag};
use crate::size::{Block, HUGE_PAGE, SLICE, WORD};
use crate::slab::Slab;

/// Returns the block's new address, or its old one. It keeps its size and its alignment.
///
/// # Safety
/// If `address` is a block in use, it is the caller's, and afterwards only the result is.
pub unsafe fn relocate(caller: impl Caller, address: usize) -> Block {
    let (heap, thread) = (caller.heap(), caller.attached());
    let old = heap.arenas.get_live(address, Call::Relocate);
    // Each cached block would keep a slab from emptying, or pass for a live neighbour.
    heap.threads.flush_own(thread, &heap.arenas);
    match old {
        Live::Slot(slot) | Live::Foreign(slot) => heap.relocate_slot(thread, slot),
        Live::Chunk(live) => heap.relocate_chunk(thread, live),
        Live::Mapped(_) => None,
    }
    .unwrap_or(old.block())
}

/// # Safety
/// The caller owns both blocks. `old` has this chunk size, which `block_size` of `new` holds.
unsafe fn copy_block(new: Block, block_size: usize, old: Block, chunk_size: usize) {
    // SAFETY: by the caller's contract.
    unsafe {
        copy_contents(new.pointer(), old.pointer(), chunk_size - WORD);
        new.write_header(chunk_size, block_size);
    }
}

impl Heap {
    /// Slots move to the slab that the caller's refills are using, which keeps that role until it is
    /// full. So one pass packs the blocks of every arena together, and a second moves none.
    fn relocate_slot(&'static self, thread: &'static Thread, old: LiveSlot) -> Option<Block> {
        let (address, class) = (old.block.address(), old.class);
        let (owner, home) = (self.arenas.get_owner(address), thread.with_home(Cell::get));
        // SAFETY: the block is a slot, so the entry is a slab's.
        let slab = unsafe { Slab::at(self.arenas.pages.map.get_entry(address).1) };
        let mut state = owner.state.lock();
        let slot_count = slab.class().slots_per_slab();
        let is_sparse = slab.get_free_count() * SLACK_DIVISOR >= slot_count;
        let is_needed = is_sparse
            && home.is_none_or(|home| std::ptr::eq(home, owner))
            && (state.slabs.pin_compaction_target(class) == Some(slab)
                || state.slabs.get_free_count(class) < slot_count);
        drop(state);
        if !is_sparse || is_needed {
            return None;
        }
        self.arenas.cancel_lending();
        let new = thread
            .with_home(|home| self.take_uncached_slot(home, class))
            .ok()?;
        // SAFETY: the slots are of one class, so they have the same block size and alignment.
        unsafe { copy_block(new, class.block_size(), old.block, old.chunk_size) };
        self.arenas.request_shrink(owner);
        self.release_slot(thread, old);
        Some(new)
    }

    /// A chunk between two free ones moves next to one that is in use, where it then stays.
    pub(super) fn relocate_chunk(
        &'static self,
        thread: &'static Thread,
        old: LiveChunk,
    ) -> Option<Block> {
        let (block, owner) = (
            old.chunk.block(),
            self.arenas.get_owner(old.chunk.block().address()),
        );
        let mut state = owner.state.lock();
        let tag = old.chunk.tag();
        let previous = old.chunk.get_free_predecessor(tag)?;
        let next = old
            .chunk
            .get_successor(tag)
            .filter(|next| next.tag().has(Tag::FREE))?;
        // Nothing records the alignment that was requested, so all that the block has is kept.
        let layout = Layout::for_block(tag.block_size(), 1 << block.address().trailing_zeros());
        // Alignment alone leaves this much after a neighbour, or after a slab that has emptied since.
        let is_padding = |free: Chunk| {
            let end = free.start() + free.tag().block_size();
            let len = (end - free.start()).min(end % SLICE);
            !free.tag().has(Tag::LAST)
                && len < (1 << (end + OVERHEAD).trailing_zeros()) + 2 * MIN_BLOCK_SIZE
        };
        if is_padding(previous)
            || next.start().is_multiple_of(SLICE)
            || is_padding(next)
                && !next
                    .get_successor(next.tag())?
                    .start()
                    .is_multiple_of(SLICE)
        {
            return None;
        }
        // A large hole keeps the moved chunks together. Small ones lie between slabs that may empty.
        let large_layout = Layout {
            len: layout.len.max(HUGE_PAGE),
            ..layout
        };
        let (hole, start) = (state.segments.find_hole(large_layout, Some(next)))
            .or_else(|| state.segments.find_hole(layout, Some(next)))?;
        let new = state
            .segments
            .allocate_at(hole, start..start + layout.len, Stage::Advised)
            .ok()?;
        drop(state);
        // SAFETY: the new chunk has at least the old one's block size.
        unsafe { copy_block(new.chunk.block(), new.block_size, block, old.chunk_size) };
        self.arenas.request_shrink(owner);
        self.release_chunk(thread, old);
        Some(new.chunk.block())
    }
}
