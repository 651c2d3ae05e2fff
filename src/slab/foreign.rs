//! The blocks that a slab still has from the classes that it served before its current one.
//!
//! Two bitmaps mark the first and the last 16 bytes of each. They change under the arena's lock. A
//! block's owner reads its own two bits without it, and no other bit can come between them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::size::{ALIGN, SLICE};

const WORD_BITS: usize = u64::BITS as usize;
const WORD_COUNT: usize = SLICE / ALIGN / WORD_BITS;

struct Bitmap([AtomicU64; WORD_COUNT]);

impl Bitmap {
    fn flip(&self, offset: usize) {
        let word = &self.0[offset / ALIGN / WORD_BITS % WORD_COUNT];
        word.store(
            word.load(Relaxed) ^ 1 << (offset / ALIGN % WORD_BITS),
            Release,
        );
    }

    /// The first marked offset in `offsets`.
    fn find(&self, offsets: Range<usize>) -> Option<usize> {
        let mut bit = offsets.start / ALIGN;
        while bit * ALIGN < offsets.end {
            match self.0.get(bit / WORD_BITS)?.load(Acquire) >> (bit % WORD_BITS) {
                0 => bit = (bit / WORD_BITS + 1) * WORD_BITS,
                bits => {
                    let offset = (bit + bits.trailing_zeros() as usize) * ALIGN;
                    return Some(offset).filter(|offset| offsets.contains(offset));
                }
            }
        }
        None
    }
}

/// Blocks are ranges of offsets in the slab, from a block's address to that plus its block size.
pub struct ForeignBlocks {
    first: Bitmap,
    last: Bitmap,
}

impl ForeignBlocks {
    /// Adds a block, or removes one that is here. A reader that sees its first bit sees its last.
    pub fn toggle(&self, block: Range<usize>) {
        self.last.flip(block.end - ALIGN);
        self.first.flip(block.start);
    }

    /// The first block that starts in `offsets`.
    pub fn find(&self, offsets: Range<usize>) -> Option<Range<usize>> {
        let start = self.first.find(offsets)?;
        Some(start..self.last.find(start..SLICE)? + ALIGN)
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        std::iter::successors(self.find(0..SLICE), |block| self.find(block.end..SLICE))
    }

    pub fn overlaps(&self, offsets: Range<usize>) -> bool {
        // The first block to end after the start overlaps, unless it starts after the end.
        (self.last.find(offsets.start..SLICE))
            .is_some_and(|last| self.first.find(offsets.end..last).is_none())
    }
}
