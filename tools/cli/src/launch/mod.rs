//! Starting a user's program with a library preloaded, and ending the way that it did.

mod library;
mod obstacle;
mod signals;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, fmt, io};

pub use library::{Library, preloadable};
pub use obstacle::Obstacle;
pub use signals::Supervisor;

/// The command line that follows `--`.
#[derive(clap::Args)]
pub struct Program {
    /// The program and its arguments
    #[arg(
        value_name = "COMMAND",
        required = true,
        trailing_var_arg = true,
        value_hint = clap::ValueHint::CommandWithArguments
    )]
    words: Vec<OsString>,
}

impl Program {
    /// Why a preloaded malloc would not serve this program, if its file shows a reason.
    pub fn obstacle(&self) -> Option<Obstacle> {
        obstacle::find(&self.words[0])
    }

    pub fn words(&self) -> &[OsString] {
        &self.words
    }

    /// The program as the shell would have started it.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        signals::restore_sigpipe(&mut command);
        command
    }

    /// The program with `library` ahead of whatever LD_PRELOAD already holds.
    pub fn preloading(&self, library: &Path) -> Command {
        let mut preload = library.as_os_str().to_owned();
        if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
            preload.push(":");
            preload.push(others);
        }
        let mut command = self.command();
        command.env("LD_PRELOAD", preload);
        command
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.words.join(" ".as_ref()).display().fmt(f)
    }
}

/// The program could not be started at all.
#[derive(Debug)]
pub struct StartError {
    program: OsString,
    cause: io::Error,
}

impl StartError {
    pub fn new(command: &Command, cause: io::Error) -> Self {
        let program = command.get_program().to_owned();
        Self { program, cause }
    }
}

impl fmt::Display for StartError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cannot run {}: {}", self.program.display(), self.cause)
    }
}

impl std::error::Error for StartError {}

/// The status of a process that called `exit(code)`.
pub fn exited(code: u8) -> ExitStatus {
    ExitStatus::from_raw(i32::from(code) << 8)
}

/// Ends this process as `status` describes: by the same signal, or with the same code.
pub fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        signals::die_of(signal);
        // The first process of a container is immune to its own signals.
        return ExitCode::from(128 + signal as u8);
    }
    ExitCode::from(status.code().unwrap_or(1) as u8)
}

/// The statuses of env(1), which keep kerf's failures apart from the program's.
pub fn failure_code(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(match error.downcast_ref::<StartError>() {
        Some(error) if error.cause.kind() == io::ErrorKind::NotFound => 127,
        Some(_) => 126,
        None => 125,
    })
}
