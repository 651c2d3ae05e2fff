//! The patterns in and around a block, and noticing that they have changed.

use std::ops::Range;

use kerf::tool::{ALIGN, WORD};
use kerf_records::check::Kind;

use super::ledger::{self, Access, Block, HEAP_SPACING, Home};
use super::{bytes, fills, quarantine, report, settings, shade};
use crate::sys::{self, round_down, round_up};

/// A word of it is an address that cannot be mapped.
pub const RED: u8 = 0xfd;

/// No zone on the heap is longer.
pub const WIDEST: usize = 256;

/// A smaller block has the narrowest zones.
pub const SMALL: usize = 256;

#[inline(always)]
pub fn front_len(size: usize) -> usize {
    ALIGN << (u32::from(size >= SMALL) + u32::from(size >= 1024))
}

/// A block and the zone after it, on the heap. It ends where the heap's next header begins.
#[inline(always)]
pub fn room(size: usize) -> usize {
    const LEAST: usize = (1 << HEAP_SPACING) - ALIGN - WORD;
    (round_up(size + WORD + (size / SMALL * ALIGN).min(128), ALIGN) + WORD).max(LEAST)
}

#[inline(always)]
pub fn front(block: &Block) -> Range<usize> {
    let len = match block.home {
        Home::Heap { front } => front,
        Home::Slot { .. } if settings().guard_front => 0,
        Home::Slot { .. } => block.address - round_down(block.address - ALIGN, sys::page_size()),
    };
    block.address - len.min(WIDEST)..block.address
}

#[inline(always)]
pub fn tail(block: &Block) -> Range<usize> {
    let start = block.address + block.size;
    start..match block.home {
        Home::Heap { .. } => block.address + room(block.size),
        Home::Slot { .. } => round_up(start, sys::page_size()),
    }
}

/// Where the shade before a block starts: at its zone, or a little way into a guard in front.
#[inline(always)]
pub fn start(block: &Block) -> usize {
    match front(block) {
        zone if zone.is_empty() => block.address - WIDEST,
        zone => zone.start,
    }
}

/// Where the shade after a block ends: past the heap's next header, or a little way into the guard.
#[inline(always)]
pub fn end(block: &Block) -> usize {
    tail(block).end
        + match block.home {
            Home::Heap { .. } => WORD,
            Home::Slot { .. } => WIDEST,
        }
}

/// The shade that a live block has.
#[inline(always)]
pub fn both(block: &Block) -> [Range<usize>; 2] {
    [start(block)..block.address, tail(block).start..end(block)]
}

/// # Safety
/// The block is the caller's.
#[inline(always)]
pub unsafe fn paint(block: &Block) {
    // SAFETY: so are its zones.
    unsafe {
        bytes::fill(front(block), RED);
        bytes::fill(tail(block), RED);
    }
    shade::forbid_both(both(block));
}

/// # Safety
/// The block is on the heap, and is the caller's.
#[inline(always)]
pub unsafe fn poison(block: &Block) {
    // SAFETY: so is its zone.
    unsafe { bytes::fill_words(block.address..tail(block).end, fills::poison(block)) };
    shade::forbid(block.address..end(block));
}

/// The first changed byte after a block.
///
/// # Safety
/// The block's memory is held, and is not poisoned or guarded.
#[inline(always)]
pub unsafe fn overflow(block: &Block) -> Option<usize> {
    // SAFETY: by the caller's contract.
    unsafe { bytes::first_other(tail(block), RED) }
}

/// Reports any write to a block's zones.
///
/// # Safety
/// As for [`overflow`].
#[inline(always)]
pub unsafe fn verify(block: &Block) {
    // SAFETY: by the caller's contract.
    unsafe {
        if let Some(address) = overflow(block) {
            damaged(Kind::OverflowWrite, block.address, address);
        }
        if let Some(address) = bytes::first_other(front(block), RED) {
            damaged(Kind::UnderflowWrite, block.address, address);
        }
    }
}

/// Reports any write to a poisoned block.
///
/// # Safety
/// It is still held.
#[inline(always)]
pub unsafe fn verify_poison(block: &Block) {
    // SAFETY: by the caller's contract.
    let changed =
        unsafe { bytes::first_changed(block.address..tail(block).end, fills::poison(block)) };
    if let Some(address) = changed {
        damaged(Kind::UseAfterFreeWrite, block.address, address);
    }
}

#[cold]
#[inline(never)]
fn damaged(kind: Kind, start: usize, address: usize) {
    let Some(block) = &ledger::find(start) else {
        return;
    };
    // A long overflow runs on through the heap's header into the next block, which is not to blame.
    let is_overrun = matches!(block.home, Home::Heap { .. })
        && quarantine::capacity(block).is_none()
        && overflow_reaching(block);
    if !block.was_reported(Access::Write) && !is_overrun {
        report::damage(kind, block, address);
    }
}

/// Whether the damage begins before the heap's header, where only an earlier block can have left it.
fn overflow_reaching(block: &Block) -> bool {
    let Some(before) = ledger::around(front(block).start - ALIGN) else {
        return report::has_seen_overflow();
    };
    let last = tail(&before).end - 1;
    let pattern = if before.is_live() {
        RED
    } else {
        fills::poison(&before).to_ne_bytes()[WORD - 1]
    };
    // SAFETY: the byte is next to `block`, in the same span of the heap.
    let is_changed = unsafe { (last as *const u8).read_volatile() } != pattern;
    is_changed || !before.is_live() && report::has_seen_overflow()
}
