//! Reusing the free slots of one class for another, before the arena takes more memory.

use std::sync::atomic::Ordering::Release;

use super::{Slab, Slabs};
use crate::pages::Pages;
use crate::policy::tuning::{DIRTY_DIVISOR, IDLE_CLASS_SLAB_COUNT, MIN_SURPLUS, SLACK_DIVISOR};
use crate::segment::Shortage;
use crate::size::{SLICE, SizeClass};

impl Slabs {
    /// Gives `class` a slab that another call-site partition of its size has to spare.
    pub fn reuse_from_partition(&mut self, class: SizeClass, pages: &Pages) -> Option<()> {
        let has_surplus =
            |other: &SizeClass| self.get_free_count(*other) * class.block_size() >= MIN_SURPLUS;
        let slab = self.get_fullest(class.get_partitions()?.into_iter().find(has_surplus)?)?;
        self.detach(slab);
        slab.set_class(class);
        self.attach(slab, pages);
        Some(())
    }

    /// A sparse slab of a class that is no longer refilled, whose gaps would hold slots of `class`.
    fn find_reusable(&mut self, class: SizeClass) -> Option<&'static Slab> {
        if self.free_bytes < MIN_SURPLUS.max(self.slab_count * SLICE / DIRTY_DIVISOR) {
            return None;
        }
        let now = self.added_count;
        SizeClass::all_slab_classes().find_map(|victim| {
            let bin = self.get_bin_mut(victim);
            let is_idle = now.wrapping_sub(bin.last_refill) >= IDLE_CLASS_SLAB_COUNT;
            if !is_idle || bin.free_count < victim.slots_per_slab() {
                return None;
            }
            let slab = bin.sparse.rotate().or_else(|| bin.purged.rotate())?;
            if slab.count_free_slots_as(class) * SLACK_DIVISOR >= class.slots_per_slab() {
                return Some(slab);
            }
            // The count takes microseconds, so this class is skipped for a while.
            bin.last_refill = now;
            None
        })
    }

    /// Formats a sparse slab of another class for `class`, around the blocks that it still has.
    /// Returns the bytes in its new free slots.
    pub fn reuse_from_other_class(
        &mut self,
        class: SizeClass,
        pages: &Pages,
    ) -> Result<usize, Shortage> {
        let slab = self.find_reusable(class).ok_or(Shortage::ResidentMemory)?;
        if slab.get_foreign().is_none() {
            let record = pages.metadata.try_allocate().ok_or(Shortage::Metadata)?;
            slab.foreign.store(record.as_ptr(), Release);
        }
        self.detach(slab);
        slab.get_foreign()
            .inspect(|foreign| slab.make_blocks_foreign(foreign));
        slab.format(class, false);
        self.added_count = self.added_count.wrapping_add(1);
        self.attach(slab, pages);
        Ok(slab.get_free_count() * class.block_size())
    }
}
