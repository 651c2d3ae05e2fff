//! One arena's segments: rows of boundary-tag chunks that split on allocation and merge on free.
//!
//! Slabs are chunks too, so all free memory has one representation and one purge mechanism. No two
//! free chunks are adjacent. Each is in the dirty bins, in the clean bins, or is the *top*: the last
//! chunk of the segment that grows. Everything here runs under the arena's lock, and makes no system
//! call: it returns a [`Shortage`] or a [`PurgeJob`] for the caller to act on after unlocking.

#[cfg(any(test, fuzzing))]
mod audit;
mod chunk;
mod free_range;
mod purge;

pub use chunk::{Chunk, MAX_BLOCK_SIZE, MIN_BLOCK_SIZE, OVERHEAD, Tag, read_link, write_link};
pub use free_range::FreeRange;
pub use purge::PurgeJob;

use std::mem::offset_of;
use std::ops::Range;

use crate::collections::Bins;
use crate::pages::{get_whole_huge_pages, report_corruption};
use crate::policy::Epoch;
use crate::policy::tuning::{MAX_SEGMENT_GROWTH, MIN_SEGMENT_GROWTH, PROBE_COUNT, SLACK_DIVISOR};
use crate::size::{ALIGN, HUGE_PAGE, SLICE};
use crate::sys::round_up;
use free_range::{Dirty, METADATA_LEN};

/// What the top keeps after any allocation, so that it never ceases to exist.
const MIN_TOP_LEN: usize = METADATA_LEN;

/// A placement policy in place of the bins. It is told of every free chunk, by its block's address.
/// It is called with the arena locked, and so must not allocate.
///
/// # Safety
/// `choose` returns only a chunk that is listed now.
pub unsafe trait Index: Sync {
    /// `mapped_bytes` is the length of all the segments.
    fn insert(&self, chunk: usize, block_size: usize, is_top: bool, mapped_bytes: usize);
    fn remove(&self, chunk: usize, block_size: usize);
    /// A chunk other than the top with at least `block_size` bytes.
    fn choose(&self, block_size: usize) -> Option<usize>;
}

/// A chunk of `len` bytes whose start plus `offset` is a multiple of `align`.
#[derive(Clone, Copy)]
pub struct Layout {
    pub len: usize,
    pub align: usize,
    pub offset: usize,
}

impl Layout {
    #[inline(always)]
    pub fn for_block(len: usize, align: usize) -> Self {
        Self {
            len,
            align,
            offset: OVERHEAD,
        }
    }

    /// The size of a free chunk that holds it wherever that starts.
    fn get_padded_len(self) -> usize {
        self.len
            + if self.align > ALIGN {
                self.align + MIN_BLOCK_SIZE
            } else {
                0
            }
    }
}

/// Which memory an attempt to allocate may use.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Only memory that is mostly resident.
    Resident,
    /// Any, but it stops before the first touch of a huge page's range.
    Unadvised,
    Advised,
}

/// What an attempt to allocate lacks.
pub enum Shortage {
    ResidentMemory,
    /// The length that a new segment needs, and the length that the top lacks.
    AddressSpace {
        alone: usize,
        after_top: usize,
    },
    Metadata,
    /// A decision on huge pages for this range, which the allocation is about to touch.
    Advice(Range<usize>),
}

pub struct Allocation {
    pub chunk: Chunk,
    pub block_size: usize,
    /// Of those, the bytes that were not resident.
    pub clean_bytes: usize,
    /// Whether those had been purged. Otherwise they end a segment, and may never have been used.
    pub was_purged: bool,
    /// Pages that are known to be zeros. They may extend past the chunk.
    pub zeroed: Range<usize>,
}

/// All zeros is an empty one.
pub struct Segments {
    pub mapped_bytes: usize,
    /// Includes chunks that are being purged, which `dirty_bytes` does not.
    pub free_bytes: usize,
    pub dirty_bytes: usize,
    pub free_count: usize,
    pub epoch: Epoch,
    top: Option<Chunk>,
    /// The end of the segment that grows, or zero.
    top_end: usize,
    pub index: Option<&'static dyn Index>,
    /// Newest first.
    dirty_bins: Bins<Chunk>,
    /// Those with any dirty range come first.
    clean_bins: Bins<Chunk>,
}

impl Segments {
    pub const MAPPED_OFFSET: usize = offset_of!(Self, mapped_bytes);
    pub const FREE_OFFSET: usize = offset_of!(Self, free_bytes);
    pub const DIRTY_OFFSET: usize = offset_of!(Self, dirty_bytes);

    #[inline(always)]
    pub fn get_used_bytes(&self) -> usize {
        self.mapped_bytes - self.free_bytes
    }

    pub fn get_top_end(&self) -> Option<usize> {
        Some(self.top_end).filter(|&end| end != 0)
    }

    /// The length to map for `min_len` more bytes. Larger steps end on a huge page's boundary.
    pub fn get_growth_len(&self, min_len: usize) -> usize {
        let step =
            (self.mapped_bytes / SLACK_DIVISOR).clamp(MIN_SEGMENT_GROWTH, MAX_SEGMENT_GROWTH);
        let granule = if self.mapped_bytes + min_len < HUGE_PAGE {
            SLICE
        } else {
            HUGE_PAGE
        };
        round_up(self.top_end + step.max(min_len), granule) - self.top_end
    }

    #[inline(always)]
    fn get_bins(&mut self, range: &FreeRange) -> &mut Bins<Chunk> {
        if range.is_mostly_dirty() {
            &mut self.dirty_bins
        } else {
            &mut self.clean_bins
        }
    }

    /// Makes `range` a free chunk. The caller sets its successor's `PREVIOUS_FREE`.
    #[inline(always)]
    fn insert(&mut self, mut range: FreeRange) {
        let (chunk, len) = (range.chunk(), range.len());
        chunk.set_tag(Tag::new(len, range.flags | Tag::FREE));
        range.store_dirty();
        if !range.is_last() {
            chunk.write_footer(len);
        }
        let is_top = range.end == self.top_end;
        if is_top {
            self.top = Some(chunk);
        } else {
            (self.get_bins(&range)).insert(chunk, len, !range.dirty.is_empty());
        }
        self.free_bytes += len;
        self.dirty_bytes += range.dirty.bytes;
        self.free_count += 1;
        if let Some(index) = self.index {
            index.insert(chunk.block().address(), len, is_top, self.mapped_bytes);
        }
    }

    #[inline(always)]
    fn remove(&mut self, range: &FreeRange) {
        let (chunk, len) = (range.chunk(), range.len());
        if self.top == Some(chunk) {
            self.top = None;
        } else {
            self.get_bins(range).remove(chunk, len);
        }
        self.free_bytes -= len;
        self.dirty_bytes -= range.dirty.bytes;
        self.free_count -= 1;
        if let Some(index) = self.index {
            index.remove(chunk.block().address(), len);
        }
    }

    #[inline(always)]
    fn get_top(&self) -> Option<FreeRange> {
        let top = self.top?;
        Some(FreeRange::load(top, top.tag()))
    }

    /// Adds a new mapping, which extends the top if it is adjacent and otherwise replaces it.
    pub fn add_mapping(&mut self, mapping: Range<usize>) {
        let old_top = self.get_top().inspect(|top| self.remove(top));
        self.mapped_bytes += mapping.len();
        self.top_end = mapping.end;
        let mut top = FreeRange {
            start: mapping.start,
            end: mapping.end,
            flags: Tag::FIRST | Tag::LAST,
            dirty: Dirty::covering(mapping.start, mapping.start, self.epoch),
        };
        match old_top {
            Some(old) if old.end == mapping.start => {
                top = FreeRange {
                    end: top.end,
                    ..old
                }
            }
            Some(old) => self.insert(old),
            None => {}
        }
        self.insert(top);
    }

    /// A good fit in `bins`, and the start of the allocation in it.
    #[inline(always)]
    fn find_in(
        bins: &Bins<Chunk>,
        layout: Layout,
        excluded: Option<Chunk>,
    ) -> Option<(FreeRange, usize)> {
        for bin in bins.iter_from(layout.len) {
            for chunk in bin
                .iter()
                .take(PROBE_COUNT)
                .filter(|&chunk| Some(chunk) != excluded)
            {
                let tag = chunk.tag();
                let bounds = FreeRange::from_used(chunk, tag, Epoch(0));
                if let Some(start) = bounds.find_start(layout.len, layout.align, layout.offset) {
                    return Some((FreeRange::load(chunk, tag), start));
                }
            }
        }
        None
    }

    #[inline(always)]
    fn find_in_top(&self, layout: Layout) -> Option<(FreeRange, usize)> {
        let top = self.get_top()?;
        Some((
            top,
            top.find_start(layout.len + MIN_TOP_LEN, layout.align, layout.offset)?,
        ))
    }

    #[cold]
    fn find_by_index(&self, index: &dyn Index, layout: Layout) -> Option<(FreeRange, usize)> {
        let Some(address) = index.choose(layout.get_padded_len()) else {
            return self.find_in_top(layout);
        };
        // SAFETY: by `Index`'s contract it is a free chunk.
        let chunk = unsafe { Chunk::starting_at(address - OVERHEAD) };
        let range = FreeRange::load(chunk, chunk.tag());
        Some((
            range,
            range.find_start(layout.len, layout.align, layout.offset)?,
        ))
    }

    /// The free chunk, other than the top and `excluded`, that an allocation would use.
    #[inline(never)]
    pub fn find_hole(&self, layout: Layout, excluded: Option<Chunk>) -> Option<(FreeRange, usize)> {
        Self::find_in(&self.dirty_bins, layout, excluded)
            .or_else(|| Self::find_in(&self.clean_bins, layout, excluded))
    }

    /// Not written with combinators, which would pass each candidate through memory.
    #[inline(always)]
    fn find(&self, layout: Layout, stage: Stage) -> Result<(FreeRange, usize), Shortage> {
        if stage != Stage::Resident {
            return self.find_any(layout);
        }
        if self.index.is_none() {
            if let Some((range, start)) = Self::find_in(&self.dirty_bins, layout, None)
                && range.is_resident(start, layout.len)
            {
                return Ok((range, start));
            }
            if let Some((top, start)) = self.find_in_top(layout)
                && top.is_resident(start, layout.len)
            {
                return Ok((top, start));
            }
        }
        Err(Shortage::ResidentMemory)
    }

    #[inline(never)]
    fn find_any(&self, layout: Layout) -> Result<(FreeRange, usize), Shortage> {
        let found = match self.index {
            Some(index) => self.find_by_index(index, layout),
            None => self
                .find_hole(layout, None)
                .or_else(|| self.find_in_top(layout)),
        };
        found.ok_or_else(|| self.get_address_shortage(layout.get_padded_len()))
    }

    fn get_address_shortage(&self, len: usize) -> Shortage {
        let alone = len + MIN_TOP_LEN;
        let after_top = alone.saturating_sub(self.get_top().map_or(0, |top| top.len()));
        Shortage::AddressSpace { alone, after_top }
    }

    /// Stops before `part` of a free chunk, or the remainder's metadata, first touches a huge page.
    /// Otherwise returns the chunk's zeroed pages, and whether the allocation is to be sampled.
    #[inline(never)]
    fn inspect_clean_pages(
        source: Chunk,
        part: Range<usize>,
        stage: Stage,
    ) -> Result<(Range<usize>, bool), Shortage> {
        let source = FreeRange::load(source, source.tag());
        let clean_pages = source.get_clean_pages(&part);
        let untouched = get_whole_huge_pages(&clean_pages);
        let touched = untouched.start
            ..untouched
                .end
                .min(round_up(part.end + METADATA_LEN, HUGE_PAGE));
        if !touched.is_empty() && stage != Stage::Advised {
            return Err(Shortage::Advice(touched));
        }
        Ok((
            if source.dirty.was_purge_refused {
                0..0
            } else {
                clean_pages
            },
            !touched.is_empty(),
        ))
    }

    /// Takes `part` of a free chunk, and a remainder that is too short to be one, as the end of
    /// `chunk`. That keeps `flags`.
    #[inline(always)]
    fn carve(
        &mut self,
        source: FreeRange,
        part: Range<usize>,
        (chunk, mut flags): (Chunk, usize),
        stage: Stage,
    ) -> Result<Allocation, Shortage> {
        let mut zeroed = 0..0;
        if source.dirty.start > part.start
            || source.dirty.end < source.end.min(part.end + METADATA_LEN)
        {
            let is_sampled;
            (zeroed, is_sampled) = Self::inspect_clean_pages(source.chunk(), part.clone(), stage)?;
            flags |= if is_sampled { Tag::SAMPLED } else { 0 };
        }
        self.remove(&source);
        let mut rest = source;
        if part.start != source.start {
            self.insert(rest.split_front(part.start));
            flags |= Tag::PREVIOUS_FREE;
        }
        let mut taken = rest;
        if rest.end - part.end >= MIN_BLOCK_SIZE {
            taken = rest.split_front(part.end);
            self.insert(rest);
        } else {
            Self::set_previous_free(&rest, false);
        }
        let block_size = taken.end - chunk.start();
        chunk.set_tag(Tag::new(block_size, flags | taken.flags));
        Ok(Allocation {
            chunk,
            block_size,
            clean_bytes: taken.len() - taken.dirty.bytes,
            was_purged: !source.is_last(),
            zeroed,
        })
    }

    #[inline(never)]
    fn insert_remainder(&mut self, range: FreeRange) {
        self.insert(range);
    }

    /// Updates the chunk after `range`.
    #[inline(always)]
    fn set_previous_free(range: &FreeRange, is_free: bool) {
        if let Some(next) = range
            .chunk()
            .get_successor(Tag::new(range.len(), range.flags))
        {
            next.set_tag(next.tag().with(Tag::PREVIOUS_FREE, is_free));
        }
    }

    /// A chunk with a zero header.
    #[inline(always)]
    pub fn allocate(&mut self, layout: Layout, stage: Stage) -> Result<Allocation, Shortage> {
        let (source, start) = self.find(layout, stage)?;
        self.allocate_at(source, start..start + layout.len, stage)
    }

    #[inline(always)]
    pub fn allocate_at(
        &mut self,
        source: FreeRange,
        part: Range<usize>,
        stage: Stage,
    ) -> Result<Allocation, Shortage> {
        // SAFETY: the part is within a free chunk.
        let chunk = unsafe { Chunk::starting_at(part.start) };
        let allocation = self.carve(source, part, (chunk, 0), stage)?;
        chunk.block().mark_free();
        Ok(allocation)
    }

    /// Asks for one of these chunks to be sampled when it is freed.
    pub fn mark_sampled(&mut self, chunk: Chunk) {
        chunk.set_tag(chunk.tag().with(Tag::SAMPLED, true));
    }

    /// Frees one of these chunks, or returns one from a purge, and gives its block size.
    #[inline(always)]
    pub fn free(&mut self, chunk: Chunk) -> usize {
        let tag = chunk.tag();
        let mut range = FreeRange::from_used(chunk, tag, self.epoch);
        if tag.has(Tag::FREE | Tag::PURGING) {
            if tag.has(Tag::FREE) {
                report_corruption("double free", chunk.block().address());
            }
            range = FreeRange::load(chunk, tag);
            self.free_bytes -= range.len();
        } else {
            chunk.record_freed_size(range.len());
        }
        match chunk.get_successor(tag).map(|next| (next, next.tag())) {
            Some((next, next_tag)) if next_tag.has(Tag::FREE) => {
                let next = FreeRange::load(next, next_tag);
                self.remove(&next);
                range = range.merge(next);
            }
            Some((next, next_tag)) => next.set_tag(next_tag.with(Tag::PREVIOUS_FREE, true)),
            None => {}
        }
        if let Some(previous) = chunk.get_free_predecessor(tag) {
            // This tag stays behind, and must not look in use.
            chunk.set_tag(Tag::new(tag.block_size(), Tag::FREE));
            let previous = FreeRange::load(previous, previous.tag());
            self.remove(&previous);
            range = previous.merge(range);
        }
        self.insert(range);
        tag.block_size()
    }

    /// Frees all but `len` bytes of a chunk, if the rest makes one. Returns its new block size.
    pub fn shrink(&mut self, chunk: Chunk, len: usize) -> usize {
        let tag = chunk.tag();
        if tag.block_size() < len + MIN_BLOCK_SIZE {
            return tag.block_size();
        }
        let kept_tag = Tag::new(len, tag.get_flags(Tag::PREVIOUS_FREE | Tag::FIRST));
        chunk.set_tag(kept_tag);
        if let Some(tail) = chunk.get_successor(kept_tag) {
            tail.set_tag(Tag::new(tag.block_size() - len, tag.get_flags(Tag::LAST)));
            self.free(tail);
        }
        len
    }

    /// Extends a chunk into the free one after it, to a block size in `lens` and as large as fits.
    #[inline(always)]
    pub fn grow(
        &mut self,
        chunk: Chunk,
        lens: Range<usize>,
        stage: Stage,
    ) -> Option<Result<Allocation, Shortage>> {
        let tag = chunk.tag();
        let next = chunk.get_successor(tag)?;
        let source = FreeRange::load(next, Some(next.tag()).filter(|tag| tag.has(Tag::FREE))?);
        let is_top = self.top == Some(next);
        let max_len =
            (source.end - chunk.start()).saturating_sub(if is_top { MIN_TOP_LEN } else { 0 });
        if max_len < lens.start {
            let shortage = self.get_address_shortage(lens.start - tag.block_size());
            return is_top.then_some(Err(shortage));
        }
        let part = source.start..chunk.start() + lens.end.min(max_len);
        let flags = tag.get_flags(Tag::PREVIOUS_FREE | Tag::FIRST | Tag::SAMPLED);
        Some(self.carve(source, part, (chunk, flags), stage))
    }

    /// The block sizes of the free chunks in one bin, or `None` past the last. The top comes last.
    pub fn list_bin(&self, index: usize) -> Option<impl Iterator<Item = usize>> {
        let [dirty, clean] = [&self.dirty_bins, &self.clean_bins].map(|bins| bins.lists());
        let top = self.top.filter(|_| index + 1 == dirty.len());
        let chunks = (dirty.get(index)?.iter()).chain(clean.get(index)?.iter());
        Some(chunks.chain(top).map(|chunk| chunk.tag().block_size()))
    }
}
