//! What every tool needs to know of the process, and of what its threads are in the middle of.

mod inside;
pub mod signal_stack;
pub mod signals;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::time::{Duration, Instant};

pub use inside::{has_interrupted_heap, is_inside_allocator, on_leaving, uninterrupted};

use crate::sys;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Tool {
    Unchosen,
    None,
    Profile,
    Fit,
    Check,
    Collect,
}

static TOOL: AtomicU8 = AtomicU8::new(Tool::Unchosen as u8);

impl Tool {
    #[inline(always)]
    pub fn chosen() -> Self {
        // SAFETY: only a `Tool` is ever stored.
        unsafe { std::mem::transmute(TOOL.load(Relaxed)) }
    }

    /// This is done once, before the first allocation.
    pub fn choose(self) {
        TOOL.store(self as u8, Relaxed);
    }
}

/// The process that this memory belongs to.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// At load, and in the child of a `fork`.
pub fn claim_memory() {
    OWNER.store(std::process::id(), Relaxed);
    FINISHER.store(0, Relaxed);
}

/// False in a child of `vfork` or of a raw `clone`, which runs in memory that is not its own.
pub fn owns_memory() -> bool {
    OWNER.load(Relaxed) == std::process::id()
}

/// The thread that is having the tool's last word, then `FINISHED`.
static FINISHER: AtomicU32 = AtomicU32::new(0);
const FINISHED: u32 = u32::MAX;

/// True for the one thread that is to have the tool's last word. Any other that is about to end
/// the process waits here until that has been said.
pub fn take_last_turn() -> bool {
    const PATIENCE: Duration = Duration::from_secs(60);
    let (own, began) = (sys::thread_id(), Instant::now());
    while owns_memory() && began.elapsed() < PATIENCE {
        match FINISHER.compare_exchange(0, own, Relaxed, Relaxed) {
            Ok(_) => return true,
            Err(other) if other == own || other == FINISHED || is_inside_allocator() => break,
            Err(other) => _ = sys::futex(&FINISHER, libc::FUTEX_WAIT, other, Some(PATIENCE)),
        }
    }
    false
}

pub fn end_last_turn() {
    FINISHER.store(FINISHED, Relaxed);
    sys::futex(&FINISHER, libc::FUTEX_WAKE, i32::MAX as u32, None);
}
