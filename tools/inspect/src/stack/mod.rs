//! Capturing call stacks and naming each distinct one with a small number.
//!
//! A stack seen before is recognised by [`memo`] without a lock. A new one is unwound from
//! `.eh_frame` under one lock, so frame pointers are not needed. This library's frames are left out.

mod guess;
mod memo;
mod modules;
mod registers;
mod rule;
mod walk;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub use guess::follow_generated_code;
use indexmap::IndexSet;
use kerf_records::{Frame, Module};
pub use modules::{is_loader, path_at, program};
use parking_lot::lock_api::GuardNoSend;
use registers::Registers;
use rustc_hash::FxBuildHasher;
pub use walk::ActiveFrame;
use walk::Walker;

use crate::sys::{Freeze, Mutex, cpu, errno, interpose};

pub const MAX_DEPTH: usize = 256;
static DEPTH: AtomicUsize = AtomicUsize::new(32);
static OUTERMOST: AtomicUsize = AtomicUsize::new(0);

/// Stacks are numbered densely from 1. Number 0 is the empty stack.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub struct StackId(u32);

impl StackId {
    pub const fn from_index(index: u32) -> Self {
        Self(index)
    }

    pub const fn index(self) -> u32 {
        self.0
    }

    /// The frames, innermost first.
    pub fn frames(self) -> &'static [Frame] {
        let find = |known: &mut Known| {
            let index = self.0.checked_sub(1)?;
            known.stacks.get_index(index as usize).copied()
        };
        with_known(find).flatten().unwrap_or_default()
    }
}

struct Known {
    walker: Walker,
    memo: memo::Writer,
    stacks: IndexSet<&'static [Frame], FxBuildHasher>,
}

static KNOWN: Mutex<Known> = Mutex::new(Known {
    walker: Walker::new(),
    memo: memo::Writer::new(),
    stacks: IndexSet::with_hasher(FxBuildHasher),
});

thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });

/// Releases the lock if this thread has overflowed its stack while unwinding. It must never resume.
pub fn abandon_walk() {
    if INSIDE.replace(false) && !KNOWN.is_frozen() {
        // SAFETY: the guard is never dropped, and each walk starts afresh.
        unsafe { KNOWN.force_unlock(GuardNoSend::new()) };
    }
}

/// Gives nothing to a signal handler that interrupted this very function.
fn with_known<T>(work: impl FnOnce(&mut Known) -> T) -> Option<T> {
    if INSIDE.replace(true) {
        return None;
    }
    let result = errno::preserve(|| work(&mut KNOWN.lock()));
    INSIDE.set(false);
    Some(result)
}

impl Known {
    fn intern_walk(&mut self) -> StackId {
        intern(&mut self.stacks, self.walker.frames())
    }
}

fn intern(stacks: &mut IndexSet<&'static [Frame], FxBuildHasher>, frames: &[Frame]) -> StackId {
    let index = (stacks.get_index_of(frames))
        .unwrap_or_else(|| stacks.insert_full(frames.to_vec().leak()).0);
    StackId(index as u32 + 1)
}

/// A stack whose only frame is `address`, which may be any in a loaded object.
pub fn intern_address(address: usize) -> Option<StackId> {
    let object = modules::Object::containing(address)?;
    with_known(|known| {
        let frame = Frame::new(
            known.walker.modules.index_of(&object),
            address - object.bias,
        );
        intern(&mut known.stacks, &[frame])
    })
}

/// Stacks end at the function `outermost`.
pub fn start(outermost: *const ()) {
    OUTERMOST.store(outermost.addr(), Relaxed);
    modules::start();
}

pub fn lock() -> &'static dyn Freeze {
    &KNOWN
}

/// Sets how many frames are kept, up to [`MAX_DEPTH`].
pub fn set_depth(depth: usize) {
    DEPTH.store(depth.clamp(1, MAX_DEPTH), Relaxed);
    with_known(|known| known.memo.forget());
}

/// The calling thread's stack.
#[inline(always)]
pub fn capture() -> StackId {
    capture_within(Depth::AtLeast(0))
}

/// The same, with at most `depth` frames, which is quicker.
#[inline(always)]
pub fn capture_at_most(depth: u16) -> StackId {
    capture_within(Depth::AtMost(depth))
}

/// The same, with `depth` frames if that is more than is set.
#[inline(always)]
pub fn capture_at_least(depth: usize) -> StackId {
    capture_within(Depth::AtLeast(depth as u16))
}

/// A bound on the depth that is set. A call site always gives the same one.
#[derive(Clone, Copy)]
enum Depth {
    AtLeast(u16),
    AtMost(u16),
}

#[inline(always)]
fn capture_within(depth: Depth) -> StackId {
    let mut frame_pointer = 0;
    let (pc, sp) = registers::here(&mut frame_pointer);
    // SAFETY: `pc` and `sp` are this frame's.
    unsafe { memo::recognise(pc, sp) }.unwrap_or_else(|| unwind(pc, sp, &frame_pointer, depth))
}

#[cold]
#[inline(never)]
fn unwind(pc: usize, sp: usize, frame_pointer: &usize, depth: Depth) -> StackId {
    let registers = Registers::at_call(pc, sp, frame_pointer);
    let unwind = |known: &mut Known| {
        let depth = match depth {
            Depth::AtLeast(least) => DEPTH.load(Relaxed).max(least.into()),
            Depth::AtMost(most) => DEPTH.load(Relaxed).min(most.into()),
        };
        known.walker.walk(registers, depth);
        let id = known.intern_walk();
        if let Some(probes) = known.walker.probes() {
            known.memo.remember(pc, probes, id);
        }
        id
    };
    with_known(unwind).unwrap_or_default()
}

/// The stack of the code that a signal interrupted, as deep as `capture_at_least` gives.
pub fn capture_interrupted(context: &libc::ucontext_t, depth: usize) -> StackId {
    let unwind = |known: &mut Known| {
        (known.walker).walk(
            Registers::interrupted(context),
            DEPTH.load(Relaxed).max(depth),
        );
        known.intern_walk()
    };
    with_known(unwind).unwrap_or_default()
}

/// The stack of the instruction at `pc`, if a signal stopped it with the stack pointer `sp` and its
/// frame is still active under `context`, or else under the caller.
#[inline(never)]
pub fn capture_if_active(
    context: Option<&libc::ucontext_t>,
    (pc, sp): (usize, usize),
    depth: usize,
) -> Option<StackId> {
    let mut frame_pointer = 0;
    let (own_pc, own_sp) = registers::here(&mut frame_pointer);
    let start = context.map_or(
        Registers::at_call(own_pc, own_sp, &frame_pointer),
        Registers::interrupted,
    );
    let mut stack = None;
    cpu::on_spare_stack(|| {
        with_known(|known| {
            if let Some(registers) = known.walker.find_registers(start, pc, sp) {
                known.walker.walk(registers, depth);
                stack = Some(known.intern_walk());
            }
        });
    });
    stack
}

/// The frame on the calling thread's stack that contains `address`.
#[inline(never)]
pub fn find_owner(address: usize) -> Option<ActiveFrame> {
    let mut frame_pointer = 0;
    let (pc, sp) = registers::here(&mut frame_pointer);
    let registers = Registers::at_call(pc, sp, &frame_pointer);
    with_known(|known| known.walker.find_owner(registers, address)).flatten()
}

/// The module that [`Frame::module`] names, even if it has been unloaded.
pub fn module(index: usize) -> Option<&'static Module> {
    with_known(|known| known.walker.modules.get(index)).flatten()
}

interpose! {
    original;

    /// Another library may be loaded at the same address, so what was learnt about this one must go.
    fn dlclose(handle: *mut c_void) -> c_int {
        let result = original(handle);
        with_known(|known| {
            if known.walker.forget_unloaded() {
                known.memo.forget();
            }
        });
        result
    }
}
