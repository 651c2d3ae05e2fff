//! Taking slots and chunks from a thread's arena, and supplying what that lacks.
//!
//! Resident memory comes first: the arena's own, and then another's surplus. Only then are clean
//! pages used. Whatever needs a system call is done between attempts, with the arena unlocked.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::{Arena, ArenaGuard, ArenaState, Arenas, Home, LiveChunk};
use crate::pages::{is_densely_written, uses_huge_pages};
use crate::policy::tuning::{
    MAX_DENSE_BLOCK_SIZE, MIN_HUGE_PAGE_USAGE, MIN_SURPLUS, PARTITION_SLAB_COUNT, PROBE_COUNT,
    SLACK_DIVISOR,
};
use crate::policy::{Counter, Site};
use crate::segment::{Allocation, Layout, MAX_BLOCK_SIZE, Shortage, Stage};
use crate::size::{ALIGN, HUGE_PAGE, MIN_CHUNK, SLICE, SizeClass, WORD};
use crate::sys::{self, lock_spinning, round_up};

pub(super) const ROUTE_COUNT: usize = (SizeClass::MAX_EXACT_REQUEST + WORD) / ALIGN + 1;

const SLAB_LAYOUT: Layout = Layout {
    len: SLICE,
    align: SLICE,
    offset: 0,
};

#[derive(Clone, Copy, PartialEq)]
pub enum AllocationError {
    OutOfMemory,
    /// Another thread is forking, and may be waiting for a lock that the caller holds.
    Frozen,
}

type Attempt<'a, T> =
    &'a mut dyn FnMut(&'static Arena, &mut ArenaState, Stage) -> Result<T, Shortage>;

impl Arenas {
    /// The class for a request of at most `MAX_EXACT_REQUEST` bytes, or `SizeClass::NONE`.
    #[inline(always)]
    pub fn get_route(&self, size: usize, site: Site) -> SizeClass {
        let row = self.routes.get((size + WORD - 1) / ALIGN + 1);
        SizeClass::from_byte(row.map_or(0, |row| row[site.partition()].load(Relaxed)))
    }

    /// Routes the requests of a small class to its partitions, or to the class itself if they have
    /// no route yet. Returns whether that changed anything.
    pub fn set_routes(&self, class: SizeClass, is_partitioned: bool) -> bool {
        let partitions = class.get_partitions().filter(|_| is_partitioned);
        let last_row = class.block_size() / ALIGN;
        // Requests for less than the smallest chunk have a row of their own.
        let first_row = if class.block_size() == MIN_CHUNK {
            0
        } else {
            last_row
        };
        let mut is_changed = false;
        for row in self.routes.iter().take(last_row + 1).skip(first_row) {
            for (entry, target) in row.iter().zip(partitions.unwrap_or([class; _])) {
                let current = entry.load(Relaxed);
                // A store would take the line from every thread that allocates.
                if current != target.to_byte() && (current == 0 || partitions.is_some()) {
                    is_changed |= entry
                        .compare_exchange(current, target.to_byte(), Relaxed, Relaxed)
                        .is_ok();
                }
            }
        }
        is_changed
    }

    /// Runs `attempt` until it succeeds. `is_dense` predicts whether the memory will be written.
    #[inline(always)]
    fn allocate_with<T>(
        &'static self,
        home: &Home,
        is_dense: impl Fn() -> bool,
        mut attempt: impl FnMut(&'static Arena, &mut ArenaState, Stage) -> Result<T, Shortage>,
    ) -> Result<T, AllocationError> {
        let (arena, mut state) = self.lock_home(home).ok_or(AllocationError::Frozen)?;
        state.is_active = true;
        arena.surplus_bytes.store(0, Relaxed);
        if let Ok(result) = attempt(arena, &mut state, Stage::Resident) {
            return Ok(result);
        }
        // Copies, so that the closures' captures need no address on the common path.
        self.allocate_non_resident(home, (arena, state), &{ is_dense }, &mut { attempt })
    }

    #[inline(never)]
    fn allocate_non_resident<T>(
        &'static self,
        home: &Home,
        (mut arena, mut state): (&'static Arena, ArenaGuard),
        is_dense: &dyn Fn() -> bool,
        attempt: Attempt<T>,
    ) -> Result<T, AllocationError> {
        if let Some(result) = self.borrow(arena, &mut state, attempt) {
            return Ok(result);
        }
        let mut stage = Stage::Unadvised;
        loop {
            let shortage = match attempt(arena, &mut state, stage) {
                Ok(result) => return Ok(result),
                Err(shortage) => shortage,
            };
            let mapping = self.supply(arena, state, shortage, &mut stage, is_dense)?;
            let Some(locked) = self.lock_home(home) else {
                // SAFETY: the mapping is new, and in no arena.
                mapping.inspect(|mapping| _ = unsafe { sys::unmap(mapping.start, mapping.len()) });
                return Err(AllocationError::Frozen);
            };
            (arena, state) = locked;
            mapping
                .into_iter()
                .for_each(|mapping| self.add_mapping(arena, &mut state, mapping));
        }
    }

    fn add_mapping(&self, arena: &Arena, state: &mut ArenaState, mapping: Range<usize>) {
        (self.pages.map).set_entries(mapping.clone(), SizeClass::CHUNKS, arena.address());
        state.segments.add_mapping(mapping);
        state.max_mapped_bytes = state.max_mapped_bytes.max(state.segments.mapped_bytes);
    }

    /// Unlocks the arena and remedies a shortage. Returns a new mapping, for the caller to add.
    fn supply(
        &self,
        arena: &Arena,
        mut state: ArenaGuard,
        shortage: Shortage,
        stage: &mut Stage,
        is_dense: &dyn Fn() -> bool,
    ) -> Result<Option<Range<usize>>, AllocationError> {
        match shortage {
            Shortage::Advice(range) => {
                let live_bytes = state.segments.get_used_bytes() - state.slabs.free_bytes;
                let is_eligible = live_bytes + range.len() >= MIN_HUGE_PAGE_USAGE + HUGE_PAGE
                    && uses_huge_pages(&self.pages.options);
                state.limit.has_huge_pages |= is_eligible;
                drop(state);
                if is_eligible && is_dense() {
                    self.pages.advise_segment(range, &arena.counters);
                }
                *stage = Stage::Advised;
                Ok(None)
            }
            Shortage::AddressSpace { alone, after_top } => {
                let top_end = state.segments.get_top_end();
                let preferred_len = state.segments.get_growth_len(alone);
                drop(state);
                // A mapping that does not extend the top is too short only until the next attempt.
                let mapping = (alone < MAX_BLOCK_SIZE).then(|| {
                    (self.pages.map_segment(top_end, preferred_len)).or_else(|| {
                        self.pages
                            .map_segment(top_end, round_up(after_top.max(1), SLICE))
                    })
                });
                mapping
                    .flatten()
                    .map(Some)
                    .ok_or(AllocationError::OutOfMemory)
            }
            Shortage::Metadata | Shortage::ResidentMemory => {
                drop(state);
                self.pages
                    .metadata
                    .grow(SLICE / 2)
                    .map(|()| None)
                    .ok_or(AllocationError::OutOfMemory)
            }
        }
    }

    /// Allocates from the resident memory of an arena that has freed much since it last allocated.
    fn borrow<T>(
        &'static self,
        arena: &Arena,
        state: &mut ArenaState,
        attempt: Attempt<T>,
    ) -> Option<T> {
        self.first.get_next()?;
        for _ in 0..PROBE_COUNT {
            let victim = state.victim.unwrap_or(&self.first);
            if !ptr::eq(victim, arena)
                && victim.surplus_bytes.load(Relaxed)
                    >= MIN_SURPLUS.max(victim.inherited_bytes.load(Relaxed) / SLACK_DIVISOR)
                && let Some(mut victim_state) = victim.state.try_lock()
            {
                let get_free_bytes =
                    |state: &ArenaState| state.segments.free_bytes + state.slabs.free_bytes;
                self.drain_deferred(victim, &mut victim_state);
                let old_free_bytes = get_free_bytes(&victim_state);
                if let Ok(result) = attempt(victim, &mut victim_state, Stage::Resident) {
                    let taken_bytes = old_free_bytes.saturating_sub(get_free_bytes(&victim_state));
                    let surplus_bytes = victim.surplus_bytes.load(Relaxed);
                    victim
                        .surplus_bytes
                        .store(surplus_bytes.saturating_sub(taken_bytes), Relaxed);
                    return Some(result);
                }
            }
            state.victim = victim.get_next();
        }
        None
    }

    #[inline(always)]
    fn record_allocation(&self, arena: &Arena, state: &mut ArenaState, allocation: &Allocation) {
        if allocation.clean_bytes != 0 {
            self.record_growth(arena, state, allocation.clean_bytes, allocation.was_purged);
        }
    }

    #[inline(never)]
    fn record_growth(
        &self,
        arena: &Arena,
        state: &mut ArenaState,
        clean_bytes: usize,
        was_purged: bool,
    ) {
        let usage = self.get_usage(state);
        let raised_bytes = state.limit.record_growth(clean_bytes, was_purged, usage);
        arena.counters.add(Counter::LimitRaisedBytes, raised_bytes);
        arena
            .has_peak_debt
            .store(state.limit.peak_debt != 0, Relaxed);
    }

    fn predict_dense(&self, block_size: usize) -> bool {
        block_size <= MAX_DENSE_BLOCK_SIZE || self.pages.density.predict_dense(block_size)
    }

    /// A chunk with a zero header. If `is_sampled`, its density is sampled when it is freed.
    #[inline(always)]
    pub fn allocate_chunk(
        &'static self,
        home: &Home,
        layout: Layout,
        is_sampled: bool,
    ) -> Result<Allocation, AllocationError> {
        let is_dense = move || self.predict_dense(layout.len);
        self.allocate_with(
            home,
            is_dense,
            #[inline(always)]
            move |arena, state, stage| {
                let allocation = state.segments.allocate(layout, stage)?;
                self.record_allocation(arena, state, &allocation);
                if is_sampled {
                    state.segments.mark_sampled(allocation.chunk);
                }
                Ok(allocation)
            },
        )
    }

    /// Puts at least one block of `class` at the end of `entries`, which is not empty, with zero
    /// headers. Returns how many. Chunks after the first come only from resident memory.
    #[inline(always)]
    pub fn refill(
        &'static self,
        home: &Home,
        class: SizeClass,
        entries: &[Cell<usize>],
    ) -> Result<usize, AllocationError> {
        if !class.is_slab() {
            return self.refill_chunks(home, class, entries);
        }
        // Every slot's header is written, so slabs are dense.
        self.allocate_with(
            home,
            || true,
            #[inline(always)]
            |arena, state, stage| {
                if state.slabs.get_fullest(class).is_none() {
                    self.add_slab(arena, state, class, stage)?;
                }
                Ok(state.slabs.take(class, entries))
            },
        )
    }

    #[inline(never)]
    fn refill_chunks(
        &'static self,
        home: &Home,
        class: SizeClass,
        entries: &[Cell<usize>],
    ) -> Result<usize, AllocationError> {
        let layout = Layout::for_block(class.block_size(), ALIGN);
        let is_dense = move || self.predict_dense(layout.len);
        self.allocate_with(home, is_dense, |arena, state, mut stage| {
            for (count, entry) in entries.iter().rev().enumerate() {
                let allocation = match state.segments.allocate(layout, stage) {
                    Err(_) if count != 0 => return Ok(count),
                    result => result?,
                };
                self.record_allocation(arena, state, &allocation);
                entry.set(allocation.chunk.block().address());
                stage = Stage::Resident;
            }
            Ok(entries.len())
        })
    }

    #[inline(never)]
    fn add_slab(
        &self,
        arena: &Arena,
        state: &mut ArenaState,
        class: SizeClass,
        stage: Stage,
    ) -> Result<(), Shortage> {
        if state.slabs.get_slab_count(class) >= PARTITION_SLAB_COUNT
            && class.get_partitions().is_some()
        {
            arena.counters.add(
                Counter::PartitionsOpened,
                self.set_routes(class, true).into(),
            );
        }
        if state
            .slabs
            .reuse_from_partition(class, &self.pages)
            .is_some()
        {
            return Ok(());
        }
        state
            .slabs
            .reserve_descriptor(arena.address(), &self.pages)?;
        let allocation = match state.segments.allocate(SLAB_LAYOUT, stage) {
            Err(Shortage::ResidentMemory) => {
                let reused_bytes = state.slabs.reuse_from_other_class(class, &self.pages)?;
                arena.counters.add(Counter::CrossClassBytes, reused_bytes);
                return Ok(());
            }
            result => result?,
        };
        self.record_allocation(arena, state, &allocation);
        // The first page may hold a free chunk's old metadata, so it is cleared.
        let (base, zeroed) = (allocation.chunk.start(), &allocation.zeroed);
        let is_zeroed = zeroed.start <= base + sys::page_size() && zeroed.end >= base + SLICE;
        if is_zeroed {
            // SAFETY: the chunk is this thread's, and longer than a page.
            unsafe { allocation.chunk.block().fill(0, sys::page_size() - ALIGN) };
        }
        state
            .slabs
            .add(allocation.chunk, class, is_zeroed, &self.pages);
        Ok(())
    }

    /// Whether a lone thread's block should be a chunk, so that a small process touches few pages.
    pub fn should_bypass_slabs(&'static self, home: &Home, class: SizeClass) -> bool {
        self.lock_home(home)
            .is_some_and(|(_, mut state)| state.slabs.should_bypass(class))
    }

    /// Extends a chunk in place to a block size in `lens`, and returns it. `None` if it has to move.
    #[inline(always)]
    pub fn grow_chunk(&'static self, old: LiveChunk, lens: Range<usize>) -> Option<usize> {
        let (arena, mut stage) = (
            self.get_owner(old.chunk.block().address()),
            Stage::Unadvised,
        );
        let mut state = lock_spinning(&arena.state)?;
        loop {
            let shortage = match state.segments.grow(old.chunk, lens.clone(), stage)? {
                Ok(allocation) => {
                    self.record_allocation(arena, &mut state, &allocation);
                    return Some(allocation.block_size);
                }
                Err(shortage) => shortage,
            };
            state = self.supply_for_growth(arena, state, old, shortage, &mut stage)?;
        }
    }

    /// The block's own contents predict the density of what is added to it.
    #[cold]
    fn supply_for_growth(
        &self,
        arena: &'static Arena,
        state: ArenaGuard,
        old: LiveChunk,
        shortage: Shortage,
        stage: &mut Stage,
    ) -> Option<ArenaGuard> {
        // SAFETY: the caller owns the block, and `realloc` may read all of it.
        let is_dense = || unsafe { is_densely_written(old.get_usable_bytes(), |_| true) };
        let mapping = self.supply(arena, state, shortage, stage, &is_dense).ok()?;
        let mut state = lock_spinning(&arena.state);
        match (&mut state, mapping) {
            (Some(state), Some(mapping)) => self.add_mapping(arena, state, mapping),
            // SAFETY: the mapping is new, and in no arena.
            (None, Some(mapping)) => _ = unsafe { sys::unmap(mapping.start, mapping.len()) },
            (_, None) => {}
        }
        state
    }
}
