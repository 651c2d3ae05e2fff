//! `kerf profile` and `kerf snapshot`: from the logbooks that processes keep to reports.

mod diff;
mod folded;
mod gather;
mod generated;
mod keeper;
mod logbook;
mod model;
mod naming;
mod outputs;
mod page;
mod pprof;
mod remarks;
mod report;
mod session;
mod sites;
pub mod snapshot;

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use anyhow::{Context, Result, bail};
use kerf_records::profile::{
    DEPTH_VARIABLE, FOLDER_VARIABLE, INTERVAL_VARIABLE, WIDEST_FIXED_INTERVAL,
};
use nix::sys::signal::SigSet;
use outputs::{Outputs, Stamps};
use session::Session;

use crate::fit::{self, Policy};
use crate::launch::{Library, Program, StartError, Supervisor};
use crate::processes::Process;
use crate::text;

/// Show which call stacks allocate, and where resident memory goes
///
/// Runs the program and its children, then reports on standard error what was allocated, what was
/// live at the peak and at exit, and why the process was as large as it was. Allocations are
/// sampled unless --exact is given. The profile survives a crash or a kill, and the exit status is
/// the program's. While it or a daemon that it started runs, `kerf snapshot` gives the same report.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  kerf profile -- ./indexer corpus/
  kerf profile --html heap.html -- python3 train.py
  kerf profile --exact --pprof heap.pb.gz -- make -j8")]
pub struct Args {
    /// Record every allocation
    #[arg(long)]
    exact: bool,
    /// Sample once in every SIZE bytes [default: up to 512KiB, and least where memory is live]
    #[arg(long, value_name = "SIZE", conflicts_with = "exact", value_parser = parse_interval)]
    interval: Option<u64>,
    /// How many frames of each stack to record
    #[arg(long, value_name = "N", default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=256))]
    depth: u32,
    /// Become the program, as `kerf run` does, and report from the background when it ends
    ///
    /// This is the default for the main process of a service that takes sockets from its manager or
    /// notifies it.
    #[arg(long)]
    keep_pid: bool,
    /// Serve the program under this placement policy, as `kerf run --fit` does
    #[arg(long, value_name = "POLICY", value_parser = fit::parser())]
    fit: Option<Policy>,
    #[command(flatten)]
    program: Program,
    #[command(flatten)]
    outputs: Outputs,
}

fn parse_interval(text: &str) -> Result<u64, String> {
    match text::parse_size(text)? {
        size @ 1..=WIDEST_FIXED_INTERVAL => Ok(size),
        _ => Err(format!(
            "it must be from 1 byte to {}",
            text::bytes(WIDEST_FIXED_INTERVAL)
        )),
    }
}

impl Args {
    fn command(&self, folder: &Path) -> Result<Command> {
        let mut command = self.program.preloading(&Library::Inspect.locate()?);
        command
            .env("KERF_TOOL", "profile")
            .env(FOLDER_VARIABLE, folder)
            .env(DEPTH_VARIABLE, self.depth.to_string());
        match self.interval.or(self.exact.then_some(0)) {
            Some(interval) => command.env(INTERVAL_VARIABLE, interval.to_string()),
            None => command.env_remove(INTERVAL_VARIABLE),
        };
        self.fit.inspect(|&policy| fit::apply(policy, &mut command));
        Ok(command)
    }
}

pub fn main(args: Args) -> Result<ExitStatus> {
    if let Some(obstacle) = args
        .program
        .obstacle()
        .filter(crate::launch::Obstacle::stops_tools)
    {
        bail!("cannot profile: {obstacle}");
    }
    args.outputs.ensure_writable()?;
    let session = Session::create(args.outputs.detail())?;
    let command = args.command(session.folder())?;
    match args.keep_pid || keeper::is_main_process_of_service() {
        true => become_program(command, session, &args.outputs),
        false => supervise(command, session, &args),
    }
}

fn supervise(mut command: Command, mut session: Session, args: &Args) -> Result<ExitStatus> {
    let mask = SigSet::thread_get_mask()?;
    let supervisor = Supervisor::start(&mut command)?;
    // Naming frames can take seconds, and signals must not wait for that.
    let (running, ended) = mpsc::channel::<()>();
    let waiter = thread::Builder::new().spawn(move || {
        let _running = running;
        supervisor.wait()
    })?;
    while ended.recv_timeout(session.tend()) == Err(RecvTimeoutError::Timeout) {}
    let status = waiter.join().expect("a panic aborts")?;
    mask.thread_set_mask()?;

    let has_survivor = session.survivor().is_some();
    let profile = session.profile()?.with_context(|| {
        let program = &args.program;
        format!("no profile: {program} ended before the profiler had started ({status})")
    })?;
    if !has_survivor {
        session.end();
        return args
            .outputs
            .write(&profile, &mut io::stderr())
            .map(|()| status);
    }
    let written = args.outputs.write(&profile, &mut io::stderr());
    if let Some(Process { id, .. }) = session.survivor() {
        let hint = format!("see `kerf snapshot --all {id}`");
        _ = writeln!(
            io::stderr(),
            "kerf: process {id} is still being profiled: {hint}"
        );
    }
    let stamps = args.outputs.stamps();
    keeper::start(session, |session| {
        follow_survivors(session, &args.outputs, stamps)
    })?;
    written.map(|()| status)
}

fn become_program(mut command: Command, session: Session, outputs: &Outputs) -> Result<ExitStatus> {
    let program = Process::open(std::process::id())?;
    keeper::start(session, |mut session| {
        keeper::release_descriptors(outputs.files().chain([Path::new("/proc/self/fd/2")]))?;
        session.outlast(&program);
        let has_survivor = session.survivor().is_some();
        if let Some(profile) = session.profile()?
            && let Err(error) = outputs.write(&profile, &mut io::stderr())
        {
            _ = writeln!(io::stderr(), "kerf: {error:#}");
        }
        match has_survivor {
            true => follow_survivors(session, outputs, outputs.stamps()),
            false => Ok(()),
        }
    })?;
    let cause = command.exec();
    Err(StartError::new(&command, cause).into())
}

/// Stays until the last process has ended, and then brings the files up to date.
fn follow_survivors(mut session: Session, outputs: &Outputs, stamps: Stamps) -> Result<()> {
    keeper::release_descriptors([])?;
    while let Some(survivor) = session.survivor() {
        session.outlast(&survivor);
    }
    (session.profile()?).map_or(Ok(()), |profile| outputs.rewrite(&profile, &stamps))
}
