//! Keeping freed heap blocks from reuse, first in first out, within a budget of bytes.
//!
//! A thread gathers its frees into a batch, so the lock is taken once for many. Batches wait in
//! their thread's lane, so that it gets its own memory back and shares no cache lines.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use kerf::Kerf;
use kerf::tool::Allocator;
use kerf_records::check::Amount;

use super::ledger::{self, Block, Home};
use super::{settings, shade, zones};
use crate::process;
use crate::sys::{self, Freeze, Mutex, MutexGuard, errno};

const BATCH_BLOCKS: usize = 30;
const BATCH_BYTES: usize = 16 << 10;
const LANES: usize = 16;

#[derive(Clone, Copy)]
struct Batch {
    addresses: [usize; BATCH_BLOCKS],
    /// How much of each is worth fetching into the cache before it is checked.
    lens: [u16; BATCH_BLOCKS],
    count: usize,
    bytes: usize,
}

const EMPTY: Batch = Batch {
    addresses: [0; BATCH_BLOCKS],
    lens: [0; BATCH_BLOCKS],
    count: 0,
    bytes: 0,
};

struct Lane {
    batches: VecDeque<Batch>,
    bytes: usize,
}

struct Queue {
    lanes: [Lane; LANES],
    bytes: usize,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    lanes: [const {
        Lane {
            batches: VecDeque::new(),
            bytes: 0,
        }
    }; LANES],
    bytes: 0,
});
static HAS_FILLED: AtomicBool = AtomicBool::new(false);
static THREADS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum Life {
    New,
    Hooked,
    Exiting,
}

struct Local {
    batch: Batch,
    life: Life,
    lane: usize,
}

thread_local! {
    static LOCAL: RefCell<Local> = const { RefCell::new(Local { batch: EMPTY, life: Life::New, lane: 0 }) };
}

static EXIT_KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

pub fn lock() -> &'static dyn Freeze {
    &QUEUE
}

/// Whether any block has left it for lack of space.
pub fn has_filled() -> bool {
    HAS_FILLED.load(Relaxed)
}

pub fn start() {
    extern "C" fn at_thread_exit(_: *mut c_void) {
        process::uninterrupted(|| {
            LOCAL.with_borrow_mut(|local| {
                local.life = Life::Exiting;
                local.hand_over();
            });
        });
    }
    let mut key = 0;
    // SAFETY: the hook lasts as long as the process.
    if unsafe { libc::pthread_key_create(&mut key, Some(at_thread_exit)) } == 0 {
        _ = EXIT_KEY.set(key);
    }
}

/// Takes a heap block that the caller has claimed.
#[inline(always)]
pub fn admit(block: &Block) {
    if block.size > settings().quarantine {
        HAS_FILLED.store(true, Relaxed);
        ledger::count_freed(ledger::own_amount(block));
        return give_back(block);
    }
    // SAFETY: it is the caller's.
    unsafe { zones::poison(block) };
    // SAFETY: it needs no destructor, so it lasts as long as the thread.
    let local = unsafe { &*LOCAL.with(std::ptr::from_ref) };
    // A signal handler that frees may have interrupted this. Its block is then held for good.
    let Ok(mut local) = local.try_borrow_mut() else {
        return;
    };
    let (batch, len) = (&mut local.batch, zones::end(block) - block.address);
    batch.addresses[batch.count] = block.address;
    batch.lens[batch.count] = len.min(4096) as u16;
    batch.count += 1;
    batch.bytes += zones::front(block).len() + len;
    if batch.count == BATCH_BLOCKS || batch.bytes >= BATCH_BYTES || local.life != Life::Hooked {
        local.hand_over();
    }
}

impl Local {
    #[inline(never)]
    fn hand_over(&mut self) {
        if self.life == Life::New
            && let Some(&key) = EXIT_KEY.get()
        {
            (self.life, self.lane) = (Life::Hooked, THREADS.fetch_add(1, Relaxed) % LANES);
            // SAFETY: the key is the checker's own. It is among the first, which need no memory.
            errno::preserve(|| unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) });
        }
        let mut queue = QUEUE.lock();
        let lane = &mut queue.lanes[self.lane];
        if lane.batches.try_reserve(1).is_ok() {
            lane.batches.push_back(self.batch);
            lane.bytes += self.batch.bytes;
            queue.bytes += self.batch.bytes;
            if queue.bytes > settings().quarantine && !has_filled() {
                HAS_FILLED.store(true, Relaxed);
            }
            shrink_to(queue, settings().quarantine, self.lane);
        } else {
            drop(queue);
            evict(&self.batch, &EMPTY);
        }
        // The leak scan reads thread-local storage, and these addresses will be used again.
        self.batch = EMPTY;
    }
}

/// Lets go of everything, for memory has run out.
#[cold]
pub fn drain() {
    errno::preserve(|| shrink_to(QUEUE.lock(), 0, 0));
}

/// Takes from the thread's own lane, unless that has much less than its share.
fn shrink_to(mut queue: MutexGuard<Queue>, budget: usize, own: usize) {
    while queue.bytes > budget {
        let claim = |&lane: &usize| queue.lanes[lane].bytes << usize::from(lane == own);
        let chosen = match claim(&own) > queue.bytes {
            true => own,
            false => (0..LANES).max_by_key(claim).unwrap_or(own),
        };
        let lane = &mut queue.lanes[chosen];
        let Some(oldest) = lane.batches.pop_front() else {
            return;
        };
        let next = lane.batches.front().copied().unwrap_or(EMPTY);
        lane.bytes -= oldest.bytes;
        queue.bytes -= oldest.bytes;
        let is_enough = queue.bytes <= budget;
        drop(queue);
        evict(&oldest, &next);
        if is_enough {
            return;
        }
        queue = QUEUE.lock();
    }
}

/// Starts to fetch what freeing or evicting the block at `address` will touch.
#[inline(always)]
pub fn prefetch(address: usize, len: usize) {
    const LINE: usize = 64;
    ledger::prefetch(address);
    shade::prefetch(address);
    let mut line = address.saturating_sub(24) / LINE * LINE;
    while line < address.wrapping_add(len).min(1 << 48) {
        sys::prefetch(line);
        line += LINE;
    }
}

/// The blocks have long left the cache, so the next batch is fetched while this one is checked.
fn evict(batch: &Batch, next: &Batch) {
    let mut amount = Amount::default();
    for index in 0..batch.count.max(next.count) {
        if index < next.count {
            prefetch(next.addresses[index], next.lens[index].into());
        }
        if index < batch.count
            && let Some(block) = ledger::find_on_heap(batch.addresses[index])
        {
            amount += ledger::own_amount(&block);
            match block.if_small() {
                Some(small) => let_go(&small),
                None => let_go(&block),
            }
        }
    }
    ledger::count_freed(amount);
}

#[inline(always)]
fn let_go(block: &Block) {
    // SAFETY: it was poisoned when it was admitted.
    unsafe { zones::verify_poison(block) };
    give_back(block);
}

#[inline(always)]
fn base(block: &Block) -> usize {
    let (Home::Heap { front } | Home::Slot { len: front }) = block.home;
    block.address - front
}

/// The bytes that the heap has given a block and its zones, unless its header has been overwritten.
#[inline(always)]
pub fn capacity(block: &Block) -> Option<usize> {
    // SAFETY: the heap's block is the checker's.
    unsafe { kerf::tool::usable_size_if_intact(base(block)) }
}

/// Returns a heap block to the heap, unless that would stop the program.
#[inline(always)]
fn give_back(block: &Block) {
    ledger::mark_gone(block);
    if block.size > settings().quarantine {
        shade::clear_both(zones::both(block));
    } else {
        shade::clear(zones::front(block).start..zones::end(block));
    }
    if capacity(block).is_some() {
        // SAFETY: the block is the caller's, and nothing refers to it any more.
        unsafe { Kerf::free(base(block) as *mut u8) };
    }
}
