//! Resizing: within the block size, then into free space or by `mremap`, and last by copying.

use super::allocate::{Request, pop_cached, serve_outlined};
use super::free::{push_cached, release};
use super::{Caller, Heap};
use crate::arena::{Call, Live, LiveChunk, LiveSlot};
use crate::cache::Thread;
use crate::mapped::Mapping;
use crate::pages::copy_contents;
use crate::policy::resizing::{fits_capacity, get_reserved_size};
use crate::segment::OVERHEAD;
use crate::size::{self, ALIGN, Block, SizeClass, WORD, chunk_size};
use crate::sys::page_size;

/// On failure the block is unchanged and `errno` is set.
///
/// # Safety
/// If `address` is a block in use, it is the caller's.
#[inline(always)]
pub unsafe fn reallocate(caller: impl Caller, address: usize, size: usize) -> Option<Block> {
    let position = caller.heap().arenas.pages.map.get_window_position(address);
    // SAFETY: the position is the map's.
    let Some(slot) = position.and_then(|position| unsafe { LiveSlot::at(address, position) })
    else {
        return reallocate_general(address, size, ALIGN, caller);
    };
    let block_size = slot.class.block_size();
    if size > block_size - WORD || !fits_capacity(chunk_size(size), block_size) {
        return move_slot(slot.block, size, slot.class, slot.chunk_size, caller);
    }
    // SAFETY: the block is the caller's, and has the space.
    unsafe { slot.block.write_header(chunk_size(size), block_size) };
    Some(slot.block)
}

/// The same, for a result at a multiple of `align`, which is a power of two.
///
/// # Safety
/// As for [`reallocate`].
pub unsafe fn reallocate_aligned(
    caller: impl Caller,
    address: usize,
    size: usize,
    align: usize,
) -> Option<Block> {
    reallocate_general(address, size, align.max(ALIGN), caller)
}

// These take their arguments in registers and cannot unwind, so the fast path jumps to them.

#[inline(never)]
extern "C" fn move_slot(
    block: Block,
    size: usize,
    class: SizeClass,
    chunk_size: usize,
    caller: impl Caller,
) -> Option<Block> {
    let slot = Live::Slot(LiveSlot {
        block,
        class,
        chunk_size,
    });
    let Some(new) = copy_to_new_block(caller, slot, Request::new(size, ALIGN, false)?) else {
        return shrink_in_place(slot, size);
    };
    push_cached(caller, block, class);
    Some(new)
}

#[inline(never)]
extern "C" fn reallocate_general(
    address: usize,
    size: usize,
    align: usize,
    caller: impl Caller,
) -> Option<Block> {
    let heap = caller.heap();
    let (old, request) = (
        heap.arenas.get_live(address, Call::Realloc),
        Request::new(size, align, false)?,
    );
    let is_aligned = address & (align - 1) == 0;
    let resized = match old {
        _ if !is_aligned => None,
        Live::Slot(slot) | Live::Foreign(slot) => {
            fits_capacity(request.chunk_size, slot.class.block_size()).then(|| {
                // SAFETY: the block is the caller's, and has the space.
                unsafe {
                    slot.block
                        .write_header(request.chunk_size, slot.class.block_size())
                };
                slot.block
            })
        }
        // A small remainder is cheap to copy, and would split the free space that the chunk leaves.
        Live::Chunk(_)
            if request.chunk_size <= SizeClass::MAX_SLAB_CHUNK.min(old.usable_size() / 2) =>
        {
            None
        }
        Live::Chunk(live) => heap.resize_chunk(caller.thread(), live, request.chunk_size),
        // `mremap` keeps only the offset in a page.
        Live::Mapped(_) if align > page_size() && size > old.usable_size() => None,
        Live::Mapped(mapping) => heap.resize_mapped(mapping, size),
    };
    resized.or_else(|| {
        let Some(new) = copy_to_new_block(caller, old, request) else {
            return shrink_in_place(old, size).filter(|_| is_aligned);
        };
        release(
            caller,
            old,
            if size < old.usable_size() {
                Call::Free
            } else {
                Call::Realloc
            },
        );
        Some(new)
    })
}

#[inline(always)]
fn copy_to_new_block(caller: impl Caller, old: Live, mut request: Request) -> Option<Block> {
    request.reserved_size = get_reserved_size(old.usable_size() + WORD, request.chunk_size);
    let class = request.get_class();
    let cached = class.and_then(|class| pop_cached(caller, class, request.chunk_size));
    let new = cached.or_else(|| serve_outlined(caller, request, class))?;
    // SAFETY: both blocks are the caller's, and have at least this many usable bytes.
    unsafe {
        copy_contents(
            new.pointer(),
            old.block().pointer(),
            old.usable_size().min(request.chunk_size - WORD),
        )
    };
    Some(new)
}

/// Shrinking never fails, even with no memory for a smaller block.
#[cold]
fn shrink_in_place(old: Live, size: usize) -> Option<Block> {
    if matches!(old, Live::Mapped(_)) || chunk_size(size) - WORD > old.usable_size() {
        return None;
    }
    // SAFETY: the block is the caller's, and its chunk size is already no smaller.
    unsafe { old.block().write_header(chunk_size(size), old.block_size()) };
    Some(old.block())
}

impl Heap {
    /// Returns `None` if the block has to move.
    #[inline(never)]
    pub(super) fn resize_mapped(&self, old: Mapping, size: usize) -> Option<Block> {
        if size::mapped_block_stays(old.get_usable_size(), size) {
            return Some(old.get_block());
        }
        let arenas = &self.arenas;
        // SAFETY: the block is the caller's.
        unsafe {
            (arenas.mapped).resize(old, chunk_size(size), &arenas.pages, &arenas.first.counters)
        }
    }

    /// Returns `None` if the block has to move.
    #[inline(always)]
    pub(super) fn resize_chunk(
        &'static self,
        thread: &'static Thread,
        old: LiveChunk,
        chunk_size: usize,
    ) -> Option<Block> {
        let (block, mut block_size) = (old.chunk.block(), old.tag.block_size());
        if chunk_size > old.chunk_size
            && self
                .arenas
                .mapped
                .should_map(chunk_size, &self.arenas.pages)
        {
            return None;
        }
        let (len, old_len, mut due_arena) = (chunk_size + OVERHEAD, block_size, None);
        if len > block_size {
            let reserved_len = get_reserved_size(old.chunk_size, chunk_size) + OVERHEAD;
            block_size = self.arenas.grow_chunk(old, len..reserved_len)?;
        } else if !fits_capacity(len, block_size) {
            self.arenas.sample_if_requested(old);
            (block_size, due_arena) = self.arenas.shrink_chunk(old, len);
        }
        // SAFETY: the block is the caller's, and has this block size.
        unsafe { block.write_header(chunk_size, block_size) };
        if block_size < old_len {
            self.finish_slow_free(thread, due_arena, old_len);
        }
        Some(block)
    }
}
