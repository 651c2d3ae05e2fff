//! Threads' records and caches, and their reuse. Neither is ever freed.
//!
//! A thread's exit hook may never run, so each thread also holds a lease that proves its death. The
//! registry's holder may be preempted, so no allocation or free waits for it.

use std::cell::Cell;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::bins::{DISABLED, ThreadCache};
use super::thread::Thread;
use crate::arena::{Arena, Arenas};
use crate::collections::{HasLinks, Linked, Links, List};
use crate::policy::tuning::{CALLS_PER_CACHE, FORK_TIMEOUT, PROBE_COUNT};
use crate::policy::{Counter, WorkBudget};
use crate::size::SizeClass;
use crate::sys::{self, Mutex, MutexGuard, lock_spinning, lock_unless_frozen};

/// Apart from its cache, so that an unused one has no resident page.
pub struct CacheHandle {
    cache: &'static ThreadCache,
    /// Links all that there are, for readers outside the process.
    older: Option<&'static CacheHandle>,
    links: Links<&'static CacheHandle>,
}

// SAFETY: the registry's lock guards the links.
unsafe impl Sync for CacheHandle {}

impl CacheHandle {
    pub const CACHE_OFFSET: usize = offset_of!(Self, cache);
    pub const OLDER_OFFSET: usize = offset_of!(Self, older);
}

impl PartialEq for CacheHandle {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl HasLinks for &'static CacheHandle {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

/// Every record is in one of the first three lists. All zeros is an empty one.
pub struct Registry {
    owners: List<&'static Thread>,
    uncached: List<&'static Thread>,
    vacant: List<&'static Thread>,
    /// Caches that no thread has, but that may still hold blocks and resident pages.
    orphaned: List<&'static CacheHandle>,
    newest_handle: Option<&'static CacheHandle>,
}

impl Registry {
    pub const NEWEST_HANDLE_OFFSET: usize = offset_of!(Self, newest_handle);
}

/// A way to lock the registry, which may give up.
type Lock = fn(&Mutex<Registry>) -> Option<MutexGuard<Registry>>;

#[repr(C, align(64))]
pub struct Threads {
    /// How many threads have a cache. It changes under the registry's lock, as the next one does.
    pub cache_count: AtomicUsize,
    /// How many threads have ever had a record.
    attached_count: AtomicUsize,
    /// A stack of empty caches, which is pushed without the lock.
    purged: AtomicPtr<CacheHandle>,
    pub registry: Mutex<Registry>,
}

/// Empties a cache that the caller has. Returns an arena that is now due a purge.
fn flush(cache: &ThreadCache, arenas: &Arenas) -> Option<&'static Arena> {
    let mut due_arena = None;
    cache.flush(|blocks| due_arena = arenas.release(blocks).or(due_arena));
    due_arena
}

fn count(arenas: &Arenas, thread: &Thread, counter: Counter) {
    thread
        .home
        .get()
        .unwrap_or(&arenas.first)
        .counters
        .add(counter, 1);
}

impl Threads {
    pub fn is_single_threaded(&self) -> bool {
        self.attached_count.load(Relaxed) <= 1
    }

    /// A record for the calling thread, until it detaches or dies. `None` if the registry is busy.
    #[cold]
    pub fn attach(&self, arenas: &'static Arenas) -> Option<&'static Thread> {
        let mut registry = lock_spinning(&self.registry)?;
        if registry.vacant.front().is_none() {
            self.find_dead_thread(&mut registry);
        }
        let thread = registry.vacant.pop_front().or_else(|| {
            let record = arenas.pages.metadata.try_allocate::<Thread>()?;
            // SAFETY: the memory is this record's permanently.
            unsafe {
                record.write(Thread::new(false));
                Some(record.as_ref())
            }
        });
        let Some(thread) = thread else {
            drop(registry);
            arenas.pages.metadata.grow(size_of::<Thread>())?;
            return self.attach(arenas);
        };
        thread.uncached_call_count.set(0);
        registry.uncached.push_back(thread);
        // SAFETY: the record is new or was vacant, and others probe only with the registry locked.
        unsafe { thread.lease.renew() };
        let thread_index = self.attached_count.fetch_add(1, Relaxed);
        drop(registry);
        // A successor takes over the arena, and so the free memory, of the thread that has ended.
        let previous_home = thread.home.get().filter(|arena| !arena.is_inherited());
        thread
            .home
            .set(previous_home.or_else(|| arenas.choose_initial(thread_index)));
        Some(thread)
    }

    /// Probes the newest record without a cache, and some others in turn.
    fn find_dead_thread(&self, registry: &mut Registry) {
        let newest = registry.uncached.back();
        let others = [(); PROBE_COUNT].map(|()| registry.uncached.rotate());
        if let Some(thread) = newest
            .into_iter()
            .chain(others.into_iter().flatten())
            .find(|thread| thread.lease.try_take())
        {
            // SAFETY: the lease was taken just now.
            unsafe { self.vacate(registry, thread) };
        }
    }

    /// The thread is not using its cache, and will not again.
    fn take_handle(
        &self,
        registry: &mut Registry,
        thread: &'static Thread,
    ) -> Option<&'static CacheHandle> {
        let handle = thread.handle.take()?;
        thread.set_cache(&DISABLED);
        thread.take_revoked();
        registry.owners.remove(thread);
        registry.uncached.push_back(thread);
        self.cache_count.fetch_sub(1, Relaxed);
        Some(handle)
    }

    /// # Safety
    /// The caller holds the record's lease, and has finished with its cache.
    unsafe fn vacate(&self, registry: &mut Registry, thread: &'static Thread) {
        if let Some(handle) = self.take_handle(registry, thread) {
            registry.orphaned.push_front(handle);
        }
        registry.uncached.remove(thread);
        registry.vacant.push_front(thread);
        // SAFETY: by the caller's contract.
        unsafe { thread.lease.release() };
    }

    /// # Safety
    /// The record is the calling thread's, which will not use it again.
    pub unsafe fn detach(&self, thread: &'static Thread) {
        // SAFETY: by the caller's contract.
        unsafe {
            match lock_unless_frozen(&self.registry, FORK_TIMEOUT) {
                Some(mut registry) => self.vacate(&mut registry, thread),
                // A fork handler may be waiting for this thread to end. It is found dead later.
                None => thread.lease.release(),
            }
        }
    }

    /// Flushes the calling thread's cache. Returns an arena that is now due a purge.
    pub fn flush_own(&self, thread: &Thread, arenas: &Arenas) -> Option<&'static Arena> {
        thread.with_cache(|cache| match cache.is_disabled() {
            true => self.restore_revoked(thread, arenas).and(thread.home.get()),
            false => {
                count(arenas, thread, Counter::CachesFlushed);
                flush(cache, arenas)
            }
        })
    }

    /// The thread's own cache, flushed, if it was revoked and has not been reclaimed.
    fn restore_revoked(&self, thread: &Thread, arenas: &Arenas) -> Option<&'static ThreadCache> {
        let cache = thread.is_revoked().then(|| thread.take_revoked())??;
        // First, so that a revocation for new settings is not lost meanwhile.
        thread.set_cache(cache);
        flush(cache, arenas);
        count(arenas, thread, Counter::CachesFlushed);
        Some(cache)
    }

    /// For a busy thread that has found its cache disabled: its own again, a new one, or none.
    #[cold]
    pub fn acquire_cache(&self, thread: &'static Thread, arenas: &Arenas) -> &'static ThreadCache {
        if thread.is_placeholder() {
            return &DISABLED;
        }
        (self
            .restore_revoked(thread, arenas)
            .or_else(|| self.grant(thread, arenas)))
        .unwrap_or(&DISABLED)
    }

    fn grant(&self, thread: &'static Thread, arenas: &Arenas) -> Option<&'static ThreadCache> {
        let call_count = thread.uncached_call_count.get();
        thread.uncached_call_count.set(call_count.saturating_add(1));
        if usize::from(call_count) < CALLS_PER_CACHE * self.cache_count.load(Relaxed) {
            return None;
        }
        let mut registry = self
            .registry
            .try_lock()
            .filter(|_| thread.handle.get().is_none())?;
        let unused = registry
            .orphaned
            .pop_front()
            .or_else(|| self.pop_purged(&mut registry));
        let Some(handle) = unused.or_else(|| Self::create_cache(&mut registry, arenas)) else {
            drop(registry);
            thread.uncached_call_count.set(0);
            arenas
                .pages
                .metadata
                .grow(size_of::<(ThreadCache, [CacheHandle; 2])>());
            return None;
        };
        registry.uncached.remove(thread);
        registry.owners.push_back(thread);
        thread.handle.set(Some(handle));
        thread.set_cache(handle.cache);
        self.cache_count.fetch_add(1, Relaxed);
        drop(registry);
        thread.uncached_call_count.set(0);
        flush(handle.cache, arenas);
        count(arenas, thread, Counter::CachesGranted);
        Some(handle.cache)
    }

    fn create_cache(registry: &mut Registry, arenas: &Arenas) -> Option<&'static CacheHandle> {
        let cache = arenas.pages.metadata.try_allocate::<ThreadCache>()?;
        let handle = arenas.pages.metadata.try_allocate::<CacheHandle>()?;
        // SAFETY: zeros are an empty cache, and neither record is ever freed.
        unsafe {
            handle.write(CacheHandle {
                cache: cache.as_ref(),
                older: registry.newest_handle,
                links: Links::new(),
            });
            registry.newest_handle = Some(handle.as_ref());
        }
        registry.newest_handle
    }

    /// Flushes and purges orphaned caches for as long as the budget lasts, each with the registry
    /// unlocked. Returns whether none is left.
    pub fn release_orphaned(&self, arenas: &Arenas, budget: &mut WorkBudget, lock: Lock) -> bool {
        while !budget.is_exhausted() {
            let Some(handle) =
                lock(&self.registry).and_then(|mut registry| registry.orphaned.pop_front())
            else {
                return true;
            };
            flush(handle.cache, arenas);
            // SAFETY: the cache is empty, and no thread has it.
            unsafe { handle.cache.purge() };
            budget.charge(size_of::<ThreadCache>());
            // Release pairs with the load in `pop_purged`.
            self.purged.update(Release, Relaxed, |next| {
                // SAFETY: handles are never freed.
                handle.set_next(unsafe { next.as_ref() });
                std::ptr::from_ref(handle).cast_mut()
            });
        }
        false
    }

    /// Only the registry's holder pops, so the stack has no ABA problem.
    fn pop_purged(&self, _: &mut Registry) -> Option<&'static CacheHandle> {
        let get_next = |handle: *mut CacheHandle| {
            // SAFETY: handles are never freed.
            let handle: &'static CacheHandle = unsafe { handle.as_ref() }?;
            Some(handle.next().map_or(std::ptr::null_mut(), |next| {
                std::ptr::from_ref(next).cast_mut()
            }))
        };
        // SAFETY: as above.
        unsafe {
            self.purged
                .try_update(Acquire, Acquire, get_next)
                .ok()?
                .as_ref()
        }
    }

    /// Visits the next `count` threads that have caches. One that is still revoked loses its cache,
    /// which becomes orphaned; the others are revoked.
    pub fn visit_owners(&self, registry: &mut Registry, count: usize, arenas: &Arenas) {
        let mut has_waited = false;
        for _ in 0..count.min(self.cache_count.load(Relaxed)) {
            let Some(thread) = registry.owners.rotate() else {
                return;
            };
            if !thread.is_revoked() {
                thread.revoke();
                continue;
            }
            // Whatever is revoked now was so before this call, since only the lock's holder revokes.
            if !std::mem::replace(&mut has_waited, true) {
                sys::wait_for_pending_stores();
            }
            if thread.reclaim()
                && let Some(handle) = self.take_handle(registry, thread)
            {
                registry.orphaned.push_front(handle);
                arenas.first.counters.add(Counter::CachesReclaimed, 1);
            }
        }
    }

    /// Makes every thread but `this` flush its cache before it uses it again.
    pub fn revoke_others(&self, registry: &Registry, this: &Thread) {
        registry
            .owners
            .iter()
            .filter(|&thread| thread != this)
            .for_each(Thread::revoke);
    }

    /// Empties the cache of every other thread that is not allocating just now.
    pub fn reclaim_all(&self, this: &Thread, arenas: &Arenas) {
        let lock: Lock = |registry| lock_unless_frozen(registry, FORK_TIMEOUT);
        if let Some(mut registry) = lock(&self.registry) {
            self.revoke_others(&registry, this);
            self.visit_owners(&mut registry, usize::MAX, arenas);
        }
        self.release_orphaned(arenas, &mut { WorkBudget::UNLIMITED }, lock);
    }

    /// The bytes in the calling thread's cache, even while it is revoked.
    pub fn count_cached_bytes(
        &self,
        thread: &Thread,
        get_block_size: impl Fn(SizeClass, usize) -> usize,
    ) -> usize {
        let _no_reclaimer = self.registry.lock();
        let Some(handle) = thread.handle.get() else {
            return 0;
        };
        let get_block_size = &get_block_size;
        let classes = SizeClass::all();
        classes
            .flat_map(|class| {
                handle
                    .cache
                    .get_blocks(class)
                    .iter()
                    .map(Cell::get)
                    .map(move |block| get_block_size(class, block))
            })
            .sum()
    }

    /// Forgets the other threads in a forked child. Their caches may be half written, and touching
    /// their records would copy the pages.
    ///
    /// # Safety
    /// The process has only this thread, and the record is its own.
    pub unsafe fn keep_only(&self, thread: &'static Thread, leaves_arena: bool) {
        let registry = &mut *self.registry.lock();
        (registry.owners, registry.uncached) = (List::EMPTY, List::EMPTY);
        self.cache_count
            .store(thread.handle.get().is_some().into(), Relaxed);
        if thread.is_placeholder() {
            return;
        }
        match thread.handle.get() {
            Some(_) => registry.owners.push_back(thread),
            None => registry.uncached.push_back(thread),
        }
        if leaves_arena {
            thread.home.set(None);
            thread.revoke();
        }
        // SAFETY: by the caller's contract.
        unsafe { thread.lease.renew() };
    }

    #[cfg(any(test, fuzzing))]
    pub fn audit(&self) {
        let registry = self.registry.lock();
        assert_eq!(
            registry.owners.iter().count(),
            self.cache_count.load(Relaxed)
        );
        assert!(
            registry
                .owners
                .iter()
                .all(|thread| thread.handle.get().is_some())
        );
        let mut others = registry.uncached.iter().chain(registry.vacant.iter());
        assert!(others.all(|thread| thread.handle.get().is_none() && !thread.is_revoked()));
    }
}
