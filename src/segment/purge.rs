//! Choosing free pages to purge and address space to unmap.
//!
//! A chunk leaves the bins for its purge, tagged so that its neighbours do not merge with it, and
//! comes back through [`Segments::free`].

use std::ops::Range;

use super::free_range::{METADATA_LEN, MIN_TRACKED_SIZE};
use super::{Chunk, FreeRange, Segments, Tag};
use crate::pages::{AddressMap, get_whole_huge_pages};
use crate::policy::PurgeCause;
use crate::policy::tuning::{MIN_SURPLUS, PURGE_CALL_COST};
use crate::size::{HUGE_PAGE, SLICE, SizeClass};
use crate::sys::discard::Purged;
use crate::sys::{page_size, round_down, round_up};

/// Interior holes each cost a VMA, so an arena gets at most this many at a time.
const MAX_HOLE_COUNT: usize = 256;

/// Pages of a free chunk that the holder is to purge.
pub struct PurgeJob {
    pub pages: Range<usize>,
    /// The dirty bytes that this frees.
    pub dirty_bytes: usize,
    /// The chunk as it will be afterwards.
    range: FreeRange,
}

impl PurgeJob {
    /// Returns the chunk, to be freed. Pages that were refused are not offered again.
    pub fn finish(mut self, result: Purged) -> Chunk {
        self.range.dirty.was_purge_refused |= result == Purged::Refused;
        self.range.store_dirty();
        self.range.chunk()
    }
}

fn load(chunk: Chunk) -> FreeRange {
    FreeRange::load(chunk, chunk.tag())
}

impl Segments {
    /// The largest candidate, which takes the fewest system calls and splits the fewest huge pages.
    fn find_largest_dirty(&self, min_len: usize) -> Option<FreeRange> {
        let binned = (self.dirty_bins.get_last_bin()).and_then(|bin| bin.back().map(load));
        let top = self.get_top().filter(|top| top.dirty.bytes >= min_len);
        let binned = binned.filter(|range| range.len() >= min_len);
        top.into_iter()
            .chain(binned)
            .max_by_key(|range| range.dirty.bytes)
    }

    pub fn has_large_dirty_chunk(&self) -> bool {
        self.find_largest_dirty(PURGE_CALL_COST).is_some()
    }

    fn find_expired(&self, is_forced: bool) -> Option<FreeRange> {
        let is_due = |range: &FreeRange| {
            !range.dirty.is_empty() && (is_forced || range.dirty.epoch.has_expired_by(self.epoch))
        };
        let oldest = (self.dirty_bins.iter_from(MIN_TRACKED_SIZE)).filter_map(|bin| bin.back());
        let partly_dirty = (self.clean_bins.iter_from(0)).filter_map(|bin| bin.front());
        self.top
            .into_iter()
            .chain(oldest)
            .chain(partly_dirty)
            .map(load)
            .find(is_due)
    }

    /// Takes a chunk out of the bins to purge about `max_bytes` of it.
    pub fn begin_purge(
        &mut self,
        cause: PurgeCause,
        max_bytes: usize,
        map: &AddressMap,
    ) -> Option<PurgeJob> {
        let mut range = match cause {
            PurgeCause::OverLimit => self.find_largest_dirty(PURGE_CALL_COST),
            PurgeCause::AtPeak => self.find_largest_dirty(MIN_TRACKED_SIZE + page_size()),
            PurgeCause::Expired => self.find_expired(false),
            PurgeCause::Trim => self.find_expired(true),
        }?;
        self.remove(&range);
        self.free_bytes += range.len();
        range
            .chunk()
            .set_tag(Tag::new(range.len(), range.flags | Tag::PURGING));
        Self::set_previous_free(&range, false);

        let (dirty_pages, old_bytes) = (range.get_dirty_pages(), range.dirty.bytes);
        let huge_pages = find_huge_pages(&dirty_pages, max_bytes, map)
            .filter(|_| cause == PurgeCause::OverLimit);
        let mut pages = huge_pages.unwrap_or_else(|| choose_pages(&range, max_bytes, map));
        let (min, max) = match (pages.start > dirty_pages.start, pages.end < dirty_pages.end) {
            (true, true) => (range.start, range.end),
            (true, false) => (range.start, pages.start),
            (false, true) => (pages.end, range.end),
            (false, false) => (range.start, range.start),
        };
        range.dirty.bytes = old_bytes.saturating_sub(pages.len());
        range.dirty = range.dirty.clip(min, max);
        if !pages.is_empty() && pages.end == dirty_pages.end && map.is_huge(pages.end - 1) {
            // The rest of a huge page is resident too, though it was never allocated.
            pages.end = round_up(pages.end, HUGE_PAGE).min(range.get_interior().end);
        }
        Some(PurgeJob {
            pages,
            dirty_bytes: old_bytes - range.dirty.bytes,
            range,
        })
    }

    /// The slices of a free chunk that can be unmapped, if it keeps `kept_len` bytes.
    fn find_unmappable(range: &FreeRange, kept_len: usize) -> Option<Range<usize>> {
        let start = match range.flags & Tag::FIRST {
            Tag::FIRST if kept_len == 0 => range.start,
            _ => round_up(range.start + kept_len + METADATA_LEN, SLICE),
        };
        let end = match range.is_last() {
            true => range.end,
            false => round_down(range.end - METADATA_LEN, SLICE),
        };
        Some(start..end).filter(|hole| !hole.is_empty())
    }

    /// Removes the clean end of a segment, for the caller to unmap. The top keeps `slack` bytes after
    /// its dirty ones, and is cut only by at least as many.
    pub fn take_clean_tail(&mut self, slack: usize, map: &AddressMap) -> Option<Range<usize>> {
        let largest = (self.clean_bins.get_last_bin()).and_then(|bin| bin.back().map(load));
        let candidates = self.get_top().map(|top| (top, slack.max(1)));
        let (range, hole) = (candidates
            .into_iter()
            .chain(largest.map(|range| (range, 0))))
        .filter(|(range, _)| range.is_last())
        .find_map(|(range, slack)| {
            let dirty_len = if range.dirty.is_empty() {
                0
            } else {
                range.dirty.end - range.start
            };
            let hole = Self::find_unmappable(&range, dirty_len + slack)?;
            (hole.len() >= slack).then_some((range, hole))
        })?;
        Some(self.cut_out(range, hole, map))
    }

    /// Removes the slices of a large free chunk, for the caller to unmap. Unless `splits_segments`,
    /// the chunk is the last of its segment.
    pub fn take_hole(&mut self, splits_segments: bool, map: &AddressMap) -> Option<Range<usize>> {
        let min_len = MIN_SURPLUS.max(self.mapped_bytes / MAX_HOLE_COUNT);
        let bins = [&self.clean_bins, &self.dirty_bins].into_iter();
        let (range, hole) = (bins
            .flat_map(|bins| bins.iter_from(min_len))
            .flat_map(|bin| bin.iter()))
        .map(load)
        .filter(|range| splits_segments || range.is_last())
        .find_map(|range| Some((range, Self::find_unmappable(&range, 0)?)))?;
        Some(self.cut_out(range, hole, map))
    }

    fn cut_out(
        &mut self,
        mut range: FreeRange,
        hole: Range<usize>,
        map: &AddressMap,
    ) -> Range<usize> {
        self.remove(&range);
        self.mapped_bytes -= hole.len();
        if self.top_end == hole.end {
            self.top_end = hole.start;
        }
        map.set_entries(hole.clone(), SizeClass::NONE, 0);
        if hole.start != range.start {
            let mut front = range.split_front(hole.start);
            front.flags |= Tag::LAST;
            self.insert_remainder(front);
        }
        if hole.end != range.end {
            range.split_front(hole.end);
            range.flags |= Tag::FIRST;
            self.insert_remainder(range);
        }
        hole
    }
}

/// About `max_bytes` of whole huge pages, which are purged without splitting any. Purging clears
/// their flags, so they are not found again although the dirty range may still enclose them.
fn find_huge_pages(
    pages: &Range<usize>,
    max_bytes: usize,
    map: &AddressMap,
) -> Option<Range<usize>> {
    let whole = get_whole_huge_pages(pages);
    let starts = (whole.start / HUGE_PAGE..whole.end / HUGE_PAGE)
        .rev()
        .map(|index| index * HUGE_PAGE);
    let mut run = starts
        .skip_while(|&start| !map.is_huge(start))
        .take_while(|&start| map.is_huge(start));
    let last = run.next()?;
    Some(run.take(max_bytes / HUGE_PAGE).last().unwrap_or(last)..last + HUGE_PAGE)
}

/// About `max_bytes` at one end of a chunk's dirty pages.
fn choose_pages(range: &FreeRange, max_bytes: usize, map: &AddressMap) -> Range<usize> {
    let pages = range.get_dirty_pages();
    if pages.is_empty() {
        return pages;
    }
    // Clean pages among the dirty ones cost almost nothing.
    let len = round_up(max_bytes.min(pages.len()), page_size())
        + pages.len().saturating_sub(range.dirty.bytes);
    let start = round_down(pages.end.saturating_sub(len), page_size());
    // The rest of a huge page that is split is worth purging too.
    let start = if map.is_huge(start) {
        round_down(start, HUGE_PAGE)
    } else {
        start
    };
    start.max(pages.start)..pages.end
}
