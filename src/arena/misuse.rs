//! Reporting what a program did wrong, in one line, and aborting it. No arena is locked for this.

use std::fmt;

use super::live::find_mixed_class;
use super::{Arenas, Live};
use crate::segment::{Chunk, OVERHEAD, Tag};
use crate::size::{ALIGN, Block, IN_HEAP, SLICE, SizeClass, WORD};
use crate::slab::Slab;
use crate::sys::{self, round_down};

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Free,
    Realloc,
    UsableSize,
    Relocate,
}

/// Sizes are usable sizes.
enum Fault {
    Freed(Option<usize>),
    NotFromMalloc,
    Interior,
    CorruptHeader(usize),
    CorruptTag,
    Overflow(usize),
}

impl Arenas {
    /// The block in use at `address`. Aborts the program if there is none.
    #[inline(always)]
    pub fn get_live(&self, address: usize, call: Call) -> Live {
        (self.find_live(address)).unwrap_or_else(|| self.report_misuse(call, address))
    }

    /// Reports why `address`, which was passed to `call`, is not a block in use.
    #[cold]
    #[inline(never)]
    pub fn report_misuse(&self, call: Call, address: usize) -> ! {
        let (name, freed) = match call {
            Call::Free => ("free", "double free"),
            Call::Realloc => ("realloc", "double free"),
            Call::UsableSize => ("malloc_usable_size", "use after free"),
            Call::Relocate => ("kerf_relocate", "use after free"),
        };
        let abort = |fault: fmt::Arguments| -> ! {
            sys::fatal(format_args!("{name}({address:#x}): {fault}"))
        };
        match self.diagnose(address) {
            Fault::Freed(Some(size)) => abort(format_args!("{freed} of a {size}-byte block")),
            Fault::Freed(None) => abort(format_args!("{freed} of a block")),
            Fault::NotFromMalloc => abort(format_args!("invalid pointer: not from malloc")),
            Fault::Interior => abort(format_args!("invalid pointer: not the start of a block")),
            Fault::CorruptHeader(word) => abort(format_args!("corrupt header word {word:#x}")),
            Fault::CorruptTag => abort(format_args!("corrupt boundary tag")),
            Fault::Overflow(size) => {
                abort(format_args!("write past the end of a {size}-byte block"))
            }
        }
    }

    fn diagnose(&self, address: usize) -> Fault {
        let (class, owner) = self.pages.map.get_entry(address);
        if class == SizeClass::NONE {
            return match self.mapped.find_containing(address) {
                Some(mapping) if mapping.block == address => {
                    Fault::CorruptHeader(mapping.get_block().header())
                }
                Some(_) => Fault::Interior,
                None if self.mapped.was_recently_freed(address) => Fault::Freed(None),
                None => Fault::NotFromMalloc,
            };
        }
        if !address.is_multiple_of(ALIGN) {
            return Fault::Interior;
        }
        // SAFETY: the 16 bytes before it are in a segment.
        let block = unsafe { Block::at(address) };
        if class == SizeClass::CHUNKS {
            // SAFETY: as above.
            return self.diagnose_chunk(unsafe { Chunk::from_block(block) });
        }
        // SAFETY: the entry is a slab's.
        match find_mixed_class(unsafe { Slab::at(owner) }, address) {
            Some((class, _)) if !address.is_multiple_of(SLICE) => {
                diagnose_header(block, class.block_size(), class.block_size())
            }
            _ => Fault::Interior,
        }
    }

    /// Walks the chunks from the nearest slab or segment start before the suspect.
    fn diagnose_chunk(&self, suspect: Chunk) -> Fault {
        let get_class = |slice: usize| self.pages.map.get_entry(slice + 1).0;
        let mut start = round_down(suspect.start(), SLICE);
        while get_class(start) == SizeClass::CHUNKS && get_class(start - SLICE) != SizeClass::NONE {
            start -= SLICE;
        }
        loop {
            // SAFETY: a slab or a segment starts with a chunk, and each tag leads to the next.
            let chunk = unsafe { Chunk::starting_at(start) };
            let Some(tag) = chunk.try_tag() else {
                return Fault::CorruptTag;
            };
            start += tag.block_size();
            if chunk == suspect && !tag.has(Tag::FREE | Tag::PURGING) {
                return diagnose_header(
                    chunk.block(),
                    tag.block_size(),
                    tag.block_size() - OVERHEAD,
                );
            }
            if suspect.start() < start {
                // A chunk that merged into its predecessor leaves its tag behind, unless that is purged.
                let was_chunk = suspect.try_tag().is_some_and(|tag| tag.has(Tag::FREE));
                return match was_chunk || tag.has(Tag::FREE | Tag::PURGING) {
                    true => Fault::Freed(suspect.get_freed_size()),
                    false => Fault::Interior,
                };
            }
        }
    }
}

fn diagnose_header(block: Block, block_size: usize, max_chunk_size: usize) -> Fault {
    match (block.header(), block.get_reported_size(block_size)) {
        (0, _) => Fault::Freed(Some(max_chunk_size - WORD)),
        (header, Some(size))
            if header % ALIGN == IN_HEAP && (block_size / 2..=max_chunk_size).contains(&size) =>
        {
            Fault::Overflow(size - WORD)
        }
        (header, _) => Fault::CorruptHeader(header),
    }
}
