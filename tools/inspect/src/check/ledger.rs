//! What is known of each block, found from its address without a lock.
//!
//! An entry is two words in a shadow table. It stays after its block has gone, until another takes
//! its place, so that a very late second `free` is still recognised.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use bitfield_struct::bitfield;
use kerf::tool::ALIGN;
use kerf_records::check::{Amount, Origin};

use super::{slots, zones};
use crate::mark::pages::PageMap;
use crate::memory::shadow::Shadow;
use crate::stack::StackId;
use crate::sys::{self, clib};

/// Blocks on the heap start at least `1 << HEAP_SPACING` bytes apart, and likewise those in slots.
pub const HEAP_SPACING: u32 = 6;
pub const SLOT_SPACING: u32 = 14;

/// The Release that stores the first word pairs with the Acquire in `read`.
type Entry = [AtomicU64; 2];

static ON_HEAP: Shadow<Entry, HEAP_SPACING> = Shadow::new();
static IN_SLOTS: Shadow<Entry, SLOT_SPACING> = Shadow::new();
/// No block on the heap has been larger.
static LARGEST: AtomicUsize = AtomicUsize::new(4096);
/// How many forks lie between the first process and this one.
static GENERATION: AtomicU8 = AtomicU8::new(0);
/// Bytes and blocks that were freed and are no longer held.
static FREED: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// Its memory is back with the heap or the kernel.
    Gone = 1,
    /// Freed, and still held.
    Freed = 2,
    Live = 3,
}

/// Lengths are powers of two.
#[derive(Clone, Copy)]
pub enum Home {
    /// The heap's block starts `front` bytes earlier.
    Heap {
        front: usize,
    },
    Slot {
        len: usize,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read = 1,
    Write = 2,
}

impl Access {
    pub fn of_fault(context: &libc::ucontext_t) -> Self {
        match sys::cpu::fault_was_write(context) {
            true => Self::Write,
            false => Self::Read,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Block {
    pub address: usize,
    pub size: usize,
    pub home: Home,
    pub origin: Origin,
    pub state: State,
    pub allocated: StackId,
    pub freed: StackId,
    excuses: u8,
    /// The kinds of [`Access`] that have been reported.
    reported: u8,
    generation: u8,
}

/// What the program or an earlier scan has said of a block's being lost.
#[derive(Clone, Copy, PartialEq)]
pub enum Excuse {
    Ignored = 1,
    Reported = 2,
}

/// An entry's first word.
#[bitfield(u64, debug = false)]
struct Shape {
    #[bits(2)]
    state: u8,
    #[bits(2)]
    reported: u8,
    #[bits(3)]
    origin: usize,
    /// The logarithm of the length in its [`Home`].
    #[bits(6)]
    shift: u32,
    /// The bits of the address that the table does not tell.
    #[bits(10)]
    position: usize,
    #[bits(41)]
    size: usize,
}

const _: () = assert!(ALIGN << Shape::POSITION_BITS == 1 << SLOT_SPACING);

/// Its second.
#[bitfield(u64, debug = false)]
struct History {
    #[bits(26)]
    allocated: u32,
    #[bits(26)]
    freed: u32,
    #[bits(4)]
    excuses: u8,
    generation: u8,
}

impl Block {
    pub const MAX_SIZE: usize = (1 << Shape::SIZE_BITS) - 1;

    #[inline(always)]
    pub fn new(address: usize, size: usize, home: Home, origin: Origin, stack: StackId) -> Self {
        Self {
            address,
            size,
            home,
            origin,
            state: State::Live,
            allocated: stack,
            freed: StackId::default(),
            excuses: 0,
            reported: 0,
            generation: GENERATION.load(Relaxed),
        }
    }

    /// The same block if it is small and on the heap, as most are. Code that is inlined for such
    /// a one knows its zones, and has half the instructions.
    #[inline(always)]
    pub fn if_small(self) -> Option<Self> {
        let is_small = self.size < zones::SMALL && matches!(self.home, Home::Heap { front: ALIGN });
        is_small.then_some(Self {
            size: self.size % zones::SMALL,
            home: Home::Heap { front: ALIGN },
            ..self
        })
    }

    pub fn is_live(&self) -> bool {
        self.state == State::Live
    }

    /// Whether it was made before this process was forked.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }

    #[inline(always)]
    pub fn was_reported(&self, access: Access) -> bool {
        self.reported & access as u8 != 0
    }

    pub fn has(&self, excuse: Excuse) -> bool {
        self.excuses & excuse as u8 != 0
    }

    #[inline(always)]
    fn entry(&self) -> Option<&'static Entry> {
        match self.home {
            Home::Heap { .. } => ON_HEAP.get_or_map(self.address),
            Home::Slot { .. } => IN_SLOTS.get_or_map(self.address),
        }
    }
}

/// The block in the entry for `key`.
#[inline(always)]
fn read<const SPACING: u32>(entry: &Entry, key: usize) -> Option<Block> {
    use Origin::*;
    let (first, second) = (
        Shape(entry[0].load(Acquire)),
        History(entry[1].load(Relaxed)),
    );
    let state = match first.state() {
        0 => return None,
        1 => State::Gone,
        2 => State::Freed,
        _ => State::Live,
    };
    let len = 1 << first.shift();
    let origins = [
        Malloc,
        Calloc,
        Realloc,
        Memalign,
        New,
        NewArray,
        AlignedNew,
        AlignedNewArray,
    ];
    Some(Block {
        address: sys::round_down(key, 1 << SLOT_SPACING) + first.position() * ALIGN,
        size: first.size(),
        home: match SPACING {
            HEAP_SPACING => Home::Heap { front: len },
            _ => Home::Slot { len },
        },
        origin: origins[first.origin()],
        state,
        allocated: StackId::from_index(second.allocated()),
        freed: StackId::from_index(second.freed()),
        reported: first.reported(),
        excuses: second.excuses(),
        generation: second.generation(),
    })
}

#[inline(always)]
fn at<const SPACING: u32>(
    table: &'static Shadow<Entry, SPACING>,
    key: usize,
) -> Option<(Block, &'static Entry)> {
    let entry = table.get(key)?;
    Some((read::<SPACING>(entry, key)?, entry))
}

/// Fails if there is no memory for the entry.
#[inline(always)]
pub fn enter(block: &Block) -> Option<()> {
    let (Home::Heap { front: len } | Home::Slot { len }) = block.home;
    if block.size + len > LARGEST.load(Relaxed) && matches!(block.home, Home::Heap { .. }) {
        LARGEST.fetch_max(block.size + len, Relaxed);
    }
    let first = Shape::new()
        .with_state(State::Live as u8)
        .with_origin(block.origin as usize)
        .with_shift(len.trailing_zeros())
        .with_position(block.address % (1 << SLOT_SPACING) / ALIGN)
        .with_size(block.size);
    let second = History::new()
        .with_allocated(block.allocated.index())
        .with_generation(block.generation);
    let entry = block.entry()?;
    entry[1].store(second.0, Relaxed);
    entry[0].store(first.0, Release);
    Some(())
}

/// The block that starts at `address` and is live or freed. Either table may still remember an
/// older one there.
#[inline(always)]
fn held<const SPACING: u32>(
    table: &'static Shadow<Entry, SPACING>,
    address: usize,
) -> Option<(Block, &'static Entry)> {
    at(table, address).filter(|(block, _)| block.address == address && block.state != State::Gone)
}

#[inline(always)]
pub fn find_on_heap(address: usize) -> Option<Block> {
    Some(held(&ON_HEAP, address)?.0)
}

#[inline(always)]
pub fn find_in_slot(address: usize) -> Option<Block> {
    Some(held(&IN_SLOTS, address)?.0)
}

#[inline(always)]
pub fn find(address: usize) -> Option<Block> {
    match find_on_heap(address) {
        None => find_in_slot(address),
        found => found,
    }
}

/// The last block to start at `address`, if it has gone.
pub fn find_gone(address: usize) -> Option<Block> {
    let found = [at(&ON_HEAP, address), at(&IN_SLOTS, address)].into_iter();
    (found.flatten().map(|(block, _)| block)).find(|block| block.address == address)
}

/// Marks a live block as freed. Of two threads that try at once, one gets it.
pub fn claim(address: usize, stack: StackId) -> Option<Block> {
    claim_on_heap(address, stack).or_else(|| claim_in(&IN_SLOTS, address, stack))
}

#[inline(always)]
pub fn claim_on_heap(address: usize, stack: StackId) -> Option<Block> {
    claim_in(&ON_HEAP, address, stack)
}

#[inline(always)]
fn claim_in<const SPACING: u32>(
    table: &'static Shadow<Entry, SPACING>,
    address: usize,
    stack: StackId,
) -> Option<Block> {
    let (mut block, entry) = held(table, address).filter(|(block, _)| block.is_live())?;
    // This turns Live into Freed.
    let bit = Shape::new().with_state(1).0;
    if clib::is_single_threaded() {
        entry[0].store(entry[0].load(Relaxed) & !bit, Relaxed);
    } else if entry[0].fetch_and(!bit, Relaxed) & bit == 0 {
        return None;
    }
    let second = History(entry[1].load(Relaxed)).with_freed(stack.index()).0;
    entry[1].store(second, Relaxed);
    (block.state, block.freed) = (State::Freed, stack);
    Some(block)
}

/// The caller is about to give a freed block's memory away.
#[inline(always)]
pub fn mark_gone(block: &Block) {
    if let Some([first, _]) = block.entry() {
        first.store(
            Shape(first.load(Relaxed)).with_state(State::Gone as u8).0,
            Relaxed,
        );
    }
}

/// Keeps the traces of this access from being reported again.
pub fn mark_reported(block: &Block, access: Access) {
    if let Some([first, _]) = block.entry() {
        first.fetch_or(Shape::new().with_reported(access as u8).0, Relaxed);
    }
}

pub fn excuse(block: &Block, excuse: Excuse) {
    if let Some([_, second]) = block.entry() {
        second.fetch_or(History::new().with_excuses(excuse as u8).0, Relaxed);
    }
}

/// The latest block to start within `1 << HEAP_SPACING` bytes from `key`, a multiple of that.
pub fn last_near(key: usize) -> Option<Block> {
    let found = [at(&ON_HEAP, key), at(&IN_SLOTS, key)]
        .into_iter()
        .flatten();
    let near = found
        .map(|(block, _)| block)
        .filter(|block| block.address >> HEAP_SPACING == key >> HEAP_SPACING);
    near.max_by_key(|block| block.state as u8)
}

#[inline(always)]
pub fn prefetch(address: usize) {
    if let Some(entry) = ON_HEAP.get(address) {
        crate::sys::prefetch(entry.as_ptr().addr());
    }
}

/// The held block whose slot has `address` in it.
pub fn in_slot_at(address: usize) -> Option<Block> {
    let holds =
        |block: &Block| block.state != State::Gone && slots::range(block).contains(&address);
    let mut candidates = slots::possible_starts(address).filter_map(|key| at(&IN_SLOTS, key));
    Some(candidates.find(|(block, _)| holds(block))?.0)
}

/// The held block that has `address` in it or in its zones.
pub fn around(address: usize) -> Option<Block> {
    let holds = |block: &Block| (zones::start(block)..zones::end(block)).contains(&address);
    let first = address.saturating_sub(LARGEST.load(Relaxed) + zones::WIDEST);
    let keys = (first..address.saturating_add(zones::WIDEST)).rev();
    let mut before = (keys.step_by(1 << HEAP_SPACING))
        .filter_map(|key| Some(at(&ON_HEAP, key)?.0))
        .filter(|block| block.state != State::Gone);
    let nearest = || before.find(|block| zones::front(block).start <= address);
    in_slot_at(address).or_else(nearest).filter(holds)
}

/// Visits every held block in address order.
pub fn each_held(pages: &PageMap, mut visit: impl FnMut(&Block)) {
    let mut in_slots = Vec::new();
    each_in(&IN_SLOTS, pages, |block| in_slots.push(block));
    let mut in_slots = in_slots.iter().peekable();
    each_in(&ON_HEAP, pages, |block| {
        while let Some(earlier) = in_slots.next_if(|other| other.address < block.address) {
            visit(earlier);
        }
        visit(&block);
    });
    in_slots.for_each(visit);
}

fn each_in<const SPACING: u32>(
    table: &Shadow<Entry, SPACING>,
    pages: &PageMap,
    mut visit: impl FnMut(Block),
) {
    for (first_key, leaf) in table.leaves() {
        let Range { start, end } = leaf.as_ptr_range();
        let index = |address: usize| (address - start.addr()) / size_of::<Entry>();
        pages.each_touched(start.addr()..end.addr(), |part| {
            (index(part.start)..index(part.end))
                .filter_map(|index| read::<SPACING>(&leaf[index], first_key + (index << SPACING)))
                .filter(|block| block.state != State::Gone)
                .for_each(&mut visit);
        });
    }
}

/// What a block adds to this process's totals.
#[inline(always)]
pub fn own_amount(block: &Block) -> Amount {
    match block.is_inherited() {
        true => Amount::default(),
        false => Amount::one(block.size),
    }
}

/// Counts freed blocks that are no longer held.
pub fn count_freed(amount: Amount) {
    FREED[0].fetch_add(amount.bytes, Relaxed);
    FREED[1].fetch_add(amount.blocks, Relaxed);
}

pub fn freed() -> Amount {
    let [bytes, blocks] = FREED.each_ref().map(|count| count.load(Relaxed));
    Amount { bytes, blocks }
}

/// Leaves what has happened so far to the parent.
pub fn begin_generation() {
    GENERATION.fetch_add(1, Relaxed);
    FREED.iter().for_each(|count| count.store(0, Relaxed));
}
