//! Adding up the terms of a heap's table, while its threads go on changing it.

use std::collections::{BTreeMap, HashSet};
use std::io;

use super::locate::{Heap, Memory};
use kerf_table::{Chain, NONE, Table, Term, figure, scale};

/// A record is read again if it was being changed, up to so many times.
const ATTEMPTS: usize = 4;
/// No lock shows every change, so the heap is read this often and the median is kept.
const PASSES: usize = 3;
/// Bounds on what a damaged table can make this read.
const LONGEST_CHAIN: usize = 1 << 16;
const LONGEST_RECORD: u64 = 1 << 20;

/// By figure, and then by class or counter.
#[derive(Default)]
pub struct Totals(BTreeMap<u32, Vec<i64>>);

impl Totals {
    pub fn read(memory: &Memory, heap: &Heap) -> io::Result<Self> {
        let passes = (0..PASSES).map(|_| Self::read_once(memory, heap));
        let mut passes = passes.collect::<io::Result<Vec<_>>>()?;
        passes.sort_by_key(Self::live);
        Ok(passes.swap_remove(PASSES / 2))
    }

    /// A sum that was caught half changed may have come out below zero.
    pub fn each(&self, figure: u32) -> impl Iterator<Item = u64> {
        let sums = self.0.get(&figure).into_iter().flatten();
        sums.map(|&sum| sum.max(0) as u64)
    }

    pub fn sum(&self, figure: u32) -> u64 {
        self.each(figure).fold(0, u64::saturating_add)
    }

    pub fn live(&self) -> u64 {
        let tiers = [figure::SLOTS, figure::CHUNKS, figure::LARGE].map(|tier| self.sum(tier));
        (tiers.into_iter().fold(0, u64::saturating_add)).saturating_sub(self.sum(figure::ORPHANED))
    }

    fn read_once(memory: &Memory, heap: &Heap) -> io::Result<Self> {
        let mut totals = Self::default();
        for (index, chain) in (0..).zip(&heap.table.chains) {
            let terms = heap.table.terms.iter();
            let terms =
                Vec::from_iter(terms.filter(|term| term.figure != 0 && term.chain == index));
            let starts = terms.iter().map(|term| u64::from(term.offset));
            let (Some(start), Some(end)) = (starts.min(), terms.iter().map(|term| end(term)).max())
            else {
                continue;
            };
            if end - start > LONGEST_RECORD {
                return Err(io::Error::other("its table is damaged"));
            }
            for record in records(memory, heap.address, chain)? {
                let bytes = read_steady(memory, record, chain.lock, start..end)?;
                for term in &terms {
                    totals.add(
                        term,
                        &bytes[(u64::from(term.offset) - start) as usize..],
                        &heap.table,
                    );
                }
            }
        }
        Ok(totals)
    }

    fn add(&mut self, term: &Term, bytes: &[u8], table: &Table) {
        let count = (term.count as usize).clamp(1, table.classes.len());
        let sums = self.0.entry(term.figure).or_default();
        sums.resize(sums.len().max(count), 0);
        for (index, (sum, class)) in sums.iter_mut().zip(&table.classes).take(count).enumerate() {
            let at = index * term.stride as usize;
            let number = match (term.count, term.width) {
                (0, _) => 1,
                (_, 4) => bytemuck::pod_read_unaligned::<u32>(&bytes[at..at + 4]).into(),
                _ => bytemuck::pod_read_unaligned::<i64>(&bytes[at..at + 8]),
            };
            let scale = match term.scale {
                scale::ROOM => class.room.into(),
                scale::RUN => i64::from(class.room).wrapping_mul(class.slots_per_run.into()),
                _ => 1,
            };
            *sum = sum.wrapping_add(number.wrapping_mul(scale).wrapping_mul(term.factor.into()));
        }
    }
}

fn end(term: &Term) -> u64 {
    let last = u64::from(term.count.saturating_sub(1)) * u64::from(term.stride);
    u64::from(term.offset) + last + if term.width == 4 { 4 } else { 8 }
}

/// A chain that is being relinked may lead round in a circle, but never to freed memory.
fn records(memory: &Memory, heap: u64, chain: &Chain) -> io::Result<Vec<u64>> {
    let pointer = |base: u64, offset: u32| memory.value::<u64>(base.wrapping_add(offset.into()));
    let mut link = match chain.is_embedded {
        0 => pointer(heap, chain.first)?,
        _ => heap.wrapping_add(chain.first.into()),
    };
    let (mut seen, mut records) = (HashSet::new(), Vec::new());
    while link != 0 && seen.insert(link) && seen.len() <= LONGEST_CHAIN {
        records.push(if chain.record == NONE {
            link
        } else {
            pointer(link, chain.record)?
        });
        link = if chain.next == NONE {
            0
        } else {
            pointer(link, chain.next)?
        };
    }
    // A new link's fields may come into view later than the link does.
    records.retain(|&record| record != 0);
    Ok(records)
}

fn read_steady(
    memory: &Memory,
    record: u64,
    lock: u32,
    part: std::ops::Range<u64>,
) -> io::Result<Vec<u8>> {
    let is_open = || {
        io::Result::Ok(lock == NONE || memory.value::<u32>(record.wrapping_add(lock.into()))? == 0)
    };
    let read = || {
        memory.bytes(
            record.wrapping_add(part.start),
            (part.end - part.start) as usize,
        )
    };
    for _ in 1..ATTEMPTS {
        if is_open()? {
            let bytes = read()?;
            if is_open()? {
                return Ok(bytes);
            }
        }
    }
    read()
}
