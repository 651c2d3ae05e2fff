//! Huge-page advice, and purging memory that may have huge pages. Callers hold no lock.
//!
//! `MADV_HUGEPAGE` succeeds even where huge pages are disabled, so no byte count depends on it: a
//! range that was advised counts as resident only where it has been allocated.

use std::ops::Range;

use super::Pages;
use crate::options::Options;
use crate::policy::{Counter, Counters};
use crate::size::{HUGE_PAGE, KIB};
use crate::sys::discard::{self, Purged};
use crate::sys::{self, page_size, round_down, round_up};

/// With larger base pages, huge pages are 32 or 512 MiB.
pub fn uses_huge_pages(options: &Options) -> bool {
    options.huge_pages.is_on() && page_size() == 4 * KIB
}

pub fn get_whole_huge_pages(range: &Range<usize>) -> Range<usize> {
    round_up(range.start, HUGE_PAGE)..round_down(range.end, HUGE_PAGE)
}

pub fn advise_huge_pages(range: &Range<usize>, counters: &Counters) -> bool {
    let is_advised = sys::allow_huge_pages(range.start, range.len(), true);
    if is_advised {
        counters.add(Counter::HugePageBytes, get_whole_huge_pages(range).len());
    }
    is_advised
}

/// The start of each huge page that overlaps `range`.
fn list_huge_pages(range: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
    (range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE)).map(|index| index * HUGE_PAGE)
}

impl Pages {
    /// Advises whole huge pages of a segment.
    pub fn advise_segment(&self, range: Range<usize>, counters: &Counters) {
        if advise_huge_pages(&range, counters) {
            list_huge_pages(&range).for_each(|start| self.map.set_huge(start, true));
        }
    }

    /// Withdraws the advice around pages of a segment that are about to be released, and splits
    /// huge pages that they cover in part. The kernel frees nothing of those until they are split.
    pub fn prepare_release(&self, range: &Range<usize>, counters: &Counters) {
        let mut advised: Option<Range<usize>> = None;
        for start in list_huge_pages(range).filter(|&start| self.map.is_huge(start)) {
            self.map.set_huge(start, false);
            advised.get_or_insert(start..start).end = start + HUGE_PAGE;
            if start < range.start || range.end < start + HUGE_PAGE {
                sys::split_huge_page(start.max(range.start));
                counters.add(Counter::HugePagesSplit, 1);
            }
        }
        if let Some(advised) = advised {
            sys::allow_huge_pages(advised.start, advised.len(), false);
        }
    }

    /// Releases whole pages of a segment.
    ///
    /// # Safety
    /// The caller owns the range and no longer needs its contents.
    pub unsafe fn purge(&self, range: Range<usize>, counters: &Counters) -> Purged {
        if range.is_empty() {
            return Purged::Zeroed;
        }
        self.prepare_release(&range, counters);
        // SAFETY: by the caller's contract.
        let result = unsafe { discard::purge(range) };
        counters.add(Counter::PurgesRefused, (result == Purged::Refused).into());
        result
    }
}
