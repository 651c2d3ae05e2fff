//! A free chunk as a value, while it is split or merged, and which of its pages are dirty.
//!
//! The *interior* of a free chunk is its whole pages, less those with its metadata. An interior page
//! outside the chunk's dirty range is not resident, and reads as zeros unless a purge was refused.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::chunk::{Chunk, MIN_BLOCK_SIZE, Tag, get_word};
use crate::pages::report_corruption;
use crate::policy::Epoch;
use crate::policy::tuning::PURGE_CALL_COST;
use crate::size::{KIB, WORD};
use crate::sys::{page_size, round_down, round_up};

/// After the tag, the header and two links.
const STATE_OFFSET: usize = 4 * WORD;
pub(super) const METADATA_LEN: usize = STATE_OFFSET + 4 * WORD;
/// A smaller chunk has no whole page, stores no dirty state, and counts as wholly dirty.
pub(super) const MIN_TRACKED_SIZE: usize = 4 * KIB;

#[derive(Clone, Copy)]
pub struct Dirty {
    /// Bounds every dirty byte. It may enclose clean ones, where dirty chunks merged with them.
    pub start: usize,
    pub end: usize,
    /// An estimate of the dirty bytes in that range.
    pub bytes: usize,
    /// When most of them were freed.
    pub epoch: Epoch,
    pub was_purge_refused: bool,
}

impl Dirty {
    #[inline(always)]
    pub(super) fn covering(start: usize, end: usize, epoch: Epoch) -> Self {
        Self {
            start,
            end,
            bytes: end - start,
            epoch,
            was_purge_refused: false,
        }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// Keeps only what lies between two addresses.
    #[inline(always)]
    pub(super) fn clip(self, min: usize, max: usize) -> Self {
        let (start, end) = (self.start.max(min).min(max), self.end.max(min).min(max));
        Self {
            start,
            end,
            bytes: self.bytes.min(end - start),
            ..self
        }
    }
}

#[derive(Clone, Copy)]
pub struct FreeRange {
    pub start: usize,
    pub end: usize,
    /// `Tag::FIRST` and `Tag::LAST`.
    pub(super) flags: usize,
    pub dirty: Dirty,
}

impl FreeRange {
    /// A chunk that was in use until `epoch`.
    #[inline(always)]
    pub(super) fn from_used(chunk: Chunk, tag: Tag, epoch: Epoch) -> Self {
        let (start, end) = (chunk.start(), chunk.start() + tag.block_size());
        Self {
            start,
            end,
            flags: tag.get_flags(Tag::FIRST | Tag::LAST),
            dirty: Dirty::covering(start, end, epoch),
        }
    }

    /// Reads a free chunk. Its state is stored relative to its address, so that garbage is invalid.
    #[inline(always)]
    pub fn load(chunk: Chunk, tag: Tag) -> Self {
        let mut range = Self::from_used(chunk, tag, Epoch(0));
        if range.len() >= MIN_TRACKED_SIZE {
            let base = range.start;
            let read = |index| {
                // SAFETY: the chunk is free, and longer than its metadata.
                unsafe { get_word(base + STATE_OFFSET + index * WORD) }.load(Relaxed) ^ base
            };
            let (start, end, bytes, age) = (read(0), read(1), read(2), read(3));
            if end > range.len() || start > end || bytes > end - start {
                report_corruption("corrupt bin link", chunk.block().address());
            }
            range.dirty = Dirty {
                start: range.start + start,
                end: range.start + end,
                bytes,
                epoch: Epoch(age as u16),
                was_purge_refused: age >> u16::BITS != 0,
            };
        }
        range
    }

    /// Writes the dirty state, first replacing it with what [`Self::load`] assumes of a small chunk.
    #[inline(always)]
    pub(super) fn store_dirty(&mut self) {
        if self.len() < MIN_TRACKED_SIZE {
            return self.dirty = Dirty::covering(self.start, self.end, Epoch(0));
        }
        let dirty = self.dirty;
        let age = usize::from(dirty.epoch.0) | usize::from(dirty.was_purge_refused) << u16::BITS;
        let words = [
            dirty.start - self.start,
            dirty.end - self.start,
            dirty.bytes,
            age,
        ];
        for (index, value) in words.into_iter().enumerate() {
            // SAFETY: the chunk is free, and longer than its metadata.
            unsafe { get_word(self.start + STATE_OFFSET + index * WORD) }
                .store(value ^ self.start, Relaxed);
        }
    }

    #[inline(always)]
    pub(super) fn chunk(&self) -> Chunk {
        // SAFETY: a range is always a part of a segment.
        unsafe { Chunk::starting_at(self.start) }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline(always)]
    pub fn is_last(&self) -> bool {
        self.flags & Tag::LAST != 0
    }

    /// Whether it is binned as dirty: allocating from it saves faults, and purging it frees memory.
    #[inline(always)]
    pub(super) fn is_mostly_dirty(&self) -> bool {
        self.dirty.bytes >= (self.len() / 2).min(PURGE_CALL_COST)
    }

    /// Whether most of the `len` bytes at `start` are dirty.
    #[inline(always)]
    pub(super) fn is_resident(&self, start: usize, len: usize) -> bool {
        self.dirty.clip(start, start + len).bytes >= len / 2
    }

    /// Appends the adjacent range. The metadata between the two becomes part of the dirty range.
    #[inline(always)]
    pub(super) fn merge(self, next: Self) -> Self {
        let (left, right) = (self.dirty, next.dirty);
        let start = if left.is_empty() {
            self.end
        } else {
            left.start
        };
        let end = if right.is_empty() {
            self.end
        } else {
            right.end
        };
        let dirty = Dirty {
            start: start.min(self.end - WORD),
            end: end.max(next.end.min(next.start + METADATA_LEN)),
            bytes: left.bytes + right.bytes,
            epoch: if left.bytes > right.bytes {
                left.epoch
            } else {
                right.epoch
            },
            was_purge_refused: left.was_purge_refused | right.was_purge_refused,
        };
        Self {
            start: self.start,
            end: next.end,
            flags: self.flags & Tag::FIRST | next.flags & Tag::LAST,
            dirty,
        }
    }

    /// Removes and returns what lies before `address`. It is assumed to have the dirty bytes first.
    #[inline(always)]
    pub(super) fn split_front(&mut self, address: usize) -> Self {
        let front = Self {
            start: self.start,
            end: address,
            flags: self.flags & Tag::FIRST,
            dirty: self.dirty.clip(self.start, address),
        };
        self.dirty.bytes -= front.dirty.bytes;
        (self.start, self.dirty) = (address, self.dirty.clip(address, self.end));
        self.flags &= Tag::LAST;
        front
    }

    /// The first start at which `address + offset` is a multiple of `align`, with `len` bytes after
    /// it, and either nothing or a whole chunk before it.
    #[inline(always)]
    pub(super) fn find_start(&self, len: usize, align: usize, offset: usize) -> Option<usize> {
        let mut start = round_up(self.start + offset, align) - offset;
        if start != self.start && start - self.start < MIN_BLOCK_SIZE {
            start += align;
        }
        (start + len <= self.end).then_some(start)
    }

    pub(super) fn get_interior(&self) -> Range<usize> {
        let end = self.end - if self.is_last() { 0 } else { WORD };
        round_up(self.start + METADATA_LEN, page_size())..round_down(end, page_size())
    }

    /// The interior pages that may be resident.
    pub fn get_dirty_pages(&self) -> Range<usize> {
        let interior = self.get_interior();
        if self.dirty.is_empty() {
            return interior.start..interior.start;
        }
        round_down(self.dirty.start, page_size()).max(interior.start)
            ..round_up(self.dirty.end, page_size()).min(interior.end)
    }

    pub fn is_purged(&self) -> bool {
        !self.get_interior().is_empty() && self.get_dirty_pages().is_empty()
    }

    /// The pages after the last dirty one in `part`, which are untouched. They may extend past it.
    pub fn get_clean_pages(&self, part: &Range<usize>) -> Range<usize> {
        let (interior, dirty) = (self.get_interior(), self.get_dirty_pages());
        match dirty.is_empty() {
            true => interior,
            false if dirty.start >= part.end => interior.start..dirty.start,
            false => dirty.end..interior.end,
        }
    }
}
