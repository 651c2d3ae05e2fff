//! The bounds of stack and global variables, for the checked calls.
//!
//! The command reads them from DWARF and the symbol table. A process asks it once for each variable
//! and call site, and keeps the answers. Where a frame has no debug information, a write is still
//! stopped short of the saved registers.
//!
//! Finding a stack address's frame takes an unwind. So `RECENT` remembers, without a lock, how many
//! bytes follow each recent address. A stale entry there can only hide a finding.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use kerf_records::check::{Act, Event, Extent, FrameOffsets, Storage, Variable};
use rustc_hash::FxBuildHasher;

use super::ledger::Access;
use super::{full_stack, report, scope};
use crate::process;
use crate::records::Draft;
use crate::stack::{self, ActiveFrame, StackId};
use crate::sys::{self, Freeze, Mutex, cpu, elf};

/// How far above the stack pointer a variable is looked for. It keeps most of the heap out.
const MAX_STACK_DISTANCE: usize = 8 << 20;
/// An entry of `RECENT` has the room in these bits, and its key's hash in the others.
const ROOM_MASK: u64 = (1 << 24) - 1;

/// A frame's call site and its alignment, or zeros for globals.
type Layout = (u64, usize, usize);

/// One answer of the command's. Positions are addresses, or offsets from a frame's CFA.
#[derive(Clone, Copy)]
struct Interval {
    end: isize,
    /// With the position of its start.
    variable: Option<(isize, &'static Variable)>,
}

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
/// The segments of the objects under test that were loaded at the start, in order.
static SEGMENTS: OnceLock<Vec<Range<usize>>> = OnceLock::new();
/// By the position at which each starts.
static INTERVALS: Mutex<BTreeMap<(Layout, isize), Interval>> = Mutex::new(BTreeMap::new());
static RECENT: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

pub fn lock() -> &'static dyn Freeze {
    &INTERVALS
}

pub fn start(objects: &[elf::Object]) {
    let segments = objects
        .iter()
        .flat_map(|object| object.segments_of(libc::PT_LOAD));
    let mut segments: Vec<_> = segments.map(|(_, range)| range).collect();
    segments.sort_unstable_by_key(|range| range.start);
    _ = SEGMENTS.set(segments);
    IS_ENABLED.store(true, Relaxed);
}

/// False in a process that has started with none but the system's code.
#[inline(always)]
pub fn is_enabled() -> bool {
    IS_ENABLED.load(Relaxed)
}

/// Whether `address` may be in a frame of the calling thread at or above `sp`. glibc keeps a thread's
/// record above its stack, and the first thread's stack is above everything else.
#[inline(always)]
pub fn is_above_stack_pointer(address: usize, sp: usize) -> bool {
    address.wrapping_sub(sp)
        < sys::thread_pointer()
            .wrapping_sub(sp)
            .min(MAX_STACK_DISTANCE)
}

#[inline(always)]
fn is_on_stack(address: usize) -> bool {
    is_above_stack_pointer(address, sys::stack_pointer())
}

#[inline(always)]
fn is_global(address: usize) -> bool {
    let segments = SEGMENTS.get().map_or(&[][..], Vec::as_slice);
    let index = segments.partition_point(|range| range.end <= address);
    segments
        .get(index)
        .is_some_and(|range| range.start <= address)
}

#[inline(always)]
pub fn may_contain(address: usize) -> bool {
    is_on_stack(address) || is_global(address)
}

/// The variable that contains an address.
#[derive(Clone, Copy)]
pub struct Bounds {
    address: usize,
    /// Bytes from `address` to the end.
    room: usize,
    /// `None` if only the frame is known.
    variable: Option<&'static Variable>,
}

impl Bounds {
    /// Collectors and coroutine libraries read whole stacks on purpose.
    pub fn is_overrun(&self, access: Access, len: usize) -> bool {
        len > self.room && (self.variable.is_some() || access == Access::Write)
    }

    #[cold]
    #[inline(never)]
    pub fn report(&self, function: &str, access: Access, len: usize, stack: StackId) {
        process::uninterrupted(|| {
            let size = self
                .variable
                .map_or(self.room as u64, |variable| variable.size);
            let variable = Variable {
                storage: self
                    .variable
                    .map_or(Storage::Frame, |variable| variable.storage),
                name: self
                    .variable
                    .map(|variable| variable.name.clone())
                    .unwrap_or_default(),
                size,
                offset: size,
            };
            let act = Act::Call(function.to_owned(), len);
            report::variable_overrun(&variable, self.address + self.room, access, act, stack);
        });
    }
}

#[inline(always)]
pub fn check_access(function: &str, access: Access, start: usize, len: usize) {
    if may_overrun(start, len)
        && let Some(bounds) = find_bounds(start).filter(|bounds| bounds.is_overrun(access, len))
    {
        bounds.report(function, access, len, process::uninterrupted(full_stack));
    }
}

/// A quick test that passes most ranges that are within their variable.
#[inline(always)]
pub fn may_overrun(start: usize, len: usize) -> bool {
    is_enabled() && may_contain(start) && len > get_recent_room(start)
}

#[inline(never)]
fn get_recent_room(address: usize) -> usize {
    let key = match is_on_stack(address) {
        true => (
            process::uninterrupted(stack::capture),
            address - sys::stack_pointer(),
        ),
        false => (StackId::default(), address),
    };
    let hash = FxBuildHasher.hash_one(key);
    let slot = &RECENT[hash as usize % RECENT.len()];
    let mut entry = slot.load(Relaxed);
    if (entry ^ hash) & !ROOM_MASK != 0 {
        let room =
            find_bounds(address).map_or(ROOM_MASK, |bounds| ROOM_MASK.min(bounds.room as u64));
        entry = hash & !ROOM_MASK | room;
        slot.store(entry, Relaxed);
    }
    (entry & ROOM_MASK) as usize
}

#[inline(never)]
pub fn find_bounds(address: usize) -> Option<Bounds> {
    if !is_enabled() || process::is_inside_allocator() {
        return None;
    }
    process::uninterrupted(|| {
        if is_global(address) {
            let request = || Some((stack::intern_address(address)?, None));
            return find_variable(address, Layout::default(), address as isize, request);
        }
        let frame = is_on_stack(address).then(|| stack::find_owner(address))??;
        find_in_frame(address, &frame)
    })
}

fn find_in_frame(address: usize, frame: &ActiveFrame) -> Option<Bounds> {
    let Range {
        start: sp,
        end: cfa,
    } = frame.range;
    let offset_from = |base: usize| address.wrapping_sub(base) as i64;
    // A function that realigns its stack has its variables at varying distances from the CFA.
    let frame_pointer = if frame.range.contains(&frame.frame_pointer) {
        frame.frame_pointer
    } else {
        cfa
    };
    let layout = (
        frame.call_site?.0,
        (cfa - sp) % sys::page_size(),
        cfa - frame_pointer,
    );
    let request = || {
        let offsets = FrameOffsets {
            from_cfa: offset_from(cfa),
            from_stack_pointer: offset_from(sp),
            from_frame_pointer: offset_from(frame.frame_pointer),
        };
        Some((stack::intern_address(frame.pc)?, Some(offsets)))
    };
    if !scope::is_program_code(frame.pc) {
        return None;
    }
    find_variable(address, layout, offset_from(cfa) as isize, request).or_else(|| {
        let end = frame
            .saved_slots
            .into_iter()
            .filter(|&slot| slot > address)
            .min()?;
        Some(Bounds {
            address,
            room: end - address,
            variable: None,
        })
    })
}

/// `make_request` gives the fields of the [`Event::FindVariable`] that is sent if there is no answer yet.
fn find_variable(
    address: usize,
    layout: Layout,
    position: isize,
    make_request: impl Fn() -> Option<(StackId, Option<FrameOffsets>)>,
) -> Option<Bounds> {
    let keys = (layout, isize::MIN)..=(layout, position);
    let known = INTERVALS
        .lock()
        .range(keys)
        .next_back()
        .map(|(_, &interval)| interval);
    let mut interval = known.filter(|interval| position < interval.end);
    if interval.is_none() {
        cpu::on_spare_stack(|| {
            let (start, answer) = request_interval(position, make_request());
            INTERVALS.lock().insert((layout, start), answer);
            interval = Some(answer);
        });
    }
    let (start, variable) = interval?.variable?;
    let room = variable.size as usize - (position - start) as usize;
    Some(Bounds {
        address,
        room,
        variable: Some(variable),
    })
}

/// Returns the interval with its start. Without an answer, nothing is known about any position.
fn request_interval(
    position: isize,
    request: Option<(StackId, Option<FrameOffsets>)>,
) -> (isize, Interval) {
    let extent = request.and_then(|(stack, offsets)| {
        let mut draft = Draft::new();
        let stack = draft.stack(stack);
        draft.ask::<Extent>(&Event::FindVariable { stack, offsets })
    });
    let Extent { range, variable } = extent.unwrap_or(Extent {
        range: 0..1 << 30,
        variable: None,
    });
    let variable = variable.map(|variable| {
        (
            position - variable.offset as isize,
            &*Box::leak(Box::new(variable)),
        )
    });
    let [start, end] =
        [range.start, range.end].map(|offset| position.saturating_add(offset as isize));
    (start, Interval { end, variable })
}
