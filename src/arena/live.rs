//! The one route from a program's pointer to a block that the heap can trust.
//!
//! The address map or the index of mapped blocks comes first, so no memory is read for a pointer
//! that is not the heap's.

use std::ops::Range;

use super::Arenas;
use crate::mapped::Mapping;
use crate::pages::Position;
use crate::segment::{Chunk, Tag};
use crate::size::{ALIGN, Block, SizeClass, WORD};
use crate::slab::Slab;

#[derive(Clone, Copy)]
pub struct LiveSlot {
    pub block: Block,
    pub class: SizeClass,
    pub chunk_size: usize,
}

#[derive(Clone, Copy)]
pub struct LiveChunk {
    pub chunk: Chunk,
    pub tag: Tag,
    pub chunk_size: usize,
}

/// A block in use, with its header and canary intact.
#[derive(Clone, Copy)]
pub enum Live {
    Slot(LiveSlot),
    /// A slot of a class that its slab no longer serves. It is not cached again.
    Foreign(LiveSlot),
    Chunk(LiveChunk),
    Mapped(Mapping),
}

impl Live {
    #[inline(always)]
    pub fn block(self) -> Block {
        match self {
            Self::Slot(slot) | Self::Foreign(slot) => slot.block,
            Self::Chunk(live) => live.chunk.block(),
            Self::Mapped(mapping) => mapping.get_block(),
        }
    }

    #[inline(always)]
    pub fn block_size(self) -> usize {
        match self {
            Self::Slot(slot) | Self::Foreign(slot) => slot.class.block_size(),
            Self::Chunk(live) => live.tag.block_size(),
            Self::Mapped(mapping) => mapping.end - mapping.block + ALIGN,
        }
    }

    #[inline(always)]
    pub fn usable_size(self) -> usize {
        match self {
            Self::Slot(slot) | Self::Foreign(slot) => slot.chunk_size - WORD,
            Self::Chunk(live) => live.chunk_size - WORD,
            Self::Mapped(mapping) => mapping.get_usable_size(),
        }
    }
}

impl LiveSlot {
    /// # Safety
    /// The position is the map's for the address.
    #[inline(always)]
    pub unsafe fn at(address: usize, position: Position) -> Option<Self> {
        if !position.class.is_slot_boundary(position.distance_to_end) {
            return None;
        }
        // SAFETY: it is a slot, or the end of a slab, where the header is zero.
        unsafe { Self::check(address, position.class) }
    }

    /// # Safety
    /// A block of `class` starts at the address.
    #[inline(always)]
    unsafe fn check(address: usize, class: SizeClass) -> Option<Self> {
        // SAFETY: by the caller's contract.
        unsafe {
            let block = Block::at(address);
            let chunk_size = block.get_checked_size(class.block_size())?;
            Some(Self {
                block,
                class,
                chunk_size,
            })
        }
    }
}

impl LiveChunk {
    /// # Safety
    /// The map's class for the address is `SizeClass::CHUNKS`.
    #[inline(always)]
    pub unsafe fn at(address: usize) -> Option<Self> {
        if !address.is_multiple_of(ALIGN) {
            return None;
        }
        // SAFETY: by the caller's contract.
        let chunk = unsafe { Chunk::from_block(Block::at(address)) };
        let tag = chunk
            .try_tag()
            .filter(|tag| !tag.has(Tag::FREE | Tag::PURGING))?;
        // SAFETY: an intact tag gives the block size.
        let chunk_size = unsafe { chunk.block().get_checked_size(tag.block_size()) }?;
        (chunk_size < tag.block_size()).then_some(Self {
            chunk,
            tag,
            chunk_size,
        })
    }

    pub fn get_usable_bytes(&self) -> Range<usize> {
        let address = self.chunk.block().address();
        address..address + self.chunk_size - WORD
    }
}

/// The class of the block that may start at `address` in a mixed slab, and whether it is foreign.
pub(super) fn find_mixed_class(slab: &Slab, address: usize) -> Option<(SizeClass, bool)> {
    // The class is read first. If it is a new one, the block is already recorded as foreign.
    let class = slab.class();
    match slab
        .get_foreign_size(address)
        .filter(|_| address.is_multiple_of(ALIGN))
    {
        Some(block_size) => Some((SizeClass::from_aligned(block_size, ALIGN)?, true)),
        None => (class.is_slot_boundary(address.wrapping_neg() as u16)).then_some((class, false)),
    }
}

impl Arenas {
    #[inline(always)]
    pub fn find_live(&self, address: usize) -> Option<Live> {
        let position = self.pages.map.get_position(address);
        // SAFETY: the position is the map's.
        unsafe {
            match position.class {
                SizeClass::CHUNKS => LiveChunk::at(address).map(Live::Chunk),
                SizeClass::NONE | SizeClass::MIXED => self.find_uncommon(address),
                _ => LiveSlot::at(address, position).map(Live::Slot),
            }
        }
    }

    #[inline(never)]
    fn find_uncommon(&self, address: usize) -> Option<Live> {
        match self.pages.map.get_entry(address) {
            (SizeClass::NONE, _) => {
                let mapping = self.mapped.find(address)?;
                (mapping.get_block().header() == mapping.header).then_some(Live::Mapped(mapping))
            }
            (SizeClass::CHUNKS, _) => None,
            // SAFETY: the entry is a slab's, and a block of that class starts at the address.
            (_, slab) => unsafe {
                let (class, is_foreign) = find_mixed_class(Slab::at(slab), address)?;
                LiveSlot::check(address, class).map(if is_foreign {
                    Live::Foreign
                } else {
                    Live::Slot
                })
            },
        }
    }

    /// Whether `len` bytes at a block's `address` can be read, however invalid the address is.
    pub fn is_readable(&self, address: usize, len: usize) -> bool {
        let is_in_segment = |pointer| self.pages.map.get_entry(pointer).0 != SizeClass::NONE;
        is_in_segment(address) && is_in_segment(address + len)
            || self
                .mapped
                .find(address)
                .is_some_and(|mapping| mapping.get_usable_size() >= len)
    }
}
