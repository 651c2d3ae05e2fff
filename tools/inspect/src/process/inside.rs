//! Marking the stretches in which a thread may have a block half made or a lock held.
//!
//! A signal handler that finds its thread in one leaves its work for the end of the stretch.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, compiler_fence};

use crate::sys;

/// Only its thread and that thread's signal handlers touch it.
struct Local {
    is_inside: AtomicBool,
    is_owing: AtomicBool,
    owed: Cell<Option<fn()>>,
    /// The signals that are blocked only until the stretch ends.
    postponed: AtomicU64,
    /// The frame of a handler that has interrupted this library outside any stretch, or zero.
    interrupter: Cell<usize>,
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            is_inside: AtomicBool::new(false),
            is_owing: AtomicBool::new(false),
            owed: Cell::new(None),
postponed: AtomicU64::new(0),
interrupter: Cell::new(0),
        }
    };
}

/// Runs `work`, which must not wait for the program, without being stopped in the middle.
#[inline(always)]
pub fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: it needs no destructor, so it lasts as long as the thread.
    let local = unsafe { &*LOCAL.with(ptr::from_ref) };
    let nested = local.is_inside.load(Relaxed);
    local.is_inside.store(true, Relaxed);
    compiler_fence(SeqCst);
    let result = work();
    compiler_fence(SeqCst);
    local.is_inside.store(nested, Relaxed);
    compiler_fence(SeqCst);
    if local.is_owing.load(Relaxed) && !nested {
        pay(local);
    }
    result
}

/// True in a signal handler that interrupted such a stretch.
pub fn is_inside_allocator() -> bool {
    LOCAL.with(|local| local.is_inside.load(Relaxed))
}

/// Has the thread call `work` when it leaves the stretch that this handler has interrupted.
pub fn on_leaving(work: fn()) {
    LOCAL.with(|local| {
        local.owed.set(Some(work));
        local.is_owing.store(true, Relaxed);
    });
}

pub fn unblock_on_leaving(signal: i32) {
    LOCAL.with(|local| {
        local.postponed.fetch_or(sys::signal_bit(signal), Relaxed);
        local.is_owing.store(true, Relaxed);
    });
}

/// Runs the program's handler for a signal that came at `pc`.
#[inline(always)]
pub fn handling(pc: usize, handler: impl FnOnce()) {
    if !sys::own_code().contains(&pc) {
        return handler();
    }
    let outer = LOCAL.with(|local| local.interrupter.replace(sys::stack_pointer()));
    handler();
    LOCAL.with(|local| local.interrupter.set(outer));
}

/// Whether this thread may hold one of the heap's locks under a signal handler. That is possible
/// where a tool calls the heap outside any stretch, for speed.
pub fn has_interrupted_heap() -> bool {
    /// A handler that was left by `longjmp` is most likely not this near above the stack pointer.
    const DEEPEST_HANDLER: usize = 1 << 20;
    let frame = LOCAL.with(|local| local.interrupter.get());
    frame.wrapping_sub(sys::stack_pointer()) < DEEPEST_HANDLER
}

#[cold]
#[inline(never)]
fn pay(local: &Local) {
    local.is_owing.store(false, Relaxed);
    if let Some(work) = local.owed.take() {
        work();
    }
    match local.postponed.swap(0, Relaxed) {
        0 => {}
        signals => sys::unblock_signals(signals),
    }
}
