//! A claim that ends with its thread, however that thread dies.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::clib::{self, pthread};
use super::tls;

/// A robust pthread mutex: it is marked when its holder exits, so another thread can tell
/// with no system call and no exit hook. It must not move once taken.
///
/// Until an old glibc has threads it is a plain flag, which then looks like an ordinary mutex.
pub struct Lease {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    /// The thread pointer of the last to renew it, until it is released.
    holder: AtomicUsize,
}

// SAFETY: a pthread mutex is made to be shared.
unsafe impl Sync for Lease {}

impl Lease {
    pub const fn new() -> Self {
        Self {
            mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
            holder: AtomicUsize::new(0),
        }
    }

    /// Takes the lease for this thread, whatever state it was in.
    ///
    /// # Safety
    /// No living thread holds it or is trying to take it.
    pub unsafe fn renew(&'static self) {
        let Some(pthread) = pthread::functions() else {
            return self.flag().store(1, Relaxed);
        };
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first, and the caller has the mutex to itself.
        unsafe {
            if self.holder.load(Relaxed) == tls::thread_pointer() {
                clib::let_go_after_fork(self.mutex.get());
            }
            clib::robust_attributes(pthread, attributes.as_mut_ptr());
            libc::pthread_mutex_init(self.mutex.get(), attributes.as_ptr());
        }
        self.try_take();
        self.holder.store(tls::thread_pointer(), Relaxed);
    }

    /// Takes the lease if it is free or its holder has died.
    pub fn try_take(&'static self) -> bool {
        let Some(pthread) = pthread::functions() else {
            // The Acquire pairs with `release`.
            return self.flag().compare_exchange(0, 1, Acquire, Relaxed).is_ok();
        };
        // SAFETY: the mutex is initialised and never moves.
        unsafe {
            match (pthread.pthread_mutex_trylock)(self.mutex.get()) {
                libc::EOWNERDEAD => (pthread.pthread_mutex_consistent)(self.mutex.get()) == 0,
                status => status == 0,
            }
        }
    }

    /// # Safety
    /// This thread holds the lease, and is done with what it guards.
    pub unsafe fn release(&'static self) {
        self.holder.store(0, Relaxed);
        if pthread::functions().is_none() {
            return self.flag().store(0, Release);
        }
        // SAFETY: by the caller's contract.
        unsafe { libc::pthread_mutex_unlock(self.mutex.get()) };
    }

    fn flag(&self) -> &AtomicU32 {
        // SAFETY: a mutex starts with a word that is only ever used atomically.
        unsafe { AtomicU32::from_ptr(self.mutex.get().cast()) }
    }
}

impl Default for Lease {
    fn default() -> Self {
        Self::new()
    }
}
