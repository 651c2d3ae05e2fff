//! The words in fresh and in freed blocks, which tell whose they are wherever they turn up.
//!
//! ```text
//!   | 8 bits of the pattern | 42 bits: the pattern ^ the block's mixed address | 14 of the pattern |
//! ```
//!
//! No such word is an address that can be mapped, and a field's offset changes only the last part.
//! The address is mixed so that each 32-bit half of the word tells neighbouring blocks apart.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use kerf::tool::{ALIGN, WORD};
use kerf_records::check::Kind;

use super::ledger::{self, Block, HEAP_SPACING};
use super::{bytes, zones};
use crate::sys::{self, maps, round_up};

const JUNK: u8 = 0xcd;
const POISON: u8 = 0xdd;
const OFFSET_BITS: u32 = 14;
const INDEX_MASK: usize = (1 << 42) - 1;
/// Moves the lowest bit of the index into the word's upper half.
const MIX_SHIFT: u32 = u32::BITS - OFFSET_BITS;

/// A program may use a larger block sparsely, and expect the rest to cost nothing. So only this
/// much of it is filled, unless the large blocks in use are few.
const ALWAYS_FILLED: usize = 4 << 10;
const MOST_FILLED: usize = 2 << 20;
const FEW: usize = 16 << 20;
/// What it would take to fill the large blocks in use.
static LARGE: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
fn word(pattern: u8, address: usize) -> usize {
    let index = address >> HEAP_SPACING;
    usize::from_ne_bytes([pattern; WORD])
        ^ ((index ^ index << MIX_SHIFT) & INDEX_MASK) << OFFSET_BITS
}

/// What fills a fresh block at `address`.
pub fn compute_junk(address: usize) -> usize {
    word(JUNK, address)
}

/// The block whose junk `value` is, perhaps with a small number added.
pub fn find_junk_source(value: usize) -> Option<Block> {
    named(JUNK, value)
}

#[inline(always)]
pub fn poison(block: &Block) -> usize {
    word(POISON, block.address)
}

/// How much of a new block is filled.
pub fn most_junk() -> usize {
    if LARGE.load(Relaxed) <= FEW {
        MOST_FILLED
    } else {
        ALWAYS_FILLED
    }
}

/// Fills a block from offset `kept` on.
///
/// # Safety
/// The block is the caller's, and its zones are painted after this.
#[inline(always)]
pub unsafe fn put_junk(block: &Block, kept: usize) {
    let (start, mut end) = (
        block.address + round_up(kept, WORD),
        block.address + round_up(block.size, ALIGN),
    );
    if end - start > ALWAYS_FILLED {
        end = end.min(start + most_junk());
    }
    // SAFETY: a block's last grain is all within it or its zone.
    unsafe {
        bytes::fill(block.address + kept..start, JUNK);
        bytes::fill_words(start..end, word(JUNK, block.address));
    }
}

/// Notes that the bytes in use of some block have gone from `old` to `new`.
#[inline(always)]
pub fn count(old: usize, new: usize) {
    if old.max(new) > ALWAYS_FILLED {
        let weight = |size: usize| {
            if size > ALWAYS_FILLED {
                size.min(MOST_FILLED)
            } else {
                0
            }
        };
        LARGE.fetch_add(weight(new).wrapping_sub(weight(old)), Relaxed);
    }
}

/// The block that a word of `pattern` names, perhaps with an offset added.
fn named(pattern: u8, found: usize) -> Option<Block> {
    let mixed = (found ^ word(pattern, 0)) >> OFFSET_BITS;
    if mixed > INDEX_MASK {
        return None;
    }
    let index = (mixed ^ mixed << MIX_SHIFT ^ mixed << (2 * MIX_SHIFT)) & INDEX_MASK;
    ledger::last_near(index << HEAP_SPACING)
}

/// What a program has done to come by this pointer, and to which block if that is still known.
pub fn source(pointer: usize) -> Option<(Kind, Option<Block>)> {
    let junk = named(JUNK, pointer).map(|block| (Kind::UninitialisedRead, Some(block)));
    let poison = named(POISON, pointer).map(|block| {
        (
            Kind::UseAfterFreeRead,
            Some(block).filter(|block| !block.is_live()),
        )
    });
    let is_red = (pointer ^ word(zones::RED, 0)) >> OFFSET_BITS == 0;
    junk.or(poison)
        .or(is_red.then_some((Kind::OverflowRead, None)))
}

#[inline(always)]
pub fn looks_like_junk(found: usize) -> bool {
    const MASK: usize = !(usize::MAX >> 8) | ((1 << OFFSET_BITS) - 1);
    found & MASK == word(JUNK, 0) & MASK
}

/// The first whole word of junk in a range, as its block and its address there.
///
/// Outside that block it takes three in a row, as a stack may have stale copies of fewer.
pub fn first_junk(start: usize, len: usize) -> Option<(Block, usize)> {
    find_junk(start, len, maps::was_readable)
}

/// The same for a string that has just been measured. The kernel would call a watched page unreadable.
pub fn find_junk_in_string(start: usize, len: usize) -> Option<(Block, usize)> {
    find_junk(start, len, |_| true)
}

fn find_junk(start: usize, len: usize, is_readable: fn(usize) -> bool) -> Option<(Block, usize)> {
    let (mut from, end) = (
        start.checked_next_multiple_of(WORD)?,
        start.checked_add(len)?,
    );
    while from < end && end - from >= WORD && is_readable(from) {
        let count = (end.min(round_up(from + 1, sys::page_size())) - from) / WORD;
        // SAFETY: the words are in one page that can be read, and the call was about to read them.
        let words = unsafe { std::slice::from_raw_parts(from as *const usize, count) };
        for (index, found) in words
            .iter()
            .enumerate()
            .filter(|(_, found)| looks_like_junk(**found))
        {
            let (at, Some(block)) = (from + index * WORD, named(JUNK, *found)) else {
                continue;
            };
            if at.wrapping_sub(block.address) < block.size {
                return Some((block, at));
            } else if is_repeated(at, end, *found) {
                return Some((block, block.address));
            }
        }
        from += count * WORD;
    }
    None
}

/// Zeroes the junk in the heap block at `range`, which the program has declared to be defined.
pub fn erase_junk(range: Range<usize>) {
    if let Some((block, first)) = first_junk(range.start, range.len())
        && block.is_live()
        && range.contains(&first)
    {
        let end = range.end.min(block.address + block.size);
        for address in (first..sys::round_down(end, WORD)).step_by(WORD) {
            let word = address as *mut usize;
            // SAFETY: the word is aligned and in a live block, and its value was indeterminate.
            unsafe {
                if looks_like_junk(word.read_volatile()) {
                    word.write_volatile(0);
                }
            }
        }
    }
}

/// Whether the two words after the one at `at` are the same, and lie before `end`.
fn is_repeated(at: usize, end: usize, word: usize) -> bool {
    let is_same = |next| maps::read_at(at + next * WORD) == Some(word.to_ne_bytes());
    end - at >= 3 * WORD && (1..3).all(is_same)
}
