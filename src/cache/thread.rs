//! A thread's record, and the one way to its cache.
//!
//! A thread sets its busy flag, and only then reads which cache it has. To reclaim a cache, another
//! thread revokes it, waits for pending stores, and then reads that the flag is clear. A fence on the
//! owner's side would cost more than `malloc` does, and sandboxes kill a process for `membarrier`.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, compiler_fence};

use super::bins::{DISABLED, ThreadCache};
use super::registry::CacheHandle;
use crate::arena::Home;
use crate::collections::{HasLinks, Links};
use crate::policy::tuning::{SHORT_TICK_INTERVAL, TICK_INTERVAL};
use crate::sys::{self, Lease};

#[repr(C)]
pub struct Thread {
    /// Not a byte, which some processors store by rewriting the word around it.
    is_busy: AtomicU32,
    frees_until_tick: Cell<i32>,
    /// The cache of `handle`, or the disabled one.
    cache: AtomicPtr<ThreadCache>,
    /// The cache while it is revoked. Whoever swaps it out has it: the thread, or a reclaimer.
    revoked: AtomicPtr<ThreadCache>,
    pub(super) home: Home,
    last_tick_ms: Cell<u32>,
    pub(super) uncached_call_count: Cell<u16>,
    is_placeholder: bool,
    // The registry's lock guards the rest.
    pub(super) handle: Cell<Option<&'static CacheHandle>>,
    links: Links<&'static Thread>,
    pub(super) lease: Lease,
}

// SAFETY: the cells are the thread's own, or are guarded by the registry's lock as marked.
unsafe impl Sync for Thread {}

/// Stands in for a thread's record. Many threads share one, so only its busy flag is ever written,
/// and that is never read.
#[repr(transparent)]
pub struct Placeholder(Thread);

impl Placeholder {
    pub const fn new() -> Self {
        Self(Thread::new(true))
    }

    #[inline(always)]
    pub fn thread(&self) -> &Thread {
        &self.0
    }
}

impl Thread {
    pub(super) const fn new(is_placeholder: bool) -> Self {
        Self {
            is_busy: AtomicU32::new(0),
            frees_until_tick: Cell::new(0),
            cache: AtomicPtr::new((&raw const DISABLED).cast_mut()),
            revoked: AtomicPtr::new(ptr::null_mut()),
            home: Cell::new(None),
            last_tick_ms: Cell::new(0),
            uncached_call_count: Cell::new(0),
            is_placeholder,
            handle: Cell::new(None),
            links: Links::new(),
            lease: Lease::new(),
        }
    }

    #[inline(always)]
    pub fn is_placeholder(&self) -> bool {
        self.is_placeholder
    }

    /// For the record's own thread. Calls do not nest.
    #[inline(always)]
    pub fn with_cache<T>(&self, use_cache: impl FnOnce(&'static ThreadCache) -> T) -> T {
        self.is_busy.store(1, Relaxed);
        compiler_fence(SeqCst);
        // SAFETY: caches are never freed.
        let result = use_cache(unsafe { &*self.cache.load(Relaxed) });
        // Pairs with the load in `reclaim`.
        self.is_busy.store(0, Release);
        result
    }

    /// For the record's own thread. A placeholder has a new home for each call.
    #[inline(always)]
    pub fn with_home<T>(&self, use_home: impl FnOnce(&Home) -> T) -> T {
        let temporary = Home::new(None);
        use_home(if self.is_placeholder {
            &temporary
        } else {
            &self.home
        })
    }

    pub(super) fn set_cache(&self, cache: &'static ThreadCache) {
        self.cache.store(ptr::from_ref(cache).cast_mut(), SeqCst);
    }

    /// Makes the thread leave its fast paths. The caller holds the registry's lock.
    pub(super) fn revoke(&self) {
        let cache = self.cache.swap((&raw const DISABLED).cast_mut(), SeqCst);
        if !ptr::eq(cache, &DISABLED) {
            sys::may_be_preempted();
            self.revoked.store(cache, SeqCst);
        }
    }

    pub(super) fn is_revoked(&self) -> bool {
        !self.revoked.load(Relaxed).is_null()
    }

    pub(super) fn take_revoked(&self) -> Option<&'static ThreadCache> {
        sys::may_be_preempted();
        // SAFETY: caches are never freed.
        unsafe { self.revoked.swap(ptr::null_mut(), SeqCst).as_ref() }
    }

    /// Whether another thread has taken the revoked cache. That thread holds the registry's lock, and
    /// has waited for pending stores since the last revocation.
    pub(super) fn reclaim(&self) -> bool {
        self.is_busy.load(Acquire) == 0 && self.take_revoked().is_some()
    }

    /// Counts `free_count` frees, and returns whether it is time to read the clock. Not for a placeholder.
    #[inline(always)]
    pub fn count_frees(&self, free_count: i32) -> bool {
        self.frees_until_tick
            .update(|count| count.wrapping_sub(free_count));
        self.frees_until_tick.get() < 0
    }

    /// Starts the next interval, which is short if the thread calls seldom or work is pending.
    pub fn restart_tick(&self, now_ms: u64, is_work_pending: bool) {
        let is_short = self.last_tick_ms.replace(now_ms as u32) != now_ms as u32 || is_work_pending;
        (self.frees_until_tick).set(if is_short {
            SHORT_TICK_INTERVAL - 1
        } else {
            TICK_INTERVAL
        });
    }

    /// Does what the kernel does when a thread dies.
    ///
    /// # Safety
    /// The record is the calling thread's, which will not use it again.
    #[cfg(any(test, fuzzing))]
    pub unsafe fn end_lease(&'static self) {
        // SAFETY: by the caller's contract.
        unsafe { self.lease.release() };
    }
}

impl PartialEq for Thread {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl HasLinks for &'static Thread {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}
