//! `kerf snapshot`: the profile of a running process, or a saved one.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Context, Result};

use super::gather::Gatherer;
use super::logbook::{self, Logbook};
use super::model::{Occasion, Profile, State};
use super::naming::Detail;
use super::outputs::Outputs;
use super::{diff, session};
use crate::processes::{self, Process};

/// Report on a process that is running under `kerf profile`, or compare two profiles
///
/// The process surveys its own heap, without ptrace or a signal, and carries on. Only its own user
/// and root can ask. The process ID of `kerf profile` itself stands for every process under it.
/// Given a file that --json saved, this shows that profile again, in any format.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  kerf profile -- ./server &
  kerf snapshot $! --json monday.json
  kerf snapshot $! --diff monday.json --html growth.html
  kerf snapshot tuesday.json --diff monday.json")]
pub struct Args {
    /// A process ID, or a profile that --json saved
    #[arg(value_name = "PID|FILE", value_hint = clap::ValueHint::FilePath)]
    source: OsString,
    /// Include every other running process of the same profile
    #[arg(long)]
    all: bool,
    /// Show what has changed since the profile that --json saved in EARLIER
    #[arg(long, value_name = "EARLIER")]
    diff: Option<PathBuf>,
    #[command(flatten)]
    outputs: Outputs,
}

pub fn main(args: Args) -> Result<ExitStatus> {
    args.outputs.ensure_writable()?;
    let profile = match args.diff.as_deref().map(Profile::load).transpose()? {
        Some(earlier) => diff::between(earlier, obtain(&args, Detail::Whole)?)?,
        None => obtain(&args, args.outputs.detail())?,
    };
    args.outputs.write(&profile, &mut io::stdout())?;
    Ok(ExitStatus::default())
}

fn obtain(Args { source, all, .. }: &Args, detail: Detail) -> Result<Profile> {
    let Some(pid) = source.to_str().and_then(|text| text.parse().ok()) else {
        return Profile::load(Path::new(source));
    };
    let logbooks = logbooks(pid, *all)?;
    logbook::refresh(&logbooks);
    let profile = (Gatherer::new(detail).profile(&logbooks)?)
        .with_context(|| format!("process {pid} is not running under `kerf profile`"))?;
    for process in profile
        .processes
        .iter()
        .filter(|process| process.state == State::Running)
    {
        if !process
            .surveys
            .iter()
            .any(|survey| survey.occasion == Occasion::Now)
        {
            eprintln!(
                "kerf: process {} is stopped or did not answer: its counts are current, but its \
                 resident memory is not",
                process.pid
            );
        }
    }
    Ok(profile)
}

fn logbooks(pid: u32, all: bool) -> Result<Vec<Logbook>> {
    let explain = |error| processes::explain(pid, error);
    let process = Process::open(pid).map_err(explain)?;
    Ok(match Logbook::of_process(&process).map_err(explain)? {
        Some(own) if all => Logbook::running_in(own.folder()),
        Some(own) => vec![own],
        None => session::folder_kept_by(&process)
            .map_or_else(Vec::new, |folder| Logbook::running_in(&folder)),
    })
}
