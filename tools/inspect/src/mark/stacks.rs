//! The parts of stacks that hold only stale pointers: what lies below each thread's stack pointer,
//! what handlers have left on its stack for signals, and the stacks of ended threads, which glibc
//! keeps for reuse.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;

use libc::{pthread_attr_t, pthread_t};

use super::world::{Stopped, Thread};
use crate::process;
use crate::process::Tool;
use crate::process::signal_stack::{self, StartRoutine};
use crate::sys::{self, Freeze, Mutex, interpose, maps};

/// A stack that glibc made. The thread's handle is the address of a record in its last page.
struct Stack {
    size: usize,
    /// Until then the record holds the thread's result.
    joined: bool,
}

static STACKS: Mutex<BTreeMap<usize, Stack>> = Mutex::new(BTreeMap::new());

pub fn lock() -> &'static dyn Freeze {
    &STACKS
}

interpose! {
    original;

    fn pthread_create(
        thread: *mut pthread_t,
        attributes: *const pthread_attr_t,
        run: StartRoutine,
        argument: *mut c_void
    ) -> c_int {
        if Tool::chosen() != Tool::Check {
            return original(thread, attributes, run, argument);
        }
        let size = size_of_stack(attributes);
        let failure = original(thread, attributes, signal_stack::wrap_routine(run), argument);
        // The new thread may have freed `thread` by now. A wrong handle matches no record.
        if failure == 0 && let Some(size) = size && maps::is_readable(thread as usize) {
            let stack = Stack { size, joined: false };
            process::uninterrupted(|| STACKS.lock().insert(*thread as usize, stack));
        }
        failure
    }

    fn pthread_join(thread: pthread_t, result: *mut *mut c_void) -> c_int {
        let failure = original(thread, result);
        if failure == 0 && Tool::chosen() == Tool::Check {
            process::uninterrupted(|| {
                STACKS.lock().entry(thread as usize).and_modify(|stack| stack.joined = true);
            });
        }
        failure
    }
}

/// `None` if the program supplies the stack.
///
/// # Safety
/// `attributes` is null or valid.
unsafe fn size_of_stack(attributes: *const pthread_attr_t) -> Option<usize> {
    let mut defaults = MaybeUninit::uninit();
    let (mut base, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are valid, and default ones own nothing.
    unsafe {
        libc::pthread_attr_init(defaults.as_mut_ptr());
        let attributes = attributes.as_ref().unwrap_or(defaults.assume_init_ref());
        libc::pthread_attr_getstack(attributes, &mut base, &mut size);
        let top = base.addr().wrapping_add(size);
        libc::pthread_attr_getstacksize(attributes, &mut size);
        (top == 0).then_some(size)
    }
}

pub fn stale(world: &Stopped) -> Vec<Range<usize>> {
    let mapping_of = |address| maps::containing(&world.mappings, address);
    let first_threads = world.threads.iter().filter_map(|thread| {
        let stack = mapping_of(thread.interrupted_sp)
            .filter(|mapping| mapping.backing == maps::Backing::Stack)?;
        Some(stack.range.start..thread.interrupted_sp)
    });
    let living: BTreeMap<_, _> = (world.threads.iter())
        .map(|thread| (thread.handle, thread.interrupted_sp))
        .collect();
    let stacks = STACKS.lock();
    let others = stacks.iter().filter_map(|(&handle, stack)| {
        let top = sys::round_up(handle, sys::page_size());
        let bottom = (top.checked_sub(stack.size)?).max(mapping_of(handle)?.range.start);
        let end = match living.get(&handle) {
            // On a coroutine's stack or a signal's, it does not tell how much of this one is in use.
            Some(sp) => *Some(sp).filter(|sp| (bottom..handle).contains(sp))?,
            None if !is_thread_record(handle..top) => return None,
            None if stack.joined => top,
            None => handle,
        };
        Some(bottom..end)
    });
    let for_signals = world.threads.iter().map(Thread::idle_signal_stack);
    first_threads.chain(others).chain(for_signals).collect()
}

/// The stack may have been unmapped since, and its place taken. A record points at itself.
fn is_thread_record(record: Range<usize>) -> bool {
    let mut words = record.clone().step_by(size_of::<usize>());
    // SAFETY: the words are aligned, and in one page that can be read.
    maps::is_readable(record.start)
        && words.any(|at| record.contains(&unsafe { (at as *const usize).read_volatile() }))
}
