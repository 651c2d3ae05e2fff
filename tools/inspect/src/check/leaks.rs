//! The last look at the heap: damage that nobody has noticed, and blocks that nothing points at.
//!
//! The classes are Valgrind's. A block is reachable by a chain of pointers to blocks' starts, and
//! possibly lost if every chain has a pointer into the middle of one. Of the rest, those that other
//! lost blocks point at are indirectly lost, and the others definitely.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::Instant;

use kerf::tool::WORD;
use kerf_records::check::{Amount, Kind, Leak, Origin, Totals};
use rustc_hash::FxBuildHasher;

use super::ledger::{self, Block, Excuse, Home};
use super::{
    annotations, coroutines, exact, faults, innermost, lsan, quarantine, scope, settings, slots,
};
use crate::mark::pages::PageMap;
use crate::mark::world::{Stopped, Thread};
use crate::mark::{Bounds, Graph, Tracer, roots, stacks};
use crate::records::Draft;
use crate::stack::{self, StackId};
use crate::sys::maps::{self, Mapping};

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Unseen,
    Possible,
    Reachable,
    Definite,
    Indirect,
}

type Site = (Origin, StackId);
type Groups = HashMap<(Kind, Site, Option<Site>), Amount, FxBuildHasher>;

/// The leaks that a scan has found, by their sites.
pub struct Lost(Groups);

impl Lost {
    pub fn listed(self, draft: &mut Draft) -> Vec<Leak> {
        let mut site = |(origin, stack): Site| (origin, draft.stack(stack));
        let leak = |((kind, allocated, through), amount): ((_, _, Option<Site>), _)| Leak {
            kind,
            amount,
            allocated: site(allocated),
            through: through.map(&mut site),
        };
        self.0.into_iter().map(leak).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    End,
    /// Only what is certainly lost counts, and is then left out of later scans.
    Request,
}

/// `registers` are the calling thread's, where they are not on its stack.
pub fn survey(
    world: &Stopped,
    registers: &[usize],
    occasion: Occasion,
) -> io::Result<(Totals, Lost)> {
    let pages = &PageMap::open(&world.mappings);
    let wants_leaks = settings().leaks && !lsan::is_turned_off();
    let began = Instant::now();
    let mut totals = Totals {
        freed: ledger::freed(),
        unguarded: slots::refused(),
        beyond_budget: super::policy::beyond_budget(),
        ..Totals::default()
    };
    if occasion == Occasion::End {
        totals.guarded = slots::take_guarded_count();
        totals.beyond_exact_budget = exact::take_skipped_count();
        totals.has_filled_quarantine = quarantine::has_filled();
    }
    let mut skipped = stacks::stale(world);
    // The calling thread is the last.
    let dead_frames = world.threads.last().and_then(|thread| {
        let under_handler = Some(thread.idle_signal_stack()).filter(|idle| idle.end == thread.sp);
        under_handler.or_else(|| coroutines::find_dead_frames(thread.sp))
    });
    skipped.extend(dead_frames.clone());
    let (mut graph, mut reported) = (Graph::new(), Amount::default());
    if wants_leaks {
        graph.reset(&world.heap, slots::live_small())?;
    }
    ledger::each_held(pages, |block| {
        faults::inspect(block);
        if !block.is_live() {
            totals.freed += ledger::own_amount(block);
            return;
        }
        totals.in_use += ledger::own_amount(block);
        if block.has(Excuse::Reported) {
            reported += ledger::own_amount(block);
        }
        if let Home::Slot { .. } = block.home {
            skipped.push(slots::range(block));
        }
        if wants_leaks {
            graph.push(Bounds {
                start: block.address,
                end: block.address + block.size,
            });
        }
    });
    let mut groups = Groups::default();
    let has_pools = annotations::is_active() && occasion == Occasion::End;
    if wants_leaks && (totals.in_use.blocks > 0 || has_pools) {
        let mut scan = Scan {
            tracer: Tracer::new(&graph, pages, Mark::Unseen),
            blocks: graph.blocks(),
            mappings: &world.mappings,
        };
        let (mut roots, Range { start, end }) =
            (roots::find(world, skipped), registers.as_ptr_range());
        roots.push(roots::Root {
            range: start.addr()..end.addr(),
            is_code: false,
        });
        scan.pass_over_signal_stacks(world);
        if let Some(dead_frames) = dead_frames {
            roots.extend(scan.split_running_stack(dead_frames));
        }
        scan.mark_reachable(&roots);
        scan.mark_possible();
        groups = merge_with_short_stacks(scan.group_lost(occasion));
        totals.reachable = totals.in_use;
        totals.reachable.bytes -= reported.bytes;
        totals.reachable.blocks -= reported.blocks;
        let lost = (groups.iter()).filter(|((kind, ..), _)| *kind != Kind::LeakReachable);
        for (_, lost) in lost {
            totals.reachable.bytes -= lost.bytes;
            totals.reachable.blocks -= lost.blocks;
        }
        if has_pools {
            let to_root = |block: &Bounds| roots::Root {
                range: block.start..block.end,
                is_code: false,
            };
            roots.extend(graph.blocks().iter().map(to_root));
            add_pool_leaks(&mut groups, &roots, pages);
        }
    }
    totals.scan_seconds = began.elapsed().as_secs_f64();
    Ok((totals, Lost(groups)))
}

/// A block of an annotated pool is lost if nothing points into it. `roots` include every heap block.
fn add_pool_leaks(groups: &mut Groups, roots: &[roots::Root], pages: &PageMap) {
    let (blocks, mut graph) = (annotations::list_own_blocks(), Graph::new());
    for block in &blocks {
        // A pool's blocks may touch, so the address after one is not its own.
        graph.push(Bounds {
            start: block.address,
            end: block.address + block.size - 1,
        });
    }
    let mut tracer = Tracer::new(&graph, pages, false);
    tracer.trace_roots(roots, |is_referenced: &mut bool, _: usize, _: usize| {
        *is_referenced = true;
        false
    });
    for (block, _) in blocks
        .iter()
        .zip(tracer.marks)
        .filter(|(_, is_referenced)| !is_referenced)
    {
        let key = (Kind::LeakDefinite, (block.origin, block.allocated), None);
        *groups.entry(key).or_default() += Amount::one(block.size);
    }
}

struct Scan<'a> {
    tracer: Tracer<'a, Mark>,
    blocks: &'a [Bounds],
    mappings: &'a [Mapping],
}

/// Unlike the collector, the checker does not count a pointer just past a block.
#[inline(always)]
fn points_into(block: Bounds, pointer: usize) -> bool {
    pointer < block.end || pointer == block.start
}

impl Scan<'_> {
    fn block(&self, number: usize) -> Block {
        ledger::find(self.blocks[number].start).expect("the world is stopped")
    }

    /// A block that is an idle stack for signals is reachable, but what it holds is stale.
    fn pass_over_signal_stacks(&mut self, world: &Stopped) {
        let idle = world.threads.iter().map(Thread::idle_signal_stack);
        let ends: HashMap<_, _, FxBuildHasher> = (idle.filter(|stack| !stack.is_empty()))
            .map(|stack| (stack.start, stack.end))
            .collect();
        for (number, block) in self.blocks.iter().enumerate() {
            if ends.get(&block.start) == Some(&block.end) {
                self.tracer.marks[number] = Mark::Reachable;
            }
        }
    }

    /// A block that holds the running coroutine's or handler's stack is reachable. Returns its live
    /// parts as roots.
    fn split_running_stack(&mut self, dead_frames: Range<usize>) -> Vec<roots::Root> {
        let holds_frames =
            |block: &Bounds| block.start <= dead_frames.start && dead_frames.end < block.end;
        let Some(number) = self.blocks.iter().position(holds_frames) else {
            return Vec::new();
        };
        self.tracer.marks[number] = Mark::Reachable;
        let Bounds { start, end } = self.blocks[number];
        let live_parts = [start..dead_frames.start, dead_frames.end..end];
        (live_parts.into_iter().filter(|range| !range.is_empty()))
            .map(|range| roots::Root {
                range,
                is_code: false,
            })
            .collect()
    }

    /// What a process got by `fork` is its parent's to report. The loader keeps its blocks by
    /// pointers that are not to their starts.
    fn mark_reachable(&mut self, roots: &[roots::Root]) {
        let Self {
            blocks, mappings, ..
        } = *self;
        let reach = |mark: &mut Mark, number: usize, pointer| {
            let block = blocks[number];
            if *mark == Mark::Reachable {
                return false;
            }
            if pointer == block.start || is_customary(block, pointer, mappings) {
                *mark = Mark::Reachable;
            } else if points_into(block, pointer) {
                *mark = Mark::Possible;
            }
            *mark == Mark::Reachable
        };
        self.tracer.trace_roots(roots, reach);

        let mut by_loader = HashMap::with_hasher(FxBuildHasher);
        for number in 0..blocks.len() {
            if self.tracer.marks[number] == Mark::Reachable {
                continue;
            }
            let block = self.block(number);
            let stack = block.allocated;
            let is_excused =
                block.is_inherited() || block.has(Excuse::Ignored) || block.has(Excuse::Reported);
            if is_excused || *by_loader.entry(stack).or_insert_with(|| is_loaders(stack)) {
                self.tracer.marks[number] = Mark::Reachable;
                self.tracer.trace_block(number, reach);
            }
        }
    }

    fn mark_possible(&mut self) {
        let Self { tracer, blocks, .. } = self;
        let starts: Vec<u32> = (0..blocks.len() as u32)
            .filter(|&number| tracer.marks[number as usize] == Mark::Possible)
            .collect();
        for start in starts {
            tracer.trace_block(start as usize, |mark: &mut Mark, number: usize, pointer| {
                let is_new = *mark == Mark::Unseen && points_into(blocks[number], pointer);
                if is_new {
                    *mark = Mark::Possible;
                }
                is_new
            });
        }
    }

    /// Each unseen block is taken for definitely lost until a later one turns out to lead to it.
    fn group_lost(&mut self, occasion: Occasion) -> Groups {
        let Self { tracer, blocks, .. } = self;
        let mut leaders = Vec::new();
        for leader in 0..blocks.len() {
            if tracer.marks[leader] != Mark::Unseen {
                continue;
            }
            leaders.resize(blocks.len(), 0);
            tracer.marks[leader] = Mark::Definite;
            tracer.trace_block(leader, |mark: &mut Mark, number: usize, pointer| {
                let was = *mark;
                let is_lost = matches!(was, Mark::Unseen | Mark::Definite) && number != leader;
                let is_led = is_lost && points_into(blocks[number], pointer);
                if is_led {
                    (*mark, leaders[number]) = (Mark::Indirect, leader as u32);
                }
                is_led && was == Mark::Unseen
            });
        }

        let mut groups = Groups::default();
        let site = |block: &Block| (block.origin, block.allocated);
        for number in 0..self.tracer.marks.len() {
            let (kind, leader) = match self.tracer.marks[number] {
                Mark::Reachable if settings().reachable && !self.block(number).is_inherited() => {
                    (Kind::LeakReachable, None)
                }
                Mark::Unseen | Mark::Reachable => continue,
                Mark::Possible => (Kind::LeakPossible, None),
                Mark::Definite => (Kind::LeakDefinite, None),
                Mark::Indirect => (
                    Kind::LeakIndirect,
                    Some(self.last_leader(&mut leaders, number)),
                ),
            };
            let (block, through) = (self.block(number), leader.map(|at| site(&self.block(at))));
            match (occasion, kind) {
                (Occasion::End, _) if !block.has(Excuse::Reported) => {}
                (Occasion::Request, Kind::LeakDefinite | Kind::LeakIndirect) => {
                    ledger::excuse(&block, Excuse::Reported)
                }
                _ => continue,
            }
            *groups.entry((kind, site(&block), through)).or_default() += Amount::one(block.size);
        }
        groups
    }

    /// Shortens the chain as it goes, for a lost list makes one as long as itself.
    fn last_leader(&self, leaders: &mut [u32], mut number: usize) -> usize {
        let mut last = number;
        while self.tracer.marks[last] == Mark::Indirect {
            last = leaders[last] as usize;
        }
        while number != last {
            number = std::mem::replace(&mut leaders[number], last as u32) as usize;
        }
        last
    }
}

/// Guarded blocks have longer stacks than the others from the same place.
fn merge_with_short_stacks(groups: Groups) -> Groups {
    let stacks = groups
        .keys()
        .map(|&(kind, (_, stack), _)| ((kind, stack.frames()), stack));
    let stacks: HashMap<_, _, FxBuildHasher> = stacks.collect();
    let mut merged = Groups::default();
    for ((kind, (origin, stack), through), amount) in groups {
        let short = stacks.get(&(kind, innermost(stack))).unwrap_or(&stack);
        *merged.entry((kind, (origin, *short), through)).or_default() += amount;
    }
    merged
}

fn is_loaders(stack: StackId) -> bool {
    let mut paths =
        (stack.frames().iter()).map_while(|frame| Some(&*stack::module(frame.module()?)?.path));
    let is_forwarding = |path: &str| scope::has_forwarding_malloc() && path == stack::program();
    paths
        .find(|path| !is_forwarding(path))
        .is_some_and(stack::is_loader)
}

/// Whether a pointer into a block is the usual way to hold it: after a length, after the count of a
/// `new[]`, after the header of an old `std::string` or of a counted block, or at a second base class.
#[inline(never)]
fn is_customary(block: Bounds, pointer: usize, mappings: &[Mapping]) -> bool {
    let (offset, size) = (pointer - block.start, block.end - block.start);
    let may_be_protected = size >= crate::sys::page_size();
    let word = |address: usize| {
        let can_read =
            address + WORD <= block.end && (!may_be_protected || maps::is_readable(address));
        // SAFETY: it is an aligned word of a live block.
        can_read.then(|| unsafe { (address as *const usize).read_volatile() })
    };
    let mapping = |address: usize| {
        let found = maps::containing(mappings, address);
        found.filter(|mapping| mapping.readable && mapping.path().is_some())
    };
    let is_vtable = |table: usize| {
        let is_in_file =
            table.is_multiple_of(WORD) && mapping(table).is_some() && maps::is_readable(table);
        // SAFETY: the word is aligned and can be read.
        is_in_file
            && mapping(unsafe { *(table as *const usize) }).is_some_and(|code| code.executable)
    };
    if !offset.is_multiple_of(WORD) {
        return false;
    }
    let rest = size - offset;
    let is_count =
        |count: usize| count == rest || count != 0 && rest != 0 && rest.is_multiple_of(count);
    let is_counted = || {
        let is_readable = word(pointer - WORD).is_some() && word(block.start).is_some();
        // SAFETY: the block is in use, and the pointer is inside it.
        is_readable && unsafe { kerf::tool::is_counted_payload(block.start, pointer) }
    };
    is_counted()
        || offset == WORD && word(block.start).is_some_and(is_count)
        || offset == 3 * WORD && rest != 0 && word(block.start + WORD) == Some(rest - 1)
        || word(block.start).is_some_and(is_vtable) && word(pointer).is_some_and(is_vtable)
}
