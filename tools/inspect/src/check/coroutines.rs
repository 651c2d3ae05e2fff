//! Clearing dead frames from the stacks of `ucontext` coroutines, where they would hide leaks.
//!
//! Such a stack is an ordinary block or mapping to the scan. So each context, as it is resumed,
//! clears what the one before it has left: all below its stack pointer, or everything if it ended.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;

use kerf::tool::WORD;
use libc::ucontext_t;

use super::calls::is_checking;
use super::fills;
use crate::sys::{self, cpu, interpose, maps};

/// After this many bytes with nothing in them, the rest of a stack is taken to be unused.
const CLEAN_STRETCH: usize = 8 << 10;
const LARGEST_STACK: usize = 1 << 30;

/// A thread's latest switch.
#[derive(Clone, Copy)]
struct Switch {
    from: *const ucontext_t,
    to: *const ucontext_t,
    /// What is resumed if `to` ends, and the bounds of its stack.
    ending: Option<(*const ucontext_t, usize, usize)>,
}

thread_local!(static LATEST: Cell<Option<Switch>> = const { Cell::new(None) });

thread_local! {
    /// The bounds of the last coroutine stack that this thread switched to.
    static LAST_STACK: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// The dead frames below `sp`, if the calling thread has that stack pointer in a coroutine.
pub fn find_dead_frames(sp: usize) -> Option<Range<usize>> {
    let (start, end) = LAST_STACK.get();
    (start..end).contains(&sp).then_some(start..sp)
}

/// A suspended coroutine's stack and stack pointer. A thread's own context has no stack set.
fn stack_of(context: &ucontext_t) -> Option<(Range<usize>, usize)> {
    let (base, len) = (context.uc_stack.ss_sp.addr(), context.uc_stack.ss_size);
    let (stack, (_, sp)) = (
        base..base.checked_add(len)?,
        cpu::interrupted_registers(context),
    );
    (len <= LARGEST_STACK && stack.contains(&sp)).then_some((stack, sp))
}

/// Not inline, here and below, because a context may be resumed by another thread.
#[inline(never)]
fn leave(from: *const ucontext_t, to: Option<&ucontext_t>) {
    let switch = |to: &ucontext_t| Switch {
        from,
        to,
        ending: stack_of(to).map(|(stack, _)| (to.uc_link.cast_const(), stack.start, stack.end)),
    };
    LATEST.set(to.filter(|_| is_checking()).map(switch));
    if let Some((stack, _)) = to.and_then(stack_of) {
        LAST_STACK.set((stack.start, stack.end));
    }
}

/// # Safety
/// The program has not run since it was switched to `own`.
#[inline(never)]
unsafe fn arrive(own: *const ucontext_t) {
    let Some(Switch { from, to, ending }) = LATEST.take() else {
        return;
    };
    // SAFETY: `own` is the context that has just been resumed, perhaps through `uc_link`.
    if let Some((stack, _)) = unsafe { own.as_ref() }.and_then(stack_of) {
        LAST_STACK.set((stack.start, stack.end));
    }
    // SAFETY: `from` has just been written. Only dead frames are cleared.
    unsafe {
        let dead = match ending {
            _ if to == own => from
                .as_ref()
                .and_then(stack_of)
                .map(|(stack, sp)| stack.start..sp),
            Some((link, start, end)) if link == own => Some(start..end),
            _ => None,
        };
        if let Some(dead) = dead.filter(|dead| !dead.contains(&sys::stack_pointer())) {
            clear_downward(dead);
        }
    }
}

/// # Safety
/// The range holds nothing of use.
unsafe fn clear_downward(Range { start, end }: Range<usize>) {
    let (mut at, mut clean) = (sys::round_down(end, WORD), 0);
    let page = sys::page_size();
    // The stack's size may include its guard.
    while at >= start + WORD
        && clean < CLEAN_STRETCH
        && (!at.is_multiple_of(page) || maps::was_readable(at - WORD))
    {
        at -= WORD;
        // SAFETY: by the caller's contract.
        unsafe {
            let word = (at as *const usize).read_volatile();
            if word == 0 || fills::looks_like_junk(word) {
                clean += WORD;
            } else {
                (at as *mut usize).write_volatile(0);
                clean = 0;
            }
        }
    }
}

interpose! {
    original;

    fn swapcontext(from: *mut ucontext_t, to: *const ucontext_t) -> c_int {
        leave(from, to.as_ref());
        let outcome = original(from, to);
        if outcome == 0 {
            arrive(from);
        }
        outcome
    }

    fn setcontext(to: *const ucontext_t) -> c_int {
        leave(std::ptr::null(), to.as_ref());
        original(to)
    }
}
