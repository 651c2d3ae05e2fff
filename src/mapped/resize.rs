//! Resizing a mapped block without copying it.

use super::{MappedBlocks, Mapping};
use crate::pages::{self, Pages};
use crate::policy::{Counters, DensityPredictor};
use crate::size::{self, Block, HUGE_PAGE};
use crate::sys::{self, discard, round_up};

impl Mapping {
    /// Unmaps whatever follows the block's last page, and returns whether the mapping ends there.
    ///
    /// # Safety
    /// The caller owns the block.
    unsafe fn unmap_tail(&mut self) -> bool {
        let tail = self.get_block_end()..self.end;
        // SAFETY: by the caller's contract, and the tail is no part of the block.
        let is_unmapped = unsafe { discard::unmap(tail.clone()) };
        if is_unmapped {
            self.end = tail.start;
        }
        is_unmapped
    }

    /// # Safety
    /// The caller owns the block.
    unsafe fn remap(&mut self, new_len: usize) -> Option<()> {
        // SAFETY: by the caller's contract.
        let start = unsafe { discard::remap(self.range(), new_len) }?;
        (self.block, self.start, self.end) =
            (start + (self.block - self.start), start, start + new_len);
        Some(())
    }

    /// Extends the mapping for the header `new_header`, which the caller sets.
    ///
    /// # Safety
    /// The caller owns the block.
    unsafe fn grow(&mut self, new_header: usize, pages: &Pages, counters: &Counters) -> Option<()> {
        let grown = Self {
            header: new_header,
            ..*self
        };
        let len = grown.get_block_end() - self.start;
        let [old_index, new_index] =
            [self.get_size(), grown.get_size()].map(DensityPredictor::get_index);
        let should_sample = old_index != new_index
            && self.start != self.get_header_page()
            && grown.may_use_huge_pages(pages)
            && (self.is_huge || pages.density.should_sample(grown.get_size()));
        // SAFETY: by the caller's contract. `mremap` succeeds only on one VMA, and the pages that it
        // adds have never been the program's.
        unsafe {
            self.unmap_tail().then_some(())?;
            // The kernel aligns a length of whole huge pages, and so can move them whole.
            if should_sample && self.remap(round_up(len, HUGE_PAGE)).is_some() {
                if sys::unmap(self.start + len, self.end - self.start - len) {
                    self.end = self.start + len;
                }
                let is_dense = self.sample_density(counters);
                if is_dense && !self.is_huge {
                    self.is_huge = pages::advise_huge_pages(&self.range(), counters);
                } else if !is_dense {
                    pages.density.record_sample(grown.get_size(), false, false);
                    self.is_huge = self.is_huge
                        && !sys::allow_huge_pages(self.start, self.end - self.start, false);
                }
                return Some(());
            }
            if self.remap(len).is_some() {
                return Some(());
            }
            // The program may have changed all of its own pages, and so split them from the padding.
            let padding = self.start..self.get_header_page();
            (!padding.is_empty() && discard::unmap(padding.clone())).then_some(())?;
            self.start = padding.end;
            self.remap(len - padding.len())
        }
    }
}

impl MappedBlocks {
    /// Returns `None` if the block has to be copied to grow. Shrinking never fails, and reads nothing.
    ///
    /// # Safety
    /// The caller owns the block. On success only the result is valid.
    pub unsafe fn resize(
        &self,
        old: Mapping,
        chunk_size: usize,
        pages: &Pages,
        counters: &Counters,
    ) -> Option<Block> {
        let header = size::mapped_header(chunk_size, old.block - old.get_header_page());
        if header == old.header {
            return Some(old.get_block());
        }
        // Another thread may map the old address as soon as the block has moved.
        let (node, mut new) = (self.index.lock().remove(old.block)?, old);
        // SAFETY: by the caller's contract.
        let is_resized =
            header < old.header || unsafe { new.grow(header, pages, counters) }.is_some();
        if is_resized {
            new.header = header;
            new.write_header();
            // SAFETY: by the caller's contract. If this fails, the tail goes with the block.
            unsafe { new.unmap_tail() };
            self.bytes.add(new.get_size().wrapping_sub(old.get_size()));
        }
        self.index.lock().insert(node, new);
        is_resized.then(|| new.get_block())
    }
}
