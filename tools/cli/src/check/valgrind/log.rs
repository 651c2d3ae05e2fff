//! The report as Valgrind's text, in which every line begins with `==PID==`.

use kerf_records::check::Amount;

use super::error::Error;
use crate::check::advice::NOT_CHECKED;
use crate::check::finding::{Finding, Process, Stack, within_calls};
use crate::check::report::Report;
use crate::launch::Program;
use crate::text::{count, printable};

fn prefixed(pid: u32, lines: impl IntoIterator<Item = String>) -> String {
    lines
        .into_iter()
        .map(|line| format!("=={pid}== {}\n", printable(&line)))
        .collect()
}

fn paragraph(pid: u32, lines: impl IntoIterator<Item = String>) -> String {
    prefixed(pid, lines.into_iter().chain([String::new()]))
}

pub fn preamble_lines(program: &Program) -> [String; 2] {
    let version = env!("CARGO_PKG_VERSION");
    [
        format!("kerf {version}, a heap checker"),
        format!("Command: {program}"),
    ]
}

pub fn preamble(pid: u32, program: &Program) -> String {
    paragraph(pid, preamble_lines(program))
}

pub fn finding(finding: &Finding, loss_record: (usize, usize), calls: usize) -> String {
    let error = Error::of(finding, loss_record);
    let mut lines = vec![error.headline];
    lines.extend(frames(&error.stack, calls));
    for (detail, stack) in &error.details {
        lines.push(format!(" {detail}"));
        lines.extend(frames(stack, calls));
    }
    paragraph(finding.process.pid, lines)
}

pub fn event(what: &str, process: &Process, stack: &Stack, calls: usize) -> String {
    let headline = format!("kerf: {what}, in {process}");
    paragraph(
        process.pid,
        [headline].into_iter().chain(frames(stack, calls)),
    )
}

fn frames(stack: &Stack, calls: usize) -> impl Iterator<Item = String> {
    within_calls(stack, calls)
        .iter()
        .enumerate()
        .map(|(index, frame)| {
            let word = if index == 0 { "at" } else { "by" };
            let function = frame.function.as_deref().unwrap_or("???");
            let place = match (&frame.file, frame.line) {
                (Some(file), Some(line)) => {
                    format!(" ({}:{line})", file.rsplit('/').next().unwrap_or(file))
                }
                _ if frame.module.is_empty() => String::new(),
                _ => format!(" (in {})", frame.module),
            };
            format!("   {word} 0x{:X}: {function}{place}", frame.offset)
        })
}

pub fn conclusion(report: &Report, pid: u32, is_quiet: bool) -> String {
    let notes = report
        .notes
        .iter()
        .filter(|_| !is_quiet)
        .map(|note| format!("kerf: {note}"));
    let unchecked = report
        .unchecked
        .iter()
        .map(|why| format!("kerf: cannot check: {why}"));
    let mut lines = if is_quiet { Vec::new() } else { totals(report) };
    lines.extend(notes.chain(unchecked));
    if !is_quiet {
        // Scripts take "0 errors" for a clean run, which an incomplete check is not.
        let errors = report.count(Finding::fails) + report.unchecked.len() as u64;
        if errors == 0 {
            lines.push(format!("kerf: {NOT_CHECKED}"));
        }
        let excused = report.summary.suppressed_misuses + report.count(|found| found.known);
        lines.push(format!(
            "ERROR SUMMARY: {errors} errors from {errors} contexts (suppressed: {excused} from {excused})"
        ));
    }
    prefixed(pid, lines)
}

fn totals(Report { summary, .. }: &Report) -> Vec<String> {
    let amount = |amount: Amount| {
        format!(
            "{} bytes in {} blocks",
            count(amount.bytes),
            count(amount.blocks)
        )
    };
    let classes = summary
        .classes()
        .into_iter()
        .chain([("suppressed", summary.suppressed_leaks)]);
    let mut in_use = Amount::default();
    classes.clone().for_each(|(_, class)| in_use += class);
    let [allocations, frees, bytes] =
        [summary.allocations, summary.frees, summary.bytes_allocated].map(count);

    let mut lines = vec!["HEAP SUMMARY:".to_owned()];
    if summary.leaks_checked {
        lines.push(format!("    in use at exit: {}", amount(in_use)));
    }
    lines.push(format!(
        "  total heap usage: {allocations} allocs, {frees} frees, {bytes} bytes allocated"
    ));
    lines.push(String::new());
    if !summary.leaks_checked {
        return lines;
    }
    if in_use.blocks == 0 {
        lines.push("All heap blocks were freed -- no leaks are possible".to_owned());
    } else {
        lines.push("LEAK SUMMARY:".to_owned());
        lines.extend(classes.map(|(label, class)| format!("{label:>18}: {}", amount(class))));
    }
    lines.push(String::new());
    lines
}
