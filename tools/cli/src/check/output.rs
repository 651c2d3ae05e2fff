//! Where a report goes as it is made, in whose words, and how much of it.

use std::fs::File;
use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result};

use super::finding::{Finding, Process, Stack};
use super::options::Args;
use super::report::Report;
use super::valgrind::{log, xml};
use super::{render, suppressions};

/// Leaks that fail nothing get fewer places, as a large program has hundreds.
const WARNINGS_SHOWN: usize = 5;
/// A stack is cut after so many calls, unless `--depth` asks for more.
const CALLS_SHOWN: usize = 16;

pub struct Output<'a> {
    args: &'a Args,
    pid: u32,
    began: Instant,
    /// In place of standard error.
    log: Option<File>,
    xml: Option<File>,
    failure: Option<io::Error>,
    misuses: usize,
}

impl<'a> Output<'a> {
    /// `pid` is the program's.
    pub fn open(args: &'a Args, pid: u32) -> Result<Self> {
        let mut output = Self {
            args,
            pid,
            began: Instant::now(),
            log: args.valgrind.open_log(pid)?,
            xml: args.valgrind.open_xml(pid)?,
            failure: None,
            misuses: 0,
        };
        if args.valgrind.wants_its_words() && !args.quiet {
            output.emit(&log::preamble(pid, &args.program));
        }
        Ok(output)
    }

    pub fn misuse(&mut self, finding: &Finding) {
        self.misuses += 1;
        if self.misuses <= self.limit(self.args.limit) {
            self.finding(finding, (0, 0));
        }
    }

    /// Something that happened and is not a finding.
    pub fn event(&mut self, what: &str, process: &Process, stack: &Stack) {
        self.emit(&match self.args.valgrind.wants_its_words() {
            true => log::event(what, process, stack, self.calls()),
            false => render::event(what, process, stack, self.calls()),
        });
    }

    /// The leaks and the summary. Misuses have been shown already.
    pub fn conclude(mut self, report: &Report) -> Result<()> {
        let most = self.limit(self.args.limit);
        let mut hidden = self.misuses.saturating_sub(most);
        let mut places = [self.limit(most.min(WARNINGS_SHOWN)), most];
        let records = report.new_leaks().count();
        for (index, leak) in report.new_leaks().enumerate() {
            match &mut places[usize::from(leak.fails())] {
                0 => hidden += 1,
                left => {
                    *left -= 1;
                    self.finding(leak, (records - index, records));
                }
            }
        }
        self.emit(&match self.args.valgrind.wants_its_words() {
            true => log::conclusion(report, self.pid, self.args.quiet),
            false => render::conclusion(report, hidden, self.args.quiet),
        });
        if let Some(file) = self.xml {
            let run = xml::Run {
                pid: self.pid,
                program: &self.args.program,
                elapsed: self.began.elapsed(),
                comment: self.args.valgrind.xml_user_comment.as_deref(),
                with_suppressions: self.args.generates_suppressions(),
            };
            xml::write(file, report, &run).context("cannot write the XML")?;
        }
        self.failure
            .map_or(Ok(()), Err)
            .context("cannot write the log")
    }

    /// What a program reads or what becomes a suppression file must be whole.
    fn limit(&self, usual: usize) -> usize {
        let args = self.args;
        let is_whole = args.valgrind.wants_its_words() || args.generates_suppressions();
        if is_whole || args.limit == 0 {
            usize::MAX
        } else {
            usual
        }
    }

    fn calls(&self) -> usize {
        match self.args.limit {
            0 => usize::MAX,
            _ => self.args.depth().max(CALLS_SHOWN),
        }
    }

    fn finding(&mut self, finding: &Finding, loss_record: (usize, usize)) {
        let mut text = match self.args.valgrind.wants_its_words() {
            true => log::finding(finding, loss_record, self.calls()),
            false => render::finding(
                finding,
                self.calls(),
                self.args.suggest_for_damage(finding.kind),
            ),
        };
        if self.args.generates_suppressions() {
            text += &format!("{}\n", suppressions::Generated::of(finding));
        }
        self.emit(&text);
    }

    /// One write, so that the program's output does not land in the middle. The status still tells
    /// the outcome if nobody is reading standard error.
    fn emit(&mut self, text: &str) {
        if let Some(file) = &mut self.log {
            self.failure = self
                .failure
                .take()
                .or(file.write_all(text.as_bytes()).err());
            return;
        }
        let colour = anstream::AutoStream::choice(&io::stderr());
        let mut styled = anstream::AutoStream::new(Vec::new(), colour);
        _ = styled.write_all(text.as_bytes());
        _ = io::stderr().write_all(&styled.into_inner());
    }
}
