//! A pool for any size: objects are cut from the top of a segment, one after another.
//!
//! ```text
//!   floor                    top
//!   | free ................. | newest | ... | oldest |
//! ```
//!
//! Going downwards, one mask aligns an object and one comparison shows that it fits.

use std::alloc::Layout;
use std::ptr::NonNull;

use super::blocks::Blocks;
use crate::api::Allocator;
use crate::size::ALIGN;
use crate::sys::round_down;

const FIRST_SEGMENT: usize = 4 << 10;
/// Below the mmap threshold, so a reset leaves the pages with the heap for the next round.
const LARGEST_SEGMENT: usize = 64 << 10;
/// A larger object gets a block to itself, which bounds what is wasted at a segment's floor.
const LARGEST_OBJECT: usize = LARGEST_SEGMENT / 8;

/// The length of the segment, or slab, that follows one of this length, or of none.
pub fn next_len(len: usize) -> usize {
    (2 * len).clamp(FIRST_SEGMENT, LARGEST_SEGMENT)
}

/// The free part of the current segment. `src/exports/inline.h` takes from it too.
#[repr(C)]
pub struct Window {
    top: *mut u8,
    /// A multiple of 16.
    floor: *mut u8,
}

impl Window {
    pub const EMPTY: Self = Self {
        top: std::ptr::null_mut(),
        floor: std::ptr::null_mut(),
    };

    #[inline]
    fn take(&mut self, object: Layout) -> Option<NonNull<u8>> {
        let start = round_down(self.top.addr().checked_sub(object.size())?, object.align());
        (start >= self.floor.addr()).then(|| self.top = self.top.with_addr(start))?;
        NonNull::new(self.top)
    }
}

pub struct Segments<A: Allocator> {
    /// The segments, and the objects that are blocks themselves.
    blocks: Blocks<A>,
    current: Option<NonNull<u8>>,
    current_len: usize,
}

impl<A: Allocator> Segments<A> {
    pub fn new() -> Self {
        Self {
            blocks: Blocks::new(),
            current: None,
            current_len: 0,
        }
    }

    #[inline]
    pub fn allocate(&mut self, window: &mut Window, object: Layout) -> Option<NonNull<u8>> {
        (window.take(object)).or_else(|| self.allocate_elsewhere(window, object))
    }

    #[inline(never)]
    fn allocate_elsewhere(&mut self, window: &mut Window, object: Layout) -> Option<NonNull<u8>> {
        let most_needed = object.size() + object.align().saturating_sub(ALIGN);
        if most_needed > LARGEST_OBJECT {
            return self.blocks.add(object.size(), object.align());
        }
        let len = next_len(self.current_len.max(most_needed.next_power_of_two()));
        self.current = Some(self.blocks.add(len, ALIGN)?);
        self.current_len = len;
        *window = self.whole_window();
        window.take(object)
    }

    fn whole_window(&self) -> Window {
        self.current.map_or(Window::EMPTY, |segment| Window {
            top: segment.as_ptr().wrapping_add(self.current_len),
            floor: segment.as_ptr(),
        })
    }

    /// The newest segment stays, so a pool that is reset often soon stops calling the heap.
    pub fn reset(&mut self) -> Window {
        self.blocks.free_all_but(self.current);
        self.whole_window()
    }
}
