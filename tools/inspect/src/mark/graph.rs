//! Blocks, and following the pointers between them in time linear in their number and size.

use std::hint::black_box;
use std::io;
use std::ops::Range;

use kerf::tool::{Frozen, Tier, WORD};

use super::pages::PageMap;
use super::roots::Root;
use crate::sys::{self, maps};

/// A directory has an entry for every so many bytes of address space.
const STEP: usize = 512;
/// A wider gap between two blocks starts a new cluster.
const GAP: usize = 4 << 20;
/// A pointer takes several cache misses to follow. So many are followed together, to overlap those.
const BATCH: usize = 64;

/// A block. A word from `start` to `end`, both included, points at it.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub start: usize,
    pub end: usize,
}

/// Blocks that lie near each other.
struct Cluster {
    start: usize,
    end: usize,
    /// Where its entries begin in the directory.
    directory: usize,
}

/// Blocks are numbered from 0 in address order.
pub struct Graph {
    blocks: Vec<Bounds>,
    clusters: Vec<Cluster>,
    /// The first block that ends in or after each step.
    directory: Vec<u32>,
}

impl Graph {
    pub const fn new() -> Self {
        Self {
            blocks: Vec::new(),
            clusters: Vec::new(),
            directory: Vec::new(),
        }
    }

    /// Empties it, with room for the heap's blocks and `others`, and for tracing them. Room that
    /// stays unused costs no memory.
    pub fn reset(&mut self, heap: &Frozen, others: usize) -> io::Result<()> {
        /// For a mark, a place among the pending blocks, and what the caller notes of each.
        const WORKING_BYTES: usize = 16;
        let (mut blocks, mut bytes) = (others, 0);
        heap.spans(|area| {
            bytes += area.len;
            match area.tier {
                Tier::Run => blocks += area.len / area.slot,
                _ => area.walk(|_| blocks += 1),
            }
        });
        self.clusters.clear();
        u32::try_from(blocks).map_err(|_| io::Error::other("there are over 4 billion blocks"))?;
        make_room(&mut self.blocks, blocks)?;
        make_room(&mut self.directory, bytes / STEP)?;
        Ok(black_box(&mut Vec::<u8>::new()).try_reserve(blocks * WORKING_BYTES)?)
    }

    /// Adds a block that starts after the end of every other.
    #[inline]
    pub fn push(&mut self, block: Bounds) {
        let cluster = match self.clusters.last_mut() {
            Some(last) if block.start - last.end < GAP => last,
            _ => self.clusters.push_mut(Cluster {
                start: block.start,
                end: block.end,
                directory: self.directory.len(),
            }),
        };
        cluster.end = block.end;
        let entries = cluster.directory + (block.end - cluster.start) / STEP + 1;
        self.directory.resize(entries, self.blocks.len() as u32);
        self.blocks.push(block);
    }

    pub fn blocks(&self) -> &[Bounds] {
        &self.blocks
    }

    /// Where the directory has the step that `word` is in.
    #[inline(always)]
    fn step_of(&self, word: usize) -> Option<usize> {
        let after = self.clusters.partition_point(|near| near.start <= word);
        let cluster = self.clusters.get(after.wrapping_sub(1))?;
        (word <= cluster.end).then(|| cluster.directory + (word - cluster.start) / STEP)
    }

    /// The number of the block that `word` points at, given the directory's entry for it.
    #[inline(always)]
    fn find(&self, word: usize, mut number: usize) -> Option<usize> {
        while self.blocks[number].end < word {
            number += 1;
        }
        (self.blocks[number].start <= word).then_some(number)
    }
}

/// Empties a table. Unlike `try_reserve`, this never copies one.
fn make_room<T>(table: &mut Vec<T>, len: usize) -> io::Result<()> {
    table.clear();
    if table.capacity() < len {
        *table = Vec::new();
        table.try_reserve(len + len / 4)?;
    }
    Ok(())
}

/// Is told of every pointer that is found, with the mark and the number of the block that it points
/// at. Where it returns true, that block is scanned in turn.
pub trait Reach<M>: FnMut(&mut M, usize, usize) -> bool {}
impl<M, F: FnMut(&mut M, usize, usize) -> bool> Reach<M> for F {}

/// Scans memory while the world is stopped, keeping a mark for each block.
pub struct Tracer<'a, M> {
    pub marks: Vec<M>,
    graph: &'a Graph,
    pages: &'a PageMap,
    /// Blocks that are still to be scanned.
    pending: Vec<u32>,
    /// Words that are still to be looked up, and how far that has got.
    candidates: Vec<(usize, usize)>,
}

impl<'a, M: Copy> Tracer<'a, M> {
    pub fn new(graph: &'a Graph, pages: &'a PageMap, unmarked: M) -> Self {
        Self {
            marks: vec![unmarked; graph.blocks.len()],
            graph,
            pages,
            pending: Vec::new(),
            candidates: Vec::with_capacity(BATCH),
        }
    }

    /// Returns how many bytes of them there were to read.
    pub fn trace_roots(&mut self, roots: &[Root], mut reach: impl Reach<M>) -> usize {
        let mut scanned = 0;
        for root in roots {
            scanned += match root.is_code {
                false => self.scan_with_care(root.range.clone(), &mut reach),
                true => self.scan_code(root.range.clone(), &mut reach),
            };
            self.drain(&mut reach);
        }
        scanned
    }

    pub fn trace_block(&mut self, number: usize, mut reach: impl Reach<M>) {
        self.pending.push(number as u32);
        self.drain(&mut reach);
    }

    fn drain(&mut self, reach: &mut impl Reach<M>) {
        self.look_up(reach);
        if self.pending.is_empty() {
            return;
        }
        let mut batch = [Bounds { start: 0, end: 0 }; BATCH];
        while !self.pending.is_empty() {
            let count = self.pending.len().min(BATCH);
            let numbers = self.pending.drain(self.pending.len() - count..);
            for (block, number) in batch.iter_mut().zip(numbers) {
                *block = self.graph.blocks[number as usize];
                sys::prefetch(block.start);
                sys::prefetch(block.end.min(block.start + 64));
            }
            for &Bounds { start, end } in &batch[..count] {
                // A program may protect whole pages of its blocks.
                if end - start >= sys::page_size() {
                    self.scan_with_care(start..end, reach);
                } else {
                    // SAFETY: it is a block in use.
                    unsafe { self.scan::<WORD>(start..end, reach) };
                }
            }
            self.look_up(reach);
        }
    }

    fn look_up(&mut self, reach: &mut impl Reach<M>) {
        let graph = self.graph;
        for (_, step) in &mut self.candidates {
            *step = graph.directory[*step] as usize;
            let first = graph.blocks.as_ptr().wrapping_add(*step).addr();
            sys::prefetch(first);
            sys::prefetch(first + 64);
            sys::prefetch(self.marks.as_ptr().wrapping_add(*step).addr());
        }
        for (word, first) in self.candidates.drain(..) {
            if let Some(number) = graph.find(word, first)
                && reach(&mut self.marks[number], number, word)
            {
                self.pending.push(number as u32);
            }
        }
    }

    fn scan_with_care(&mut self, range: Range<usize>, reach: &mut impl Reach<M>) -> usize {
        let mut scanned = 0;
        self.pages.each_readable(range, |part| {
            scanned += part.len();
            // SAFETY: the kernel says so, and no other thread is running to change that.
            unsafe { self.scan::<WORD>(part, reach) }
        });
        scanned
    }

    fn scan_code(&mut self, range: Range<usize>, reach: &mut impl Reach<M>) -> usize {
        let mut scanned = 0;
        self.pages.each_readable(range.clone(), |part| {
            let goes_on = part.end < range.end && maps::is_readable(part.end);
            let overlap = if goes_on { WORD - 1 } else { 0 };
            scanned += part.len();
            // SAFETY: as in `scan_with_care`.
            unsafe { self.scan::<1>(part.start..part.end + overlap, reach) }
        });
        scanned
    }

    /// Looks at each word of the range whose address is a multiple of `ALIGN`.
    ///
    /// # Safety
    /// The range can be read.
    #[inline(always)]
    unsafe fn scan<const ALIGN: usize>(&mut self, range: Range<usize>, reach: &mut impl Reach<M>) {
        let blocks = &self.graph.blocks;
        let (Some(first), Some(last)) = (blocks.first(), blocks.last()) else {
            return;
        };
        let (lowest, width) = (first.start, last.end - first.start);
        for index in range.start.div_ceil(ALIGN)..(range.end + ALIGN - WORD) / ALIGN {
            // SAFETY: the word is in the range.
            let word = unsafe { ((index * ALIGN) as *const usize).read_unaligned() };
            if word.wrapping_sub(lowest) <= width
                && let Some(step) = self.graph.step_of(word)
            {
                sys::prefetch(self.graph.directory.as_ptr().wrapping_add(step).addr());
                self.candidates.push((word, step));
                if self.candidates.len() == BATCH {
                    self.look_up(reach);
                }
            }
        }
    }
}
