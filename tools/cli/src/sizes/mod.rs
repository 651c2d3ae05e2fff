//! `kerf sizes`: what a request really gets, on glibc and on kerf.

mod difference;
mod render;

use std::io::{self, BufWriter, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::Result;

use crate::launch::Library;
use crate::probe::{self, Answer};
use crate::text::{count, parse_size};

/// Listing this many sizes takes a second or two.
const WIDEST_RANGE: u64 = 16 << 20;

/// Show the header word, usable size and overhead of requests on glibc and on kerf
///
/// Every figure is measured by calling malloc in a child process, with a heap as fresh as at the
/// start of a program. The header is the word before the block. Overhead is the size in that word
/// less the request. A * marks each row where the two allocators differ, with the reason below.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  kerf sizes 24 25 0x1000 1MiB
  kerf sizes 1..256
  kerf sizes --csv 120k..140k")]
pub struct Args {
    /// A size (4096, 0x1000, 4k, 1MiB), or a range A..B that includes both ends
    #[arg(
        value_name = "N|A..B",
        value_parser = parse_range,
        default_values = ["0..72", "100", "1000", "4k", "64k", "128k", "1000000", "1MiB"]
    )]
    requests: Vec<RangeInclusive<u64>>,
    /// Print CSV, with a row for every request
    #[arg(long)]
    csv: bool,
    /// Print JSON, with an entry for every request
    #[arg(long, conflicts_with = "csv")]
    json: bool,
}

/// Consecutive requests for which neither allocator's answer changes.
struct Row {
    requests: RangeInclusive<u64>,
    glibc: Answer,
    kerf: Answer,
}

pub fn main(args: Args) -> Result<ExitStatus> {
    let library = Library::Allocator.locate()?;
    let mut rows = Vec::new();
    for requests in args.requests {
        measure(&library, requests, &mut rows)?;
    }
    let mut out = BufWriter::new(io::stdout().lock());
    match (args.csv, args.json) {
        (true, _) => render::csv(&rows, &mut out)?,
        (_, true) => render::json(&rows, &mut out)?,
        _ => render::table(&rows, &mut out)?,
    }
    out.flush()?;
    Ok(ExitStatus::default())
}

fn measure(library: &Path, requests: RangeInclusive<u64>, rows: &mut Vec<Row>) -> Result<()> {
    let (glibc, kerf) = std::thread::scope(|scope| {
        let glibc = scope.spawn(|| probe::sizes(None, requests.clone()));
        let kerf = probe::sizes(Some(library), requests.clone());
        (glibc.join().expect("probing does not panic"), kerf)
    });
    let (mut glibc, mut kerf) = (glibc?.into_iter().peekable(), kerf?.into_iter().peekable());
    while let (Some(theirs), Some(ours)) = (glibc.peek(), kerf.peek()) {
        let first = *theirs.requests.start().max(ours.requests.start());
        let last = *theirs.requests.end().min(ours.requests.end());
        rows.push(Row {
            requests: first..=last,
            glibc: theirs.answer,
            kerf: ours.answer,
        });
        glibc.next_if(|step| *step.requests.end() == last);
        kerf.next_if(|step| *step.requests.end() == last);
    }
    Ok(())
}

fn parse_range(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    let (first, last) = (parse_size(first)?, parse_size(last)?);
    match last.checked_sub(first) {
        None => Err(format!("the range runs backwards, from {first} to {last}")),
        Some(..=WIDEST_RANGE) => Ok(first..=last),
        Some(_) => Err(format!(
            "a range may span at most {} bytes",
            count(WIDEST_RANGE)
        )),
    }
}
