//! One arena's slabs, sorted by class and by how empty they are. Its lock guards everything here.
//!
//! ```text
//!   Full --a free--> Partial --half free--> Sparse --expiry--> Purging --> Purged
//!                       ^                      |                             |
//!                       +------- a refill -----+-----------------------------+   all free: a free chunk
//! ```
//!
//! Refills take from partial slabs first, oldest first, so that sparse ones can drain.

mod descriptor;
mod foreign;
mod purge;
mod reuse;

pub use descriptor::Slab;
pub use purge::SlabPurgeJob;

use std::cell::Cell;
use std::mem::offset_of;

use crate::collections::List;
use crate::pages::Pages;
use crate::policy::Epoch;
use crate::policy::tuning::SLAB_THRESHOLD;
use crate::segment::{Chunk, Shortage};
use crate::size::{SLICE, SizeClass};
use crate::sys::page_size;
use descriptor::SlabState;

/// The slabs of one class.
#[repr(C)]
struct Bin {
    partial: List<&'static Slab>,
    sparse: List<&'static Slab>,
    purged: List<&'static Slab>,
    /// Includes the slots of slabs that are being purged.
    free_count: usize,
    slab_count: u32,
    /// `Slabs::added_count` at the last refill.
    last_refill: u16,
    /// Bytes that were served as chunks, for want of a first slab.
    bypassed_bytes: u16,
}

/// All zeros is an empty one.
#[repr(C)]
pub struct Slabs {
    pub slab_count: usize,
    /// In free slots.
    pub free_bytes: usize,
    pub purged_bytes: usize,
    sparse_count: usize,
    /// Slabs that classes have needed so far: a clock that runs while the arena's demand changes.
    added_count: u16,
    pub epoch: Epoch,
    unused_descriptors: List<&'static Slab>,
    bins: [Bin; SizeClass::SLAB_COUNT],
}

impl Bin {
    #[inline(always)]
    fn get_fullest(&self) -> Option<&'static Slab> {
        (self.partial.front().or(self.sparse.front())).or(self.purged.front())
    }

    #[inline(always)]
    fn get_list(&mut self, state: SlabState) -> Option<&mut List<&'static Slab>> {
        match state {
            SlabState::Partial => Some(&mut self.partial),
            SlabState::Sparse => Some(&mut self.sparse),
            SlabState::Purged => Some(&mut self.purged),
            SlabState::Full | SlabState::Purging => None,
        }
    }
}

/// Offsets, for readers outside the process.
impl Slabs {
    pub const COUNT_OFFSET: usize = offset_of!(Self, slab_count);
    pub const PURGED_OFFSET: usize = offset_of!(Self, purged_bytes);
    pub const BIN_STRIDE: usize = size_of::<Bin>();
    pub const BIN_SLAB_COUNT_OFFSET: usize = offset_of!(Self, bins) + offset_of!(Bin, slab_count);
    pub const BIN_FREE_COUNT_OFFSET: usize = offset_of!(Self, bins) + offset_of!(Bin, free_count);
}

impl Slabs {
    #[inline(always)]
    fn get_bin(&self, class: SizeClass) -> &Bin {
        &self.bins[class.index().min(SizeClass::SLAB_COUNT - 1)]
    }

    #[inline(always)]
    fn get_bin_mut(&mut self, class: SizeClass) -> &mut Bin {
        &mut self.bins[class.index().min(SizeClass::SLAB_COUNT - 1)]
    }

    pub fn get_free_count(&self, class: SizeClass) -> usize {
        self.get_bin(class).free_count
    }

    pub fn get_slab_count(&self, class: SizeClass) -> usize {
        self.get_bin(class).slab_count as usize
    }

    /// The slab that the next refill uses.
    #[inline(always)]
    pub fn get_fullest(&self, class: SizeClass) -> Option<&'static Slab> {
        self.get_bin(class).get_fullest()
    }

    /// Chooses the slab that compaction fills next. Refills use it until it is full.
    ///
    /// It is taken from the back, where slabs tend to be neighbours that are emptied last. Each free
    /// chunk between scattered survivors would keep its first and last page resident.
    pub fn pin_compaction_target(&mut self, class: SizeClass) -> Option<&'static Slab> {
        let bin = self.get_bin(class);
        let slab = (bin.partial.front().or(bin.sparse.back())).or(bin.purged.back())?;
        self.forget_purged_pages(slab);
        self.set_state(slab, SlabState::Partial);
        Some(slab)
    }

    /// At least this many bytes are free in sparse slabs.
    #[inline(always)]
    pub fn get_sparse_bytes(&self) -> usize {
        self.sparse_count * (SLICE / 2)
    }

    /// Whether a block should be a chunk, because its class has not been used enough for a slab.
    pub fn should_bypass(&mut self, class: SizeClass) -> bool {
        let bypassed_bytes = &mut self.get_bin_mut(class).bypassed_bytes;
        let is_rare = usize::from(*bypassed_bytes) < SLAB_THRESHOLD;
        if is_rare {
            *bypassed_bytes += class.block_size() as u16;
        }
        is_rare
    }

    #[inline(always)]
    fn set_state(&mut self, slab: &'static Slab, state: SlabState) {
        let (class, old_state) = (slab.class(), slab.state.replace(state));
        if old_state != state {
            self.sparse_count += usize::from(state == SlabState::Sparse);
            self.sparse_count -= usize::from(old_state == SlabState::Sparse);
            let bin = self.get_bin_mut(class);
            bin.get_list(old_state)
                .into_iter()
                .for_each(|list| list.remove(slab));
            bin.get_list(state)
                .into_iter()
                .for_each(|list| list.push_back(slab));
        }
        slab.trigger.set(match state {
            SlabState::Partial => class.slots_per_slab().div_ceil(2),
            SlabState::Sparse => class.slots_per_slab(),
            SlabState::Full | SlabState::Purged => {
                class.slots_per_slab().min(slab.get_free_count() + 1)
            }
            SlabState::Purging => u16::MAX.into(),
        } as u16);
    }

    /// Adds a slab that is in no list to its class.
    fn attach(&mut self, slab: &'static Slab, pages: &Pages) {
        let class = slab.class();
        self.free_bytes += slab.get_free_count() * class.block_size();
        let bin = self.get_bin_mut(class);
        bin.slab_count += 1;
        bin.free_count += slab.get_free_count();
        self.set_state(slab, SlabState::Partial);
        Self::publish(slab, pages);
    }

    /// A thread that is freeing one of its blocks may read the old class or the new one.
    fn publish(slab: &Slab, pages: &Pages) {
        let is_mixed = slab.foreign_count.get() != 0;
        let class = if is_mixed {
            SizeClass::MIXED
        } else {
            slab.class()
        };
        pages.map.set_entries(slab.range(), class, slab.address());
    }

    fn detach(&mut self, slab: &'static Slab) {
        let class = slab.class();
        self.forget_purged_pages(slab);
        self.free_bytes -= slab.get_free_count() * class.block_size();
        let bin = self.get_bin_mut(class);
        bin.slab_count -= 1;
        bin.free_count -= slab.get_free_count();
        self.set_state(slab, SlabState::Full);
    }

    #[inline(always)]
    fn forget_purged_pages(&mut self, slab: &Slab) {
        if let pages @ 1.. = slab.purged_pages.take() {
            self.purged_bytes -= pages.count_ones() as usize * page_size();
        }
    }

    /// Ensures that [`Self::add`] has a descriptor.
    pub fn reserve_descriptor(&mut self, owner: usize, pages: &Pages) -> Result<(), Shortage> {
        if self.unused_descriptors.front().is_none() {
            let descriptor = pages
                .metadata
                .try_allocate::<Slab>()
                .ok_or(Shortage::Metadata)?;
            // SAFETY: zeros are a valid descriptor, and it is never freed.
            let slab = unsafe { descriptor.as_ref() };
            slab.owner.set(owner);
            self.unused_descriptors.push_front(slab);
        }
        Ok(())
    }

    /// Makes a new chunk, which starts a slice and fills it, a slab of `class`.
    pub fn add(&mut self, chunk: Chunk, class: SizeClass, is_zeroed: bool, pages: &Pages) {
        if let Some(slab) = self.unused_descriptors.pop_front() {
            slab.base.set(chunk.start());
            slab.format(class, is_zeroed);
            self.slab_count += 1;
            self.added_count = self.added_count.wrapping_add(1);
            self.attach(slab, pages);
        }
    }

    /// Moves free slots to the end of `entries`, in descending order, and returns how many.
    #[inline(always)]
    pub fn take(&mut self, class: SizeClass, entries: &[Cell<usize>]) -> usize {
        let mut unfilled = entries;
        while !unfilled.is_empty()
            && let Some(slab) = self.get_fullest(class)
        {
            self.forget_purged_pages(slab);
            unfilled = slab.take(unfilled);
            let is_full = slab.get_free_count() == 0;
            self.set_state(
                slab,
                if is_full {
                    SlabState::Full
                } else {
                    SlabState::Partial
                },
            );
        }
        let (count, now) = (entries.len() - unfilled.len(), self.added_count);
        self.free_bytes -= count * class.block_size();
        let bin = self.get_bin_mut(class);
        bin.free_count -= count;
        bin.last_refill = now;
        count
    }

    /// Frees the first of `blocks`, which is in `slab`, and any that follow it there. Returns how
    /// many, and the slab's chunk if it has become empty and is to be freed.
    #[inline(always)]
    pub fn put(
        &mut self,
        slab: &'static Slab,
        blocks: &[Cell<usize>],
        pages: &Pages,
    ) -> (usize, Option<Chunk>) {
        let old_free_count = slab.get_free_count();
        let count = match blocks {
            [first, ..] if slab.foreign_count.get() != 0 => Self::put_mixed(slab, first, pages),
            _ => slab.put(blocks),
        };
        let (class, freed_count) = (slab.class(), slab.get_free_count() - old_free_count);
        self.get_bin_mut(class).free_count += freed_count;
        self.free_bytes += freed_count * class.block_size();
        let is_triggered = slab.free_count.get() >= slab.trigger.get();
        (
            count,
            is_triggered
                .then(|| self.update_state(slab, pages))
                .flatten(),
        )
    }

    #[cold]
    fn put_mixed(slab: &Slab, block: &Cell<usize>, pages: &Pages) -> usize {
        if !slab.put_foreign(block.get()) {
            return slab.put(std::slice::from_ref(block));
        }
        Self::publish(slab, pages);
        1
    }

    #[inline(never)]
    fn update_state(&mut self, slab: &'static Slab, pages: &Pages) -> Option<Chunk> {
        let (free_count, slot_count) = (slab.get_free_count(), slab.class().slots_per_slab());
        if free_count < slot_count || slab.foreign_count.get() != 0 {
            slab.sparse_since.set(self.epoch);
            let is_sparse = 2 * free_count >= slot_count;
            self.set_state(
                slab,
                if is_sparse {
                    SlabState::Sparse
                } else {
                    SlabState::Partial
                },
            );
            return None;
        }
        self.detach(slab);
        self.slab_count -= 1;
        self.unused_descriptors.push_front(slab);
        (pages.map).set_entries(slab.range(), SizeClass::CHUNKS, slab.owner.get());
        // SAFETY: a slab is a chunk.
        Some(unsafe { Chunk::starting_at(slab.base.get()) })
    }

    /// `slabs` are all that the arena has.
    #[cfg(any(test, fuzzing))]
    pub fn audit(&self, slabs: &[&'static Slab]) {
        let count_in = |state| {
            slabs
                .iter()
                .filter(|slab| slab.state.get() == state)
                .count()
        };
        assert_eq!(
            (slabs.len(), count_in(SlabState::Sparse)),
            (self.slab_count, self.sparse_count)
        );
        let purged_count: u32 = slabs
            .iter()
            .map(|slab| slab.purged_pages.get().count_ones())
            .sum();
        assert_eq!(purged_count as usize * page_size(), self.purged_bytes);
        let mut free_bytes = 0;
        for class in SizeClass::all_slab_classes() {
            let own = Vec::from_iter(slabs.iter().filter(|slab| slab.class() == class));
            let (bin, free_count) = (
                self.get_bin(class),
                own.iter().map(|slab| slab.get_free_count()).sum(),
            );
            assert_eq!(
                (own.len(), free_count),
                (bin.slab_count as usize, bin.free_count)
            );
            free_bytes += free_count * class.block_size();
            let states = [SlabState::Partial, SlabState::Sparse, SlabState::Purged];
            for (list, state) in [&bin.partial, &bin.sparse, &bin.purged]
                .into_iter()
                .zip(states)
            {
                assert!(
                    list.iter()
                        .all(|slab| slab.state.get() == state && slab.get_free_count() != 0)
                );
                assert_eq!(
                    list.iter().count(),
                    own.iter().filter(|slab| slab.state.get() == state).count()
                );
            }
        }
        assert_eq!(free_bytes, self.free_bytes);
        for slab in slabs {
            slab.audit();
            assert!(slab.state.get() != SlabState::Full || slab.get_free_count() == 0);
        }
    }
}
