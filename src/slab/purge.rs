//! Purging the pages between a slab's taken slots.

use std::ops::Range;

use super::{Slab, SlabState, Slabs};
use crate::pages::Pages;
use crate::policy::PurgeCause;
use crate::segment::Chunk;
use crate::sys::page_size;

/// Pages of a slab that the holder is to purge. No slot is taken from the slab meanwhile.
pub struct SlabPurgeJob {
    pub slab: &'static Slab,
    base: usize,
    page_bits: u16,
}

/// Yields each range of adjacent pages.
impl Iterator for SlabPurgeJob {
    type Item = Range<usize>;

    fn next(&mut self) -> Option<Range<usize>> {
        let first = Some(self.page_bits)
            .filter(|&bits| bits != 0)?
            .trailing_zeros();
        let end = first + (self.page_bits >> first).trailing_ones();
        self.page_bits &= u16::MAX.unbounded_shl(end);
        Some(self.base + first as usize * page_size()..self.base + end as usize * page_size())
    }
}

impl Slabs {
    pub fn begin_purge(&mut self, cause: PurgeCause) -> Option<SlabPurgeJob> {
        let slab = match cause {
            PurgeCause::Trim if self.slab_count != 0 => {
                (self.bins.iter()).find_map(|bin| bin.sparse.front().or(bin.partial.front()))
            }
            PurgeCause::AtPeak | PurgeCause::Expired if self.sparse_count != 0 => {
                let mut oldest = self.bins.iter().filter_map(|bin| bin.sparse.front());
                oldest.find(|slab| {
                    cause == PurgeCause::AtPeak
                        || slab.sparse_since.get().has_expired_by(self.epoch)
                })
            }
            _ => None,
        }?;
        let page_bits = slab.find_free_pages() & !slab.purged_pages.get();
        slab.purged_pages.update(|bits| bits | page_bits);
        self.purged_bytes += page_bits.count_ones() as usize * page_size();
        self.set_state(slab, SlabState::Purging);
        Some(SlabPurgeJob {
            slab,
            base: slab.base.get(),
            page_bits,
        })
    }

    /// Returns the slab's chunk if it has become empty meanwhile, and is to be freed.
    pub fn finish_purge(&mut self, slab: &'static Slab, pages: &Pages) -> Option<Chunk> {
        if slab.get_free_count() == slab.class().slots_per_slab() && slab.foreign_count.get() == 0 {
            return self.update_state(slab, pages);
        }
        self.set_state(slab, SlabState::Purged);
        None
    }
}
