//! The report as Valgrind's XML, protocol 4, with every process in one document.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufWriter, Result, Write};
use std::os::unix::process::parent_id;
use std::time::Duration;

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::error::Error;
use super::log;
use crate::check::finding::{Finding, Stack};
use crate::check::report::Report;
use crate::check::suppressions::Generated;
use crate::launch::Program;
use crate::text::printable;

pub struct Run<'a> {
    pub pid: u32,
    pub program: &'a Program,
    pub elapsed: Duration,
    pub comment: Option<&'a str>,
    pub with_suppressions: bool,
}

type Xml = Writer<BufWriter<File>>;

fn element(xml: &mut Xml, name: &str, fill: impl FnOnce(&mut Xml) -> Result<()>) -> Result<()> {
    xml.create_element(name).write_inner_content(fill).map(drop)
}

/// XML has no way to write most control characters, or these two.
fn leaf(xml: &mut Xml, name: &str, value: impl ToString) -> Result<()> {
    let text = printable(&value.to_string()).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    xml.create_element(name)
        .write_text_content(BytesText::new(&text))
        .map(drop)
}

pub fn write(file: File, report: &Report, run: &Run) -> Result<()> {
    let mut xml = Writer::new_with_indent(BufWriter::new(file), ' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", None, None)))?;
    element(&mut xml, "valgrindoutput", |xml| {
        heading(xml, report, run)?;
        status(xml, "RUNNING", Duration::ZERO)?;
        let is_new_misuse = |found: &&Finding| found.lost.is_none() && !found.known;
        let misuses: Vec<_> = report.findings.iter().filter(is_new_misuse).collect();
        for (unique, misuse) in misuses.iter().enumerate() {
            error(xml, misuse, unique, (0, 0), run)?;
        }
        status(xml, "FINISHED", run.elapsed)?;
        let records = report.new_leaks().count();
        for (index, leak) in report.new_leaks().enumerate() {
            error(
                xml,
                leak,
                misuses.len() + index,
                (records - index, records),
                run,
            )?;
        }
        element(xml, "errorcounts", |xml| {
            (0..misuses.len()).try_for_each(|unique| {
                element(xml, "pair", |xml| {
                    leaf(xml, "count", 1)?;
                    leaf(xml, "unique", format!("{unique:#x}"))
                })
            })
        })?;
        element(xml, "suppcounts", |_| Ok(()))
    })?;
    writeln!(xml.get_mut())?;
    xml.get_mut().flush()
}

fn heading(xml: &mut Xml, report: &Report, run: &Run) -> Result<()> {
    leaf(xml, "protocolversion", 4)?;
    leaf(xml, "protocoltool", "memcheck")?;
    element(xml, "preamble", |xml| {
        let unchecked = report
            .unchecked
            .iter()
            .map(|why| format!("cannot check: {why}"));
        let mut lines = log::preamble_lines(run.program)
            .into_iter()
            .chain(unchecked);
        lines.try_for_each(|line| leaf(xml, "line", line))
    })?;
    leaf(xml, "pid", run.pid)?;
    leaf(xml, "ppid", parent_id())?;
    leaf(xml, "tool", "memcheck")?;
    if let Some(comment) = run.comment {
        leaf(xml, "usercomment", comment)?;
    }
    let mut own: Vec<_> = std::env::args_os().collect();
    own.truncate(own.len() - run.program.words().len());
    element(xml, "args", |xml| {
        command(xml, "vargv", &own)?;
        command(xml, "argv", run.program.words())
    })
}

fn command(xml: &mut Xml, name: &str, words: &[OsString]) -> Result<()> {
    let names = ["exe"].into_iter().chain(std::iter::repeat("arg"));
    element(xml, name, |xml| {
        names
            .zip(words)
            .try_for_each(|(name, word)| leaf(xml, name, word.display()))
    })
}

fn status(xml: &mut Xml, state: &str, elapsed: Duration) -> Result<()> {
    let (seconds, milliseconds) = (elapsed.as_secs(), elapsed.subsec_millis());
    let (days, hours) = (seconds / 86_400, seconds / 3600 % 24);
    let (minutes, seconds) = (seconds / 60 % 60, seconds % 60);
    let time = format!("{days:02}:{hours:02}:{minutes:02}:{seconds:02}.{milliseconds:03}");
    element(xml, "status", |xml| {
        leaf(xml, "state", state)?;
        leaf(xml, "time", time)
    })
}

fn error(
    xml: &mut Xml,
    finding: &Finding,
    unique: usize,
    loss_record: (usize, usize),
    run: &Run,
) -> Result<()> {
    let error = Error::of(finding, loss_record);
    element(xml, "error", |xml| {
        leaf(xml, "unique", format!("{unique:#x}"))?;
        leaf(
            xml,
            "tid",
            finding.thread.as_ref().map_or(1, |thread| thread.id),
        )?;
        if let Some(thread) = &finding.thread {
            leaf(xml, "threadname", &thread.name)?;
        }
        leaf(xml, "kind", error.kind)?;
        match finding.lost {
            None => leaf(xml, "what", &error.headline)?,
            Some(lost) => element(xml, "xwhat", |xml| {
                leaf(xml, "text", &error.headline)?;
                leaf(xml, "leakedbytes", lost.bytes)?;
                leaf(xml, "leakedblocks", lost.blocks)
            })?,
        }
        stack(xml, &error.stack)?;
        for (detail, frames) in &error.details {
            leaf(xml, "auxwhat", detail)?;
            if !frames.is_empty() {
                stack(xml, frames)?;
            }
        }
        if run.with_suppressions {
            suppression(xml, &Generated::of(finding))?;
        }
        Ok(())
    })
}

fn stack(xml: &mut Xml, frames: &Stack) -> Result<()> {
    element(xml, "stack", |xml| {
        frames.iter().try_for_each(|frame| {
            let path = frame
                .file
                .as_deref()
                .map(|path| path.rsplit_once('/').unwrap_or((".", path)));
            let line = frame.line.map(|line| line.to_string());
            let fields = [
                (
                    "obj",
                    Some(frame.module.as_str()).filter(|path| !path.is_empty()),
                ),
                ("fn", frame.function.as_deref()),
                ("dir", path.map(|(folder, _)| folder)),
                ("file", path.map(|(_, file)| file)),
                ("line", line.as_deref()),
            ];
            element(xml, "frame", |xml| {
                leaf(xml, "ip", format!("0x{:X}", frame.offset))?;
                let mut known = fields
                    .into_iter()
                    .filter_map(|(name, value)| Some((name, value?)));
                known.try_for_each(|(name, value)| leaf(xml, name, value))
            })
        })
    })
}

fn suppression(xml: &mut Xml, generated: &Generated) -> Result<()> {
    element(xml, "suppression", |xml| {
        leaf(xml, "sname", &generated.name)?;
        leaf(xml, "skind", generated.kind)?;
        if let Some(detail) = &generated.detail {
            leaf(xml, "skaux", detail)?;
        }
        for (field, name) in &generated.frames {
            element(xml, "sframe", |xml| leaf(xml, field, name))?;
        }
        let text = generated.to_string();
        xml.create_element("rawtext")
            .write_text_content(BytesText::new(&text))
            .map(drop)
    })
}
