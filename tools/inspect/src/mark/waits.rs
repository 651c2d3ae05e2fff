//! Resuming the waits that a stop cuts short.
//!
//! The kernel restarts most system calls after a handler. These fail with `EINTR` whatever the
//! handler's flags, and a program that has no handlers does not expect that.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::mem;
use std::time::{Duration, Instant};

use libc::{EINTR, clockid_t, timespec};

use crate::sys::{cpu, errno, interpose};

thread_local!(static WAS_CUT_SHORT: Cell<bool> = const { Cell::new(false) });

/// Called as the stop's handler ends. A signal of the program's would have ended the wait anyway.
pub fn note_stop(context: &libc::ucontext_t) {
    // SAFETY: zeros are an empty set, which is all that the calls use.
    let is_signalled = unsafe {
        let mut pending = mem::zeroed();
        libc::sigpending(&mut pending);
        let is_due = |signal| {
            libc::sigismember(&pending, signal) == 1
                && libc::sigismember(&context.uc_sigmask, signal) == 0
        };
        (1..=libc::SIGRTMAX()).any(is_due)
    };
    WAS_CUT_SHORT.set(cpu::result_register(context) == -i64::from(EINTR) && !is_signalled);
}

/// Repeats `wait` until something other than a stop ends it. It is told how long it has lasted.
#[inline(always)]
fn resuming(is_timed: bool, mut wait: impl FnMut(Duration) -> c_int) -> c_int {
    let (began, before) = (is_timed.then(Instant::now), errno::get());
    let mut spent = Duration::ZERO;
    loop {
        WAS_CUT_SHORT.set(false);
        let result = wait(spent);
        if !WAS_CUT_SHORT.take() || result != -1 || errno::get() != EINTR {
            return result;
        }
        errno::set(before);
        spent = began.map_or(spent, |began| began.elapsed());
    }
}

fn with_milliseconds(limit: c_int, mut wait: impl FnMut(c_int) -> c_int) -> c_int {
    resuming(limit > 0, |spent| match limit {
        ..=0 => wait(limit),
        _ => wait((limit as u128).saturating_sub(spent.as_millis()) as c_int),
    })
}

/// The first attempt gets the program's own pointer, which only the kernel has vetted.
///
/// # Safety
/// The limit stays valid, if it is.
unsafe fn with_time(limit: Limit, mut wait: impl FnMut(Limit) -> c_int) -> c_int {
    resuming(!limit.is_null(), |spent| {
        if spent.is_zero() {
            return wait(limit);
        }
        // SAFETY: the first attempt has read it.
        let whole = unsafe { Duration::new((*limit).tv_sec as u64, (*limit).tv_nsec as u32) };
        wait(&to_timespec(whole.saturating_sub(spent)))
    })
}

fn to_timespec(time: Duration) -> timespec {
    timespec {
        tv_sec: time.as_secs() as i64,
        tv_nsec: time.subsec_nanos().into(),
    }
}

/// A sleep's limit may share its place with what is left of it.
///
/// # Safety
/// As for `nanosleep`.
unsafe fn sleeping(
    limit: Limit,
    left: *mut timespec,
    mut sleep: impl FnMut(Limit, *mut timespec) -> c_int,
) -> c_int {
    let (mut limit, mut rest) = (limit, to_timespec(Duration::ZERO));
    let left = if left.is_null() { &raw mut rest } else { left };
    resuming(false, |_| sleep(mem::replace(&mut limit, left), left))
}

type Limit = *const timespec;
type Any = *mut c_void;

interpose! {
    original;

    fn nanosleep(limit: Limit, left: *mut timespec) -> c_int {
        sleeping(limit, left, |limit, left| original(limit, left))
    }

    fn clock_nanosleep(clock: clockid_t, flags: c_int, limit: Limit, left: *mut timespec) -> c_int {
        let before = errno::get();
        let is_absolute = flags & libc::TIMER_ABSTIME != 0;
        let outcome = sleeping(limit, left, |rest, left| {
            errno::set(original(clock, flags, if is_absolute { limit } else { rest }, left));
            -c_int::from(errno::get() != 0)
        });
        let failure = if outcome == 0 { 0 } else { errno::get() };
        errno::set(before);
        failure
    }

    fn usleep(microseconds: c_uint) -> c_int {
        let whole = Duration::from_micros(microseconds.into());
        resuming(true, |spent| original(whole.saturating_sub(spent).as_micros() as c_uint))
    }

    fn pause() -> c_int {
        resuming(false, |_| original())
    }

    fn sigsuspend(mask: Any) -> c_int {
        resuming(false, |_| original(mask))
    }

    fn sigwaitinfo(set: Any, info: Any) -> c_int {
        resuming(false, |_| original(set, info))
    }

    fn sigtimedwait(set: Any, info: Any, limit: Limit) -> c_int {
        with_time(limit, |limit| original(set, info, limit))
    }

    fn sem_timedwait(semaphore: Any, deadline: Limit) -> c_int {
        resuming(false, |_| original(semaphore, deadline))
    }

    fn sem_clockwait(semaphore: Any, clock: clockid_t, deadline: Limit) -> c_int {
        resuming(false, |_| original(semaphore, clock, deadline))
    }

    fn semop(set: c_int, operations: Any, count: usize) -> c_int {
        resuming(false, |_| original(set, operations, count))
    }

    fn msgsnd(queue: c_int, message: Any, len: usize, flags: c_int) -> c_int {
        resuming(false, |_| original(queue, message, len, flags))
    }

    /// No message is as long as `c_int::MAX`.
    fn msgrcv(queue: c_int, message: Any, len: usize, kind: i64, flags: c_int) -> isize {
        resuming(false, |_| original(queue, message, len, kind, flags) as c_int) as isize
    }

    /// It returns -1 when interrupted, and does not set `errno`.
    fn thrd_sleep(limit: Limit, left: *mut timespec) -> c_int {
        sleeping(limit, left, |limit, left| {
            let result = original(limit, left);
            if result == -1 {
                errno::set(EINTR);
            }
            result
        })
    }

    fn __ppoll_chk(files: Any, count: usize, limit: Limit, mask: Any, room: usize) -> c_int {
        with_time(limit, |limit| original(files, count, limit, mask, room))
    }

    fn poll(files: Any, count: usize, limit: c_int) -> c_int {
        with_milliseconds(limit, |limit| original(files, count, limit))
    }

    fn __poll_chk(files: Any, count: usize, limit: c_int, room: usize) -> c_int {
        with_milliseconds(limit, |limit| original(files, count, limit, room))
    }

    fn ppoll(files: Any, count: usize, limit: Limit, mask: Any) -> c_int {
        with_time(limit, |limit| original(files, count, limit, mask))
    }

    /// It takes the time that has passed off its own limit.
    fn select(count: c_int, read: Any, write: Any, except: Any, limit: Any) -> c_int {
        resuming(false, |_| original(count, read, write, except, limit))
    }

    fn pselect(count: c_int, read: Any, write: Any, except: Any, limit: Limit, mask: Any) -> c_int {
        with_time(limit, |limit| original(count, read, write, except, limit, mask))
    }

    fn epoll_wait(epoll: c_int, events: Any, count: c_int, limit: c_int) -> c_int {
        with_milliseconds(limit, |limit| original(epoll, events, count, limit))
    }

    fn epoll_pwait(epoll: c_int, events: Any, count: c_int, limit: c_int, mask: Any) -> c_int {
        with_milliseconds(limit, |limit| original(epoll, events, count, limit, mask))
    }
}

/// glibc has this only from 2.35, so it is not looked for until it is called.
mod recent {
    use super::{Any, Limit, c_int, interpose, with_time};

    interpose! {
        original;

        fn epoll_pwait2(epoll: c_int, events: Any, count: c_int, limit: Limit, mask: Any) -> c_int {
            with_time(limit, |limit| original(epoll, events, count, limit, mask))
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn sleep(seconds: c_uint) -> c_uint {
    let mut left = to_timespec(Duration::from_secs(seconds.into()));
    // SAFETY: both point at `left`.
    match unsafe { nanosleep(&raw const left, &raw mut left) } {
        0 => 0,
        _ => left.tv_sec as c_uint,
    }
}
