//! Finding the executable and the libraries of every process that a command starts.
//!
//! The command runs under ptrace, because polling /proc misses short processes and the loader's
//! diagnostics miss static ones.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{panic, thread};

use anyhow::Result;
use libc::c_int;
use nix::unistd::Pid;
use procfs::process::MMPermissions;

use super::trial::{Run, Trial, WaitResult, wait_for};
use crate::processes::Process;

const TRACE_OPTIONS: c_int = libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEEXIT;

/// Each executable that ran, with the libraries that it loaded.
pub type LoadedFiles = BTreeMap<PathBuf, BTreeSet<PathBuf>>;

/// The files are empty if the kernel does not allow tracing.
pub fn run_traced(mut command: Command, stdin: Stdio) -> Result<(Trial, LoadedFiles)> {
    // SAFETY: the closure makes one async-signal-safe system call.
    unsafe {
        command.pre_exec(|| {
            call_ptrace(libc::PTRACE_TRACEME, Pid::from_raw(0), 0);
            Ok(())
        })
    };
    // The kernel detaches the processes that outlive the command when the tracing thread exits.
    let tracer = thread::spawn(move || Tracer::default().run(Run::start(&mut command, stdin)?));
    tracer
        .join()
        .unwrap_or_else(|payload| panic::resume_unwind(payload))
}

#[derive(Default)]
struct Tracer {
    /// Threads that have reported their initial stop, and have not exited.
    attached: HashSet<Pid>,
    /// Threads that were created and have not reported it. Detaching one would leave it stopped.
    pending: HashSet<Pid>,
    /// Running processes that have called `exec`. Any other has its parent's allocator.
    executed: HashSet<Pid>,
    files: LoadedFiles,
}

impl Tracer {
    fn run(mut self, run: Run) -> Result<(Trial, LoadedFiles)> {
        let trial = loop {
            let result = self.handle_next_event(Pid::from_raw(-1), run.pid)?;
            if result.pid == run.pid && result.status.stopped_signal().is_none() {
                break run.finish(&result, run.start_time.elapsed())?;
            }
        };
        for pid in self.pending.clone() {
            // This fails for a thread that has already been reaped.
            _ = self.handle_next_event(pid, run.pid);
        }
        for pid in self.executed.clone() {
            self.record_files(pid);
        }
        Ok((trial, self.files))
    }

    fn handle_next_event(&mut self, awaited: Pid, root: Pid) -> Result<WaitResult> {
        let result = wait_for(awaited, libc::__WALL | libc::__WNOTHREAD)?;
        let pid = result.pid;
        self.pending.remove(&pid);
        let Some(signal) = result.status.stopped_signal() else {
            self.attached.remove(&pid);
            self.executed.remove(&pid);
            return Ok(result);
        };
        let mut event = result.status.into_raw() >> 16;
        let is_initial_stop = self.attached.insert(pid);
        if is_initial_stop && pid == root {
            call_ptrace(libc::PTRACE_SETOPTIONS, pid, TRACE_OPTIONS as usize);
            event = libc::PTRACE_EVENT_EXEC;
        }
        match event {
            libc::PTRACE_EVENT_EXEC => {
                self.executed.insert(pid);
                self.record_files(pid);
            }
            libc::PTRACE_EVENT_EXIT if self.executed.contains(&pid) => _ = self.record_files(pid),
            libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE => {
                let mut child: libc::c_ulong = 0;
                call_ptrace(
                    libc::PTRACE_GETEVENTMSG,
                    pid,
                    (&raw mut child).expose_provenance(),
                );
                let child = Pid::from_raw(child as i32);
                if child.as_raw() > 0 && !self.attached.contains(&child) {
                    self.pending.insert(child);
                }
            }
            _ => {}
        }
        let delivered_signal = if is_initial_stop || event != 0 {
            0
        } else {
            signal
        };
        call_ptrace(libc::PTRACE_CONT, pid, delivered_signal as usize);
        Ok(result)
    }

    /// `None` if the process is gone or may not be read.
    fn record_files(&mut self, pid: Pid) -> Option<()> {
        let process = Process::open(pid.as_raw() as u32).ok()?;
        let executable = process.thread.exe().ok()?;
        let mappings = process.mapped_files().ok()?.into_iter();
        let code = mappings.filter(|(_, mapping)| mapping.perms.contains(MMPermissions::EXECUTE));
        let libraries = self.files.entry(executable.clone()).or_default();
        libraries.extend(
            code.map(|(path, _)| path)
                .filter(|path| *path != executable),
        );
        Some(())
    }
}

/// Errors are ignored: a tracee may be killed at any time, and `wait4` then reports that. nix's
/// wrappers cannot deliver real-time signals.
fn call_ptrace(request: libc::c_uint, pid: Pid, data: usize) {
    // SAFETY: only `PTRACE_GETEVENTMSG` treats `data` as a pointer, and gets a valid one.
    unsafe { libc::ptrace(request as _, pid.as_raw(), 0_usize, data) };
}
