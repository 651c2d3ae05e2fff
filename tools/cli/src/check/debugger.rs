//! The gdb of `--stop gdb`, which shares the terminal with the program.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;

pub struct Debugger {
    program: PathBuf,
    /// With the process that it is attached to.
    running: Option<(Child, u32)>,
}

impl Debugger {
    pub fn find() -> Result<Self> {
        let program = which::which("gdb").context("--stop gdb needs gdb")?;
        Ok(Self {
            program,
            running: None,
        })
    }

    /// Says whether the process is to stop. There is one session, for the first that has a misuse.
    pub fn attach(&mut self, pid: u32) -> Result<bool> {
        if let Some((gdb, attached)) = &mut self.running {
            return Ok(*attached == pid && gdb.try_wait()?.is_none());
        }
        // The process raises SIGTRAP in the right thread once it is continued. SIG33 is the checker's.
        let mut gdb = Command::new(&self.program);
        gdb.args(["-q", "-p", &pid.to_string()]);
        gdb.args([
            "-ex",
            "handle SIG33 nostop noprint pass",
            "-ex",
            "continue",
            "-ex",
            "backtrace",
        ]);
        // SAFETY: setting the mask is async-signal-safe.
        unsafe { gdb.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
        self.running = Some((gdb.spawn().context("cannot start gdb")?, pid));
        Ok(true)
    }

    /// Until the user has left it.
    pub fn wait(&mut self) {
        if let Some((gdb, _)) = &mut self.running {
            _ = gdb.wait();
        }
    }
}
