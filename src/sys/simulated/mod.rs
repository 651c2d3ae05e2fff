//! A kernel for tests. While one runs, it answers the system calls of the thread that booted it.
//!
//! It has any page size, refuses calls on request, moves its clock only when told, and places
//! mappings the same way every time. It panics at a call that is misaligned or touches memory that
//! was not mapped through it, and whatever is unmapped really cannot be touched.

mod monitor;
mod space;
#[cfg(test)]
pub mod threads;

use std::any::Any;
use std::cell::RefCell;

pub use monitor::CallKind;
use monitor::{Monitor, Route};
use space::Space;

pub struct Kernel {
    pub space: Space,
    pub monitor: Monitor,
    pub now_ms: u64,
    /// Each memory call shifts out a bit, and is refused if it was set.
    pub refusals: u64,
    /// How many calls have been refused.
    pub refused: usize,
    /// Which of several threads that take turns is running.
    pub thread: usize,
    /// A lock that one of those holds, and lets go of once the running one waits.
    pub held_lock: Option<Box<dyn Any>>,
    /// Waits since any other call.
    waits: usize,
}

/// A thread that waits so often, and does nothing else, is waiting for good.
const MOST_WAITS: usize = 100_000;

thread_local! {
    static KERNEL: RefCell<Option<Kernel>> = const { RefCell::new(None) };
}

/// Runs `test` on a new kernel, and then unmaps everything. A panic leaves the memory mapped,
/// because glibc may still have leases there on the thread's list.
pub fn boot(page_size: usize, test: impl FnOnce()) {
    KERNEL.set(Some(Kernel {
        space: Space::reserve(page_size),
        monitor: Monitor::default(),
        now_ms: 1000,
        refusals: 0,
        refused: 0,
        thread: 1,
        held_lock: None,
        waits: 0,
    }));
    test();
    KERNEL.take().unwrap().space.release();
}

/// `None` if this thread runs on the real kernel.
pub fn with<T>(act: impl FnOnce(&mut Kernel) -> T) -> Option<T> {
    let found = KERNEL.try_with(|kernel| kernel.borrow_mut().as_mut().map(act));
    found.ok()?
}

pub(super) fn this_thread() -> Option<usize> {
    #[cfg(test)]
    if let Some(thread) = threads::current() {
        return Some(thread);
    }
    with(|kernel| kernel.thread)
}

/// Applies `update` to the monitor and the number of the running thread.
fn update_monitor(update: impl FnOnce(&mut Monitor, usize)) {
    if let Some(thread) = this_thread() {
        with(|kernel| update(&mut kernel.monitor, thread));
    }
}

pub(super) fn record_lock(address: usize) {
    update_monitor(|monitor, thread| monitor.record_lock(thread, address));
}

pub(super) fn record_unlock() {
    // A thread that is unwinding has lost its number.
    if !std::thread::panicking() {
        update_monitor(Monitor::record_unlock);
    }
}

/// Runs `call` under the rules for `call_kind`.
pub fn run_call<T>(call_kind: CallKind, call: impl FnOnce() -> T) -> T {
    update_monitor(|monitor, thread| monitor.set_call_kind(thread, call_kind));
    let result = call();
    update_monitor(|monitor, thread| monitor.set_call_kind(thread, CallKind::Other));
    result
}

pub(super) fn call_c_library(
    number: libc::c_long,
    [a, b, c, d]: [usize; 4],
) -> Option<Result<usize, i32>> {
    dispatch_call(number, [a, b, c, d, 0, 0], Route::CLibrary)
}

pub(super) fn syscall(number: libc::c_long, arguments: [usize; 6]) -> Option<Result<usize, i32>> {
    dispatch_call(number, arguments, Route::Direct)
}

fn dispatch_call(
    number: libc::c_long,
    arguments: [usize; 6],
    route: Route,
) -> Option<Result<usize, i32>> {
    let thread = this_thread()?;
    if number == libc::SYS_futex && operation(arguments[1]) == libc::FUTEX_WAIT {
        with(|kernel| kernel.monitor.counts.futex_waits += 1);
        drop(with(|kernel| kernel.held_lock.take()));
    }
    let answer = || with(|kernel| kernel.answer(thread, number, arguments, route))?;
    #[cfg(test)]
    if let Some(result) = threads::syscall(number, arguments, answer) {
        return Some(result);
    }
    answer()
}

fn operation(with_flags: usize) -> i32 {
    with_flags as i32 & !libc::FUTEX_PRIVATE_FLAG
}

impl Kernel {
    fn answer(
        &mut self,
        thread: usize,
        number: libc::c_long,
        arguments: [usize; 6],
        route: Route,
    ) -> Option<Result<usize, i32>> {
        let [address, len, third, flags, ..] = arguments;
        if number == libc::SYS_futex {
            self.waits += usize::from(operation(len) == libc::FUTEX_WAIT);
            assert!(self.waits < MOST_WAITS, "deadlock");
            if operation(len) == libc::FUTEX_CMP_REQUEUE {
                self.monitor.check_probe(thread, address);
            }
            return Some(match operation(len) {
                libc::FUTEX_CMP_REQUEUE => match self.space.word(address) {
                    None => Err(libc::EFAULT),
                    Some(word) if word as usize == arguments[5] => Ok(0),
                    Some(_) => Err(libc::EAGAIN),
                },
                libc::FUTEX_WAIT => Err(libc::ETIMEDOUT),
                _ => Ok(0),
            });
        }
        let (range, space) = (address..address + len, &mut self.space);
        self.waits = 0;
        let is_discard = match number {
            libc::SYS_munmap => true,
            libc::SYS_mremap => flags != 0,
            libc::SYS_madvise => third as i32 == libc::MADV_DONTNEED,
            libc::SYS_mmap | libc::SYS_mprotect => false,
            _ => return None,
        };
        self.monitor.check_memory_call(thread, route);
        if is_discard {
            self.monitor.check_discard(&range, route);
        }
        if number == libc::SYS_mremap && !space.is_one_mapping(&range) {
            return Some(Err(libc::EFAULT));
        }
        let refuse = self.refusals & 1 == 1;
        let result = match number {
            libc::SYS_mmap if flags & libc::MAP_FIXED as usize != 0 => panic!("MAP_FIXED"),
            libc::SYS_mmap | libc::SYS_munmap | libc::SYS_mremap | libc::SYS_madvise if refuse => {
                None
            }
            libc::SYS_mmap => space.map(address, len),
            libc::SYS_mremap => space
                .grow(range.clone(), third, flags != 0)
                .inspect(|&start| {
                    if start != address {
                        self.monitor.record_unmap(range);
                    }
                }),
            libc::SYS_munmap => {
                space.unmap(range.clone());
                self.monitor.record_unmap(range);
                Some(0)
            }
            libc::SYS_madvise if !is_discard && !space.is_mapped(&range) => {
                // Advice is given with no lock held, so another thread may have unmapped part.
                return Some(Err(libc::ENOMEM));
            }
            libc::SYS_madvise => {
                space.advise(range, third as i32);
                Some(0)
            }
            libc::SYS_mprotect => (!refuse && space.is_mapped(&range)).then_some(0),
            _ => return None,
        };
        self.refusals >>= 1;
        if result.is_none() {
            self.refused += 1;
            self.monitor.record_refusal(thread);
        }
        Some(result.ok_or(libc::ENOMEM))
    }
}
