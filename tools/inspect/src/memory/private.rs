//! The tools' own memory, kept apart from the heap that they watch.
//!
//! A program's overflow cannot reach it, a profile does not count it, and a scan for pointers skips
//! it. Rust's collections allocate here, so they may be used inside `malloc`.

use std::alloc::{GlobalAlloc, Layout};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use dlmalloc::Dlmalloc;
use kerf::tool::HUGE_PAGE;

use crate::sys::{self, Freeze, Mutex};

/// Each reservation adds at least a quarter to the total, so this many outlast any address space.
const RESERVATIONS: usize = 96;
const FIRST_RESERVATION: usize = 16 << 20;
/// A longer collection may have room that it will never touch.
const POPULATED: usize = 4 << 20;

struct Reserve {
    mapped: [Range<usize>; RESERVATIONS],
    count: usize,
    unused: Range<usize>,
}

static RESERVE: Mutex<Reserve> = Mutex::new(Reserve {
    mapped: [const { 0..0 }; RESERVATIONS],
    count: 0,
    unused: 0..0,
});

/// Where the tools' mappings go if they can: far below the program's, which then lie as they would
/// with no tool. GCC takes more of the heap when its own are spread out.
pub fn out_of_the_way() -> usize {
    sys::round_down((&raw const RESERVE).addr() / 4 * 3, HUGE_PAGE)
}

/// Returns `len` bytes of untouched, page-aligned zeros, which are never given back.
pub fn zeros(len: usize) -> Option<usize> {
    let len = sys::round_up(len, sys::page_size());
    let reserve = &mut *RESERVE.lock();
    let align = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
    reserve.unused.start = sys::round_up(reserve.unused.start, align);
    if reserve.unused.len() < len {
        let total: usize = reserve.mapped.iter().map(Range::len).sum();
        let size = sys::round_up(len.max(total / 4), FIRST_RESERVATION);
        let entry = reserve.mapped.get_mut(reserve.count)?;
        let near = out_of_the_way() + total;
        let start = (sys::map_at(near, size).then_some(near))
            .or_else(|| sys::map_aligned(size, HUGE_PAGE))?;
        sys::allow_huge_pages(start, size, false);
        *entry = start..start + size;
        reserve.unused = entry.clone();
        reserve.count += 1;
    }
    reserve.unused.start += len;
    Some(reserve.unused.start - len)
}

/// Makes the whole pages of a table resident in one call. One by one each would cost a fault, or
/// two if it is read first.
pub fn populate(table: usize, len: usize) {
    let start = sys::round_up(table, sys::page_size());
    let len = sys::round_down((table + len).saturating_sub(start), sys::page_size());
    // SAFETY: the advice changes no contents.
    _ = unsafe { sys::advise(start, len, libc::MADV_POPULATE_WRITE) };
}

/// Every address range that [`zeros`] has handed out or will.
pub fn regions() -> impl Iterator<Item = Range<usize>> {
    let reserve = RESERVE.lock();
    reserve.mapped.clone().into_iter().take(reserve.count)
}

/// The part of those that can be resident.
pub fn handed_out() -> impl Iterator<Item = Range<usize>> {
    let unused = RESERVE.lock().unused.clone();
    regions().map(move |region| {
        region.start..if region.end == unused.end {
            unused.start
        } else {
            region.end
        }
    })
}

/// In lock order. They come after every other lock of the tools.
pub fn locks() -> [&'static dyn Freeze; 2] {
    [&COLLECTIONS.0, &RESERVE]
}

/// The next byte of what [`set_spare_aside`] has, and its end.
static SPARE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// For a tool that has work to do when the program has used up its address space.
pub fn set_spare_aside() {
    const LEN: usize = 4 << 20;
    if let Some(start) = zeros(LEN) {
        SPARE[0].store(start, Relaxed);
        SPARE[1].store(start + LEN, Relaxed);
    }
}

fn take_spare(len: usize) -> Option<usize> {
    let take =
        |next: usize| Some(next.checked_add(len)?).filter(|&end| end <= SPARE[1].load(Relaxed));
    SPARE[0].try_update(Relaxed, Relaxed, take).ok()
}

struct Source;

// SAFETY: `zeros` gives fresh memory of the size asked for, and nothing is ever taken back.
unsafe impl dlmalloc::Allocator for Source {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let memory = zeros(size).or_else(|| take_spare(size));
        if let Some(start) = memory.filter(|_| size >= 4 * HUGE_PAGE) {
            sys::allow_huge_pages(start, size, true);
        }
        let memory = memory.inspect(|&start| populate(start, size.min(POPULATED)));
        (memory.unwrap_or(0) as *mut u8, size, 0)
    }
    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        std::ptr::null_mut()
    }
    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }
    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }
    fn can_release_part(&self, _: u32) -> bool {
        false
    }
    fn allocates_zeros(&self) -> bool {
        true
    }
    fn page_size(&self) -> usize {
        sys::page_size()
    }
}

struct Collections(Mutex<Dlmalloc<Source>>);

// A test's mappings may be simulated, by a kernel that itself allocates.
#[cfg_attr(not(test), global_allocator)]
static COLLECTIONS: Collections = Collections(Mutex::new(Dlmalloc::new_with_allocator(Source)));

// SAFETY: `Dlmalloc`'s methods have `GlobalAlloc`'s contracts.
unsafe impl GlobalAlloc for Collections {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe { self.0.lock().malloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if layout.size() >= POPULATED {
            let start = sys::round_up(block.addr(), sys::page_size());
            let end = sys::round_down(block.addr() + layout.size(), sys::page_size());
            // SAFETY: the pages are within the block.
            unsafe { sys::purge(start, end - start) };
        }
        // SAFETY: the caller's contract is passed on.
        unsafe { self.0.lock().free(block, layout.size(), layout.align()) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe { (self.0.lock()).realloc(block, layout.size(), layout.align(), size) }
    }
}
