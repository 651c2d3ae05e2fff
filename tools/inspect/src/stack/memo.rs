//! Recognising a stack without unwinding it.
//!
//! A walk is decided by the words that it reads: the first says where the second is, and so on. A
//! [`Node`] lists the reads of one earlier walk. Comparing them with the live stack takes loads
//! that do not depend on each other, under a nanosecond a frame. Where a word differs, that word
//! names the node of another walk that went the same way until then:
//!
//! ```text
//! pc ─► [malloc's caller = a] [b] [c] [main]  stack 1
//!                              └ = x ─► [y] [main]  stack 2
//! ```
//!
//! Each step to another node costs a mispredicted branch. But programs repeat themselves, so the
//! search starts at the node that last came after the thread's previous one with this stack pointer.
//!
//! So the answer is exact, and only words that a real walk would read are ever read.
//! Nodes are immutable once published and never freed. Readers take no lock.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{ptr, slice};

use super::StackId;
use super::registers::unsigned;
use crate::memory::private;
use crate::sys;

const BUCKET_BITS: u32 = 15;
/// Each previous stack has a row of guesses, which fills a cache line.
const GUESS_ROWS: usize = 4096;
const GUESS_BITS: u32 = 3;
/// Stacks first seen after this much has been spent are unwound every time.
const BUDGET: usize = 48 << 20;
const CHUNK: usize = 1 << 20;
/// A process with this many nodes will soon have touched every page of the tables.
const FEW_NODES: usize = 16;

/// One word of the stack and what it held.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Probe {
    expected: usize,
    offset: u32,
    /// All ones if the word points into the stack, and so is compared relative to the stack pointer.
    relative: i32,
}

impl Probe {
    pub fn new(sp: usize, slot: usize, word: usize, points_into_stack: bool) -> Option<Self> {
        let mut probe = Self {
            expected: 0,
            offset: slot.checked_sub(sp)?.try_into().ok()?,
            relative: -i32::from(points_into_stack),
        };
        probe.expected = probe.normalise(word, sp);
        Some(probe)
    }

    #[inline(always)]
    fn normalise(&self, word: usize, sp: usize) -> usize {
        word.wrapping_sub(sp & self.relative as usize)
    }
}

/// How a node is reached: the address of the probe that failed and the word found there, or for a
/// first node the generation and the program counter.
#[derive(Clone, Copy, PartialEq)]
struct Key(usize, usize);

/// Followed in memory by its probes.
#[repr(C)]
struct Node {
    key: Key,
    next_in_bucket: *const Node,
    /// The node that has the probe in its key.
    parent: Option<Published>,
    /// The key of the first node.
    root: Key,
    stack: StackId,
    probes: u16,
    /// How many of them have matched by the time that it is reached.
    matched: u16,
}

#[repr(align(64))]
struct Row([AtomicPtr<Node>; 1 << GUESS_BITS]);

impl Row {
    #[inline(always)]
    fn after(previous: StackId) -> &'static Self {
        &GUESSES[previous.0 as usize % GUESS_ROWS]
    }
}

/// Each Release store of a node pairs with the Acquire in `Published::load`.
static BUCKETS: [AtomicPtr<Node>; 1 << BUCKET_BITS] =
    [const { AtomicPtr::new(ptr::null_mut()) }; 1 << BUCKET_BITS];
static GUESSES: [Row; GUESS_ROWS] =
    [const { Row([const { AtomicPtr::new(ptr::null_mut()) }; _]) }; _];
static GENERATION: AtomicUsize = AtomicUsize::new(0);

thread_local!(static PREVIOUS: Cell<StackId> = const { Cell::new(StackId(0)) });

impl Key {
    #[inline(always)]
    fn hash(self, bits: u32) -> usize {
        (self.0.rotate_left(20) ^ self.1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> (usize::BITS - bits)
    }

    #[inline(always)]
    fn bucket(self) -> &'static AtomicPtr<Node> {
        &BUCKETS[self.hash(BUCKET_BITS)]
    }

    #[inline(always)]
    fn node(self) -> Option<Published> {
        let mut at = Published::load(self.bucket())?;
        while at.node().key != self {
            at = Published(NonNull::new(at.node().next_in_bucket.cast_mut())?);
        }
        Some(at)
    }
}

/// A node that is whole, is followed by its probes, and lasts for ever.
#[derive(Clone, Copy)]
struct Published(NonNull<Node>);

impl Published {
    #[inline(always)]
    fn load(slot: &AtomicPtr<Node>) -> Option<Self> {
        NonNull::new(slot.load(Acquire)).map(Self)
    }

    #[inline(always)]
    fn node(self) -> &'static Node {
        // SAFETY: by the type's invariant.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn probes(self) -> &'static [Probe] {
        // SAFETY: by the type's invariant.
        unsafe { slice::from_raw_parts(self.0.add(1).cast().as_ptr(), self.node().probes.into()) }
    }

    /// The first probe from number `first` on that fails, and the word that it found.
    #[inline(always)]
    fn compare(self, first: usize, read: &impl Read) -> Option<(usize, usize)> {
        let probes = self.probes();
        (first..probes.len()).find_map(|at| {
            let found = read(at, &probes[at]);
            (found != probes[at].expected).then_some((at, found))
        })
    }

    /// The node from which others hang at this one's probe number `at`.
    #[inline(always)]
    fn owner_of(mut self, at: usize) -> Self {
        while let Some(parent) = self.node().parent
            && at < self.node().matched.into()
        {
            self = parent;
        }
        self
    }

    /// Follows the words that `read` gives, from probe number `first` on, to a node that they match.
    #[inline(always)]
    fn follow(mut self, mut first: usize, read: &impl Read) -> Result<Self, Vacancy> {
        while let Some((at, found)) = self.compare(first, read) {
            let key = Key(ptr::from_ref(&self.probes()[at]).addr(), found);
            first = at + 1;
            self = key.node().ok_or(Vacancy {
                key,
                parent: Some(self),
                matched: first,
            })?;
        }
        Ok(self)
    }
}

/// Gives the word for a probe, which has this number in its node.
trait Read: Fn(usize, &Probe) -> usize {}
impl<F: Fn(usize, &Probe) -> usize> Read for F {}

/// Where a node is missing.
struct Vacancy {
    key: Key,
    parent: Option<Published>,
    matched: usize,
}

/// # Safety
/// `sp` belongs to an active frame, and a probe is read only when all before it have matched.
#[inline(always)]
unsafe fn live_stack(sp: usize) -> impl Read {
    move |_, probe: &Probe| {
        // SAFETY: every earlier word matched, so the frames up to this word are the remembered ones.
        let word = unsafe { ((sp + probe.offset as usize) as *const usize).read_volatile() };
        probe.normalise(unsigned(word), sp)
    }
}

/// # Safety
/// `pc` and `sp` belong to a frame that is active on this thread.
#[inline(always)]
pub unsafe fn recognise(pc: usize, sp: usize) -> Option<StackId> {
    let root = Key(GENERATION.load(Relaxed), pc);
    let slot = &Row::after(PREVIOUS.get()).0[Key(0, sp ^ pc).hash(GUESS_BITS)];
    // SAFETY: by the caller's contract. The guess is of a walk from the same place.
    let found = unsafe {
        match Published::load(slot).filter(|guess| guess.node().root == root) {
            None => search(root.node()?, 0, sp, slot)?,
            Some(guess) => match guess.compare(0, &live_stack(sp)) {
                None => guess,
                Some((at, _)) => search(guess, at, sp, slot)?,
            },
        }
    };
    let stack = found.node().stack;
    PREVIOUS.set(stack);
    sys::prefetch(ptr::from_ref(Row::after(stack)).addr());
    Some(stack)
}

/// Leaves what it finds in `slot`.
///
/// # Safety
/// The first `matched` probes of `near` match the active frames at `sp`.
#[inline(never)]
unsafe fn search(
    near: Published,
    matched: usize,
    sp: usize,
    slot: &AtomicPtr<Node>,
) -> Option<Published> {
    // SAFETY: by the caller's contract. The owner has the same probes so far.
    let read = unsafe { live_stack(sp) };
    let found = near.owner_of(matched).follow(matched, &read).ok()?;
    slot.store(found.0.as_ptr(), Release);
    Some(found)
}

/// The right to add nodes.
pub struct Writer {
    next: usize,
    end: usize,
    spent: usize,
    nodes: usize,
}

impl Writer {
    pub const fn new() -> Self {
        Self {
            next: 0,
            end: 0,
            spent: 0,
            nodes: 0,
        }
    }

    pub fn remember(&mut self, pc: usize, probes: &[Probe], stack: StackId) {
        let read = |at: usize, _: &Probe| probes.get(at).map_or(0, |probe| probe.expected);
        let root = Key(GENERATION.load(Relaxed), pc);
        let Vacancy {
            key,
            parent,
            matched,
        } = match root.node().map(|first| first.follow(0, &read)) {
            None => Vacancy {
                key: root,
                parent: None,
                matched: 0,
            },
            Some(Err(vacancy)) if vacancy.matched <= probes.len() => vacancy,
            Some(_) => return,
        };
        let Some(node) = self.room(size_of::<Node>() + size_of_val(probes)) else {
            return;
        };
        let header = Node {
            key,
            next_in_bucket: key.bucket().load(Relaxed),
            parent,
            root,
            stack,
            probes: probes.len() as u16,
            matched: matched as u16,
        };
        // SAFETY: the room is fresh, aligned, and large enough for both.
        unsafe {
            node.write(header);
            ptr::copy_nonoverlapping(probes.as_ptr(), node.add(1).cast(), probes.len());
        }
        key.bucket().store(node, Release);
        self.nodes += 1;
        if self.nodes == FEW_NODES {
            private::populate(BUCKETS.as_ptr().addr(), size_of_val(&BUCKETS));
            private::populate(GUESSES.as_ptr().addr(), size_of_val(&GUESSES));
        }
    }

    /// Makes every remembered stack unreachable.
    pub fn forget(&mut self) {
        GENERATION.fetch_add(1, Relaxed);
    }

    fn room(&mut self, size: usize) -> Option<*mut Node> {
        if self.end - self.next < size {
            if self.spent >= BUDGET {
                return None;
            }
            self.next = private::zeros(CHUNK)?;
            self.end = self.next + CHUNK;
            self.spent += CHUNK;
        }
        self.next += size;
        Some((self.next - size) as *mut Node)
    }
}
