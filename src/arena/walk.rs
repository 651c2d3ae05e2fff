//! Describing a frozen heap, for walks and tools.
//!
//! Threads can still take blocks from their caches and put them back, so each block's state is that
//! of the moment when it is read.

use std::marker::PhantomData;
use std::ops::Range;

use super::Arenas;
use crate::mapped::Mapping;
use crate::segment::{Chunk, FreeRange, OVERHEAD, Tag};
use crate::size::{ALIGN, Block, SLICE, SizeClass, WORD};
use crate::slab::Slab;
use crate::sys::{page_size, round_down};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    /// A slab.
    Run,
    Chunk,
    Mapped,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Used,
    Free,
    /// Free, with its whole pages returned to the kernel.
    Purged,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub address: usize,
    /// The block size, overhead included.
    pub room: usize,
    /// Usable bytes; zero unless it is used.
    pub size: usize,
    pub state: State,
    pub tier: Tier,
    pub arena: Option<u32>,
}

#[derive(Clone, Copy)]
enum Contents {
    Slab(&'static Slab),
    /// From this chunk on.
    Chunks(Chunk),
    Mapped(Mapping),
}

/// A slab, the chunks between two slabs or segment ends, or a mapped block. It is whole pages.
#[derive(Clone, Copy)]
pub struct Area<'frozen> {
    pub address: usize,
    pub len: usize,
    pub tier: Tier,
    pub arena: Option<u32>,
    /// A slab's block size; otherwise zero.
    pub slot: usize,
    contents: Contents,
    frozen: PhantomData<&'frozen ()>,
}

impl Arenas {
    /// The area at the first slice from `address` on. `next_start` tracks the next chunk, which starts
    /// after its slice if a slab has absorbed a remainder.
    fn find_segment_area<'a>(&self, address: usize, next_start: &mut usize) -> Option<Area<'a>> {
        let map = &self.pages.map;
        let address = map.find_slice(address)?;
        let (class, owner) = map.get_entry(address + 1);
        // SAFETY: a chunk starts there.
        let first = unsafe { Chunk::starting_at(address.max(*next_start)) };
        let (mut chunk, mut tag) = (first, first.tag());
        while class == SizeClass::CHUNKS
            && let Some(next) = chunk.get_successor(tag)
            && map.get_entry(next.block().address()).0 == SizeClass::CHUNKS
        {
            (chunk, tag) = (next, next.tag());
        }
        *next_start = chunk.start() + tag.block_size();
        let (tier, slot, contents) = if class == SizeClass::CHUNKS {
            (Tier::Chunk, 0, Contents::Chunks(first))
        } else {
            // SAFETY: the entry is a slab's.
            let slab = unsafe { Slab::at(owner) };
            (Tier::Run, slab.class().block_size(), Contents::Slab(slab))
        };
        Some(Area {
            address,
            len: round_down(*next_start, SLICE) - address,
            tier,
            arena: Some(self.get_owner(address + 1).number),
            slot,
            contents,
            frozen: PhantomData,
        })
    }

    /// Every area, in address order.
    ///
    /// # Safety
    /// The calling thread keeps the heap frozen, and does not use it, while the areas live.
    pub unsafe fn list_areas<'a>(&'a self) -> impl Iterator<Item = Area<'a>> {
        let mut next_start = 0;
        let mut segment_area = self.find_segment_area(0, &mut next_start);
        let mut mapping = self.mapped.find_from(0);
        std::iter::from_fn(move || {
            let Some(next) =
                mapping.filter(|next| segment_area.is_none_or(|area| next.start < area.address))
            else {
                let area = segment_area?;
                segment_area = self.find_segment_area(area.address + area.len, &mut next_start);
                return Some(area);
            };
            mapping = self.mapped.find_from(next.block + 1);
            let address = round_down(next.block - ALIGN, page_size());
            Some(Area {
                address,
                len: next.end - address,
                tier: Tier::Mapped,
                arena: None,
                slot: 0,
                contents: Contents::Mapped(next),
                frozen: PhantomData,
            })
        })
    }
}

impl Area<'_> {
    /// Its chunks. A slab is one.
    pub(crate) fn list_chunks(&self) -> impl Iterator<Item = (Chunk, Tag)> {
        let first = match self.contents {
            Contents::Chunks(first) => Some(first),
            // SAFETY: a slab is a chunk.
            Contents::Slab(_) => Some(unsafe { Chunk::starting_at(self.address) }),
            Contents::Mapped(_) => None,
        };
        let end = self.address + self.len;
        let with_tag = |chunk: Chunk| (chunk, chunk.tag());
        std::iter::successors(first.map(with_tag), move |&(chunk, tag)| {
            chunk
                .get_successor(tag)
                .filter(|next| next.start() < end)
                .map(with_tag)
        })
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn get_slab(&self) -> Option<&'static Slab> {
        match self.contents {
            Contents::Slab(slab) => Some(slab),
            _ => None,
        }
    }

    /// Visits every block in address order.
    pub fn walk(&self, mut visit: impl FnMut(Entry)) {
        let mut report = |address, room, size: Option<usize>, is_purged| {
            let free_state = if is_purged {
                State::Purged
            } else {
                State::Free
            };
            let (size, state) = size.map_or((0, free_state), |size| (size, State::Used));
            visit(Entry {
                address,
                room,
                size,
                state,
                tier: self.tier,
                arena: self.arena,
            });
        };
        // A cached or deferred block is taken as far as its arena knows, but its header is zero.
        let get_usable_size = |block: Block, block_size| match block.header() {
            0 => None,
            _ => Some(
                block
                    .get_reported_size(block_size)
                    .unwrap_or(block_size - ALIGN)
                    - WORD,
            ),
        };
        match self.contents {
            Contents::Slab(slab) => {
                for (address, block_size, is_free) in slab.list_blocks() {
                    // SAFETY: it is a block of the slab.
                    let size = (!is_free)
                        .then(|| get_usable_size(unsafe { Block::at(address) }, block_size));
                    let is_purged = is_free && slab.is_purged(address..address + block_size - WORD);
                    report(address, block_size, size.flatten(), is_purged);
                }
            }
            Contents::Chunks(_) => {
                for (chunk, tag) in self.list_chunks() {
                    let is_used = !tag.has(Tag::FREE | Tag::PURGING);
                    let size = is_used.then(|| get_usable_size(chunk.block(), tag.block_size()));
                    let is_purged = tag.has(Tag::FREE) && FreeRange::load(chunk, tag).is_purged();
                    report(
                        chunk.block().address(),
                        tag.block_size(),
                        size.flatten(),
                        is_purged,
                    );
                }
            }
            Contents::Mapped(mapping) => {
                let block_size = mapping.end - mapping.block + OVERHEAD;
                report(
                    mapping.block,
                    block_size,
                    Some(mapping.get_usable_size()),
                    false,
                );
            }
        }
    }

    /// Visits the longest ranges that are in use or in a thread's cache. For a slab this reads only
    /// the descriptor.
    pub fn used(&self, mut visit: impl FnMut(Range<usize>)) {
        let mut pending = 0..0;
        let mut add = |range: Range<usize>| {
            if range.start != pending.end {
                let finished = std::mem::replace(&mut pending, range.start..range.start);
                (!finished.is_empty()).then(|| visit(finished));
            }
            pending.end = range.end;
        };
        match self.contents {
            Contents::Slab(slab) => (slab.list_blocks().filter(|&(.., is_free)| !is_free))
                .for_each(|(address, block_size, _)| {
                    add(address - WORD..address - WORD + block_size)
                }),
            Contents::Chunks(_) => (self
                .list_chunks()
                .filter(|(_, tag)| !tag.has(Tag::FREE | Tag::PURGING)))
            .for_each(|(chunk, tag)| add(chunk.start()..chunk.start() + tag.block_size())),
            Contents::Mapped(_) => add(self.address..self.address + self.len),
        }
        add(usize::MAX..usize::MAX);
    }
}
