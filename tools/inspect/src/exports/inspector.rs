//! Choosing the tool, and passing each call to it.

use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kerf::Kerf;
use kerf::tool::{Allocator, Host, Site};

use crate::process::Tool;
use crate::sys::{self, Environment};
use crate::{check, collect, fit, profile};

/// Whether the tool is the profiler, with no placement policy beneath it.
static PROFILES_KERF: AtomicBool = AtomicBool::new(false);

/// Whether the tool is the checker, and has started.
#[inline(always)]
pub fn is_checking() -> bool {
    Tool::chosen() == Tool::Check && super::STARTED.load(Relaxed)
}

/// The tool, which is chosen now if this is the process's first call.
#[inline(always)]
pub fn tool() -> Tool {
    match Tool::chosen() {
        Tool::Unchosen => choose(Environment::current(true)),
        tool => tool,
    }
}

#[cold]
fn choose(environment: Environment) -> Tool {
    let tool = match environment.get(b"KERF_TOOL").unwrap_or_default() {
        b"" => Tool::None,
        b"profile" => {
            profile::prepare(super::start_if_overtaken);
            Tool::Profile
        }
        b"fit" => Tool::Fit,
        b"check" => {
            check::configure(environment);
            Tool::Check
        }
        b"collect" => {
            collect::configure(environment);
            Tool::Collect
        }
        other => sys::fatal(format_args!(
            "KERF_TOOL={} names no tool",
            other.escape_ascii()
        )),
    };
    if matches!(tool, Tool::None | Tool::Profile | Tool::Fit) {
        fit::prepare(environment);
    }
    tool.choose();
    PROFILES_KERF.store(tool == Tool::Profile && !fit::is_on(), Relaxed);
    tool
}

/// Passes each call to the chosen tool.
pub struct Inspector;

/// Only the profiler is inline, and the others need no frame here: it must cost next to nothing.
/// The checker is one jump away.
macro_rules! dispatch {
    ($($call:tt)*) => {
        if PROFILES_KERF.load(Relaxed) {
            profile::Profiler::<Kerf>::$($call)*
        } else if is_checking() {
            check::Checker::$($call)*
        } else {
            out_of_line(move || match tool() {
                Tool::Check => {
                    super::start_if_overtaken();
                    check::Checker::$($call)*
                }
                Tool::Collect => collect::Collector::$($call)*,
                Tool::Fit if fit::is_on() => fit::Meter::$($call)*,
                Tool::Profile if fit::is_on() => profile::Profiler::<fit::Placed>::$($call)*,
                Tool::None if fit::is_on() => fit::Placed::$($call)*,
                Tool::Profile => profile::Profiler::<Kerf>::$($call)*,
                Tool::Fit | Tool::None | Tool::Unchosen => Kerf::$($call)*,
            })
        }
    };
}

#[inline(never)]
pub fn out_of_line<T>(call: impl FnOnce() -> T) -> T {
    call()
}

// SAFETY: only the checker has blocks elsewhere, and it reports a fault.
unsafe impl Host for Inspector {
    type Objects = check::pools::Watched<Self>;

    fn objects() -> Option<Self::Objects> {
        (tool() == Tool::Check).then(Self::Objects::new)
    }

    fn has_blocks_elsewhere() -> bool {
        Tool::chosen() == Tool::Check
    }
}

impl Allocator for Inspector {
    #[inline(always)]
    fn allocate(size: usize) -> Option<NonNull<u8>> {
        dispatch!(allocate(size))
    }

    #[inline(always)]
    fn allocate_for(size: usize, site: Site) -> Option<NonNull<u8>> {
        dispatch!(allocate_for(size, site))
    }

    /// The profiler goes all the way: a second attempt, deeper in the stack, would skew its samples.
    /// That takes a frame, so the site is not known.
    #[inline(always)]
    fn allocate_at_once(size: usize, align: usize, _: Site) -> Option<NonNull<u8>> {
        let is_profiled = PROFILES_KERF.load(Relaxed) && align <= kerf::tool::ALIGN;
        is_profiled.then(|| profile::Profiler::<Kerf>::allocate(size))?
    }

    #[inline(always)]
    fn allocate_zeroed(size: usize) -> Option<NonNull<u8>> {
        dispatch!(allocate_zeroed(size))
    }

    #[inline(always)]
    fn allocate_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
        dispatch!(allocate_aligned(size, align))
    }

    #[inline(always)]
    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Option<NonNull<u8>> {
        // SAFETY: the tool never changes, so it made the block.
        unsafe { dispatch!(reallocate(block, size)) }
    }

    #[inline(always)]
    unsafe fn free(block: *mut u8) {
        // SAFETY: the tool never changes, so it made the block.
        unsafe { dispatch!(free(block)) }
    }

    #[inline(always)]
    unsafe fn free_sized(block: *mut u8, size: usize) {
        // SAFETY: the tool never changes, so it made the block.
        unsafe { dispatch!(free_sized(block, size)) }
    }

    #[inline(always)]
    unsafe fn usable_size(block: NonNull<u8>) -> usize {
        // SAFETY: the tool never changes, so it made the block.
        unsafe { dispatch!(usable_size(block)) }
    }

    unsafe fn relocate(block: NonNull<u8>) -> NonNull<u8> {
        // SAFETY: the tool never changes, so it made the block.
        unsafe { dispatch!(relocate(block)) }
    }
}
