//! Telling which pages are worth reading and safe to read.
//!
//! A runtime may map gigabytes that it never touches, and a readable mapping may still fault: past
//! the end of its file, at a guard marker, or under a protection key.

use std::ops::Range;

use crate::sys;
use crate::sys::maps::{self, Mapping};

/// Bits of an entry in the kernel's page map.
const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
/// A guard marker passes for swapped.
const GUARD: u64 = 1 << 58;
/// For fewer pages than this, reading the map costs more than it saves.
const FEWEST_LOOKED_UP: usize = 16;
/// Larger shared mappings are read only where this process has touched them.
const LARGEST_READ_WHOLE: usize = 64 << 20;

pub struct PageMap {
    map: Option<sys::Descriptor>,
    /// Shared mappings, which can hold what this process's page tables know nothing of.
    read_whole: Vec<Range<usize>>,
}

impl PageMap {
    pub fn open(mappings: &[Mapping]) -> Self {
        let shared = mappings.iter().filter(|mapping| mapping.shared);
        let ranges = shared.map(|mapping| mapping.range.clone());
        Self {
            map: sys::proc::open("/proc/thread-self/pagemap").ok(),
            read_whole: (ranges.filter(|range| range.len() <= LARGEST_READ_WHOLE)).collect(),
        }
    }

    /// Visits, a page at most at a time, the parts of `range` that may have been written.
    pub fn each_touched(&self, range: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        let page = sys::page_size();
        let pages = range.start / page..range.end.div_ceil(page);
        let is_shared = || (self.read_whole.iter()).any(|whole| whole.contains(&range.start));
        let map = (self.map.as_ref()).filter(|_| pages.len() >= FEWEST_LOOKED_UP && !is_shared());
        let mut entries = vec![[u8::MAX; 8]; pages.len().min(4096)];
        for first in pages.clone().step_by(4096) {
            let entries = &mut entries[..4096.min(pages.end - first)];
            let read = |map| rustix::io::pread(map, entries.as_flattened_mut(), first as u64 * 8);
            let known = map.map(read) == Some(Ok(8 * entries.len()));
            for (number, entry) in (first..).zip(entries) {
                let entry = u64::from_ne_bytes(*entry);
                if !known || entry & PRESENT_OR_SWAPPED != 0 && entry & GUARD == 0 {
                    visit(range.start.max(number * page)..range.end.min((number + 1) * page));
                }
            }
        }
    }

    /// The same, without the parts that would fault.
    pub fn each_readable(&self, range: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        self.each_touched(range, |part| {
            if maps::is_readable(sys::round_down(part.start, size_of::<usize>())) {
                visit(part);
            }
        });
    }
}
