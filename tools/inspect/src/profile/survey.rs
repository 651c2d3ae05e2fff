//! Where resident memory is: a page-by-page account of the heap, and who holds each page.
//!
//! The heap is held only while its bitmaps and the kernel's residency flags are read. No block is
//! touched unless there are few.

use std::ops::Range;

use kerf::tool::{Area, State, Tier};
use kerf_records::profile::{Amount, HeapMap, Holder, Span, SpanKind, Split, Survey};

use super::live::Live;
use super::resident::{self, Usage};
use super::sampler;
use crate::sys::{self, round_up};

/// Up to this much in use outside large blocks, every block is visited and drawn.
const SMALL_HEAP: usize = 2 << 20;
/// The map's cells widen from a page until there are about this many.
const CELLS: usize = 1 << 17;
/// The header word, which precedes a block and is part of its room.
const HEADER: usize = size_of::<usize>();

/// `logbook` is how much of the resident file pages is the profiler's.
pub fn take(live: &Live, sites: usize, logbook: usize) -> Option<(Survey, Option<Usage>)> {
    let (pages, mut map, usage) = read_heap()?;
    pages.draw(&mut map);
    let page = sys::page_size();

    let (mut in_spans, mut used, mut external) = (0, 0, 0);
    for at in (0..pages.used.len()).filter(|&at| pages.resident[at] != 0) {
        let taken = pages.used[at] as usize;
        in_spans += page;
        used += taken;
        external += if taken > 0 { page - taken } else { 0 };
    }
    let returnable = in_spans - used - external;

    let claims = Claims::gather(live, &pages, sites);
    // Samples tell in what proportion used room divides, and the heap how much of it there is. A
    // full record also tells the program's blocks from those in the threads' caches.
    let owned = match sampler::has_taken_all() {
        true => used.min(claims.room as usize),
        false => used,
    };
    let asked = match claims.room {
        0.0 => owned,
        room => (owned as f64 * claims.asked / room).round() as usize,
    };
    let bookkeeping: usize = kerf::tool::metadata_regions().map(resident::bytes_in).sum();
    let heap = in_spans + bookkeeping;
    // A large block that has only been read maps the kernel's page of zeros. That passes for
    // resident page by page, but not in the process's total.
    let large = map
        .spans
        .iter()
        .filter(|span| span.kind == SpanKind::Mapped);
    let only_read = usage
        .map_or(0, |usage| heap.saturating_sub(usage.anonymous))
        .min(large.map(|span| span.resident as usize).sum());
    let split = Split {
        live: asked.saturating_sub(only_read) as u64,
        internal: (owned - asked) as u64,
        external: (external + used - owned) as u64,
        returnable: returnable as u64,
        bookkeeping: bookkeeping as u64,
        files: usage.map_or(0, |usage| usage.files.saturating_sub(logbook)) as u64,
        other: usage.map_or(0, |usage| usage.anonymous.saturating_sub(heap)) as u64,
    };
    let survey = Survey {
        microseconds: 0,
        split,
        holders: claims.holders(external),
        map,
    };
    Some((survey, usage))
}

fn read_heap() -> Option<(Occupancy, HeapMap, Option<Usage>)> {
    // SAFETY: this thread does not use the heap meanwhile.
    let frozen = unsafe { kerf::tool::freeze() };
    let (mut spans, mut blocks) = (Vec::new(), Vec::new());
    frozen.spans(|span| spans.push(span));
    let mut pages = Occupancy::covering(
        spans
            .iter()
            .map(|span| span.address..span.address + span.len),
    )?;
    // The heap cannot shrink now, so the total includes every page that was just found resident.
    let usage = resident::usage();
    let small = has_few_blocks(&spans);
    for span in &spans {
        let mut mark = pages.marker(span.address);
        if small {
            span.walk(|entry| {
                if entry.state == State::Used {
                    let start = entry.address - HEADER;
                    mark(start..start + entry.room);
                    blocks.push((start as u64, entry.room as u64));
                }
            });
        } else {
            span.used(&mut mark);
        }
    }
    let spans = spans.iter().map(|span| Span {
        address: span.address as u64,
        len: span.len as u64,
        kind: match span.tier {
            Tier::Run => SpanKind::Run,
            Tier::Chunk => SpanKind::Chunks,
            Tier::Mapped => SpanKind::Mapped,
        },
        arena: span.arena,
        slot: span.slot as u64,
        used: 0,
        resident: 0,
    });
    let map = HeapMap {
        spans: spans.collect(),
        blocks: small.then_some(blocks),
        ..HeapMap::default()
    };
    Some((pages, map, usage))
}

fn has_few_blocks(spans: &[Area]) -> bool {
    let mut taken = 0;
    let mut shared = spans.iter().filter(|span| span.tier != Tier::Mapped);
    shared.all(|span| {
        span.used(|range| taken += range.len());
        taken <= SMALL_HEAP
    })
}

/// Every page of every span, numbered in address order.
struct Occupancy {
    /// Stretches of adjacent spans, each with the number of its first page.
    stretches: Vec<(Range<usize>, usize)>,
    /// Bytes of room that are taken.
    used: Vec<u32>,
    resident: Vec<u8>,
    shift: u32,
}

impl Occupancy {
    fn covering(spans: impl Iterator<Item = Range<usize>>) -> Option<Self> {
        let shift = sys::page_size().ilog2();
        let (mut stretches, mut count) = (Vec::<(Range<usize>, usize)>::new(), 0);
        for span in spans {
            match stretches.last_mut() {
                Some((last, _)) if last.end == span.start => last.end = span.end,
                _ => stretches.push((span.clone(), count)),
            }
            count += span.len() >> shift;
        }
        let (used, mut resident) = (zeros(count)?, zeros(count)?);
        for (range, first) in &stretches {
            resident::read_flags(range.start, &mut resident[*first..][..range.len() >> shift]);
        }
        Some(Self {
            stretches,
            used,
            resident,
            shift,
        })
    }

    /// The stretch that holds `address`, or else an empty one.
    fn stretch(&self, address: usize) -> Stretch {
        let at = self
            .stretches
            .partition_point(|(range, _)| range.end <= address);
        let (range, first) = self.stretches.get(at).cloned().unwrap_or_default();
        Stretch {
            range,
            first,
            shift: self.shift,
        }
    }

    /// Counts ranges near `address` as used.
    fn marker(&mut self, address: usize) -> impl FnMut(Range<usize>) {
        let stretch = self.stretch(address);
        move |range| stretch.pieces(range, |at, len| self.used[at] += len as u32)
    }

    fn draw(&self, map: &mut HeapMap) {
        let pages_per_cell = self.used.len().div_ceil(CELLS).next_power_of_two();
        map.cell = (pages_per_cell << self.shift) as u64;
        let mut first = 0;
        for span in &mut map.spans {
            let pages = first..first + (span.len >> self.shift) as usize;
            first = pages.end;
            let used = self.used[pages.clone()].chunks(pages_per_cell);
            for (used, resident) in used.zip(self.resident[pages].chunks(pages_per_cell)) {
                let len = (used.len() as u64) << self.shift;
                let used: u64 = used.iter().copied().map(u64::from).sum();
                let resident = resident.iter().copied().map(u64::from).sum::<u64>() << self.shift;
                map.used.push(share_of(used, len));
                map.resident.push(share_of(resident, len));
                span.used += used;
                span.resident += resident;
            }
        }
    }
}

/// Out of 255. Most cells are full or empty, and need no division.
fn share_of(part: u64, whole: u64) -> u8 {
    match part {
        0 => 0,
        _ if part == whole => u8::MAX,
        _ => (part * 255).div_ceil(whole) as u8,
    }
}

struct Stretch {
    range: Range<usize>,
    first: usize,
    shift: u32,
}

impl Stretch {
    /// Gives the number of each page that `range` touches, and how many of its bytes.
    #[inline]
    fn pieces(&self, range: Range<usize>, mut visit: impl FnMut(usize, usize)) {
        let (mut start, end) = (
            range.start.max(self.range.start),
            range.end.min(self.range.end),
        );
        while start < end {
            let stop = end.min(round_up(start + 1, 1 << self.shift));
            visit(
                self.first + ((start - self.range.start) >> self.shift),
                stop - start,
            );
            start = stop;
        }
    }
}

/// What the live samples say of resident pages, scaled by what each stands for.
struct Claims {
    asked: f64,
    room: f64,
    /// Live blocks and pinned bytes.
    by_site: Vec<Option<(Amount, f64)>>,
}

impl Claims {
    /// A page's free space is charged to the blocks in it, in proportion to their room.
    fn gather(live: &Live, pages: &Occupancy, sites: usize) -> Self {
        let page = sys::page_size();
        let (mut asked, mut room, mut by_site) = (0.0, 0.0, vec![None; sites]);
        let mut stretch = pages.stretch(0);
        live.iter().for_each(|(address, sample)| {
            let amount = sample.amount();
            let (held, pinned): &mut (Amount, f64) =
                by_site[sample.site as usize].get_or_insert_default();
            *held += amount;
            if !stretch.range.contains(&address) {
                stretch = pages.stretch(address);
            }
            let mut touched = 0;
            stretch.pieces(address..address + sample.size, |at, len| {
                touched += usize::from(pages.resident[at]) * len
            });
            asked += touched as f64 * amount.blocks;
            let (start, mut touched) = (address - HEADER, 0);
            stretch.pieces(start..start + sample.room, |at, len| {
                let used = (pages.used[at] as usize).max(len);
                let len = usize::from(pages.resident[at]) * len;
                touched += len;
                if used < page {
                    *pinned += (len * (page - used)) as f64 / used as f64 * amount.blocks;
                }
            });
            room += touched as f64 * amount.blocks;
        });
        Self {
            asked,
            room,
            by_site,
        }
    }

    /// `external` is known exactly, so estimated shares are scaled to add up to it.
    fn holders(self, external: usize) -> Vec<Holder> {
        let claimed: f64 = self
            .by_site
            .iter()
            .flatten()
            .map(|(_, pinned)| pinned)
            .sum();
        let scale = match sampler::has_taken_all() {
            true => 1.0,
            false => external as f64 / claimed,
        };
        let holder = |(site, claim): (u32, Option<(Amount, f64)>)| {
            let (live, pinned) = claim?;
            let pinned = (pinned * scale) as u64;
            Some(Holder { site, live, pinned })
        };
        (0..).zip(self.by_site).filter_map(holder).collect()
    }
}

/// A program that is short of memory must not be aborted for the sake of its profile.
fn zeros<T: Clone + Default>(len: usize) -> Option<Vec<T>> {
    let mut zeros = Vec::new();
    zeros.try_reserve_exact(len).ok()?;
    zeros.resize(len, T::default());
    Some(zeros)
}
