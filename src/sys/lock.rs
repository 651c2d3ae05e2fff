//! The heap's mutex: `parking_lot`'s typed interface over a bare futex.
//!
//! `parking_lot`'s own lock allocates when it parks, and std's changes `errno`.

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, compiler_fence};
use std::time::Duration;

use futex::Futex;

pub type Mutex<T> = lock_api::Mutex<RawLock, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

const OPEN: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;
/// Held by [`RawLock::freezer`], whose own `lock` and `unlock` do nothing meanwhile.
const FROZEN: u32 = 3;
const FROZEN_CONTENDED: u32 = 4;

pub struct RawLock {
    state: Futex,
    freezer: AtomicUsize,
}

/// Where a [`Mutex`] has the word that is 0 while it is open.
pub const STATE_OFFSET: usize = std::mem::offset_of!(RawLock, state);

/// Where a [`Mutex`] has its value, which as it may be unsized comes after the lock.
pub const fn guarded_offset<T>() -> usize {
    size_of::<RawLock>().next_multiple_of(align_of::<T>())
}

// SAFETY: only a change of `state` from OPEN lets a thread in, and its Acquire pairs with the
// Release that stored OPEN. A freezer got in that way, and holds no guard when it freezes. The one
// exception, `is_lone_thread`, takes a program whose behaviour is already undefined.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self {
        state: Futex::new(OPEN),
        freezer: AtomicUsize::new(0),
    };
    type Guard = GuardNoSend;

    #[inline]
    fn lock(&self) -> GuardNoSend {
        self.try_lock().unwrap_or_else(|| {
            self.lock_contended(None);
            self.create_guard()
        })
    }

    #[inline]
    fn try_lock(&self) -> Option<GuardNoSend> {
        match self.exchange(OPEN, HELD, Acquire) {
            Ok(_) => Some(self.create_guard()),
            Err(FROZEN..) if self.is_frozen_by_this_thread() => Some(self.create_guard()),
            Err(_) => None,
        }
    }

    #[inline]
    unsafe fn unlock(&self, _: GuardNoSend) {
        #[cfg(any(test, fuzzing))]
        super::simulated::record_unlock();
        if self.exchange(HELD, OPEN, Release) == Err(CONTENDED) {
            self.state.store(OPEN, Release);
            futex::wake(&self.state, 1);
        }
    }

    fn is_locked(&self) -> bool {
        self.state.load(Relaxed) != OPEN
    }
}

/// Spins for a lock, and returns `None` instead of sleeping if its holder is not running.
pub fn lock_spinning<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    mutex.try_lock().or_else(|| {
        // SAFETY: the guard is created only if the lock has just been acquired.
        unsafe {
            let raw = mutex.raw();
            raw.spin()
                .then(|| mutex.make_guard_unchecked(raw.create_guard()))
        }
    })
}

/// Blocks for a lock, but returns `None` once another thread has kept it frozen for `timeout`.
pub fn lock_unless_frozen<T>(mutex: &Mutex<T>, timeout: Duration) -> Option<MutexGuard<'_, T>> {
    // SAFETY: the guard is created only if the lock has just been acquired.
    unsafe {
        let raw = mutex.raw();
        (raw.lock_contended(Some(timeout))).then(|| mutex.make_guard_unchecked(raw.create_guard()))
    }
}

/// Unlocks a mutex that `fork` does not hold, unless the forking thread has frozen it.
///
/// # Safety
/// The process has one thread, and the guarded value is consistent after each of its stores.
pub unsafe fn reset_after_fork<T>(mutex: &Mutex<T>) {
    // SAFETY: by the caller's contract, any holder no longer exists.
    let raw = unsafe { mutex.raw() };
    if raw.is_locked() && !raw.is_frozen_by_this_thread() {
        raw.freezer.store(0, Relaxed);
        raw.state.store(OPEN, Relaxed);
    }
}

static HAS_UNCOUNTED_THREADS: AtomicBool = AtomicBool::new(false);

/// Declares that a thread which the C library does not know of may freeze the heap. It must precede
/// the creation of that thread.
pub fn allow_uncounted_threads() {
    HAS_UNCOUNTED_THREADS.store(true, Relaxed);
}

impl RawLock {
    /// A lone thread needs no atomic instruction, which would wait for all its pending stores.
    #[inline(always)]
    fn exchange(&self, expected: u32, new: u32, ordering: Ordering) -> Result<u32, u32> {
        if is_lone_thread()
            && !HAS_UNCOUNTED_THREADS.load(Relaxed)
            && self.state.load(Relaxed) == expected
        {
            compiler_fence(Release);
            self.state.store(new, Relaxed);
            compiler_fence(Acquire);
            return Ok(expected);
        }
        self.state
            .compare_exchange(expected, new, ordering, Relaxed)
    }

    #[inline(always)]
    fn create_guard(&self) -> GuardNoSend {
        #[cfg(any(test, fuzzing))]
        super::simulated::record_lock(std::ptr::from_ref(self).addr());
        GuardNoSend::new()
    }

    #[cold]
    fn is_frozen_by_this_thread(&self) -> bool {
        self.freezer.load(Relaxed) == this_thread()
    }

    /// Returns whether it acquired the lock.
    fn spin(&self) -> bool {
        for _ in 0..futex::SPINS {
            match self.state.load(Relaxed) {
                OPEN if (self.state.compare_exchange(OPEN, HELD, Acquire, Relaxed)).is_ok() => {
                    return true;
                }
                FROZEN.. => break,
                _ => std::hint::spin_loop(),
            }
        }
        false
    }

    /// Returns whether it acquired the lock, which it always does without a `freeze_timeout`.
    #[cold]
    fn lock_contended(&self, freeze_timeout: Option<Duration>) -> bool {
        if self.spin() {
            return true;
        }
        if ABANDONED_BY.load(Relaxed) == this_thread() {
            // SAFETY: the process is ending, and these calls have no preconditions.
            unsafe {
                libc::signal(libc::SIGABRT, libc::SIG_DFL);
                libc::abort();
            }
        }
        self.acquire_blocking(CONTENDED, freeze_timeout)
    }

    /// Acquires the lock in `new_state`, which is `CONTENDED` or `FROZEN_CONTENDED`. A freeze wakes
    /// no waiter, so `freeze_timeout` applies to every sleep.
    fn acquire_blocking(&self, new_state: u32, freeze_timeout: Option<Duration>) -> bool {
        let mut has_timed_out = false;
        loop {
            let current = self.state.load(Relaxed);
            let next = match current {
                OPEN => new_state,
                FROZEN.. if self.is_frozen_by_this_thread() => return true,
                FROZEN.. => FROZEN_CONTENDED,
                _ if new_state == CONTENDED && is_lone_thread() => return true,
                _ => CONTENDED,
            };
            match self.state.compare_exchange(current, next, Acquire, Relaxed) {
                Ok(OPEN) => return true,
                Ok(FROZEN..) if has_timed_out => return false,
                Ok(_) => has_timed_out = futex::wait(&self.state, next, freeze_timeout),
                Err(_) => {}
            }
        }
    }
}

/// With one thread, a lock is found held only by a signal handler, or after a jump out of one. That
/// is undefined, but many programs call `exit` there and glibc takes no lock, so waiting would turn
/// what nearly always works into a hang. A freeze is no part of this, on either side, so a thread
/// that glibc does not count may freeze. The tests' threads are all of that kind.
#[inline(always)]
fn is_lone_thread() -> bool {
    !cfg!(any(test, fuzzing)) && super::clib::is_single_threaded()
}

static ABANDONED_BY: AtomicUsize = AtomicUsize::new(0);

/// Says that this thread is about to abort with a lock held. Should its `SIGABRT` handler then
/// need that lock, the process ends instead of hanging.
pub fn abandon_locks() {
    ABANDONED_BY.store(this_thread(), Relaxed);
}

/// Differs between living threads, and stays the same in a forked child.
pub fn this_thread() -> usize {
    #[cfg(any(test, fuzzing))]
    if let Some(thread) = super::simulated::this_thread() {
        return thread;
    }
    super::tls::thread_pointer()
}

/// Shutting other threads out while this one goes on using the lock, as across `fork`, where other
/// libraries' handlers may allocate.
pub trait Freeze {
    fn freeze(&self);
    /// Undoes this thread's `freeze`, if there was one.
    fn thaw(&self);
    /// Whether this thread has frozen it.
    fn is_frozen(&self) -> bool;
}

impl<T> Freeze for Mutex<T> {
    fn freeze(&self) {
        // SAFETY: the lock is taken here and released only by `thaw`.
        let raw = unsafe { self.raw() };
        if (raw.state.compare_exchange(OPEN, FROZEN, Acquire, Relaxed)).is_err() {
            raw.acquire_blocking(FROZEN_CONTENDED, None);
        }
        raw.freezer.store(this_thread(), Relaxed);
    }

    fn thaw(&self) {
        // SAFETY: the lock is released only if this thread's `freeze` took it.
        let raw = unsafe { self.raw() };
        if self.is_frozen() {
            raw.freezer.store(0, Relaxed);
            if raw.state.swap(OPEN, Release) == FROZEN_CONTENDED {
                futex::wake(&raw.state, i32::MAX);
            }
        }
    }

    fn is_frozen(&self) -> bool {
        // SAFETY: the lock's state does not change.
        unsafe { self.raw() }.is_frozen_by_this_thread()
    }
}

mod futex {
    #[cfg(test)]
    pub use crate::sys::simulated::threads::Futex;
    #[cfg(not(test))]
    pub use std::sync::atomic::AtomicU32 as Futex;

    /// Critical sections are far shorter than a sleep. The model checker would only repeat itself.
    pub const SPINS: u32 = if cfg!(test) { 1 } else { 100 };

    /// Returns whether `timeout` expired.
    pub fn wait(futex: &Futex, expected: u32, timeout: Option<super::Duration>) -> bool {
        crate::sys::futex(futex, libc::FUTEX_WAIT, expected, timeout)
    }

    #[cold]
    pub fn wake(futex: &Futex, threads: i32) {
        crate::sys::futex(futex, libc::FUTEX_WAKE, threads as u32, None);
    }
}
