//! Pages for guarded blocks, where a stray access faults at the instruction that made it.
//!
//! ```text
//!   | one guard page | pages that end with the block | at least two guard pages |
//! ```
//!
//! A slot's length is a power of two, and its address a multiple of that. It is all guard while it
//! has no live block, and then costs no memory. Small slots are cut from chunks and reused in turn.
//! They use the kernel's guard markers where it has them. A large one is a mapping of its own.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use kerf::tool::ALIGN;
use kerf_records::check::Guard;

use super::ledger::{self, Access, Block, Home, SLOT_SPACING};
use super::spares::{self, Spares};
use super::{Request, bytes, exact, remains, settings, shade, zones};
use crate::sys::{self, Freeze, Mutex, advice, maps, page_size, round_down, round_up};

const GUARD_PAGES: usize = 3;
const CHUNK: usize = 1 << 20;
/// The shortest slot that is a mapping of its own.
const LARGE: usize = 512 << 10;
/// A freed slot is not reused before this much address space has been freed in its class.
const SMALL_HELD: usize = 1 << 30;
const LARGE_HELD: usize = 1 << 30;
/// Each costs the process two of the 65,530 mappings that it may usually have.
const MOST_PROTECTED: usize = 16_000;
/// How much of a freed block gets shade. The guard catches the rest.
const MOST_SHADED: usize = 4096;

/// Under `--guard all`, so many of the shortest slots are opened at once.
const BATCH: usize = 32;

const MADV_GUARD_INSTALL: i32 = 102;
const MADV_GUARD_REMOVE: i32 = 103;

struct Class {
    unused: Range<usize>,
    /// The addresses of freed blocks, oldest first.
    retired: VecDeque<usize>,
}

struct Slots {
    /// By the logarithm of the length.
    small: [Class; LARGE.ilog2() as usize],
    large: VecDeque<usize>,
    large_bytes: usize,
    spares: Spares,
    /// Shortest slots whose page is open already. The last is next.
    ready: Vec<usize>,
}

static SLOTS: Mutex<Slots> = Mutex::new(Slots {
    small: [const {
        Class {
            unused: 0..0,
            retired: VecDeque::new(),
        }
    }; _],
    large: VecDeque::new(),
    large_bytes: 0,
    spares: Spares::new(),
    ready: Vec::new(),
});

/// Set for good when the kernel first refuses a marker, as it does before 6.13 and in locked memory.
static NO_MARKERS: AtomicBool = AtomicBool::new(false);
static NO_BATCHES: AtomicBool = AtomicBool::new(false);
/// Live blocks in small slots and in large ones.
static LIVE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static REFUSED: AtomicU64 = AtomicU64::new(0);
static GUARDED_COUNT: AtomicU64 = AtomicU64::new(0);

pub fn lock() -> &'static dyn Freeze {
    &SLOTS
}

pub fn live_small() -> usize {
    LIVE[0].load(Relaxed)
}

/// How many blocks should have been guarded and could not be.
pub fn refused() -> u64 {
    REFUSED.load(Relaxed)
}

/// How many blocks have been guarded since the last call.
pub fn take_guarded_count() -> u64 {
    GUARDED_COUNT.swap(0, Relaxed)
}

pub fn range(block: &Block) -> Range<usize> {
    let (Home::Slot { len } | Home::Heap { front: len }) = block.home;
    let start = round_down(block.address, len);
    start..start + len
}

/// Where a block would start if `address` were in its slot, for each length of slot.
pub fn possible_starts(address: usize) -> impl Iterator<Item = usize> {
    let slots =
        (SLOT_SPACING..=Block::MAX_SIZE.ilog2() + 2).map(move |log| round_down(address, 1 << log));
    slots.flat_map(|slot| (1..=2).map(move |pages| slot.wrapping_add(pages * page_size())))
}

fn is_large(slot: &Range<usize>) -> bool {
    slot.len() >= LARGE
}

/// A slot whose pages hold zeros, and the place for the block in it.
#[cold]
#[inline(never)]
pub fn take(request: Request) -> Option<(usize, Home)> {
    let taken = (request.align <= page_size()).then(|| try_take(request));
    taken.flatten().or_else(|| {
        REFUSED.fetch_add(1, Relaxed);
        None
    })
}

fn try_take(
    Request {
        size, align, spare, ..
    }: Request,
) -> Option<(usize, Home)> {
    let (page, padded) = (page_size(), round_up(size, align));
    let lead = if settings().guard_front { 0 } else { ALIGN };
    let used = round_up((lead + padded).max(1), page);
    let len = (used + spare + GUARD_PAGES * page).next_power_of_two();
    let with_markers = len < LARGE && !NO_MARKERS.load(Relaxed);
    let protected = LIVE[1].load(Relaxed) + if with_markers { 0 } else { live_small() };
    if !with_markers && protected >= MOST_PROTECTED {
        return None;
    }
    let ready = (with_markers && len == shortest())
        .then(take_ready)
        .flatten();
    let start = ready.or_else(|| take_and_open(len, used))?;
    LIVE[usize::from(len >= LARGE)].fetch_add(1, Relaxed);
    GUARDED_COUNT.fetch_add(1, Relaxed);
    let gap = if lead == 0 { 0 } else { used - padded };
    Some((start + page + gap, Home::Slot { len }))
}

/// A slot with `used` bytes open.
fn take_and_open(len: usize, used: usize) -> Option<usize> {
    let page = page_size();
    let (start, stale_end) = match len {
        ..LARGE => (SLOTS.lock().take_small(len)?, 0),
        _ => take_large(len, page + used)?,
    };
    let slot = start..start + len;
    if !open(&slot, start + page..start + page + used) {
        if is_large(&slot) {
            // SAFETY: it was mapped above.
            unsafe { sys::unmap(start, len) };
        }
        return None;
    }
    // SAFETY: the pages were opened above.
    unsafe { bytes::fill(start + page..stale_end.max(start + page), 0) };
    Some(start)
}

fn shortest() -> usize {
    (1 + GUARD_PAGES) * page_size()
}

/// An open slot from a batch, which spares each block a system call and a fault.
fn take_ready() -> Option<usize> {
    if !matches!(settings().guard, Guard::All) || NO_BATCHES.load(Relaxed) {
        return None;
    }
    let slots = &mut *SLOTS.lock();
    if slots.ready.is_empty() && slots.open_batch().is_none() {
        NO_BATCHES.store(true, Relaxed);
    }
    slots.ready.pop()
}

/// A slot, and the address up to which it has another block's pages.
fn take_large(len: usize, reach: usize) -> Option<(usize, usize)> {
    let start = map_guarded(len)?;
    // SAFETY: it was mapped just now.
    match unsafe { SLOTS.lock().spares.fill(&(start..start + len), reach) } {
        Some(stale_end) => Some((start, stale_end)),
        None => Some((map_guarded(len)?, 0)),
    }
}

/// A process with a limit on its address space needs most of that for itself.
fn small_held() -> usize {
    static HELD: OnceLock<usize> = OnceLock::new();
    *HELD.get_or_init(|| {
        let limit = rustix::process::getrlimit(rustix::process::Resource::As).current;
        limit.map_or(SMALL_HELD, |limit| SMALL_HELD.min(limit as usize / 32))
    })
}

fn map_guarded(len: usize) -> Option<usize> {
    let start = sys::map_aligned(len, len)?;
    if !protect(start..start + len, libc::PROT_NONE) {
        // SAFETY: it was mapped above.
        unsafe { sys::unmap(start, len) };
        return None;
    }
    Some(start)
}

/// Makes a range of small slots all guard, whatever has been done to it.
fn reset(slots: &Range<usize>) -> bool {
    // SAFETY: they hold no live block.
    unsafe { sys::unprotect(slots.start, slots.len()) && close(slots.clone(), true) }
}

/// Lets the block grow into the slot's spare pages.
pub fn extend(old: &Block, new: &Block) -> bool {
    let (slot, more) = (range(old), zones::tail(old).end..zones::tail(new).end);
    let fits = more.end + (GUARD_PAGES - 1) * page_size() <= slot.end;
    fits && (more.is_empty() || open(&slot, more))
}

/// Guards all of a block that the caller has claimed.
#[cold]
#[inline(never)]
pub fn retire(block: &Block) {
    let slot = range(block);
    LIVE[usize::from(is_large(&slot))].fetch_sub(1, Relaxed);
    remains::keep(block);
    shade::forbid(shaded_when_freed(block));
    let pages = slot.start + page_size()..zones::tail(block).end;
    // SAFETY: the block is the caller's.
    unsafe {
        if !is_large(&slot) || !close_as_spare(&slot, &pages) {
            close(pages, !is_large(&slot));
        }
    }
    let slots = &mut *SLOTS.lock();
    if is_large(&slot) {
        slots.unmap_beyond(LARGE_HELD.saturating_sub(slot.len()));
        slots.large.push_back(block.address);
        slots.large_bytes += slot.len();
    } else {
        (slots.small[slot.len().ilog2() as usize].retired).push_back(block.address);
    }
}

/// Guards a large slot and keeps its pages for another, if that is worth it.
///
/// # Safety
/// Its block is the caller's.
unsafe fn close_as_spare(slot: &Range<usize>, pages: &Range<usize>) -> bool {
    let spares = &mut SLOTS.lock().spares;
    if !spares.wants(slot, pages) {
        return false;
    }
    // SAFETY: by the caller's contract. `unmap_beyond` and `allow` have it forgotten.
    unsafe {
        let is_kept = spares::is_as_mapped(slot) & protect(slot.clone(), libc::PROT_NONE);
        if is_kept {
            spares.keep(slot.clone(), pages.end);
        }
        is_kept
    }
}

fn shaded_when_freed(block: &Block) -> Range<usize> {
    block.address..zones::end(block).min(block.address + MOST_SHADED)
}

/// Gives back what address space it can, for that has run out.
#[cold]
pub fn unmap_retired() {
    SLOTS.lock().unmap_beyond(0);
}

impl Slots {
    fn take_small(&mut self, len: usize) -> Option<usize> {
        let class = &mut self.small[len.ilog2() as usize];
        if class.retired.len() * len > small_held()
            && let Some(old) = class.retired.pop_front().and_then(ledger::find)
        {
            let slot = range(&old);
            let was_opened = old.was_reported(Access::Read) || old.was_reported(Access::Write);
            forget(&old);
            return (!was_opened || reset(&slot)).then_some(slot.start);
        }
        if class.unused.is_empty() {
            let start = map_guarded(CHUNK)?;
            let chunk = start..start + CHUNK;
            if !NO_MARKERS.load(Relaxed) {
                // This fails under `RLIMIT_DATA` if another thread has just used the quota.
                reset(&chunk).then_some(())?;
                // An emulator may accept the advice and ignore it.
                if maps::is_readable(start) {
                    NO_MARKERS.store(true, Relaxed);
                    reset(&chunk);
                }
            }
            class.unused = chunk;
        }
        class.unused.start += len;
        Some(class.unused.start - len)
    }

    /// If it fails, its slots are never used.
    fn open_batch(&mut self) -> Option<()> {
        advice::may_advise_each().then_some(())?;
        self.ready.try_reserve(BATCH).ok()?;
        let mut starts = [0; BATCH];
        for start in starts.iter_mut().rev() {
            *start = self.take_small(shortest())?;
        }
        let pages = starts.map(|start| start + page_size());
        // SAFETY: the slots hold no block.
        unsafe {
            (!NO_MARKERS.load(Relaxed) && advice::advise_each(pages, MADV_GUARD_REMOVE))
                .then_some(())?;
            advice::advise_each(pages, libc::MADV_POPULATE_WRITE);
        }
        self.ready.extend(starts);
        Some(())
    }

    fn unmap_beyond(&mut self, budget: usize) {
        while self.large_bytes > budget
            && let Some(old) = self.large.pop_front().and_then(ledger::find)
        {
            let slot = range(&old);
            forget(&old);
            self.large_bytes -= slot.len();
            self.spares.forget(&slot);
            // SAFETY: the slot is a mapping of its own, and nothing refers to it any more.
            unsafe { sys::unmap(slot.start, slot.len()) };
        }
    }
}

fn forget(block: &Block) {
    exact::end(block.address);
    ledger::mark_gone(block);
    ledger::count_freed(ledger::own_amount(block));
    shade::clear(shaded_when_freed(block));
    shade::clear_both(zones::both(block));
}

/// Whether an address in the block's slot is under a guard. A program may protect its own blocks.
pub fn is_guard(block: &Block, address: usize) -> bool {
    let first = round_down(zones::front(block).start, page_size());
    !block.is_live() || !(first..zones::tail(block).end).contains(&address)
}

/// Lets an access that has been reported go ahead, unless it is about to leave the slot. After a
/// read, a write still faults.
pub fn allow(block: &Block, address: usize, access: Access) -> bool {
    let (slot, start) = (range(block), round_down(address, page_size()));
    let page = start..start + page_size();
    if is_large(&slot) {
        SLOTS.lock().spares.forget(&slot);
    }
    if let Some(bytes) = remains::take(block) {
        let pages = round_down(block.address, page_size())
            ..round_up(block.address + bytes.len(), page_size());
        if open(&slot, pages.clone()) {
            // SAFETY: they are the block's. One by one, because `memcpy` would object.
            (block.address..)
                .zip(bytes)
                .for_each(|(at, byte)| unsafe { (at as *mut u8).write_volatile(byte) });
            protect(pages, libc::PROT_READ);
        }
    }
    page.end < slot.end
        && open(&slot, page.clone())
        && match access {
            Access::Read => protect(page, libc::PROT_READ),
            Access::Write => sys::unprotect(start, page_size()),
        }
}

/// The same for all that a call is about to touch, where the kernel would only fail with `EFAULT`.
pub fn lend(block: &Block, start: usize, len: usize, access: Access) {
    if let Home::Slot { .. } = block.home {
        let end = start.saturating_add(len).min(range(block).end);
        let pages = (round_down(start, page_size())..end).step_by(page_size());
        pages
            .filter(|&page| is_guard(block, page))
            .for_each(|page| _ = allow(block, page, access));
        exact::watch_freed(block, start);
    }
}

fn open(slot: &Range<usize>, pages: Range<usize>) -> bool {
    let may_be_protected = is_large(slot) || NO_MARKERS.load(Relaxed);
    let is_unmarked = !is_large(slot) && advise(pages.clone(), MADV_GUARD_REMOVE);
    match may_be_protected {
        true => sys::unprotect(pages.start, pages.len()),
        false => is_unmarked,
    }
}

/// Guards pages and discards their contents.
///
/// # Safety
/// They are the caller's.
unsafe fn close(pages: Range<usize>, may_mark: bool) -> bool {
    if may_mark && !NO_MARKERS.load(Relaxed) {
        if advise(pages.clone(), MADV_GUARD_INSTALL) {
            return true;
        }
        NO_MARKERS.store(true, Relaxed);
    }
    // SAFETY: by the caller's contract. Locked pages cannot be discarded, so they are cleared.
    unsafe {
        if !sys::purge(pages.start, pages.len()) && sys::unprotect(pages.start, pages.len()) {
            (pages.start as *mut u8).write_bytes(0, pages.len());
        }
    }
    protect(pages, libc::PROT_NONE)
}

fn advise(pages: Range<usize>, advice: i32) -> bool {
    // SAFETY: the pages are in a slot, and hold nothing that is wanted if they are being guarded.
    unsafe { sys::advise(pages.start, pages.len(), advice) }.is_ok()
}

pub fn protect(pages: Range<usize>, access: i32) -> bool {
    let arguments = [pages.start, pages.len(), access as usize, 0, 0, 0];
    // SAFETY: the pages are in a slot, where a fault is dealt with.
    unsafe { sys::syscall(libc::SYS_mprotect, arguments) }.is_ok()
}
