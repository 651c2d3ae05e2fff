//! Which arena a thread allocates from.
//!
//! Threads share the first arena until one finds it locked, and moves to the arena of its CPU. So
//! threads that take turns share memory, and the number of arenas follows how many run at once. If
//! that one's holder has been preempted, the thread probes further instead of sleeping.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Arena, ArenaGuard, Arenas, SLOT_COUNT};
use crate::policy::Counter;
use crate::policy::tuning::FORK_TIMEOUT;
use crate::size::HUGE_PAGE;
use crate::sys::{self, lock_spinning, lock_unless_frozen};

/// A thread's current arena, if it has chosen one.
pub type Home = Cell<Option<&'static Arena>>;

/// Coprime to most slot counts, and far enough not to land on a neighbouring CPU's slot.
const PROBE_STRIDE: usize = 97;

impl Arenas {
    fn get_slot_count(&self) -> usize {
        match self.pages.options.arena_max.get() {
            0 => SLOT_COUNT,
            max => max.min(SLOT_COUNT),
        }
    }

    /// The arena of a slot, which is created if necessary and possible without blocking.
    fn get_slot(&'static self, index: usize) -> Option<&'static Arena> {
        let index = index.checked_rem(self.get_slot_count())?;
        let slot = self.slots.get(index)?;
        let get_current = || {
            // SAFETY: arenas are never freed. Acquire pairs with the store below.
            let arena =
                unsafe { slot.load(Acquire).as_ref() }.or((index == 0).then_some(&self.first));
            arena.filter(|arena| !arena.is_inherited())
        };
        loop {
            if let Some(arena) = get_current() {
                return Some(arena);
            }
            let mut newest = lock_spinning(&self.list)?;
            if get_current().is_none() {
                let Some(arena) = self.create_arena(&mut newest) else {
                    drop(newest);
                    self.pages.metadata.grow(size_of::<Arena>())?;
                    continue;
                };
                slot.store(ptr::from_ref(arena).cast_mut(), Release);
            }
        }
    }

    fn create_arena(&'static self, newest: &mut Option<&'static Arena>) -> Option<&'static Arena> {
        let previous = newest.unwrap_or(&self.first);
        // SAFETY: zeros are an empty arena, and it is never freed.
        let arena = unsafe { self.pages.metadata.try_allocate::<Arena>()?.as_mut() };
        arena.number = previous.number + 1;
        arena.counters.add(Counter::ArenasCreated, 1);
        if sys::Freeze::is_frozen(&self.list) {
            sys::Freeze::freeze(&arena.state);
        }
        previous.next.store(arena, Release);
        Some(*newest.insert(arena))
    }

    /// The arena for the `thread_index`th thread. A program that sets their number gets them at once.
    pub fn choose_initial(&'static self, thread_index: usize) -> Option<&'static Arena> {
        self.get_slot(if self.pages.options.arena_max.is_on() {
            thread_index
        } else {
            0
        })
    }

    /// Locks the thread's arena, after moving to another if it is busy. `None` during a fork.
    #[inline(always)]
    pub fn lock_home(&'static self, home: &Home) -> Option<(&'static Arena, ArenaGuard)> {
        let locked = home
            .get()
            .and_then(|arena| Some((arena, arena.state.try_lock()?)));
        let (arena, mut state) = locked.or_else(|| self.lock_contended(home))?;
        self.drain_deferred(arena, &mut state);
        Some((arena, state))
    }

    #[cold]
    fn lock_contended(&'static self, home: &Home) -> Option<(&'static Arena, ArenaGuard)> {
        let old = home.get();
        let first_index = if old.is_some() {
            sys::get_cpu_index()
        } else {
            0
        };
        let candidates = (0..self.get_slot_count())
            .map_while(|probe| self.get_slot(first_index + probe * PROBE_STRIDE));
        // Programs spin on threads that allocate, so sleeping is the last resort.
        let (arena, state) = { candidates }
            .find_map(|arena| Some((arena, lock_spinning(&arena.state)?)))
            .or_else(|| {
                let arena = old.unwrap_or(&self.first);
                Some((arena, lock_unless_frozen(&arena.state, FORK_TIMEOUT)?))
            })?;
        home.set(Some(arena));
        (arena.counters).add(
            Counter::ArenaSwitches,
            old.is_some_and(|old| !ptr::eq(old, arena)).into(),
        );
        Some((arena, state))
    }

    /// Makes a forked child leave its parent's larger arenas alone, since each hole that it filled
    /// would copy a page. They lend once the child has freed much of them. Returns whether there were any.
    pub fn mark_inherited(&'static self) -> bool {
        let mut has_inherited = false;
        for arena in self.iter().filter(|_| self.get_slot_count() != 1) {
            let Some(mut state) = arena.state.try_lock() else {
                continue;
            };
            state.limit.reset();
            if state.segments.get_used_bytes() >= HUGE_PAGE {
                arena
                    .inherited_bytes
                    .store(state.segments.get_used_bytes(), Relaxed);
                arena.surplus_bytes.store(0, Relaxed);
                arena.counters.add(Counter::ArenasInherited, 1);
                has_inherited = true;
            }
        }
        has_inherited
    }
}
