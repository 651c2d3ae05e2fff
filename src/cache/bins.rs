//! A thread's free blocks: a stack of addresses for each class, kept outside the blocks.
//!
//! ```text
//!   entries:  | 0 | a | b | c | . | . | 0 | d | . | ...
//!               ^           ^       ^
//!             floor        top    limit
//! ```
//!
//! The floor holds zero, so an empty bin pops a null. Indices count words from the start of the
//! cache, whose first word is the bin of `SizeClass::NONE`. So a bin of all zeros is both empty and
//! full. Entries are bump-allocated as bins grow, and all are released by a flush.

use std::cell::Cell;
use std::mem::offset_of;
use std::ptr;

use crate::policy::{BinStats, Miss};
use crate::size::{Block, KIB, SizeClass, WORD};
use crate::sys::{self, page_size, round_down, round_up};

const ENTRY_COUNT: usize = 32 * KIB;

#[repr(C)]
struct Bin {
    top: Cell<u32>,
    limit: Cell<u32>,
}

/// What only the slow paths use.
#[repr(C)]
struct BinState {
    floor: Cell<u32>,
    stats: Cell<BinStats>,
}

/// All zeros is an empty one.
#[repr(C)]
pub struct ThreadCache {
    bins: [Bin; SizeClass::TABLE_LEN],
    states: [BinState; SizeClass::TABLE_LEN],
    capacity_bytes: Cell<usize>,
    allocated_count: Cell<usize>,
    entries: [Cell<usize>; ENTRY_COUNT],
}

// SAFETY: one thread has a cache at a time, except the disabled one, which is never written.
unsafe impl Sync for ThreadCache {}

/// What a thread has in place of a cache.
// SAFETY: zeros are an empty cache.
pub static DISABLED: ThreadCache = unsafe { std::mem::zeroed() };

impl ThreadCache {
    /// The first offset and the stride, for readers outside the process.
    pub const TOPS: (usize, usize) = (
        offset_of!(Self, bins) + offset_of!(Bin, top),
        size_of::<Bin>(),
    );
    pub const FLOORS: (usize, usize) = (
        offset_of!(Self, states) + offset_of!(BinState, floor),
        size_of::<BinState>(),
    );

    #[inline(always)]
    pub fn is_disabled(&self) -> bool {
        ptr::eq(self, &DISABLED)
    }

    /// `len` words from `index` on.
    #[inline(always)]
    fn get_words(&self, index: usize, len: usize) -> &[Cell<usize>] {
        // SAFETY: `grow` keeps every bin within `entries`. Index 0 is only ever read.
        unsafe {
            std::slice::from_raw_parts(ptr::from_ref(self).cast::<Cell<usize>>().add(index), len)
        }
    }

    #[inline(always)]
    pub fn pop(&self, class: SizeClass) -> Option<Block> {
        let bin = &self.bins[class.index()];
        let top = bin.top.get();
        let address = self.get_words(top as usize, 1)[0].get();
        if address == 0 {
            return None;
        }
        sys::may_be_preempted();
        bin.top.set(top - 1);
        // SAFETY: only blocks are stored above a floor.
        Some(unsafe { Block::at(address) })
    }

    /// Returns false if the bin is full.
    #[inline(always)]
    #[must_use]
    pub fn push(&self, class: SizeClass, block: Block) -> bool {
        let bin = &self.bins[class.index()];
        let top = bin.top.get();
        if top == bin.limit.get() {
            return false;
        }
        sys::may_be_preempted();
        self.get_words(top as usize + 1, 1)[0].set(block.address());
        bin.top.set(top + 1);
        true
    }

    #[inline(always)]
    fn get_floor(&self, class: SizeClass) -> usize {
        self.states[class.index()].floor.get() as usize
    }

    #[inline(always)]
    pub fn get_capacity(&self, class: SizeClass) -> usize {
        self.bins[class.index()].limit.get() as usize - self.get_floor(class)
    }

    /// The blocks in a bin, oldest first.
    #[inline(always)]
    pub fn get_blocks(&self, class: SizeClass) -> &[Cell<usize>] {
        let floor = self.get_floor(class);
        self.get_words(
            floor + 1,
            self.bins[class.index()].top.get() as usize - floor,
        )
    }

    // The rest is not for the disabled cache.

    /// Makes `blocks`, which are entries of this cache, the contents of a bin with space for them.
    #[inline(always)]
    fn set_blocks(&self, class: SizeClass, blocks: &[Cell<usize>]) {
        let floor = self.get_floor(class);
        let target = self.get_words(floor + 1, blocks.len()).as_ptr();
        if target != blocks.as_ptr() {
            // SAFETY: both ranges are entries, and cells may be written through any reference.
            unsafe { target.cast_mut().copy_from(blocks.as_ptr(), blocks.len()) };
        }
        self.bins[class.index()]
            .top
            .set((floor + blocks.len()) as u32);
    }

    /// Records a miss, and returns the capacity that the bin should grow to, if it should.
    #[inline(always)]
    pub fn record_miss(&self, miss: Miss, class: SizeClass) -> Option<usize> {
        let cell = &self.states[class.index()].stats;
        let mut stats = cell.get();
        let new_capacity = stats.record_miss(miss, class, self.get_capacity(class));
        cell.set(stats);
        new_capacity
    }

    /// Moves a bin to new entries, unless there are too few or it would exceed `budget` bytes.
    pub fn grow(&self, class: SizeClass, capacity: usize, budget: usize) -> bool {
        let added_bytes = (capacity - self.get_capacity(class)) * class.block_size();
        let allocated_count = self.allocated_count.get() + 1 + capacity;
        if allocated_count > ENTRY_COUNT || self.capacity_bytes.get() + added_bytes > budget {
            return false;
        }
        self.capacity_bytes.update(|bytes| bytes + added_bytes);
        let floor =
            offset_of!(Self, entries) / WORD + self.allocated_count.replace(allocated_count);
        let blocks = self.get_blocks(class);
        self.get_words(floor, 1)[0].set(0);
        self.states[class.index()].floor.set(floor as u32);
        self.bins[class.index()]
            .limit
            .set((floor + capacity) as u32);
        self.set_blocks(class, blocks);
        true
    }

    /// Lets `fill` put blocks at the end of `count` entries of an empty bin. It returns how many.
    #[inline(always)]
    pub fn refill<E>(
        &self,
        class: SizeClass,
        count: usize,
        fill: impl FnOnce(&[Cell<usize>]) -> Result<usize, E>,
    ) -> Result<(), E> {
        let entries = self.get_words(
            self.get_floor(class) + 1,
            count.min(self.get_capacity(class)),
        );
        let filled_count = fill(entries)?;
        self.set_blocks(
            class,
            entries
                .get(entries.len() - filled_count..)
                .unwrap_or_default(),
        );
        Ok(())
    }

    /// Passes `count` blocks of a bin to `release`, which may overwrite their entries. They are the
    /// oldest, unless moving the others down would cost more than releasing them.
    #[inline(always)]
    pub fn evict<T>(
        &self,
        class: SizeClass,
        count: usize,
        release: impl FnOnce(&[Cell<usize>]) -> T,
    ) -> T {
        let blocks = self.get_blocks(class);
        let count = count.min(blocks.len());
        let (evicted, kept) = match blocks.len() > 2 * count + 1 {
            true => {
                let (kept, evicted) = blocks.split_at(blocks.len() - count);
                (evicted, kept)
            }
            false => blocks.split_at(count),
        };
        let result = release(evicted);
        self.set_blocks(class, kept);
        result
    }

    /// Passes every block to `release`, and resets every bin. Returns how many blocks there were.
    pub fn flush(&self, mut release: impl FnMut(&[Cell<usize>])) -> usize {
        let mut block_count = 0;
        for (class, (bin, state)) in (0..=u8::MAX)
            .map(SizeClass::from_byte)
            .zip(self.bins.iter().zip(&self.states))
        {
            if state.floor.get() != 0 {
                block_count += self.get_blocks(class).len();
                release(self.get_blocks(class));
                for index in [&state.floor, &bin.top, &bin.limit] {
                    index.set(0);
                }
            }
            state.stats.take();
        }
        self.capacity_bytes.set(0);
        self.allocated_count.set(0);
        block_count
    }

    /// Returns an empty cache's pages to the kernel.
    ///
    /// # Safety
    /// No thread has it.
    pub unsafe fn purge(&self) {
        let start = ptr::from_ref(self).addr();
        let pages =
            round_up(start, page_size())..round_down(start + size_of::<Self>(), page_size());
        // SAFETY: what the cache still holds either is zeros or is never read.
        unsafe { sys::purge_if_possible(pages.start, pages.len()) };
    }
}
