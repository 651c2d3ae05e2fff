//! Which bytes a program must not touch, with one byte of shade for every 16 of memory.
//!
//! A shade says how many of the 16 are forbidden, counting from their end. So memory that is not
//! the checker's needs none.

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::bytes;
use crate::memory::shadow::Shadow;

const GRAIN: usize = 16;
const FORBIDDEN: u8 = GRAIN as u8;
/// No address is higher.
const LIMIT: usize = 1 << 48;

static SHADE: Shadow<AtomicU8, { GRAIN.ilog2() }> = Shadow::new();

/// Shades the grains that a range touches, through a pointer to the first of them.
///
/// # Safety
/// They are in one leaf, and only the caller writes them.
#[inline(always)]
unsafe fn put(first: usize, Range { start, end }: Range<usize>, shade: u8) {
    // SAFETY: by the caller's contract.
    unsafe {
        bytes::fill(first..first + end.div_ceil(GRAIN) - start / GRAIN, shade);
        if shade == FORBIDDEN {
            *(first as *mut u8) = FORBIDDEN - (start % GRAIN) as u8;
        }
    }
}

/// Shades ranges that are in order and not empty. Without memory for that, checks are lost.
#[inline(always)]
fn set<const N: usize>(ranges: [Range<usize>; N], shade: u8) {
    let origin = ranges[0].start;
    let first = SHADE.get(origin).map(|first| first.as_ptr() as usize);
    let first = first.filter(|_| ranges[N - 1].end <= SHADE.leaf_end(origin));
    for range in ranges {
        match first {
            // SAFETY: the entries are in one leaf, and only a block's holder writes its shade.
            Some(first) => unsafe {
                put(first + range.start / GRAIN - origin / GRAIN, range, shade)
            },
            None => set_leaf_by_leaf(range, shade),
        }
    }
}

#[cold]
#[inline(never)]
fn set_leaf_by_leaf(Range { mut start, end }: Range<usize>, shade: u8) {
    while start < end {
        let stop = end.min(SHADE.leaf_end(start));
        if let Some(first) = SHADE.get_or_map(start) {
            // SAFETY: as in `set`.
            unsafe { put(first.as_ptr() as usize, start..stop, shade) };
        }
        start = stop;
    }
}

#[inline(always)]
pub fn clear(range: Range<usize>) {
    set([range], 0);
}

/// Forbids the range and the rest of its last grain.
#[inline(always)]
pub fn forbid(range: Range<usize>) {
    set([range], FORBIDDEN);
}

#[inline(always)]
pub fn clear_both(zones: [Range<usize>; 2]) {
    set(zones, 0);
}

#[inline(always)]
pub fn forbid_both(zones: [Range<usize>; 2]) {
    set(zones, FORBIDDEN);
}

#[inline(always)]
pub fn prefetch(address: usize) {
    if let Some(entry) = SHADE.get(address) {
        crate::sys::prefetch(entry.as_ptr().addr());
    }
}

/// So many shades are tested at once.
const GLANCE: usize = size_of::<u64>();
const TOP_BITS: u64 = u64::from_ne_bytes([0x80; GLANCE]);

/// For each number of bytes wanted from the start of a grain: what to add to the shades from there
/// on, so that each that forbids one of those bytes gets its top bit.
static BIASES: [u64; GLANCE * GRAIN] = {
    let mut biases = [0; _];
    let mut wanted = 1;
    biases[0] = u64::from_ne_bytes([0x7f - FORBIDDEN; GLANCE]);
    while wanted < biases.len() {
        biases[wanted] = biases[wanted - 1] + (1 << ((wanted - 1) / GRAIN * 8));
        wanted += 1;
    }
    biases
};

/// A quick test that passes most good ranges and no bad one.
#[inline(always)]
pub fn is_plainly_allowed(start: usize, len: usize) -> bool {
    len <= (GLANCE - 1) * GRAIN
        && SHADE.word_at(start).is_some_and(|shades| {
            (u64::from_le(shades) + BIASES[start % GRAIN + len]) & TOP_BITS == 0
        })
}

pub fn first_forbidden(start: usize, len: usize) -> Option<usize> {
    let end = start.saturating_add(len).min(LIMIT);
    let mut from = start;
    while from < end {
        let stop = end.min(SHADE.leaf_end(from));
        if let Some(shades) = SHADE.rest_of_leaf(from) {
            let first = shades.as_ptr() as usize;
            let count = stop.div_ceil(GRAIN) - from / GRAIN;
            let last = first + count - 1;
            // SAFETY: the entries are in one leaf. The last is often shaded, so it is taken apart.
            let at = unsafe { bytes::first_other(first..last, 0) }.unwrap_or(last);
            let shade = usize::from(shades[at - first].load(Relaxed));
            if shade != 0 {
                let allowed = GRAIN - shade;
                let found = (from / GRAIN + at - first) * GRAIN + allowed;
                return Some(found.max(start)).filter(|&found| found < end);
            }
        }
        from = stop;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_tests_agree_with_the_zones_for_every_short_range() {
        const BLOCK: usize = 0x1234_5670_0000;
        for size in [0, 1, 15, 16, 17, 40, 111, 112, 113] {
            let zones = [BLOCK - GRAIN..BLOCK, BLOCK + size..BLOCK + 128];
            forbid_both(zones.clone());
            for start in BLOCK - 40..BLOCK + 140 {
                for len in 1..150 {
                    let mut touched = start..start + len;
                    let first = touched.find(|at| zones.iter().any(|zone| zone.contains(at)));
                    assert_eq!(first_forbidden(start, len), first);
                    let is_short = len <= (GLANCE - 1) * GRAIN;
                    assert_eq!(is_plainly_allowed(start, len), first.is_none() && is_short);
                }
            }
            clear_both(zones);
        }
    }
}
