//! The simulated kernel's address space: a window of a real, inaccessible reservation.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;

use rangemap::RangeSet;

use crate::sys::round_up;

/// Covers the hints for segments, which are up to 32 GiB below the first mappings.
const WINDOW: usize = 34 << 30;
const NARROW_WINDOW: usize = 2 << 30;
/// The address map has a leaf for each so many bytes, and the heap should soon need a second.
const BOUNDARY: usize = 1 << 32;
const ABOVE_BOUNDARY: usize = 12 << 20;
const RESERVED: usize = WINDOW + BOUNDARY + ABOVE_BOUNDARY;

pub struct Space {
    pub page_size: usize,
    /// Whether `MADV_DONTNEED` does anything.
    pub purges: bool,
    reservation: usize,
    window: Range<usize>,
    mapped: RangeSet<usize>,
    /// Pages that the program has locked, protected or advised, which parts them from the others.
    pub changed: RangeSet<usize>,
}

fn real_page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Maps real memory, at `address` unless that is zero.
fn really_map(address: usize, len: usize, access: i32) -> usize {
    let place = if address == 0 { 0 } else { libc::MAP_FIXED };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | place;
    // SAFETY: only parts of a reservation are ever replaced.
    let mapped = unsafe { libc::mmap(pointer(address), len, access, flags, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped.expose_provenance()
}

impl Space {
    pub(super) fn reserve(page_size: usize) -> Self {
        let reservation = really_map(0, RESERVED, libc::PROT_NONE);
        let boundary = round_up(reservation + WINDOW, BOUNDARY);
        Self {
            page_size: page_size.max(real_page_size()),
            purges: true,
            reservation,
            window: boundary - WINDOW..boundary + ABOVE_BOUNDARY,
            mapped: RangeSet::new(),
            changed: RangeSet::new(),
        }
    }

    pub(super) fn release(self) {
        // SAFETY: the test that used the memory is over.
        unsafe { libc::munmap(pointer(self.reservation), RESERVED) };
    }

    /// Makes every hint for a new segment fail. Nothing is mapped there yet.
    pub fn narrow_window(&mut self) {
        self.window.start = self.window.end - NARROW_WINDOW;
    }

    /// Sets the real protection of mapped pages, as a program's `mprotect` does.
    pub fn protect(&self, range: Range<usize>, protection: i32) {
        assert!(self.is_mapped(&range), "protecting {range:x?}, a hole");
        // SAFETY: the range is part of the reservation.
        let status = unsafe { libc::mprotect(pointer(range.start), range.len(), protection) };
        assert_eq!(status, 0);
    }

    pub fn mapped_bytes(&self) -> usize {
        self.mapped.iter().map(Range::len).sum()
    }

    #[cfg(test)]
    pub fn resident_bytes(&self) -> usize {
        let resident = |range: &Range<usize>| {
            let mut pages = vec![0_u8; range.len() / real_page_size()];
            // SAFETY: there is a byte for each page.
            let status =
                unsafe { libc::mincore(pointer(range.start), range.len(), pages.as_mut_ptr()) };
            assert_eq!(status, 0);
            pages.iter().filter(|&page| page & 1 == 1).count() * real_page_size()
        };
        self.mapped.iter().map(resident).sum()
    }

    pub(super) fn is_one_mapping(&self, range: &Range<usize>) -> bool {
        !self.changed.overlaps(range) || self.changed.gaps(range).next().is_none()
    }

    pub(super) fn is_mapped(&self, range: &Range<usize>) -> bool {
        let aligned = (range.start | range.end).is_multiple_of(self.page_size);
        assert!(aligned, "{range:x?} is not whole pages");
        self.mapped.gaps(range).next().is_none()
    }

    fn is_free(&self, range: &Range<usize>) -> bool {
        self.window.start <= range.start
            && range.end <= self.window.end
            && !self.mapped.overlaps(range)
    }

    /// At the hint if that is free, and otherwise as high as possible.
    pub(super) fn map(&mut self, hint: usize, len: usize) -> Option<usize> {
        let len = round_up(len, self.page_size);
        let start = if self.is_free(&(hint..hint + len)) {
            hint
        } else {
            let gaps = self.mapped.gaps(&self.window);
            gaps.filter(|gap| gap.len() >= len).last()?.end - len
        };
        self.mapped.insert(start..start + len);
        Some(really_map(start, len, libc::PROT_READ | libc::PROT_WRITE))
    }

    pub(super) fn unmap(&mut self, range: Range<usize>) {
        assert!(self.is_mapped(&range), "unmapping {range:x?}, a hole");
        really_map(range.start, range.len(), libc::PROT_NONE);
        self.changed.remove(range.clone());
        self.mapped.remove(range);
    }

    pub(super) fn word(&self, address: usize) -> Option<u32> {
        // SAFETY: the word is mapped, and simulated threads do not run at once.
        (self.mapped.contains(&address)).then(|| unsafe { pointer::<u32>(address).read() })
    }

    pub(super) fn grow(&mut self, old: Range<usize>, len: usize, may_move: bool) -> Option<usize> {
        let is_changed = self.changed.overlaps(&old);
        let new = self.extend_or_move(old, len, may_move)?;
        if is_changed {
            self.changed.insert(new..new + len);
        }
        Some(new)
    }

    fn extend_or_move(&mut self, old: Range<usize>, len: usize, may_move: bool) -> Option<usize> {
        assert!(self.is_mapped(&old), "remapping {old:x?}, a hole");
        if self.is_free(&(old.end..old.start + len)) {
            return self.map(old.end, len - old.len()).and(Some(old.start));
        }
        let new = may_move.then(|| self.map(0, len))??;
        // SAFETY: both ranges are mapped, and are apart.
        unsafe { pointer::<u8>(new).copy_from_nonoverlapping(pointer(old.start), old.len()) };
        self.unmap(old);
        Some(new)
    }

    pub(super) fn advise(&mut self, range: Range<usize>, advice: i32) {
        assert!(self.is_mapped(&range), "advising {range:x?}, a hole");
        if advice == libc::MADV_DONTNEED && self.purges {
            // SAFETY: the range is part of the reservation.
            unsafe { libc::madvise(pointer(range.start), range.len(), advice) };
        }
    }
}
