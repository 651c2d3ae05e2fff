//! Blocks with a kernel mapping of their own, resized by `mremap` and released by `munmap`.
//!
//! The kernel thus keeps protections, locks and advice right, as it does for glibc. These blocks need
//! no arena, so they also serve a thread that meets a fork in progress.
//!
//! ```text
//!   start                                                     end
//!   | padding pages | padding word | header | block ........... |
//! ```
//!
//! The program does not know of the padding pages. If they and the block are still one VMA, it has
//! not registered the block with `userfaultfd`, so sampling the block cannot hang.

mod index;
mod resize;

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::pages::{self, Pages};
use crate::policy::tuning::{CACHE_COLOR_COUNT, MIN_HUGE_PAGE_USAGE};
use crate::policy::{Counter, Counters};
use crate::size::{self, ALIGN, Block, HUGE_PAGE, MIB};
use crate::sys::{self, Freeze, Mutex, discard, page_size, round_down};
use index::{MappingIndex, Node};

/// Freeing a larger block does not raise glibc's mmap threshold.
const MAX_THRESHOLD: usize = 32 * MIB;

#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    pub start: usize,
    pub end: usize,
    pub block: usize,
    pub header: usize,
    is_huge: bool,
}

impl Mapping {
    pub fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    pub fn get_block(&self) -> Block {
        // SAFETY: the header is in the mapping.
        unsafe { Block::at(self.block) }
    }

    pub fn get_usable_size(&self) -> usize {
        size::usable_size(self.header)
    }

    /// The start of the header's page, where glibc's mapping would start.
    fn get_header_page(&self) -> usize {
        round_down(self.block - ALIGN, page_size())
    }

    fn get_size(&self) -> usize {
        size::mapped_size(self.header)
    }

    /// The end of the block's last page. The mapping is longer only if `munmap` has failed.
    fn get_block_end(&self) -> usize {
        self.block - ALIGN + self.get_size()
    }

    fn may_use_huge_pages(&self, pages: &Pages) -> bool {
        self.get_size() >= MIN_HUGE_PAGE_USAGE && pages::uses_huge_pages(&pages.options)
    }

    fn write_header(&self) {
        let padding = self.block - ALIGN - self.get_header_page();
        self.get_block().write_mapped_header(self.header, padding);
    }

    /// # Safety
    /// The caller owns the block, which is one VMA with its padding pages.
    unsafe fn sample_density(&self, counters: &Counters) -> bool {
        let bytes = self.block..self.block + self.get_usable_size();
        // SAFETY: by the caller's contract. Guard regions split no VMA, so each page is probed.
        let is_dense = unsafe { pages::is_densely_written(bytes, sys::is_readable) };
        counters.add(
            if is_dense {
                Counter::DenseSamples
            } else {
                Counter::SparseSamples
            },
            1,
        );
        is_dense
    }
}

/// A total that any thread may change, and its maximum so far.
pub struct Gauge {
    current: AtomicUsize,
    max: AtomicUsize,
}

impl Gauge {
    fn add(&self, amount: usize) {
        let current = self.current.fetch_add(amount, Relaxed).wrapping_add(amount);
        if current > self.get_max() {
            self.max.fetch_max(current, Relaxed);
        }
    }

    fn subtract(&self, amount: usize) {
        self.current.fetch_sub(amount, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> usize {
        self.current.load(Relaxed)
    }

    pub fn get_max(&self) -> usize {
        self.max.load(Relaxed)
    }
}

/// All zeros is an empty one. Its lock is the last in the lock order.
#[repr(align(64))]
pub struct MappedBlocks {
    index: Mutex<MappingIndex>,
    pub count: Gauge,
    /// As glibc counts them.
    pub bytes: Gauge,
    next_color: AtomicUsize,
}

impl MappedBlocks {
    pub const BYTES_OFFSET: usize = offset_of!(Self, bytes.current);

    /// Whether glibc would map a request that it has padded to `padded_size`.
    #[inline(always)]
    pub fn should_map(&self, padded_size: usize, pages: &Pages) -> bool {
        pages.options.reaches_threshold(padded_size)
            && self.count.get() < pages.options.mmap_max.get()
    }

    pub fn find(&self, block: usize) -> Option<Mapping> {
        self.find_from(block)
            .filter(|mapping| mapping.block == block)
    }

    /// The first mapping whose block is at or after `address`.
    pub fn find_from(&self, address: usize) -> Option<Mapping> {
        self.index.lock().iter_from(address).next()
    }

    /// A linear search, for diagnoses.
    pub fn find_containing(&self, address: usize) -> Option<Mapping> {
        (self.index.lock().iter_from(0)).find(|mapping| mapping.range().contains(&address))
    }

    /// Whether a block at `address` was freed, and its node has not been reused. For diagnoses.
    pub fn was_recently_freed(&self, address: usize) -> bool {
        (self.index.lock().iter_unused()).any(|mapping| mapping.block == address)
    }

    pub fn get_lock(&self) -> &impl Freeze {
        &self.index
    }

    /// # Safety
    /// The process is a forked child with one thread.
    pub unsafe fn reset_after_fork(&self) {
        // SAFETY: by the caller's contract, and the index is valid after each store.
        unsafe { sys::reset_after_fork(&self.index) };
    }

    /// Maps `len` bytes such that the start plus `offset` is a multiple of `align`.
    fn map_aligned(len: usize, align: usize, offset: usize) -> Option<usize> {
        let slack = align.saturating_sub(page_size());
        let padded = sys::map(len + slack)?;
        let start = round_down(padded + slack + offset, align) - offset;
        // SAFETY: only unused parts of the new mapping are unmapped.
        unsafe {
            sys::unmap(padded, start - padded);
            sys::unmap(start + len, padded + slack - start);
        }
        Some(start)
    }

    /// A block of zeros, with its header written.
    pub fn allocate(
        &self,
        chunk_size: usize,
        align: usize,
        pages: &Pages,
        counters: &Counters,
    ) -> Option<Block> {
        let (page, offset) = (page_size(), align.min(page_size()));
        let is_huge = chunk_size >= MIN_HUGE_PAGE_USAGE
            && pages::uses_huge_pages(&pages.options)
            && pages.density.predict_dense(chunk_size);
        let color = if is_huge {
            self.next_color.fetch_add(1, Relaxed) % CACHE_COLOR_COUNT
        } else {
            0
        };
        let padding = (1 + color) * page;
        let len = padding + size::mapping_len(chunk_size, offset);
        let start = match align > page {
            true => Self::map_aligned(len, align, padding + offset),
            false => is_huge
                .then(|| Self::map_aligned(len, HUGE_PAGE, 0))
                .flatten()
                .or_else(|| sys::map(len)),
        }?;
        let mapping = Mapping {
            start,
            end: start + len,
            block: start + padding + offset,
            header: size::mapped_header(chunk_size, offset),
            is_huge: is_huge && pages::advise_huge_pages(&(start..start + len), counters),
        };
        mapping.write_header();
        let unused = self.index.lock().take_unused();
        // SAFETY: zeros are a valid node, and it is never freed.
        let create_node = || Some(unsafe { pages.metadata.allocate::<Node>()?.as_ref() });
        let Some(node) = unused.or_else(create_node) else {
            // SAFETY: the mapping was created just now.
            unsafe { sys::unmap(start, len) };
            return None;
        };
        self.index.lock().insert(node, mapping);
        self.count.add(1);
        self.bytes.add(mapping.get_size());
        Some(mapping.get_block())
    }

    /// Returns false if another thread has just freed the block.
    ///
    /// # Safety
    /// The program has finished with the block.
    pub unsafe fn free(&self, mapping: Mapping, pages: &Pages, counters: &Counters) -> bool {
        let mut index = self.index.lock();
        let Some(node) = index.remove(mapping.block) else {
            return false;
        };
        // A resize that failed may have dropped the padding since the caller's lookup.
        let mapping = node.mapping.get();
        index.recycle(node);
        drop(index);
        self.count.subtract(1);
        self.bytes.subtract(mapping.get_size());
        counters.add(Counter::UnmappedBytes, mapping.get_size());
        let mut range = mapping.range();
        // SAFETY: the mapping is now this thread's alone. Growing it back over its last page succeeds
        // only if it is one VMA, and another thread may map that page in between.
        unsafe {
            if mapping.start != mapping.get_header_page()
                && mapping.may_use_huge_pages(pages)
                && pages.density.should_sample(mapping.get_size())
                && discard::unmap(range.end - page_size()..range.end)
            {
                range.end -= page_size();
                if sys::grow_in_place(range.start, range.len(), range.len() + page_size()) {
                    range.end += page_size();
                    let is_dense = mapping.sample_density(counters);
                    (pages.density).record_sample(mapping.get_size(), is_dense, mapping.is_huge);
                }
            }
            discard::unmap_or_purge(range);
        }
        true
    }

    /// Applies glibc's rule for a mapped block that the program has passed to `free`.
    pub fn raise_threshold(mapping: Mapping, pages: &Pages) {
        let options = &pages.options;
        // glibc compares the header with its flags.
        if options.threshold_moves.is_on()
            && (options.mmap_threshold.get() + 1..=MAX_THRESHOLD).contains(&mapping.header)
        {
            options
                .mmap_threshold
                .set(size::header_size(mapping.header));
        }
    }
}
