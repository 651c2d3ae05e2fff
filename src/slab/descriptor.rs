//! One slab: a chunk that fills a slice, with equal slots packed against its end.
//!
//! ```text
//!   base                                                                      base + 64 KiB
//!   | tag | waste | header | slot 0 | header | slot 1 | ... | header | slot n-1 | 0 |
//! ```
//!
//! Which slots are free is a bitmap in the descriptor, so nothing that a program writes to a freed
//! block can steer the allocator. The cells belong to whoever holds the owning arena's lock.
//! Descriptors are recycled within their arena and never unmapped.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};

use super::foreign::ForeignBlocks;
use crate::collections::{HasLinks, Links};
use crate::pages::report_corruption;
use crate::policy::Epoch;
use crate::size::{ALIGN, Block, MIN_CHUNK, SLICE, SizeClass, WORD};
use crate::sys::{page_size, prefetch, round_down, round_up};

const WORD_BITS: usize = u64::BITS as usize;
const WORD_COUNT: usize = SLICE / MIN_CHUNK / WORD_BITS;

/// Which list of its class a slab is on.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum SlabState {
    /// None: it is full.
    Full,
    Partial,
    /// At least half of its slots are free.
    Sparse,
    /// No slot has been freed since its free pages were purged.
    Purged,
    /// None: a thread is purging it with the arena unlocked.
    Purging,
}

#[repr(C, align(64))]
pub struct Slab {
    /// The link while it is on its arena's deferred list.
    deferred_link: AtomicUsize,
    /// The address of its arena, which never changes.
    pub owner: Cell<usize>,
    pub(super) base: Cell<usize>,
    links: Links<&'static Slab>,
    /// Once set, it stays with the descriptor, so a reader with no lock never sees another slab's.
    pub(super) foreign: AtomicPtr<ForeignBlocks>,
    pub(super) free_count: Cell<u16>,
    /// The slab changes its state when `free_count` reaches this.
    pub(super) trigger: Cell<u16>,
    pub(super) foreign_count: Cell<u16>,
    /// Slots from this index on have never been taken, and their headers may hold old data.
    initialized_count: Cell<u16>,
    /// A bit for each page that has been purged since a slot was last taken.
    pub(super) purged_pages: Cell<u16>,
    pub(super) sparse_since: Cell<Epoch>,
    /// Its Release pairs with the Acquire in `class`, and so publishes the foreign blocks.
    class: AtomicU8,
    pub(super) state: Cell<SlabState>,
    free_bits: [Cell<u64>; WORD_COUNT],
}

// SAFETY: the arena's lock guards the cells, except `owner`, which is set before any block exists.
unsafe impl Sync for Slab {}

impl PartialEq for Slab {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl HasLinks for &'static Slab {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

/// The offset of the first slot in a slab of `class`.
#[inline]
fn get_first_offset(class: SizeClass) -> usize {
    SLICE - class.slots_per_slab() * class.block_size()
}

/// The slots of `class` that overlap a range of offsets.
fn get_overlapping_slots(class: SizeClass, offsets: Range<usize>) -> Range<usize> {
    let first = get_first_offset(class);
    let end = (offsets.end - 1)
        .checked_sub(first)
        .map_or(0, |last| class.count_slots_in(last) + 1);
    class.count_slots_in(offsets.start.saturating_sub(first))..end
}

impl Slab {
    /// # Safety
    /// `address` is the owner that the address map has for a slab.
    #[inline(always)]
    pub unsafe fn at(address: usize) -> &'static Self {
        // SAFETY: by the caller's contract, and descriptors are never unmapped.
        unsafe { &*ptr::with_exposed_provenance(address) }
    }

    pub fn address(&self) -> usize {
        ptr::from_ref(self).expose_provenance()
    }

    pub fn range(&self) -> Range<usize> {
        self.base.get()..self.base.get() + SLICE
    }

    #[inline(always)]
    pub fn class(&self) -> SizeClass {
        SizeClass::from_byte(self.class.load(Acquire))
    }

    pub(super) fn set_class(&self, class: SizeClass) {
        self.class.store(class.to_byte(), Release);
    }

    #[inline(always)]
    pub fn get_free_count(&self) -> usize {
        self.free_count.get().into()
    }

    pub(super) fn get_foreign(&self) -> Option<&'static ForeignBlocks> {
        // SAFETY: the record is never freed.
        unsafe { self.foreign.load(Acquire).as_ref() }
    }

    /// The block size of the foreign block at `address`, if there is one.
    pub fn get_foreign_size(&self, address: usize) -> Option<usize> {
        let offset = address % SLICE;
        Some(self.get_foreign()?.find(offset..offset + 1)?.len())
    }

    fn get_slot_address(&self, slot: usize) -> usize {
        self.base.get() + get_first_offset(self.class()) + slot * self.class().block_size()
    }

    fn is_free(&self, slot: usize) -> bool {
        self.free_bits[slot / WORD_BITS % WORD_COUNT].get() >> (slot % WORD_BITS) & 1 == 1
    }

    fn set_free(&self, slot: usize, is_free: bool) {
        if self.is_free(slot) != is_free {
            self.free_bits[slot / WORD_BITS % WORD_COUNT]
                .update(|bits| bits ^ 1 << (slot % WORD_BITS));
            self.free_count
                .update(|count| if is_free { count + 1 } else { count - 1 });
        }
    }

    /// Divides the slab into slots of `class`. Those that overlap a foreign block stay taken.
    pub(super) fn format(&self, class: SizeClass, is_zeroed: bool) {
        let slot_count = class.slots_per_slab();
        for (index, word) in self.free_bits.iter().enumerate() {
            let bit_count = slot_count.saturating_sub(index * WORD_BITS).min(WORD_BITS);
            word.set(!u64::MAX.unbounded_shl(bit_count as u32));
        }
        self.free_count.set(slot_count as u16);
        self.initialized_count
            .set(if is_zeroed { slot_count as u16 } else { 0 });
        if !is_zeroed {
            // SAFETY: this is the slab's last word. A pointer to its end must not look in use.
            unsafe { Block::at(self.range().end) }.mark_free();
        }
        for block in self.list_foreign_offsets() {
            get_overlapping_slots(class, block).for_each(|slot| self.set_free(slot, false));
        }
        self.set_class(class);
    }

    fn list_foreign_offsets(&self) -> impl Iterator<Item = Range<usize>> {
        let foreign = self.get_foreign().filter(|_| self.foreign_count.get() != 0);
        foreign.into_iter().flat_map(ForeignBlocks::iter)
    }

    /// Every block in address order, as its address, its block size and whether it is a free slot.
    pub fn list_blocks(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        let (class, base) = (self.class(), self.base.get());
        let mut foreign_blocks = self.list_foreign_offsets();
        let (mut slot, mut next_foreign) = (0, foreign_blocks.next());
        std::iter::from_fn(move || {
            let address = self.get_slot_address(slot);
            let slot_end = address - base + class.block_size();
            if let Some(block) = next_foreign.take_if(|block| block.start < slot_end) {
                next_foreign = foreign_blocks.next();
                slot = slot.max(get_overlapping_slots(class, block.clone()).end);
                return Some((base + block.start, block.len(), false));
            }
            slot += 1;
            (slot_end <= SLICE).then(|| (address, class.block_size(), self.is_free(slot - 1)))
        })
    }

    /// How many slots of `class` would be free around the blocks that are here now.
    pub(super) fn count_free_slots_as(&self, class: SizeClass) -> usize {
        let (mut taken_count, mut taken_end) = (0, 0);
        for (address, block_size, _) in self.list_blocks().filter(|block| !block.2) {
            let slots = get_overlapping_slots(class, address % SLICE..address % SLICE + block_size);
            taken_count += (slots.start.max(taken_end)..slots.end).len();
            taken_end = taken_end.max(slots.end);
        }
        class.slots_per_slab() - taken_count
    }

    /// Records every taken slot as a foreign block, before the slab is formatted for another class.
    pub(super) fn make_blocks_foreign(&self, foreign: &ForeignBlocks) {
        let class = self.class();
        for slot in (0..class.slots_per_slab()).filter(|&slot| !self.is_free(slot)) {
            let start = self.get_slot_address(slot) % SLICE;
            if !foreign.overlaps(start..start + class.block_size()) {
                foreign.toggle(start..start + class.block_size());
                self.foreign_count.update(|count| count + 1);
            }
        }
    }

    /// Frees the foreign block at `address` and the slots that only it overlaps, if there is one.
    pub(super) fn put_foreign(&self, address: usize) -> bool {
        let (class, offset) = (self.class(), address % SLICE);
        let Some((foreign, block_size)) = self.get_foreign().zip(self.get_foreign_size(address))
        else {
            return false;
        };
        foreign.toggle(offset..offset + block_size);
        self.foreign_count.update(|count| count - 1);
        for slot in get_overlapping_slots(class, offset..offset + block_size) {
            let address = self.get_slot_address(slot);
            if !foreign.overlaps(address % SLICE..address % SLICE + class.block_size()) {
                // SAFETY: it is a slot, which no block overlaps.
                unsafe { Block::at(address) }.mark_free();
                self.set_free(slot, true);
            }
        }
        true
    }

    /// Moves the lowest free slots to the end of `entries`, the lowest last, with zero headers.
    /// Returns the part of `entries` that is still to fill.
    #[inline(always)]
    pub(super) fn take<'a>(&self, entries: &'a [Cell<usize>]) -> &'a [Cell<usize>] {
        let count = entries.len().min(self.get_free_count());
        let (unfilled, taken) = entries.split_at(entries.len() - count);
        let (block_size, first) = (self.class().block_size(), self.get_slot_address(0));
        let (mut rest, mut word_start) = (taken, first);
        for word in &self.free_bits {
            let mut bits = word.get();
            // Consecutive slots, as in a new slab, need no search.
            let low = bits.trailing_zeros();
            if bits != 0 && bits.wrapping_add(1 << low) & bits == 0 {
                let row_len = rest
                    .len()
                    .min((u64::BITS - low - bits.leading_zeros()) as usize);
                let row;
                (rest, row) = rest.split_at(rest.len() - row_len);
                let mut address = word_start + (low as usize + row_len) * block_size;
                for entry in row {
                    address -= block_size;
                    entry.set(address);
                }
                bits &= u64::MAX.unbounded_shl(low + row_len as u32);
            }
            while bits != 0
                && let [others @ .., last] = rest
            {
                last.set(word_start + bits.trailing_zeros() as usize * block_size);
                bits &= bits - 1;
                rest = others;
            }
            word.set(bits);
            if rest.is_empty() {
                break;
            }
            word_start += WORD_BITS * block_size;
        }
        self.free_count
            .update(|free_count| free_count - count as u16);
        let initialized_end = first + usize::from(self.initialized_count.get()) * block_size;
        if let Some(highest) = taken
            .first()
            .map(Cell::get)
            .filter(|&it| it >= initialized_end)
        {
            // Old data could pass for the header of a block in use.
            for address in taken
                .iter()
                .map(Cell::get)
                .take_while(|&it| it >= initialized_end)
            {
                // SAFETY: it is a slot that was free.
                unsafe { Block::at(address) }.mark_free();
            }
            (self.initialized_count).set(self.class().count_slots_in(highest - first) as u16 + 1);
        }
        unfilled
    }

    /// Frees the leading `blocks` that are taken slots of this slab, and returns how many.
    #[inline(always)]
    pub(super) fn put(&self, blocks: &[Cell<usize>]) -> usize {
        // Less than one slot lies between this and the first slot.
        let (class, origin) = (self.class(), self.base.get() + ALIGN);
        let (mut count, mut word_index, mut bits) = (0, 0, 0);
        let commit = |word_index: usize, bits: u64| {
            let word = &self.free_bits[word_index % WORD_COUNT];
            let old_bits = word.replace(word.get() | bits);
            old_bits & bits
        };
        // Neighbours share a word, which stays in a register meanwhile.
        let mut duplicates = 0;
        for offset in blocks.iter().map(|block| block.get().wrapping_sub(origin)) {
            if offset >= SLICE {
                break;
            }
            let slot = class.count_slots_in(offset);
            if slot / WORD_BITS != word_index {
                duplicates |= commit(word_index, bits);
                (word_index, bits) = (slot / WORD_BITS, 0);
            }
            duplicates |= bits & 1 << (slot % WORD_BITS);
            bits |= 1 << (slot % WORD_BITS);
            count += 1;
        }
        if duplicates | commit(word_index, bits) != 0 {
            // Two threads passed the header check at once, or the header was forged.
            report_corruption("double free", blocks.first().map_or(0, Cell::get));
        }
        self.free_count
            .update(|free_count| free_count + count as u16);
        count
    }

    /// Starts to fetch what freeing `address` will access. It needs no lock.
    #[inline(always)]
    pub fn prefetch_for_put(descriptor: usize, class: SizeClass, address: usize) {
        let byte_index = class.count_slots_in(address % SLICE) / u8::BITS as usize;
        prefetch(descriptor);
        prefetch(descriptor + std::mem::offset_of!(Self, free_bits) + byte_index);
    }

    /// The pages that `bytes` covers wholly, as bits.
    fn get_covered_pages(&self, bytes: Range<usize>) -> u16 {
        let to_mask = |address: usize| {
            (1_u32 << ((address - self.base.get()) >> page_size().trailing_zeros())) - 1
        };
        (to_mask(round_down(bytes.end, page_size())) & !to_mask(round_up(bytes.start, page_size())))
            as u16
    }

    /// The pages that hold only free slots, as bits.
    pub(super) fn find_free_pages(&self) -> u16 {
        let (slot_count, mut pages, mut row_start) = (self.class().slots_per_slab(), 0, 0);
        for slot in (0..slot_count).filter(|&slot| !self.is_free(slot)) {
            if slot != row_start {
                let [start, end] = [row_start, slot].map(|slot| self.get_slot_address(slot) - WORD);
                pages |= self.get_covered_pages(start..end);
            }
            row_start = slot + 1;
        }
        pages | self.get_covered_pages(self.get_slot_address(row_start) - WORD..self.range().end)
    }

    /// Whether every page that `bytes` touches has been purged.
    pub fn is_purged(&self, bytes: Range<usize>) -> bool {
        let pages = round_down(bytes.start, page_size())..round_up(bytes.end, page_size());
        self.get_covered_pages(pages) & !self.purged_pages.get() == 0
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn audit(&self) {
        let free_slots = Vec::from_iter(self.list_blocks().filter(|block| block.2));
        let bit_count: u32 = self
            .free_bits
            .iter()
            .map(|word| word.get().count_ones())
            .sum();
        assert_eq!(
            [free_slots.len(), bit_count as usize],
            [self.get_free_count(); 2]
        );
        let foreign_count = self
            .get_foreign()
            .map_or(0, |foreign| foreign.iter().count());
        assert_eq!(foreign_count, self.foreign_count.get().into());
        let initialized_end = self.get_slot_address(self.initialized_count.get().into());
        for (address, ..) in free_slots
            .into_iter()
            .filter(|slot| slot.0 < initialized_end)
        {
            // SAFETY: it is a slot.
            assert_eq!(unsafe { Block::at(address) }.header(), 0);
        }
    }
}
