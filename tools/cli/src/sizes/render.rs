//! Measured sizes as a table, as CSV and as JSON.

use std::io::{self, Write};

use serde::Serialize;

use super::Row;
use super::difference::explain;
use crate::probe::Answer;
use crate::text;

const JSON_VERSION: u32 = 1;

/// One request. The figures are missing where `malloc` returned null.
#[derive(Serialize)]
struct Record {
    request: u64,
    glibc_header: Option<u64>,
    glibc_usable: Option<u64>,
    glibc_overhead: Option<u64>,
    kerf_header: Option<u64>,
    kerf_usable: Option<u64>,
    kerf_overhead: Option<u64>,
    difference: Option<&'static str>,
}

fn records(rows: &[Row]) -> impl Iterator<Item = Record> {
    rows.iter().flat_map(|row| {
        row.requests.clone().map(|request| Record {
            request,
            glibc_header: row.glibc.map(|block| block.header),
            glibc_usable: row.glibc.map(|block| block.usable),
            glibc_overhead: overhead(row.glibc, request),
            kerf_header: row.kerf.map(|block| block.header),
            kerf_usable: row.kerf.map(|block| block.usable),
            kerf_overhead: overhead(row.kerf, request),
            difference: explain(row.glibc, row.kerf),
        })
    })
}

/// glibc 2.43 leaves a mapped block's first 16 bytes out of its chunk size, hence the saturation.
fn overhead(answer: Answer, request: u64) -> Option<u64> {
    answer.map(|block| block.chunk_size().saturating_sub(request))
}

pub fn csv(rows: &[Row], out: impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    for record in records(rows) {
        writer
            .serialize(record)
            .map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => error,
                other => io::Error::other(format!("{other:?}")),
            })?;
    }
    writer.flush()
}

/// Written as it goes, one request to a line, because a range can hold millions.
pub fn json(rows: &[Row], mut out: impl Write) -> io::Result<()> {
    write!(out, "{{\"version\":{JSON_VERSION},\"sizes\":[")?;
    for (index, record) in records(rows).enumerate() {
        out.write_all(if index == 0 { b"\n" } else { b",\n" })?;
        serde_json::to_writer(&mut out, &record)?;
    }
    writeln!(out, "\n]}}")
}

pub fn table(rows: &[Row], mut out: impl Write) -> io::Result<()> {
    let heading = "request|glibc header|usable|overhead|kerf header|usable|overhead|";
    let mut lines = vec![heading.split('|').map(String::from).collect()];
    let mut reasons = Vec::new();
    for row in rows {
        let (first, last) = row.requests.clone().into_inner();
        let mut line = vec![span(first, last)];
        for answer in [row.glibc, row.kerf] {
            line.extend(cells(answer, first, last));
        }
        line.push(
            explain(row.glibc, row.kerf).map_or_else(String::new, |reason| {
                if !reasons.contains(&reason) {
                    reasons.push(reason);
                }
                "*".repeat(1 + reasons.iter().take_while(|seen| **seen != reason).count())
            }),
        );
        lines.push(line);
    }
    writeln!(out, "{}\n", text::table(">>>>>>><", lines))?;
    writeln!(
        out,
        "The header is the chunk size, plus 1 in the heap or 2 when mapped."
    )?;
    if reasons.is_empty() {
        writeln!(out, "glibc and kerf agree on every row.")?;
    }
    for (index, reason) in reasons.iter().enumerate() {
        writeln!(out, "{} {reason}.", "*".repeat(index + 1))?;
    }
    Ok(())
}

fn cells(answer: Answer, first: u64, last: u64) -> [String; 3] {
    let Some(block) = answer else {
        return ["fails", "-", "-"].map(String::from);
    };
    let [most, least] = [first, last].map(|request| overhead(answer, request).unwrap_or(0));
    let header = format!("{0} ({0:#x})", block.header);
    [header, block.usable.to_string(), span(most, least)]
}

fn span(first: u64, last: u64) -> String {
    if first == last {
        first.to_string()
    } else {
        format!("{first}..{last}")
    }
}
