//! Allocation: a pop from the thread's cache, or else the choice of a tier.
//!
//! Every function here sets `errno` when it fails. Only a request too large to cache ever purges.

use std::cell::Cell;
use std::hint::cold_path;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{Caller, Heap};
use crate::arena::{AllocationError, Home, TrimMode};
use crate::cache::{Thread, ThreadCache};
use crate::policy::{Counter, Miss, Site, WorkBudget, get_batch_size, get_cache_budget};
use crate::segment::{Layout, OVERHEAD};
use crate::size::{ALIGN, Block, MAX_REQUEST, MIN_CHUNK, SizeClass, WORD, chunk_size, usable_size};
use crate::sys::discard::Purged;
use crate::sys::{errno, page_size, round_down, round_up};

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub chunk_size: usize,
    /// The chunk size that the block should be able to grow to.
    pub reserved_size: usize,
    pub align: usize,
    pub is_zeroed: bool,
}

impl Request {
    #[inline(always)]
    pub fn new(size: usize, align: usize, is_zeroed: bool) -> Option<Self> {
        if size | align > MAX_REQUEST {
            return errno::fail(libc::ENOMEM);
        }
        Some(Self {
            chunk_size: chunk_size(size),
            reserved_size: chunk_size(size),
            align: align.max(ALIGN),
            is_zeroed,
        })
    }

    #[inline(always)]
    pub fn get_class(self) -> Option<SizeClass> {
        match self.align {
            ALIGN => SizeClass::from_chunk_size(self.reserved_size),
            _ => SizeClass::from_aligned(self.reserved_size, self.align),
        }
    }

    /// What glibc compares with its mmap threshold.
    #[inline(always)]
    fn get_padded_size(self) -> usize {
        self.chunk_size
            + if self.align > ALIGN {
                self.align + MIN_CHUNK
            } else {
                0
            }
    }
}

#[inline(always)]
pub(super) fn pop_cached(
    caller: impl Caller,
    class: SizeClass,
    chunk_size: usize,
) -> Option<Block> {
    let block = caller.thread().with_cache(|cache| cache.pop(class))?;
    // SAFETY: the block is now the caller's, and its class was chosen to hold `chunk_size`.
    unsafe { block.write_header(chunk_size, class.block_size()) };
    Some(block)
}

#[inline(always)]
pub fn allocate_from_cache(caller: impl Caller, size: usize, site: Site) -> Option<Block> {
    if size <= SizeClass::MAX_EXACT_REQUEST {
        let class = caller.heap().arenas.get_route(size, site);
        let block = caller.thread().with_cache(|cache| cache.pop(class))?;
        block.set_header(class.exact_header());
        return Some(block);
    }
    cold_path();
    // The sum cannot overflow, since a larger request is in no class.
    let chunk_size = round_up(u32::try_from(size).ok()? as usize + WORD, ALIGN);
    pop_cached(
        caller,
        SizeClass::from_large_chunk_size(chunk_size)?,
        chunk_size,
    )
}

/// `align` is a power of two above [`ALIGN`].
#[inline(always)]
pub fn allocate_aligned_from_cache(
    caller: impl Caller,
    size: usize,
    align: usize,
) -> Option<Block> {
    let chunk_size = chunk_size(u32::try_from(size).ok()? as usize);
    pop_cached(
        caller,
        SizeClass::from_aligned(chunk_size, align)?,
        chunk_size,
    )
}

// The exits from the fast paths cannot unwind, so those need no frame and jump to them.

#[inline(always)]
pub fn allocate(caller: impl Caller, size: usize, site: Site) -> Option<Block> {
    if let Some(block) = allocate_from_cache(caller, size, site) {
        return Some(block);
    }
    cold_path();
    allocate_unaligned(size, site, caller)
}

#[inline(never)]
extern "C" fn allocate_unaligned(size: usize, site: Site, caller: impl Caller) -> Option<Block> {
    let request = Request::new(size, ALIGN, false)?;
    let route =
        (size <= SizeClass::MAX_EXACT_REQUEST).then(|| caller.heap().arenas.get_route(size, site));
    serve(
        caller,
        request,
        route
            .filter(|&class| class != SizeClass::NONE)
            .or(request.get_class()),
    )
}

#[inline(never)]
extern "C" fn allocate_general(
    size: usize,
    align: usize,
    is_zeroed: bool,
    caller: impl Caller,
) -> Option<Block> {
    let request = Request::new(size, align, is_zeroed)?;
    serve_outlined(caller, request, request.get_class())
}

#[inline(always)]
pub fn allocate_zeroed(caller: impl Caller, size: usize) -> Option<Block> {
    let Some(block) = allocate_from_cache(caller, size, Site::ANY) else {
        return allocate_general(size, ALIGN, true, caller);
    };
    // SAFETY: these are the block's usable bytes.
    unsafe { block.fill(0, chunk_size(size) - WORD) };
    Some(block)
}

/// `align` is a power of two.
#[inline(always)]
pub fn allocate_aligned(caller: impl Caller, size: usize, align: usize) -> Option<Block> {
    if align <= ALIGN {
        return allocate(caller, size, Site::ANY);
    }
    allocate_aligned_from_cache(caller, size, align)
        .or_else(|| allocate_general(size, align, false, caller))
}

/// `align` is a power of two.
pub fn allocate_aligned_zeroed(caller: impl Caller, size: usize, align: usize) -> Option<Block> {
    allocate_general(size, align, true, caller)
}

#[inline(never)]
pub(super) fn serve_outlined(
    caller: impl Caller,
    request: Request,
    class: Option<SizeClass>,
) -> Option<Block> {
    serve(caller, request, class)
}

/// Allocates from the cache and slabs if there is a `class`, and else from a segment or a mapping.
#[inline(always)]
fn serve(caller: impl Caller, request: Request, class: Option<SizeClass>) -> Option<Block> {
    let (heap, thread) = (caller.heap(), caller.attached());
    let block = thread.with_home(
        #[inline(always)]
        |home| {
            let is_mapped = heap
                .arenas
                .mapped
                .should_map(request.get_padded_size(), &heap.arenas.pages);
            let block = match is_mapped
                .then(|| heap.allocate_mapped(home, request))
                .flatten()
            {
                Some(block) => block,
                None => (heap.allocate_in_arena(thread, home, request, class))
                    .or_else(|error| heap.recover(thread, home, request, class, error).ok_or(()))
                    .ok()?,
            };
            if request.chunk_size > SizeClass::MAX_BLOCK_SIZE
                && let Some(arena) = home.get().filter(|arena| arena.has_peak_debt())
            {
                heap.arenas
                    .purge(arena, false, &mut WorkBudget::for_call(request.chunk_size));
            }
            Some(block)
        },
    )?;
    let perturb = heap.options().perturb.get();
    if perturb != 0 && !request.is_zeroed {
        // SAFETY: the block is the caller's, and has this many usable bytes.
        unsafe { block.fill(!(perturb as u8), usable_size(block.header())) };
    }
    caller.after_slow_allocation();
    Some(block)
}

impl Heap {
    #[inline(never)]
    fn allocate_mapped(&'static self, home: &Home, request: Request) -> Option<Block> {
        let (arenas, arena) = (&self.arenas, home.get().unwrap_or(&self.arenas.first));
        let block = (arenas.mapped).allocate(
            request.chunk_size,
            request.align,
            &arenas.pages,
            &arena.counters,
        )?;
        arenas.record_mapped_growth(arena, request.chunk_size);
        Some(block)
    }

    /// Maps the block during a fork. Otherwise returns all free memory to the kernel and tries again.
    #[cold]
    fn recover(
        &'static self,
        thread: &'static Thread,
        home: &Home,
        request: Request,
        class: Option<SizeClass>,
        mut error: AllocationError,
    ) -> Option<Block> {
        let request = Request {
            reserved_size: request.chunk_size,
            ..request
        };
        if error == AllocationError::OutOfMemory {
            self.release_all(thread, TrimMode::OutOfMemory);
            let is_mapped = self
                .arenas
                .mapped
                .should_map(request.get_padded_size(), &self.arenas.pages);
            if let Some(block) = is_mapped
                .then(|| self.allocate_mapped(home, request))
                .flatten()
            {
                return Some(block);
            }
            // A chunk may fit where a new slab does not.
            let retry = |class| self.allocate_in_arena_outlined(thread, home, request, class);
            match retry(class).or_else(|_| retry(None)) {
                Ok(block) => return Some(block),
                Err(new_error) => error = new_error,
            }
        }
        let block = (error == AllocationError::Frozen)
            .then(|| self.allocate_mapped(home, request))
            .flatten();
        (self.arenas.first.counters).add(Counter::ForkFallbacks, block.is_some().into());
        block.or_else(|| errno::fail(libc::ENOMEM))
    }

    #[inline(never)]
    fn allocate_in_arena_outlined(
        &'static self,
        thread: &'static Thread,
        home: &Home,
        request: Request,
        class: Option<SizeClass>,
    ) -> Result<Block, AllocationError> {
        self.allocate_in_arena(thread, home, request, class)
    }

    #[inline(always)]
    fn allocate_in_arena(
        &'static self,
        thread: &'static Thread,
        home: &Home,
        request: Request,
        class: Option<SizeClass>,
    ) -> Result<Block, AllocationError> {
        if let Some(class) = class
            && let Some(block) =
                self.with_cache(thread, |cache| self.take_of_class(cache, home, class))?
        {
            // SAFETY: the block is the caller's, and its class holds the chunk size.
            unsafe {
                block.write_header(request.chunk_size, class.block_size());
                if request.is_zeroed {
                    block.fill(0, request.chunk_size - WORD);
                }
            }
            return Ok(block);
        }
        let is_large = request.chunk_size > SizeClass::MAX_BLOCK_SIZE;
        let layout = Layout::for_block(request.reserved_size + OVERHEAD, request.align);
        let allocation = self
            .arenas
            .allocate_chunk(home, layout, request.is_zeroed && is_large)?;
        let block = allocation.chunk.block();
        if request.is_zeroed {
            self.clear(
                block.address()..block.address() + request.chunk_size - WORD,
                allocation.zeroed,
                is_large,
            );
        }
        // SAFETY: the block is the caller's, and has space for the chunk size.
        unsafe { block.write_header(request.chunk_size, allocation.block_size) };
        Ok(block)
    }

    /// Zeroes the `bytes` of a new chunk that are not known to be zeros. If blocks of its size are
    /// mostly left unwritten, purging their pages is faster, and keeps them from becoming resident.
    #[inline(never)]
    fn clear(&self, bytes: Range<usize>, zeroed: Range<usize>, may_purge: bool) {
        let pages = &self.arenas.pages;
        // SAFETY: the block is the caller's, and every range is within its usable bytes.
        let fill = |range: Range<usize>| unsafe {
            crate::sys::at::<u8>(range.start).write_bytes(0, range.len())
        };
        let mut zeroed = zeroed.start.max(bytes.start)..zeroed.end.min(bytes.end);
        if zeroed.is_empty() {
            zeroed = bytes.end..bytes.end;
        }
        let dirty_pages = round_up(bytes.start, page_size())..round_down(zeroed.start, page_size());
        let counters = &self.arenas.get_owner(bytes.start).counters;
        if may_purge
            && dirty_pages.len() >= SizeClass::MAX_BLOCK_SIZE / 2
            && pages.density.predict_sparse(bytes.len() + WORD + OVERHEAD)
            // SAFETY: the pages are within the block.
            && unsafe { pages.purge(dirty_pages.clone(), counters) } == Purged::Zeroed
        {
            fill(bytes.start..dirty_pages.start);
            fill(dirty_pages.end..zeroed.start);
        } else {
            fill(bytes.start..zeroed.start);
        }
        fill(zeroed.end..bytes.end);
    }

    /// Like [`Thread::with_cache`], but first gets the thread a cache if it can have one.
    #[inline(always)]
    pub(super) fn with_cache<T>(
        &self,
        thread: &'static Thread,
        use_cache: impl FnOnce(&ThreadCache) -> T,
    ) -> T {
        thread.with_cache(
            #[inline(always)]
            |cache| {
                use_cache(if cache.is_disabled() {
                    self.threads.acquire_cache(thread, &self.arenas)
                } else {
                    cache
                })
            },
        )
    }

    /// Records a miss, and grows the bin if that is due.
    #[inline(always)]
    pub(super) fn record_miss(
        &self,
        cache: &ThreadCache,
        home: &Home,
        miss: Miss,
        class: SizeClass,
    ) {
        if !cache.is_disabled()
            && let Some(capacity) = cache.record_miss(miss, class)
        {
            self.grow_bin(cache, home, class, capacity);
        }
    }

    #[inline(never)]
    fn grow_bin(&self, cache: &ThreadCache, home: &Home, class: SizeClass, capacity: usize) {
        if self.options().allows_caching(class.block_size()) {
            let budget = get_cache_budget(self.threads.cache_count.load(Relaxed));
            let is_grown = cache.grow(class, capacity, budget);
            let counter = if is_grown {
                Counter::BinsGrown
            } else {
                Counter::BinsLimited
            };
            home.get()
                .unwrap_or(&self.arenas.first)
                .counters
                .add(counter, 1);
        }
    }

    /// A block of `class` with a zero header, or `None` if a chunk of the exact size serves better.
    #[inline(always)]
    fn take_of_class(
        &'static self,
        cache: &ThreadCache,
        home: &Home,
        class: SizeClass,
    ) -> Result<Option<Block>, AllocationError> {
        if let Some(block) = cache.pop(class) {
            return Ok(Some(block));
        }
        if class.is_slab() && cache.get_capacity(class) == 0 && !self.open_class(home, class) {
            return Ok(None);
        }
        self.record_miss(cache, home, Miss::Underflow, class);
        match cache.get_capacity(class) {
            0 if !class.is_slab() => Ok(None),
            0 => self.take_uncached_slot(home, class).map(Some),
            capacity => {
                let count = get_batch_size(class, capacity);
                cache.refill(class, count, |entries| {
                    self.arenas.refill(home, class, entries)
                })?;
                Ok(cache.pop(class))
            }
        }
    }

    /// Returns whether the class is to use slabs. The first blocks of a lone thread are chunks; those
    /// of several threads would share cache lines.
    #[cold]
    fn open_class(&'static self, home: &Home, class: SizeClass) -> bool {
        if self.threads.is_single_threaded() && self.arenas.should_bypass_slabs(home, class) {
            return false;
        }
        self.arenas.set_routes(class, false);
        true
    }

    #[cold]
    pub(super) fn take_uncached_slot(
        &'static self,
        home: &Home,
        class: SizeClass,
    ) -> Result<Block, AllocationError> {
        let entry = [Cell::new(0)];
        self.arenas.refill(home, class, &entry)?;
        // SAFETY: this is the slot that was taken.
        Ok(unsafe { Block::at(entry[0].get()) })
    }
}
