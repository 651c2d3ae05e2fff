//! The report in kerf's own words, with styles for a terminal.

use std::fmt::{self, Write};
use std::path::Path;

use anstyle::{AnsiColor, Style};
use kerf_records::check::{Act, Origin};

use super::advice::NOT_CHECKED;
use super::finding::{Finding, Process, Stack, WIDEST_LINE, own_frame, within_calls};
use super::kinds;
use super::message::{amount, counted};
use super::report::Report;
use crate::symbols::Frame;
use crate::text::{self, printable, shortened};

const ERROR: Style = AnsiColor::Red.on_default().bold();
const WARNING: Style = AnsiColor::Yellow.on_default().bold();
const GOOD: Style = AnsiColor::Green.on_default().bold();
const STRONG: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();

const LARGEST_SOURCE: u64 = 64 << 20;

fn composed(compose: impl FnOnce(&mut String) -> fmt::Result) -> String {
    let mut text = String::new();
    _ = compose(&mut text);
    text
}

/// `option` is what may catch a write that was noticed afterwards.
pub fn finding(finding: &Finding, calls: usize, option: Option<&str>) -> String {
    composed(|out| {
        let style = if finding.fails() { ERROR } else { WARNING };
        let (kind, message) = (finding.kind.name(), printable(&finding.message));
        writeln!(
            out,
            "kerf: {style}{kind}{style:#}: {STRONG}{message}{STRONG:#}"
        )?;
        for (label, frames) in finding.labelled_stacks() {
            stack(out, &label, frames, calls)?;
        }
        writeln!(out, "  in {}", finding.whereabouts())?;
        let is_guardable = finding.origin != Some(Origin::Pool);
        if let (Some(Act::Damage), Some(option), true) = (&finding.act, option, is_guardable) {
            writeln!(
                out,
                "  {FAINT}{option} may catch the write itself.{FAINT:#}"
            )?;
        }
        writeln!(out)
    })
}

pub fn event(what: &str, process: &Process, frames: &Stack, calls: usize) -> String {
    composed(|out| {
        writeln!(out, "kerf: {WARNING}{what}{WARNING:#}")?;
        stack(out, "at", frames, calls)?;
        writeln!(out, "  in {process}\n")
    })
}

/// A stack that is cut still reaches the program's own code.
fn stack(out: &mut String, label: &str, frames: &Stack, calls: usize) -> fmt::Result {
    writeln!(out, "  {label}")?;
    let own = own_frame(frames);
    let shown = (within_calls(frames, calls).len()).max(own.map_or(0, |index| index + 1));
    for (index, frame) in frames[..shown].iter().enumerate() {
        let place = match (&frame.file, frame.line) {
            (Some(file), Some(line)) => format!("{}:{line}", from_here(file).display()),
            _ if frame.function.is_some() => frame.module_name().to_owned(),
            _ => String::new(),
        };
        let inlined = if frame.inlined { " (inlined)" } else { "" };
        let (name, place) = (printable(&frame.name()), printable(&place));
        writeln!(out, "    {name}{inlined}  {FAINT}{place}{FAINT:#}")?;
        if own == Some(index)
            && let Some((number, source)) = source_line(frame)
        {
            writeln!(out, "      {number} | {STRONG}{source}{STRONG:#}")?;
        }
    }
    if shown < frames.len() {
        let rest = counted((frames.len() - shown) as u64, "more frame");
        writeln!(out, "    {FAINT}and {rest}{FAINT:#}")?;
    }
    Ok(())
}

/// The path from the working directory, if it is under that.
fn from_here(file: &str) -> &Path {
    let (path, here) = (Path::new(file), std::env::current_dir().unwrap_or_default());
    path.strip_prefix(here).unwrap_or(path)
}

fn source_line(frame: &Frame) -> Option<(u32, String)> {
    let (path, number) = (Path::new(frame.file.as_ref()?), frame.line?);
    (path.metadata().ok()).filter(|found| found.is_file() && found.len() <= LARGEST_SOURCE)?;
    let text = text::read_file(path).ok()?;
    let line = text.lines().nth((number as usize).checked_sub(1)?)?;
    let line = shortened(&line.trim().replace('\t', " "), WIDEST_LINE);
    Some((number, printable(&line)))
}

/// `hidden` findings have been left out.
pub fn conclusion(report: &Report, hidden: usize, is_quiet: bool) -> String {
    composed(|out| {
        if hidden > 0 {
            let hidden = counted(hidden as u64, "more finding");
            writeln!(out, "kerf: --limit 0 or --json lists {hidden}")?;
        }
        if !is_quiet {
            totals(out, report)?;
            for note in &report.notes {
                writeln!(out, "kerf: {}", printable(note))?;
            }
        }
        for why in &report.unchecked {
            writeln!(
                out,
                "kerf: {ERROR}cannot check{ERROR:#}: {}",
                printable(why)
            )?;
        }
        if is_quiet {
            Ok(())
        } else {
            verdict(out, report)
        }
    })
}

fn totals(out: &mut String, Report { summary, .. }: &Report) -> fmt::Result {
    if summary.processes > 0 {
        writeln!(
            out,
            "kerf: {} of {} and {} in {}",
            counted(summary.allocations, "allocation"),
            text::bytes(summary.bytes_allocated),
            counted(summary.frees, "free"),
            counted(summary.processes, "process"),
        )?;
    }
    let suppressed = Some(("suppressed", summary.suppressed_leaks));
    let rows =
        (summary.classes().into_iter()).chain(suppressed.filter(|(_, lost)| lost.blocks > 0));
    for (label, lost) in rows.filter(|_| summary.leaks_checked) {
        writeln!(out, "  {label:<15}  {}", amount(lost))?;
    }
    Ok(())
}

fn verdict(out: &mut String, report: &Report) -> fmt::Result {
    let warnings =
        |kind| report.count(|found| found.kind == kind && !found.is_error && !found.known);
    let leaks = kinds::LEAKS.map(|kind| {
        (
            warnings(kind),
            format!("{} leak", kinds::leak_class(kind)),
            "",
        )
    });
    let besides = leaks.into_iter().chain([
        (
            report.count(|found| found.known),
            "finding".into(),
            " in the baseline",
        ),
        (
            report.summary.suppressed_misuses,
            "misuse".into(),
            " suppressed",
        ),
    ]);
    let (style, headline) = match report.count(Finding::fails) {
        0 if !report.unchecked.is_empty() => return Ok(()),
        0 => {
            writeln!(out, "kerf: {FAINT}{NOT_CHECKED}{FAINT:#}")?;
            (GOOD, "no errors".to_owned())
        }
        errors => (ERROR, counted(errors, "error")),
    };
    write!(out, "kerf: {style}{headline}{style:#}")?;
    for (number, noun, rest) in besides.filter(|(number, ..)| *number > 0) {
        write!(out, ", {}{rest}", counted(number, &noun))?;
    }
    writeln!(out)
}
