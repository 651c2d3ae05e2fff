//! The recorded blocks that are still live, and a filter that lets `free` pass over all others.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use bytemuck::{Pod, Zeroable};
use kerf::tool::ALIGN;
use kerf_records::profile::Amount;
use rustc_hash::FxHashMap;

use super::sampler::{self, Lane};
use crate::memory::shadow::Shadow;

/// No two blocks are closer than this.
const SLOT_BYTES: usize = 32;
/// Only blocks that are a multiple of 128 MiB apart share a slot.
const SLOTS: usize = (128 << 20) / SLOT_BYTES;

/// A bit for each slot that a live sample falls in. Only the holder of [`Live`] writes these.
/// Whatever hands a block to another thread also orders its bit before that thread's `free`.
static FILTER: [AtomicU64; SLOTS / 64] = [const { AtomicU64::new(0) }; SLOTS / 64];

/// Neighbouring blocks get neighbouring slots, so the filter is as cache-friendly as the heap.
#[inline(always)]
fn slot(address: usize) -> usize {
    address / SLOT_BYTES % SLOTS
}

#[inline(always)]
pub fn may_be_sampled(address: usize) -> bool {
    let slot = slot(address);
    FILTER[slot / 64].load(Relaxed) >> (slot % 64) & 1 != 0
}

/// The memory that the filter takes, which is not the program's.
pub fn filter_range() -> std::ops::Range<usize> {
    let words = FILTER.as_ptr_range();
    words.start.addr()..words.end.addr()
}

/// Returns what the bit was.
fn set_filter(slot: usize, sampled: bool) -> bool {
    let (word, place) = (&FILTER[slot / 64], slot % 64);
    let before = word.load(Relaxed);
    let was_sampled = before >> place & 1 != 0;
    // A store would take the line from every thread that is freeing nearby.
    if was_sampled != sampled {
        word.store(before ^ 1 << place, Relaxed);
    }
    was_sampled
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub size: usize,
    /// What the heap set aside for it, overhead included.
    pub room: usize,
    /// The bytes that it stands for, or 0 if only its own.
    weight: u32,
    pub site: u32,
    pub lane: Lane,
    /// Whether it has no say in when the peak is.
    pub is_hearsay: bool,
}

impl Sample {
    pub fn new(size: usize, weight: usize, lane: Lane) -> Self {
        let weight = if weight == size { 0 } else { weight as u32 };
        Self {
            size,
            room: size,
            weight,
            site: 0,
            lane,
            is_hearsay: false,
        }
    }

    /// The bytes that it stands for, if those are an estimate.
    pub fn weight(self) -> u64 {
        self.weight.into()
    }

    pub fn amount(self) -> Amount {
        let (bytes, blocks) = match self.weight {
            0 => (self.size as u64, 1.0),
            weight => (weight.into(), f64::from(weight) / self.size as f64),
        };
        Amount { bytes, blocks }
    }
}

/// Every live block that was recorded, by address.
pub struct Live {
    /// When every block is recorded, the small ones are kept here, as close together as on the heap.
    small: Option<Box<Table>>,
    others: FxHashMap<usize, Sample>,
    /// For each slot that has several samples, how many beyond the first. When every block is
    /// recorded there is nothing to filter, so this is not kept and the bits stay set.
    sharers: FxHashMap<usize, u32>,
}

impl Default for Live {
    fn default() -> Self {
        Self {
            small: sampler::takes_all().then(|| Box::new(Table::new())),
            others: FxHashMap::default(),
            sharers: FxHashMap::default(),
        }
    }
}

impl Live {
    /// Fails if memory has run out.
    #[inline]
    pub fn insert(&mut self, address: usize, sample: Sample) -> Option<()> {
        if let (Some(small), Some(entry)) = (&self.small, Packed::new(address, sample)) {
            small
                .entry_to_write(address)?
                .store(bytemuck::cast(entry), Relaxed);
            set_filter(slot(address), true);
            return Some(());
        }
        self.others
            .try_reserve(1)
            .and(self.sharers.try_reserve(1))
            .ok()?;
        let is_new = self.others.insert(address, sample).is_none();
        if set_filter(slot(address), true) && is_new && self.small.is_none() {
            *self.sharers.entry(slot(address)).or_default() += 1;
        }
        Some(())
    }

    #[inline]
    pub fn remove(&mut self, address: usize) -> Option<Sample> {
        if let Some((entry, sample)) = self.small_at(address) {
            entry.store(0, Relaxed);
            return Some(sample);
        }
        let sample = self.others.remove(&address)?;
        if self.small.is_none() {
            let slot = slot(address);
            match self.sharers.get_mut(&slot) {
                None => _ = set_filter(slot, false),
                Some(1) => _ = self.sharers.remove(&slot),
                Some(sharers) => *sharers -= 1,
            }
        }
        Some(sample)
    }

    #[inline]
    fn small_at(&self, address: usize) -> Option<(&AtomicU64, Sample)> {
        let entry = self.small.as_ref()?.entry(address)?;
        Some((entry, Packed::read(entry)?.1))
    }

    pub fn get(&self, address: usize) -> Option<Sample> {
        let small = self.small_at(address).map(|(_, sample)| sample);
        small.or_else(|| self.others.get(&address).copied())
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, Sample)> {
        let entries = self.small.iter().flat_map(|small| small.entries());
        let small = entries.filter_map(|(slot, entry)| {
            Packed::read(entry).map(|(offset, sample)| (slot + offset, sample))
        });
        small.chain(
            self.others
                .iter()
                .map(|(address, sample)| (*address, *sample)),
        )
    }
}

/// An entry for each slot. A page of it that has not been written is never read: it would then pass
/// for resident, and be taken off the program's memory as the profiler's own.
struct Table {
    entries: Shadow<AtomicU64, { SLOT_BYTES.ilog2() }>,
    written: Shadow<AtomicU8, { (ENTRIES_PER_PAGE * SLOT_BYTES).ilog2() }>,
}

const ENTRIES_PER_PAGE: usize = 4096 / size_of::<AtomicU64>();

impl Table {
    fn new() -> Self {
        Self {
            entries: Shadow::new(),
            written: Shadow::new(),
        }
    }

    #[inline]
    fn entry_to_write(&self, address: usize) -> Option<&AtomicU64> {
        self.written.get_or_map(address)?.store(1, Relaxed);
        self.entries.get_or_map(address)
    }

    #[inline]
    fn entry(&self, address: usize) -> Option<&AtomicU64> {
        (self.written.get(address)?.load(Relaxed) != 0).then(|| self.entries.get(address))?
    }

    /// With the address of each one's slot.
    fn entries(&self) -> impl Iterator<Item = (usize, &AtomicU64)> {
        let pages = self
            .written
            .entries()
            .filter(|(_, flag)| flag.load(Relaxed) != 0);
        pages.flat_map(|(first, _)| {
            let page = self.entries.rest_of_leaf(first).unwrap_or_default();
            (first..)
                .step_by(SLOT_BYTES)
                .zip(page.iter().take(ENTRIES_PER_PAGE))
        })
    }
}

/// A small block that stands only for itself. All zeros is no block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Packed {
    site: u32,
    size: u16,
    /// In units of [`ALIGN`], which limits it to a size whose entries are worth their memory.
    room: u8,
    /// From the start of its slot.
    offset: u8,
}

impl Packed {
    #[inline]
    fn new(address: usize, sample: Sample) -> Option<Self> {
        Some(Self {
            site: sample.site,
            size: sample.size as u16,
            room: (sample.room / ALIGN).try_into().ok()?,
            offset: (address % SLOT_BYTES) as u8,
        })
    }

    /// The block's offset, and the block.
    #[inline]
    fn read(entry: &AtomicU64) -> Option<(usize, Sample)> {
        let Self {
            site,
            size,
            room,
            offset,
        } = bytemuck::cast(entry.load(Relaxed));
        let (size, room) = (size.into(), usize::from(room) * ALIGN);
        (room > 0).then_some((
            offset.into(),
            Sample {
                size,
                room,
                weight: 0,
                site,
                lane: Lane::default(),
                is_hearsay: false,
            },
        ))
    }
}
