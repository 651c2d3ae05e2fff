//! Gathering every process's records into one report.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;

use anyhow::Result;
use indexmap::IndexMap;
use kerf_records::Stacks;
use kerf_records::check::{Act, Amount, Event, Extent, FrameOffsets, Kind, Leak, Totals};

use super::advice::{self, Coverage};
use super::baseline::Baseline;
use super::debugger::Debugger;
use super::finding::{Finding, Process, Stack};
use super::message::{counted, name_signal};
use super::misuses::SeenMisuses;
use super::options::Args;
use super::output::Output;
use super::processes::Processes;
use super::report::Report;
use super::runtime;
use super::scope::Scope;
use super::session::{Ending, Listener};
use super::suppressions::Suppressions;
use crate::launch::Obstacle;
use crate::records::{Letter, Record, Reply};
use crate::symbols::Symbolizer;
use crate::symbols::variables::VariableFinder;

pub struct Reporter<'a> {
    args: &'a Args,
    output: Output<'a>,
    debugger: Option<Debugger>,
    symbols: Symbolizer,
    variables: VariableFinder,
    suppressions: Suppressions,
    baseline: Option<Baseline>,
    scope: Scope,
    report: Report,
    seen: SeenMisuses,
    /// The processes in which an overrun has been reported.
    overrun_pids: HashSet<u32>,
    leaks: IndexMap<(Kind, Stack), Finding>,
    /// Whether the checker can be expected to start in each file that has been run.
    executed: HashMap<String, bool>,
    processes: Processes,
    has_refused: bool,
    coverage: Coverage,
}

impl<'a> Reporter<'a> {
    pub fn new(
        args: &'a Args,
        suppressions: Suppressions,
        baseline: Option<Baseline>,
        output: Output<'a>,
        debugger: Option<Debugger>,
    ) -> Self {
        Self {
            args,
            output,
            debugger,
            symbols: Symbolizer::new(),
            suppressions,
            baseline,
            scope: Scope::new(args),
            report: Report::new(),
            seen: SeenMisuses::default(),
            overrun_pids: HashSet::new(),
            leaks: IndexMap::new(),
            executed: HashMap::new(),
            processes: Processes::default(),
            has_refused: false,
            coverage: Coverage::default(),
            variables: VariableFinder::default(),
        }
    }

    /// Shows a misuse at once, as a server may never end.
    fn read(&mut self, record: Record<Event>, mut reply: Reply) {
        let is_watched = self.scope.admits(&record);
        let is_wanted = matches!(&record.body, Event::Executing { path, .. } if self.vet(path));
        self.processes.note(&record, is_watched, is_wanted);
        let process = Process::of_record(&record);
        let Record {
            pid, stacks, body, ..
        } = record;
        if !is_watched {
            return;
        }
        if let Event::FindVariable { stack, offsets } = body {
            return reply.send(self.find_variable(&stacks, stack, offsets));
        }
        let stacks = self.symbols.resolve(&stacks);
        let stack = |index: u32| stacks.get(index as usize).cloned().unwrap_or_default();
        match body {
            Event::Started | Event::Forked | Event::Inspected | Event::Stopping => {}
            Event::Executing { .. } | Event::NotExecuted => {}
            Event::Misuse(misuse) => {
                if misuse.kind == Kind::OverflowWrite {
                    self.overrun_pids.insert(pid);
                }
                let is_repeat = misuse.is_repeat;
                let fails = self.add_misuse(Finding::of_misuse(misuse, process, stack), is_repeat);
                reply.send(fails && self.may_stop(pid));
            }
            Event::Refused { size, stack: index } => {
                self.has_refused = true;
                let size = counted(size as u64, "byte");
                self.output.event(
                    &format!("refused an allocation of {size}"),
                    &process,
                    &stack(index),
                );
            }
            Event::Crashed {
                is_reported: true, ..
            }
            | Event::FindVariable { .. } => {}
            Event::Crashed {
                signal,
                stack: index,
                ..
            } => self.add_death(signal, process, stack(index)),
            Event::Finished(totals, leaks) => {
                self.add_totals(&totals);
                (leaks.iter()).for_each(|leak| _ = self.add_leak(leak, &process, stack));
            }
            Event::Leaked(leaks) => {
                let failing = leaks
                    .iter()
                    .filter(|leak| self.add_leak(leak, &process, stack));
                reply.send(failing.count() > 0);
            }
            Event::Unfinished(why) => {
                self.cannot_check(format!("the heap of {process} was not seen at exit: {why}"));
            }
        }
    }

    fn cannot_check(&mut self, why: String) {
        self.report.unchecked.insert(why);
    }

    /// Says whether the checker has to start in a file that is being run.
    fn vet(&mut self, path: &str) -> bool {
        if !self.executed.contains_key(path) {
            let is_followed = self.scope.follows(path);
            let obstacle = is_followed
                .then(|| Obstacle::of(OsStr::new(path)).filter(Obstacle::stops_tools))
                .flatten();
            (self.executed).insert(path.to_owned(), is_followed && obstacle.is_none());
            if let Some(obstacle) = obstacle {
                self.cannot_check(format!("{obstacle} (--skip accepts that)"));
            }
        }
        self.executed[path]
    }

    /// No run is clean in which a process was not checked to its end.
    fn account_for_processes(&mut self, ending: &Ending) {
        let (program, linger) = (&self.args.program, self.args.linger);
        let unchecked = &mut self.report.unchecked;
        let mut unseen_crash = None;
        for (process, is_running) in self.processes.unfinished() {
            match ending.status.signal().filter(|_| process.pid == ending.pid) {
                Some(signal @ (libc::SIGSEGV | libc::SIGBUS | libc::SIGILL | libc::SIGFPE)) => {
                    let message = format!(
                        "killed by {} with no handler run, as when a stack \
                         overflows under a handler that lacks SA_ONSTACK",
                        name_signal(signal)
                    );
                    unseen_crash = Some(Finding::of_death(
                        signal,
                        message,
                        process.clone(),
                        Stack::new(),
                    ));
                }
                Some(signal) => {
                    _ = unchecked.insert(format!(
                        "{program} was killed by {}, so its leaks are unknown",
                        name_signal(signal)
                    ))
                }
                None if is_running => {
                    _ = unchecked.insert(format!(
                        "{process} was still running after {linger} s \
                         (--linger waits longer, and --skip accepts that)"
                    ))
                }
                None => {
                    _ = unchecked.insert(format!(
                        "{process} was killed or left without calling exit, so its \
                         heap was not seen at the end (--skip accepts that)"
                    ))
                }
            }
        }
        if ending.left_a_stranger {
            unchecked.insert(format!(
                "a child of {program} that was never heard from is still running"
            ));
        }
        let first = (!self.processes.has_started(ending.pid)).then(|| program.to_string());
        for path in first
            .as_deref()
            .into_iter()
            .chain(self.processes.unstarted())
        {
            unchecked.insert(format!("the checker never started in {path}"));
        }
        if let Some(crash) = unseen_crash {
            self.add_misuse(crash, false);
        }
    }

    fn may_stop(&mut self, pid: u32) -> bool {
        let attached = self
            .debugger
            .as_mut()
            .map_or(Ok(true), |debugger| debugger.attach(pid));
        attached.unwrap_or_else(|error| {
            self.report.notes.push(format!("{error:#}"));
            false
        })
    }

    /// Says whether it fails the check, even if another process has had it already.
    fn add_misuse(&mut self, mut finding: Finding, is_repeat: bool) -> bool {
        // A plugin can reach the C++ library's own `new`, which calls `malloc`.
        let symbol = finding
            .stacks
            .allocated
            .first()
            .and_then(|frame| frame.symbol.as_deref());
        let is_new =
            symbol.is_some_and(|name| name.starts_with("_Znw") || name.starts_with("_Zna"));
        // It stands for the crash, which no flag drops.
        let is_crash = matches!(finding.act, Some(Act::Crash));
        if finding.kind == Kind::MismatchedFree && is_new
            || !is_crash && !self.args.reports(finding.kind)
        {
            return false;
        }
        if let Some(fails) = self.seen.find_verdict(&finding, is_repeat) {
            return fails;
        }
        if self.suppressions.cover(&finding) {
            self.report.summary.suppressed_misuses += 1;
            self.seen.insert(&finding, is_repeat, false);
            return false;
        }
        if let Some(baseline) = &mut self.baseline {
            baseline.recognise(std::slice::from_mut(&mut finding));
        }
        let fails = finding.fails();
        self.seen.insert(&finding, is_repeat, fails);
        if fails {
            self.output.misuse(&finding);
        }
        self.report.findings.push(finding);
        fails
    }

    /// `abort` is deliberate, unless the C library calls it for an overrun that is not reported yet.
    fn add_death(&mut self, signal: i32, process: Process, stack: Stack) {
        match runtime::find_abort_cause(&stack)
            .filter(|_| !self.overrun_pids.contains(&process.pid))
        {
            Some(cause) => {
                _ = self.add_misuse(
                    Finding::of_death(signal, cause.to_owned(), process, stack),
                    false,
                )
            }
            None => self.output.event(
                &format!("dying of {}", name_signal(signal)),
                &process,
                &stack,
            ),
        }
    }

    fn find_variable(
        &mut self,
        stacks: &Stacks,
        stack: u32,
        offsets: Option<FrameOffsets>,
    ) -> Option<Extent> {
        let frame = stacks.frames.get(stack as usize)?.first()?;
        let module = stacks.modules.get(frame.module()?)?;
        Some(self.variables.find_extent(module, frame.address(), offsets))
    }

    fn add_totals(&mut self, totals: &Totals) {
        let summary = &mut self.report.summary;
        let mut allocated = totals.freed;
        allocated += totals.in_use;
        summary.processes += 1;
        summary.allocations += allocated.blocks;
        summary.bytes_allocated += allocated.bytes;
        summary.frees += totals.freed.blocks;
        summary.still_reachable += totals.reachable;
        summary.scan_seconds += totals.scan_seconds;
        self.coverage.add_totals(totals);
    }

    /// Suppressing a definite leak also suppresses what is lost through it. Says whether it fails.
    fn add_leak(&mut self, leak: &Leak, process: &Process, stack: impl Fn(u32) -> Stack) -> bool {
        let of =
            |kind, (origin, index)| Finding::of_leak(kind, origin, stack(index), process.clone());
        let mut finding = of(leak.kind, leak.allocated);
        finding.is_error = self.args.fails_on(leak.kind);
        let leader = leak.through.map(|site| of(Kind::LeakDefinite, site));
        let summary = &mut self.report.summary;
        let class = match leak.kind {
            Kind::LeakIndirect => &mut summary.indirectly_lost,
            Kind::LeakPossible => &mut summary.possibly_lost,
            Kind::LeakReachable => &mut summary.still_reachable,
            _ => &mut summary.definitely_lost,
        };
        if leak.kind == Kind::LeakReachable {
            // The totals have counted it already.
            *class = Amount {
                bytes: class.bytes.saturating_sub(leak.amount.bytes),
                blocks: class.blocks.saturating_sub(leak.amount.blocks),
            };
            if runtime::keeps_for_itself(leak.allocated.0, &finding.stacks.allocated) {
                return false;
            }
        }
        if (leader.iter().chain([&finding])).any(|either| self.suppressions.cover(either)) {
            summary.suppressed_leaks += leak.amount;
            return false;
        }
        *class += leak.amount;
        if !self.args.reports(leak.kind) {
            return false;
        }
        let fails = finding.is_error
            && !(self.baseline.as_ref()).is_some_and(|known| known.has_like(&finding));
        let key = (leak.kind, finding.stacks.allocated.clone());
        self.leaks
            .entry(key)
            .or_insert(finding)
            .add_lost(leak.amount);
        fails
    }

    /// Shows the leaks and the summary.
    pub fn conclude(mut self, ending: &Ending) -> Result<Report> {
        let args = self.args;
        self.debugger.iter_mut().for_each(Debugger::wait);
        let mut leaks: Vec<_> = std::mem::take(&mut self.leaks).into_values().collect();
        leaks.sort_by_key(|leak| (std::cmp::Reverse(leak.lost), leak.kind));
        if let Some(baseline) = &mut self.baseline {
            baseline.recognise(&mut leaks);
        }
        self.report.findings.extend(leaks);
        self.report.summary.leaks_checked =
            args.scans_for_leaks() && self.report.summary.processes > 0;

        self.account_for_processes(ending);
        let unreached = (args.fail_alloc.filter(|_| !self.has_refused))
            .map(|number| format!("no process reached allocation {number}, so none failed"));
        let notes = (unreached.into_iter())
            .chain(
                self.coverage
                    .list_notes(args, self.report.summary.allocations),
            )
            .chain(args.valgrind.list_unsupported().map(str::to_owned))
            .chain(advice::suggest_skip(&self.report, ending.pid));
        self.report.notes.extend(notes);
        self.output.conclude(&self.report)?;
        Ok(self.report)
    }
}

impl Listener for Reporter<'_> {
    fn receive(&mut self, Letter { record, reply }: Letter<Event>) {
        match record {
            Ok(record) => self.read(record, reply),
            Err(damage) => self.cannot_check(format!("{damage:#}")),
        }
    }

    fn knows_a_survivor(&self) -> bool {
        self.processes.has_a_survivor()
    }

    fn awaits_a_start(&self) -> bool {
        self.processes.awaits_a_start()
    }
}
