//! The heap profiler: what each call stack allocates, and where resident memory goes.
//!
//! An allocation that is not sampled costs a subtraction, and its `free` a bit test. The rest are
//! counted in the [`Tally`], which writes straight into a file that the command reads.

mod alone;
mod bare_thread;
mod clock;
mod live;
mod logbook;
mod pace;
mod peak;
mod resident;
mod sampler;
mod survey;
mod tally;
mod watcher;

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::marker::PhantomData;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kerf::tool::{Allocator, Site};
use kerf_records::profile::{DEPTH_VARIABLE, FOLDER_VARIABLE, INTERVAL_VARIABLE, PYTHON_ON_MALLOC};
use live::Sample;
use logbook::Origin;
use sampler::Lane;
use tally::Tally;
pub use watcher::finish;

use crate::sys::{self, Environment, Freeze, Line, Mutex, errno};
use crate::{process, stack};

static TALLY: Mutex<Option<Tally>> = Mutex::new(None);
static SETUP: OnceLock<Setup> = OnceLock::new();

struct Setup {
    /// A copy, because servers write their titles over the environment.
    folder: PathBuf,
    origin: Origin,
    /// The kernel clears this in a child, so one made by a raw `clone`, which runs no fork handler,
    /// keeps out of its parent's logbook.
    owns_logbook: &'static AtomicBool,
}

thread_local!(static UNRECORDED: Cell<bool> = const { Cell::new(false) });

/// Starts the library, if another's constructor has been run ahead of its own.
static START_LATE: OnceLock<fn()> = OnceLock::new();

/// Must precede the first allocation.
pub fn prepare(start_late: fn()) {
    sampler::locate();
    _ = START_LATE.set(start_late);
}

pub fn start(environment: Environment) {
    let Some(folder) = environment.get(FOLDER_VARIABLE.as_bytes()) else {
        return Line::print(format_args!(
            "kerf: no profile: {FOLDER_VARIABLE} is not set"
        ));
    };
    let number = |name: &str| {
        str::from_utf8(environment.get(name.as_bytes())?)
            .ok()?
            .parse()
            .ok()
    };
    sampler::start(number(INTERVAL_VARIABLE));
    if let Some(depth) = number(DEPTH_VARIABLE) {
        stack::set_depth(depth);
    }
    stack::follow_generated_code();
    if let Some(page) = sys::map(sys::page_size()) {
        // SAFETY: the page is new, is never unmapped, and its zeros are `false`.
        let owns_logbook = unsafe {
            _ = sys::advise(page, sys::page_size(), libc::MADV_WIPEONFORK);
            sys::at(page).as_ref()
        };
        let folder = OsStr::from_bytes(folder).into();
        let python = environment.get(b"PYTHONMALLOC").unwrap_or_default();
        let origin = Origin {
            pid: std::process::id(),
            loaded: clock::since_1970().as_millis() as u64,
            flags: PYTHON_ON_MALLOC * u64::from(python.starts_with(b"malloc")),
        };
        _ = SETUP.set(Setup {
            folder,
            origin,
            owns_logbook,
        });
        open_logbook();
    }
}

/// Starts this process's own profile, at load and again in the child of a `fork`.
pub fn open_logbook() {
    let Some(setup) = SETUP.get() else { return };
    watcher::forget();
    let parent = TALLY.lock().take();
    match errno::preserve(|| Tally::new(&setup.folder, setup.origin, parent)) {
        Ok(tally) => {
            *TALLY.lock() = Some(tally);
            setup.owns_logbook.store(true, Relaxed);
            watcher::start();
        }
        // The folder has been removed, so nobody is left to read a logbook.
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => Line::print(format_args!(
            "kerf: process {} is not profiled: {}: {}",
            std::process::id(),
            setup.folder.display(),
            error.kind()
        )),
    }
}

pub fn lock() -> &'static dyn Freeze {
    &TALLY
}

/// Runs `work` with this thread's allocations left out of the profile.
fn unrecorded<T>(work: impl FnOnce() -> T) -> T {
    process::uninterrupted(|| {
        let before = UNRECORDED.replace(true);
        let result = errno::preserve(work);
        UNRECORDED.set(before);
        result
    })
}

/// False also for a signal handler that has interrupted the profiler.
fn is_recording() -> bool {
    !UNRECORDED.get()
        && SETUP
            .get()
            .is_some_and(|setup| setup.owns_logbook.load(Relaxed))
}

fn with_tally<T>(work: impl FnOnce(&mut Tally) -> T) -> Option<T> {
    // The watcher may have the tally, and be waiting for the heap.
    let lock = || match process::has_interrupted_heap() {
        true => TALLY.try_lock(),
        false => Some(TALLY.lock()),
    };
    is_recording().then(|| unrecorded(|| lock()?.as_mut().map(work)))?
}

/// Makes an allocation of `size` bytes, and records it if the sampler says so.
#[inline(always)]
fn counted(size: usize, allocate: impl FnOnce() -> Option<NonNull<u8>>) -> Option<NonNull<u8>> {
    #[cold]
    #[inline(never)]
    fn sampled(
        size: usize,
        depth: usize,
        allocate: impl FnOnce() -> Option<NonNull<u8>>,
    ) -> Option<NonNull<u8>> {
        let lane = Lane::of(size, depth);
        process::uninterrupted(|| allocate().inspect(|block| record(*block, size, lane)))
    }
    let depth = sampler::depth();
    if sampler::skips(size, depth) {
        allocate()
    } else {
        sampled(size, depth, allocate)
    }
}

#[inline(never)]
fn record(block: NonNull<u8>, size: usize, lane: Lane) {
    // Until the profiler has started, nothing is skipped.
    if SETUP.get().is_none() {
        START_LATE.get().inspect(|start| start());
    }
    if is_recording()
        && let Some(weight) = sampler::weigh(size, lane)
    {
        let stack = stack::capture();
        with_tally(|tally| tally.allocated(block, Sample::new(size, weight, lane), stack));
    }
}

/// Counts a block as no longer live, if it was recorded.
#[inline(never)]
fn forget(block: NonNull<u8>) -> Option<Sample> {
    with_tally(|tally| tally.freeing(block.addr().get()))?
}

/// Profiles the calls that it passes to `A`.
pub struct Profiler<A>(PhantomData<A>);

impl<A: Allocator> Allocator for Profiler<A> {
    #[inline(always)]
    fn allocate(size: usize) -> Option<NonNull<u8>> {
        counted(size, move || A::allocate(size))
    }

    #[inline(always)]
    fn allocate_for(size: usize, site: Site) -> Option<NonNull<u8>> {
        counted(size, move || A::allocate_for(size, site))
    }

    #[inline(always)]
    fn allocate_zeroed(size: usize) -> Option<NonNull<u8>> {
        counted(size, move || A::allocate_zeroed(size))
    }

    #[inline(always)]
    fn allocate_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
        counted(size, move || A::allocate_aligned(size, align))
    }

    /// Counts as a `free` and a new allocation, as it does in Valgrind.
    #[inline(always)]
    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Option<NonNull<u8>> {
        #[cold]
        #[inline(never)]
        unsafe fn reallocate_sample<A: Allocator>(
            block: NonNull<u8>,
            size: usize,
        ) -> Option<NonNull<u8>> {
            let old = forget(block);
            // SAFETY: the caller's contract is passed on.
            let moved = counted(size, move || unsafe { A::reallocate(block, size) });
            if let (None, Some(old)) = (moved, old) {
                with_tally(|tally| tally.kept(block, old));
            }
            moved
        }
        // SAFETY: the caller's contract is passed on.
        unsafe {
            if live::may_be_sampled(block.addr().get()) {
                return reallocate_sample::<A>(block, size);
            }
            counted(size, move || A::reallocate(block, size))
        }
    }

    #[inline(always)]
    unsafe fn free(block: *mut u8) {
        #[cold]
        #[inline(never)]
        unsafe extern "C" fn free_sample<A: Allocator>(block: *mut u8) {
            NonNull::new(block).and_then(forget);
            // SAFETY: the caller's contract is passed on.
            process::uninterrupted(|| unsafe { A::free(block) })
        }
        // SAFETY: the caller's contract is passed on.
        unsafe {
            if live::may_be_sampled(block.addr()) {
                free_sample::<A>(block)
            } else {
                A::free(block)
            }
        }
    }

    /// The block stays its site's.
    unsafe fn relocate(block: NonNull<u8>) -> NonNull<u8> {
        let sample = forget(block);
        // SAFETY: the caller's contract is passed on.
        let moved = unsafe { A::relocate(block) };
        sample.map(|sample| with_tally(|tally| tally.kept(moved, sample)));
        moved
    }

    #[inline(always)]
    unsafe fn usable_size(block: NonNull<u8>) -> usize {
        // SAFETY: the caller's contract is passed on.
        unsafe { A::usable_size(block) }
    }
}
