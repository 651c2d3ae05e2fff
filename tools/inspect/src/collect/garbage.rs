//! Finding what may be freed: the blocks from leaking sites that nothing kept points at.

use std::io;

use kerf::tool::State;

use super::verdicts::Verdicts;
use super::{epoll, sites};
use crate::mark::pages::PageMap;
use crate::mark::world::Stopped;
use crate::mark::{Bounds, Graph, Tracer, roots};
use crate::sys;
use crate::sys::maps::Mapping;

#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Garbage,
    Reachable,
    /// Its site is not known to leak, or such a block leads to it.
    Spared,
}

pub struct Survey {
    /// By block.
    pub marks: Vec<Mark>,
    /// Bytes of roots that were scanned.
    pub roots: usize,
    pub spared: usize,
}

/// `refused` is the size of an allocation that has just failed.
pub fn survey(
    world: &Stopped,
    graph: &mut Graph,
    verdicts: &mut Verdicts,
    refused: Option<usize>,
) -> io::Result<Survey> {
    let registered = epoll::registered_words()?;
    let mut in_use = 0;
    graph.reset(&world.heap, 0)?;
    world.heap.walk(|entry| {
        if entry.state == State::Used {
            in_use += entry.size;
            graph.push(Bounds {
                start: entry.address,
                end: entry.address + entry.size,
            });
        }
    });
    let (blocks, pages) = (graph.blocks(), PageMap::open(&world.mappings));
    let mut tracer = Tracer::new(graph, &pages, Mark::Garbage);
    let reach = |mark: &mut Mark, _, _| std::mem::replace(mark, Mark::Reachable) == Mark::Garbage;
    let roots = tracer.trace_roots(&roots::find(world, Vec::new()), reach);
    for word in registered {
        let number = blocks.partition_point(|block| block.end < word);
        if blocks.get(number).is_some_and(|block| block.start <= word)
            && reach(&mut tracer.marks[number], number, word)
        {
            tracer.trace_block(number, reach);
        }
    }

    let (mut reachable, mut doubtful) = (in_use, Vec::new());
    verdicts.begin(sites::hides_pointers);
    for (number, block) in marked(blocks, &tracer.marks, Mark::Garbage) {
        let (site, size) = (sites::of(block.start), block.end - block.start);
        verdicts.count(site, size)?;
        reachable -= size;
        if !verdicts.is_leaking(site) {
            doubtful.try_reserve(1)?;
            doubtful.push(number as u32);
        }
    }
    verdicts.weigh(reachable);
    let spared = loop {
        let spared = spare(&mut tracer, blocks, &doubtful, verdicts);
        if !verdicts.convict(refused) {
            break spared;
        }
        let spared = tracer
            .marks
            .iter_mut()
            .filter(|mark| **mark == Mark::Spared);
        spared.for_each(|mark| *mark = Mark::Garbage);
    };
    marked(blocks, &tracer.marks, Mark::Spared)
        .for_each(|(_, block)| sites::note_spared(block.start));
    unprotect_garbage(blocks, &tracer.marks, &world.mappings);
    Ok(Survey {
        marks: tracer.marks,
        roots,
        spared,
    })
}

fn marked<'a>(
    blocks: &'a [Bounds],
    marks: &'a [Mark],
    wanted: Mark,
) -> impl Iterator<Item = (usize, Bounds)> {
    let pairs = blocks.iter().zip(marks).enumerate();
    pairs.filter_map(move |(number, (&block, &mark))| (mark == wanted).then_some((number, block)))
}

/// Charges each site for its lost blocks and the leaked ones that they hold. Returns the total.
fn spare(
    tracer: &mut Tracer<Mark>,
    blocks: &[Bounds],
    doubtful: &[u32],
    verdicts: &mut Verdicts,
) -> usize {
    let mut total = 0;
    for number in doubtful.iter().map(|&number| number as usize) {
        let block = blocks[number];
        let site = sites::of(block.start);
        if verdicts.is_leaking(site) {
            continue;
        }
        let mut cost = block.end - block.start;
        tracer.marks[number] = Mark::Spared;
        tracer.trace_block(number, |mark: &mut Mark, number: usize, _| {
            let Bounds { start, end } = blocks[number];
            let is_held = *mark == Mark::Garbage && verdicts.is_leaking(sites::of(start));
            if is_held {
                (*mark, cost) = (Mark::Spared, cost + end - start);
            }
            is_held
        });
        verdicts.charge(site, cost);
        total += cost;
    }
    total
}

/// A leaked stack may have a guard page, which the program would have removed before `free`.
fn unprotect_garbage(blocks: &[Bounds], marks: &[Mark], mappings: &[Mapping]) {
    let unusual = |pages: &&Mapping| !pages.readable || !pages.writable;
    for Mapping { range, .. } in mappings.iter().filter(unusual) {
        let first = blocks.partition_point(|block| block.end <= range.start);
        let within =
            first..first + blocks[first..].partition_point(|block| block.start < range.end);
        for (_, Bounds { start, end }) in
            marked(&blocks[within.clone()], &marks[within], Mark::Garbage)
        {
            let start = sys::round_down(start, sys::page_size()).max(range.start);
            sys::unprotect(start, end.min(range.end) - start);
        }
    }
}
