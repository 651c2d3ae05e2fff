//! The `kerf` command: its subcommands, and how their results become an exit status.

mod check;
mod compare;
mod fit;
mod launch;
mod manual;
mod probe;
mod processes;
mod profile;
mod records;
mod run;
mod sizes;
mod stats;
mod symbols;
mod text;

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use clap::{Parser, Subcommand};

/// Run, compare, check and profile programs on the kerf allocator.
#[derive(Parser)]
#[command(name = "kerf", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    Run(run::Args),
    Compare(compare::Args),
    Sizes(sizes::Args),
    Stats(stats::Args),
    Check(Box<check::Args>),
    Profile(profile::Args),
    Snapshot(profile::snapshot::Args),
    Completions(manual::Completions),
    #[command(hide = true)]
    Manual(manual::Manual),
}

impl Action {
    fn perform(self) -> anyhow::Result<ExitStatus> {
        match self {
            Self::Run(args) => run::main(args),
            Self::Compare(args) => compare::main(args),
            Self::Sizes(args) => sizes::main(args),
            Self::Stats(args) => stats::main(args),
            Self::Check(args) => check::main(&args),
            Self::Profile(args) => profile::main(args),
            Self::Snapshot(args) => profile::snapshot::main(args),
            Self::Completions(args) => manual::completions(args),
            Self::Manual(args) => manual::pages(args),
        }
    }
}

fn main() -> ExitCode {
    let result = match probe::answer() {
        Some(answered) => answered.map(|()| ExitStatus::default()),
        None => check::parse_command_line::<Cli>(std::env::args_os().collect())
            .action
            .perform(),
    };
    match result {
        Ok(status) => launch::end_like(status),
        Err(error) if text::is_broken_pipe(&error) => {
            launch::end_like(ExitStatus::from_raw(libc::SIGPIPE))
        }
        Err(error) => {
            eprintln!("kerf: {error:#}");
            launch::failure_code(&error)
        }
    }
}
