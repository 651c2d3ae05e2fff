//! The pages of freed large slots, which the next slot of the same length takes over.
//!
//! NumPy makes and drops arrays of some megabytes all the time, and fresh pages for each would
//! double its time. Only the pages move. The old addresses stay guarded.

use std::ops::Range;

use crate::sys::{self, page_size, residency};

/// The longest slot that is kept, and the most resident memory in all.
const MOST_BYTES: usize = 32 << 20;

/// A slot that is all guard, and that still has the pages of its block.
struct Spare {
    slot: Range<usize>,
    /// How far into the slot they reach.
    reach: usize,
}

pub struct Spares {
    /// Oldest first.
    kept: Vec<Spare>,
    /// The lengths that have been freed, as bits. A growing buffer frees each only once.
    freed_lens: usize,
    /// Before Linux 5.7 pages cannot leave a mapping behind.
    is_refused: bool,
}

impl Spares {
    pub const fn new() -> Self {
        Self {
            kept: Vec::new(),
            freed_lens: 0,
            is_refused: false,
        }
    }

    /// Whether a slot's `pages` are worth keeping. A block that was used sparsely has few to give.
    pub fn wants(&mut self, slot: &Range<usize>, pages: &Range<usize>) -> bool {
        let is_repeat = self.freed_lens & slot.len() != 0;
        self.freed_lens |= slot.len();
        is_repeat
            && !self.is_refused
            && slot.len() <= MOST_BYTES
            && residency::bytes_in(pages.clone()) >= pages.len() - pages.len() / 8
            && self.kept.try_reserve(1).is_ok()
    }

    /// # Safety
    /// The slot is all guard and one mapping, and stays the caller's until it calls `forget`.
    pub unsafe fn keep(&mut self, slot: Range<usize>, pages_end: usize) {
        let reach = pages_end - slot.start;
        self.kept.push(Spare { slot, reach });
        while self.kept.iter().map(|spare| spare.reach).sum::<usize>() > MOST_BYTES {
            let oldest = self.kept.remove(0);
            // SAFETY: its block has been freed.
            unsafe { sys::purge(oldest.slot.start, oldest.reach) };
        }
    }

    /// For a slot that is about to be unmapped, or opened.
    pub fn forget(&mut self, slot: &Range<usize>) {
        self.kept.retain(|spare| spare.slot != *slot);
    }

    /// Moves pages into the first `reach` bytes of a slot, and says up to which address it may now
    /// hold other than zeros. After a failure the slot may no longer be the caller's.
    ///
    /// # Safety
    /// The slot is new, and all guard.
    pub unsafe fn fill(&mut self, slot: &Range<usize>, reach: usize) -> Option<usize> {
        const MOVE: i32 = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
        let (start, len) = (slot.start, slot.len());
        let Some(latest) = self.kept.iter().rposition(|spare| spare.slot.len() == len) else {
            return Some(start);
        };
        let spare = self.kept.remove(latest);
        let arguments = [spare.slot.start, len, len, MOVE as usize, start, 0];
        // SAFETY: neither slot has a live block.
        unsafe {
            if sys::syscall(libc::SYS_mremap, arguments).is_err() {
                self.is_refused = true;
                sys::purge(spare.slot.start, spare.reach);
                return None;
            }
            if spare.reach > reach {
                sys::purge(start + reach, spare.reach - reach);
            }
        }
        Some(start + reach.min(spare.reach))
    }
}

/// Whether the program has left no lock, advice or file of its own on any part of a slot.
///
/// # Safety
/// The slot is the caller's, and has no live block. It is left accessible.
pub unsafe fn is_as_mapped(slot: &Range<usize>) -> bool {
    // SAFETY: by the caller's contract. Its last page, which is left out, stops it from growing.
    sys::unprotect(slot.start, slot.len())
        && unsafe { sys::is_one_mapping(slot.start, slot.len() - page_size()) }
}
