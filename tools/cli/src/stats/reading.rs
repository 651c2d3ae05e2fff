//! One process's figures at one moment. `--json` prints this.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use procfs::process::SmapsRollup;
use serde::Serialize;

use super::locate::{self, Memory};
use super::totals::Totals;
use crate::processes::{self, Process};
use kerf_table::{Table, figure};

#[derive(Serialize, Default)]
pub struct Reading {
    pub pid: u32,
    pub program: String,
    /// Milliseconds since 1970.
    pub time: u64,
    pub live: u64,
    pub idle: u64,
    pub resident: u64,
    pub mapped: u64,
    pub cached: u64,
    pub huge_pages: u64,
    pub process_resident: u64,
    pub threads: u64,
    pub caches: u64,
    pub arenas: u64,
    pub counters: IndexMap<String, u64>,
    #[serde(serialize_with = "list")]
    pub classes: BTreeMap<Class, Share>,
}

#[derive(Serialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    Chunks,
    Large,
    /// Slots of this many bytes.
    #[serde(untagged)]
    Slots(u32),
}

#[derive(Serialize, Default, Clone, Copy)]
pub struct Share {
    pub live: u64,
    pub cached: u64,
}

fn list<S: serde::Serializer>(classes: &BTreeMap<Class, Share>, out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(classes.iter().map(|(class, Share { live, cached })| {
        serde_json::json!({ "class": class, "live": live, "cached": cached })
    }))
}

impl std::fmt::Display for Class {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Slots(room) => room.fmt(f),
            Self::Chunks => f.write_str("chunks"),
            Self::Large => f.write_str("large"),
        }
    }
}

impl Reading {
    /// Nothing if the process is not on kerf.
    pub fn take(process: &Process) -> Result<Option<Self>> {
        let id = process.id;
        let explain = |error| processes::explain(id, error);
        let stat = process.thread.stat().map_err(explain)?;
        if stat.vsize == 0 {
            return Ok(None);
        }
        let memory = Memory::open(process)?;
        let heaps = locate::heaps(process, &memory)?;
        if heaps.is_empty() {
            return Ok(None);
        }
        let mut reading = Self {
            pid: id,
            program: stat.comm,
            time: SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64,
            threads: stat.num_threads as u64,
            process_resident: process.thread.statm().map_err(explain)?.resident
                * procfs::page_size(),
            ..Self::default()
        };
        for heap in &heaps {
            let totals = Totals::read(&memory, heap)
                .with_context(|| format!("cannot read the heap of process {id}"))?;
            reading.add(&totals, &heap.table);
        }
        reading.classes.retain(|_, share| share.live > 0);
        // The kernel walks the page tables for this, so it is asked only where there may be any.
        if reading.counters.get("huge_page_bytes") != Some(&0) {
            let all: SmapsRollup = process.read("smaps_rollup").map_err(explain)?;
            let sizes = all
                .memory_map_rollup
                .into_iter()
                .map(|each| each.extension.map);
            reading.huge_pages = sizes
                .filter_map(|mut sizes| sizes.remove("AnonHugePages"))
                .sum();
        }
        Ok(Some(reading))
    }

    fn add(&mut self, totals: &Totals, table: &Table) {
        let names = String::from_utf8_lossy(&table.names);
        for (name, count) in names.split(' ').zip(totals.each(figure::COUNTERS)) {
            *self.counters.entry(name.into()).or_default() += count;
        }
        // A copy of the library that is loaded but unused has one empty arena.
        if totals.sum(figure::MAPPED) == 0 {
            return;
        }
        let live = totals.live();
        let idle = totals.sum(figure::HELD).saturating_sub(live);
        let resident = live + idle + totals.sum(figure::METADATA);
        self.live += live;
        self.idle += idle;
        self.resident += resident;
        self.mapped += resident.max(totals.sum(figure::MAPPED));
        self.caches += totals.sum(figure::CACHES);
        self.arenas += totals.sum(figure::ARENAS);

        self.classes.entry(Class::Chunks).or_default().live += totals.sum(figure::CHUNKS);
        self.classes.entry(Class::Large).or_default().live += totals.sum(figure::LARGE);
        let by_class = |figure| totals.each(figure).chain(std::iter::repeat(0));
        let caches = by_class(figure::CACHED).zip(by_class(figure::ORPHANED));
        for ((class, slots), (cached, orphaned)) in
            (table.classes.iter().zip(by_class(figure::SLOTS))).zip(caches)
        {
            let class = match class.slots_per_run {
                0 => Class::Chunks,
                _ => Class::Slots(class.room),
            };
            let share = self.classes.entry(class).or_default();
            share.live = (share.live + slots).saturating_sub(orphaned);
            share.cached += cached.saturating_sub(orphaned);
            self.cached += cached.saturating_sub(orphaned);
        }
    }
}
