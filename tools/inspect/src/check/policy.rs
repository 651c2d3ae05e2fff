//! Which allocations get guard pages, how much of a stack is kept, and which allocation fails.
//!
//! A guarded block costs some microseconds and at least a page. So guards go where a bug is most
//! likely to be new: to a process's first allocations, to each call site's first, and to the first
//! by each path to it while there is credit. After that they go to a sample.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use kerf_records::Frame;
use kerf_records::check::{Event, Guard, Origin};
use rustc_hash::FxBuildHasher;

use super::{full_stack, report, settings, slots};
use crate::memory::shadow::Shadow;
use crate::stack::{self, StackId};
use crate::sys::{Freeze, Mutex, errno};

const FIRST_OF_PROCESS: usize = 1024;
const FIRST_OF_SITE: u8 = 16;
const FIRST_OF_STACK: u8 = 16;
/// How many guards there are for stacks at first. Every sample brings one more.
const FIRST_CREDIT: usize = 1024;
/// A thread's allocations from one sample to the next. It is prime, to avoid a program's rhythms.
const SAMPLE_GAP: u32 = 4093;
/// Samples are not taken while this many small blocks are guarded.
const MOST_LIVE: usize = 8192;
/// From this size a guard costs less than poison would.
const ALWAYS_FROM: usize = 256 << 10;

struct Sites {
    guarded: HashMap<Frame, u8, FxBuildHasher>,
    credit: usize,
}

static SITES: Mutex<Sites> = Mutex::new(Sites {
    guarded: HashMap::with_hasher(FxBuildHasher),
    credit: FIRST_CREDIT,
});
/// Each stack's allocations, up to `FIRST_OF_STACK`. A lost count only costs another guard.
static SEEN: Shadow<AtomicU8, 0> = Shadow::new();
static WANTED: AtomicU64 = AtomicU64::new(0);
static EARLY: AtomicUsize = AtomicUsize::new(0);

thread_local!(static UNTIL_SAMPLE: Cell<u32> = const { Cell::new(SAMPLE_GAP) });

pub fn lock() -> &'static dyn Freeze {
    &SITES
}

#[inline(always)]
pub fn wants_guard(size: usize, stack: StackId) -> bool {
    match settings().guard {
        Guard::Sample => {}
        Guard::All if is_within_budget() => return true,
        Guard::All => {}
        Guard::None => return false,
    }
    let left =
        UNTIL_SAMPLE.with(|left| left.replace(left.get().checked_sub(1).unwrap_or(SAMPLE_GAP)));
    let Some(seen) = SEEN.get_or_map(stack.index() as usize) else {
        return false;
    };
    let is_routine =
        seen.load(Relaxed) >= FIRST_OF_STACK && EARLY.load(Relaxed) >= FIRST_OF_PROCESS;
    size >= ALWAYS_FROM || (left == 0 || !is_routine) && consider(stack, seen, left == 0)
}

/// Guarding every block of a long run would be slower than Valgrind, and take a page for each.
#[inline(never)]
fn is_within_budget() -> bool {
    WANTED.fetch_add(1, Relaxed) < settings().guard_budget
}

/// How many blocks `--guard all` has left to the sample.
pub fn beyond_budget() -> u64 {
    WANTED.load(Relaxed).saturating_sub(settings().guard_budget)
}

/// Where an unguarded block is being freed. Telling stacks apart is a quarter of a shell's time
/// under the checker, so a thread that frees very often keeps only the start of each.
#[inline(always)]
pub fn stack_of_free() -> StackId {
    const WHOLE: u32 = 1 << 18;
    const BRIEF_DEPTH: u16 = 4;
    thread_local!(static FREES: Cell<u32> = const { Cell::new(0) });
    if FREES.get() == WHOLE {
        return stack::capture_at_most(BRIEF_DEPTH);
    }
    FREES.set(FREES.get() + u32::from(settings().may_shorten_frees));
    stack::capture()
}

#[cold]
#[inline(never)]
fn consider(stack: StackId, seen: &AtomicU8, is_sample: bool) -> bool {
    let site = stack.frames().first().copied();
    seen.store(FIRST_OF_STACK.min(seen.load(Relaxed) + 1), Relaxed);
    let Sites { guarded, credit } = &mut *SITES.lock();
    if is_sample {
        *credit += 1;
        return slots::live_small() < MOST_LIVE;
    }
    let count = site.map(|site| guarded.entry(site).or_default());
    let is_new_site = count.is_some_and(|count| {
        *count = count.saturating_add(1);
        *count <= FIRST_OF_SITE
    });
    if EARLY.fetch_add(1, Relaxed) < FIRST_OF_PROCESS || is_new_site {
        return true;
    }
    let is_affordable = *credit > 0;
    *credit -= usize::from(is_affordable);
    if !is_affordable {
        seen.store(FIRST_OF_STACK, Relaxed);
    }
    is_affordable
}

/// Fails, with `errno` set, for the allocation that `--fail-alloc` names.
#[inline(always)]
pub fn permit(size: usize, origin: Origin) -> Option<()> {
    match settings().fail_alloc {
        Some(number) if is_refused(number, size, origin) => errno::fail(libc::ENOMEM),
        _ => Some(()),
    }
}

#[cold]
#[inline(never)]
fn is_refused(number: u64, size: usize, origin: Origin) -> bool {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    // A failed `new` is handed to the C++ library, which tries `malloc` once more before it throws.
    thread_local!(static RETRYING: Cell<bool> = const { Cell::new(false) });
    if RETRYING.take() {
        return true;
    }
    let is_refused = COUNT.fetch_add(1, Relaxed) + 1 == number;
    if is_refused {
        RETRYING.set(origin.is_new());
        report::send(|draft| Event::Refused {
            size,
            stack: draft.stack(full_stack()),
        });
    }
    is_refused
}
