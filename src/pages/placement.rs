//! Where segments are mapped.
//!
//! A segment grows upward in place, as `brk` does, so that free chunks merge and `realloc` extends
//! across growth steps. A reservation would break `RLIMIT_AS` and `mlockall`, so segments instead
//! start far from each other and from the kernel's own choices, in the lower half of the window.
//! The kernel fills the upper half downward.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::Pages;
use super::map::WINDOW_BYTES;
use crate::policy::tuning::PROBE_COUNT;
use crate::size::{HUGE_PAGE, SLICE};
use crate::sys::{self, round_down};

impl Pages {
    /// The next start address. Reversing the bits of a counter halves the largest gap each time.
    fn get_next_hint(&self) -> Option<usize> {
        if self.metadata.regions().next().is_none() {
            self.metadata.grow(0)?;
        }
        let window_end = self.map.get_window_end(self.metadata.regions().next()?.end);
        let fraction = self.placement_count.fetch_add(1, Relaxed).reverse_bits();
        let offset = fraction >> (usize::BITS - (WINDOW_BYTES / 2).ilog2());
        (window_end + HUGE_PAGE + round_down(offset, HUGE_PAGE)).checked_sub(WINDOW_BYTES)
    }

    /// Maps `len` bytes, a multiple of a slice, if possible at `segment_end`. The caller holds no lock.
    pub fn map_segment(&self, segment_end: Option<usize>, len: usize) -> Option<Range<usize>> {
        let new_hints = (0..PROBE_COUNT).map_while(|_| self.get_next_hint());
        let mut start = None;
        for hint in segment_end.into_iter().chain(new_hints) {
            if sys::map_at_hint(hint, len)? {
                start = Some(hint);
                break;
            }
        }
        let start = start.or_else(|| sys::map_aligned(len, SLICE))?;
        if self.map.cover(start..start + len, &self.metadata).is_none() {
            // SAFETY: the mapping was created just now.
            unsafe { sys::unmap(start, len) };
            return None;
        }
        // Otherwise khugepaged would refill purged pages where huge pages are the default.
        sys::allow_huge_pages(start, len, false);
        Some(start..start + len)
    }
}
