//! The tools' mutex.
//!
//! The heap's own takes a held lock in a process with one thread for an interrupted one, and goes
//! on. The profiler has a thread that the C library does not count, so this one always waits.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use kerf::tool::sys::{futex, thread_pointer};
use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

pub type Mutex<T> = lock_api::Mutex<RawLock, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

const OPEN: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;
/// Most critical sections are far shorter than a sleep.
const SPINS: u32 = 100;

pub struct RawLock {
    state: AtomicU32,
    /// The thread that has frozen the lock, whose own `lock` and `unlock` do nothing meanwhile.
    freezer: AtomicUsize,
}

// SAFETY: only a change of `state` from OPEN lets a thread in, and its Acquire pairs with the
// Release in `unlock`. A freezer got in that way, and holds no guard when it freezes.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self {
        state: AtomicU32::new(OPEN),
        freezer: AtomicUsize::new(0),
    };
    type Guard = GuardNoSend;

    #[inline]
    fn lock(&self) -> GuardNoSend {
        if self.try_lock().is_none() {
            self.wait();
        }
        GuardNoSend::new()
    }

    #[inline]
    fn try_lock(&self) -> Option<GuardNoSend> {
        (self.state.compare_exchange(OPEN, HELD, Acquire, Relaxed))
            .is_ok()
            .then(GuardNoSend::new)
    }

    #[inline]
    unsafe fn unlock(&self, _: GuardNoSend) {
        if self.freezer.load(Relaxed) == 0 && self.state.swap(OPEN, Release) == CONTENDED {
            futex(&self.state, libc::FUTEX_WAKE, 1, None);
        }
    }

    fn is_locked(&self) -> bool {
        self.state.load(Relaxed) != OPEN
    }
}

impl RawLock {
    #[cold]
    fn wait(&self) {
        if self.freezer.load(Relaxed) == thread_pointer() {
            return;
        }
        for _ in 0..SPINS {
            if self.state.load(Relaxed) == OPEN && self.try_lock().is_some() {
                return;
            }
            std::hint::spin_loop();
        }
        while self.state.swap(CONTENDED, Acquire) != OPEN {
            futex(&self.state, libc::FUTEX_WAIT, CONTENDED, None);
        }
    }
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
        // SAFETY: the lock is released only by `thaw`.
        let raw = unsafe { self.raw() };
        raw.lock();
        raw.freezer.store(thread_pointer(), Relaxed);
    }

    fn thaw(&self) {
        if self.is_frozen() {
            // SAFETY: this thread's `freeze` took the lock.
            unsafe {
                self.raw().freezer.store(0, Relaxed);
                self.force_unlock(GuardNoSend::new());
            }
        }
    }

    fn is_frozen(&self) -> bool {
        // SAFETY: the lock's state does not change.
        unsafe { self.raw() }.freezer.load(Relaxed) == thread_pointer()
    }
}
