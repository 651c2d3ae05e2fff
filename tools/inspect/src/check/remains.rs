//! What the latest guarded blocks held when they were freed.
//!
//! A guard discards its pages. A program that reads a freed block goes on as it would have only if
//! they are put back: with zeros it would drop the rest of a list, and seem to leak that.

use std::collections::VecDeque;

use super::ledger::Block;
use crate::sys::{self, Freeze, Mutex, maps};

const MOST_OF_A_BLOCK: usize = 32 << 10;
const MOST_BYTES: usize = 1 << 20;
const MOST_BLOCKS: usize = 16 << 10;

/// Oldest first.
struct Remains {
    /// Each block's address, and how many of the bytes are its own.
    blocks: VecDeque<(usize, usize)>,
    bytes: VecDeque<u8>,
}

static REMAINS: Mutex<Remains> = Mutex::new(Remains {
    blocks: VecDeque::new(),
    bytes: VecDeque::new(),
});

pub fn lock() -> &'static dyn Freeze {
    &REMAINS
}

/// For a block that the caller has claimed, and that has no shade or guard on it yet.
pub fn keep(block: &Block) {
    let len = block.size.min(MOST_OF_A_BLOCK);
    let mut pages = (sys::round_down(block.address, sys::page_size())..block.address + len)
        .step_by(sys::page_size());
    // A program may protect whole pages of its blocks.
    let len = if len < sys::page_size() || pages.all(maps::is_readable) {
        len
    } else {
        0
    };
    let Remains { blocks, bytes } = &mut *REMAINS.lock();
    while (bytes.len() + len > MOST_BYTES || blocks.len() == MOST_BLOCKS)
        && let Some((_, oldest)) = blocks.pop_front()
    {
        bytes.drain(..oldest);
    }
    if blocks.try_reserve(1).and(bytes.try_reserve(len)).is_ok() {
        blocks.push_back((block.address, len));
        // SAFETY: the block has so many bytes, and they can be read.
        bytes.extend(unsafe { std::slice::from_raw_parts(block.address as *const u8, len) });
    }
}

/// The start of a freed block, once.
pub fn take(block: &Block) -> Option<Vec<u8>> {
    let Remains { blocks, bytes } = &mut *REMAINS.lock();
    let index =
        (blocks.iter().rposition(|kept| kept.0 == block.address)).filter(|_| !block.is_live())?;
    let start: usize = blocks.range(..index).map(|kept| kept.1).sum();
    let len = blocks[index].1;
    (blocks.iter_mut().filter(|kept| kept.0 == block.address)).for_each(|kept| kept.0 = 0);
    Some(bytes.range(start..start + len).copied().collect())
}
