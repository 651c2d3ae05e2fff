//! Readings as tables for people, and as metrics for Prometheus.

use std::cmp::Reverse;

use anyhow::Result;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use super::reading::Reading;
use crate::text::{self, printable};

const CLASSES_SHOWN: usize = 10;

/// A heading, a metric's name, what it means, and its value.
type Column = (
    &'static str,
    &'static str,
    &'static str,
    fn(&Reading) -> u64,
);

#[rustfmt::skip]
const COLUMNS: [Column; 10] = [
    ("live", "kerf_live_bytes", "In blocks that are in use or in a thread's cache", |of| of.live),
    ("idle", "kerf_idle_bytes", "Free, and not yet returned to the kernel", |of| of.idle),
    ("resident", "kerf_resident_bytes", "Live, idle and the heap's own records", |of| of.resident),
    ("mapped", "kerf_mapped_bytes", "The heap's address space", |of| of.mapped),
    ("cached", "kerf_cached_bytes", "The part of live that is in threads' caches", |of| of.cached),
    ("huge", "kerf_huge_pages_bytes", "The process's memory that is in huge pages", |of| of.huge_pages),
    ("process", "kerf_process_resident_bytes", "All the process's resident memory", |of| of.process_resident),
    ("threads", "kerf_threads", "The process's threads", |of| of.threads),
    ("caches", "kerf_caches", "Threads that have a cache", |of| of.caches),
    ("arenas", "kerf_arenas", "Arenas", |of| of.arenas),
];

fn amount(name: &str, value: u64) -> String {
    match name.ends_with("_bytes") {
        true => text::bytes(value),
        false => text::count(value),
    }
}

/// The widths are fixed, so that the rows of later readings line up.
fn row(pid: &str, cell: impl Fn(&Column) -> String, program: &str) -> String {
    let padded = |column: &Column| {
        let width = if column.1.ends_with("_bytes") { 11 } else { 8 };
        format!("{:>width$}", cell(column))
    };
    format!(
        "{pid:>7}{}  {program}\n",
        String::from_iter(COLUMNS.iter().map(padded))
    )
}

pub fn heading() -> String {
    row("pid", |column| column.0.into(), "program")
}

/// One for each process, and their sum if there are several.
pub fn rows(readings: &[Reading]) -> String {
    let of = |some: &[Reading], pid: &str, program: &str| {
        row(
            pid,
            |&(_, name, _, value)| amount(name, some.iter().map(value).sum()),
            program,
        )
    };
    let each = readings
        .chunks(1)
        .map(|one| of(one, &one[0].pid.to_string(), &printable(&one[0].program)));
    each.chain((readings.len() > 1).then(|| of(readings, "all", "")))
        .collect()
}

/// The largest size classes, and the counters that are not zero.
pub fn details(reading: &Reading) -> String {
    if reading.mapped == 0 {
        return "\nIt has kerf loaded, but has allocated nothing from it. Another malloc may come first.\n".into();
    }
    let mut classes = Vec::from_iter(&reading.classes);
    classes.sort_by_key(|(_, share)| Reverse(share.live));
    let head = ["class", "live", "", "cached"].map(String::from).to_vec();
    let classes = classes.iter().take(CLASSES_SHOWN).map(|(class, share)| {
        let percent = text::percent(share.live, reading.live);
        vec![
            class.to_string(),
            text::bytes(share.live),
            percent,
            text::bytes(share.cached),
        ]
    });
    let counters = (reading.counters.iter().filter(|(_, count)| **count > 0))
        .map(|(name, count)| vec![printable(name), amount(name, *count)]);
    format!(
        "\nLargest size classes\n{}\n\nSince the start\n{}\n",
        text::table(">>>>", [head].into_iter().chain(classes)),
        text::table("<>", counters)
    )
}

pub fn prometheus(readings: &[Reading]) -> Result<String> {
    let registry = Registry::new();
    let gauge = |name, help, labels: &[&str]| {
        let gauge = IntGaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let counter = |name, help| {
        let counter = IntCounterVec::new(Opts::new(name, help), &["pid", "program", "rule"])?;
        registry
            .register(Box::new(counter.clone()))
            .map(|()| counter)
    };
    let gauges = COLUMNS.map(|(_, name, help, _)| gauge(name, help, &["pid", "program"]));
    let gauges = gauges.into_iter().collect::<Result<Vec<_>, _>>()?;
    let classes = gauge(
        "kerf_class_live_bytes",
        "Live bytes by size class",
        &["pid", "program", "class"],
    )?;
    let events = counter(
        "kerf_policy_events_total",
        "How often a rule of the policy was followed",
    )?;
    let bytes = counter(
        "kerf_policy_bytes_total",
        "How much memory a rule of the policy moved",
    )?;
    for reading in readings {
        let (pid, program) = (&*reading.pid.to_string(), &*reading.program);
        for (gauge, (.., value)) in gauges.iter().zip(COLUMNS) {
            gauge
                .with_label_values(&[pid, program])
                .set(value(reading) as i64);
        }
        for (class, share) in &reading.classes {
            classes
                .with_label_values(&[pid, program, &class.to_string()])
                .set(share.live as i64);
        }
        for (name, &count) in &reading.counters {
            let (counter, rule) =
                (name.strip_suffix("_bytes")).map_or((&events, &**name), |rule| (&bytes, rule));
            counter
                .with_label_values(&[pid, program, rule])
                .inc_by(count);
        }
    }
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}
