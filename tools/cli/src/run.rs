//! `kerf run`: become the program, with the allocator preloaded.

use std::os::unix::process::CommandExt;
use std::process::ExitStatus;

use anyhow::Result;

use crate::fit::{self, Policy};
use crate::launch::{Library, Program, StartError};

/// Run a program with kerf as its malloc
///
/// Puts libkerf.so at the front of LD_PRELOAD and replaces itself with the program, so the process
/// ID, the signals and the exit status are the program's own. Its children use kerf too. A program
/// that ignores LD_PRELOAD still runs, after a line that says why it is not using kerf.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  kerf run -- python3 train.py
  KERF_STATS=1 kerf run -- ./server --port 8080")]
pub struct Args {
    /// Serve the program from one boundary-tag heap, under this placement policy
    #[arg(long, value_name = "POLICY", value_parser = fit::parser())]
    fit: Option<Policy>,
    /// Free what the program keeps on leaking. Not for one that hides most of its pointers
    #[arg(long, conflicts_with = "fit")]
    collect: bool,
    #[command(flatten)]
    program: Program,
}

pub fn main(
    Args {
        fit,
        collect,
        program,
    }: Args,
) -> Result<ExitStatus> {
    if let Some(obstacle) = program.obstacle() {
        eprintln!("kerf: not using kerf: {obstacle}");
    }
    let mut command = match fit {
        Some(policy) => fit::command(policy, &program)?,
        None if collect => {
            let mut command = program.preloading(&Library::Inspect.locate()?);
            command.env("KERF_TOOL", "collect");
            command
        }
        // A start-up script must not push aside the tool that it is being run under.
        None if Library::Inspect.is_preloaded() => program.command(),
        None => program.preloading(&Library::Allocator.locate()?),
    };
    let cause = command.exec();
    Err(StartError::new(&command, cause).into())
}
