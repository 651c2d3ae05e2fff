//! `kerf check`: run a program under the checker, and turn its records into a report and a status.

mod advice;
mod baseline;
mod debugger;
mod finding;
mod kinds;
mod message;
mod misuses;
mod options;
mod output;
mod processes;
mod render;
mod report;
mod reporter;
mod runtime;
mod sarif;
mod scope;
mod session;
mod suppressions;
mod valgrind;

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kerf_records::check::{Kind, SETTINGS_VARIABLE, Settings, Stop};

use crate::launch::{self, Library, Obstacle};
use crate::{records, text};
use baseline::Baseline;
use debugger::Debugger;
use finding::Finding;
pub use options::Args;
use output::Output;
use reporter::Reporter;
use session::Session;
use suppressions::Suppressions;
pub use valgrind::invocation::parse_command_line;

pub fn main(args: &Args) -> Result<ExitStatus> {
    if let Some(obstacle) = args.program.obstacle().filter(Obstacle::stops_tools) {
        bail!("cannot check: {obstacle}");
    }
    let mut suppressions = Suppressions::read(&args.suppressions)?;
    suppressions.expect_crashes(&args.expect_crash);
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    for path in args.json.iter().chain(&args.sarif) {
        text::ensure_writable(path)?;
    }
    args.valgrind.ensure_writable()?;
    let wants_debugger = matches!(args.stop(), Some(Stop::Debugger { .. }));
    let debugger = wants_debugger.then(Debugger::find).transpose()?;

    if let Some(warning) = args.valgrind.get_warning() {
        eprintln!("kerf: {warning}");
    }

    let inbox = records::Inbox::create()?;
    let session = Session::start(command(args, &suppressions, &inbox)?, inbox)?;
    let output = Output::open(args, session.pid())?;
    let mut reporter = Reporter::new(args, suppressions, baseline, output, debugger);
    let linger = Duration::from_secs(args.linger.into());
    let ending = session.follow(linger, &mut reporter)?;
    let report = reporter.conclude(&ending)?;

    let write = |path: &Path, value: &serde_json::Value| {
        text::write_file(path, |file| Ok(writeln!(file, "{value:#}")?))
    };
    if let Some(path) = &args.json {
        write(path, &serde_json::to_value(&report)?)?;
    }
    if let Some(path) = &args.sarif {
        write(path, &sarif::log(&report, args.source_root.as_deref())?)?;
    }
    if args.error_exitcode != 0 && report.findings.iter().any(Finding::fails) {
        return Ok(launch::exited(args.error_exitcode));
    }
    // A program that was killed has failed already, and its caller may need the signal.
    ensure!(
        report.unchecked.is_empty() || ending.status.signal().is_some(),
        "the check is incomplete"
    );
    Ok(ending.status)
}

fn command(args: &Args, suppressions: &Suppressions, inbox: &records::Inbox) -> Result<Command> {
    let settings = Settings {
        guard: args.guard.into(),
        guard_budget: args.guard_budget,
        may_shorten_frees: args.depth() <= finding::DEFAULT_DEPTH,
        guard_front: args.guard_front,
        exact_steps: args.exact,
        quarantine: args.quarantine as usize,
        depth: args.depth().max(suppressions.least_depth()),
        leaks: args.scans_for_leaks(),
        reachable: args.reports(Kind::LeakReachable),
        fail_alloc: args.fail_alloc,
        stop: args.stop(),
    };
    let mut command = args.program.preloading(&Library::Inspect.locate()?);
    command
        .env("KERF_TOOL", "check")
        .env(SETTINGS_VARIABLE, serde_json::to_string(&settings)?)
        .envs([inbox.environment()]);
    Ok(command)
}
