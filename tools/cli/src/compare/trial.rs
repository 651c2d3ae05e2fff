//! One measured run of a program.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::mem;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde::Serialize;

use crate::launch::StartError;

/// How much of a failed run's standard error is kept.
const STDERR_TAIL_BYTES: u64 = 4096;

#[derive(Clone, Serialize)]
pub struct Trial {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_bytes: u64,
    #[serde(skip)]
    pub status: ExitStatus,
    #[serde(skip)]
    pub output_digest: u64,
    /// Empty if the run succeeded.
    #[serde(skip)]
    pub stderr_tail: Vec<u8>,
}

/// A program that has been started. Its output goes to files, so that no reader competes with it.
pub struct Run {
    pub pid: Pid,
    pub start_time: Instant,
    stdout: File,
    stderr: File,
}

/// A result of `wait4`.
pub struct WaitResult {
    pub pid: Pid,
    pub status: ExitStatus,
    usage: libc::rusage,
}

pub fn run_to_completion(command: &mut Command, stdin: Stdio) -> Result<Trial> {
    let run = Run::start(command, stdin)?;
    let result = wait_for(run.pid, 0)?;
    Ok(run.finish(&result, run.start_time.elapsed())?)
}

impl Run {
    pub fn start(command: &mut Command, stdin: Stdio) -> Result<Self> {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdin(stdin);
        command.stdout(stdout.try_clone()?);
        command.stderr(stderr.try_clone()?);
        // Having a hook also rules out vfork, after which the child's peak would start at ours.
        // SAFETY: `prctl` is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let start_time = Instant::now();
        let child = command.spawn();
        // The program must hold the only reading end of its input, or its feeder would never stop.
        command.stdin(Stdio::null());
        let child = child.map_err(|cause| StartError::new(command, cause))?;
        Ok(Self {
            pid: Pid::from_raw(child.id() as i32),
            start_time,
            stdout,
            stderr,
        })
    }

    /// `result` is from the wait that reaped the program.
    pub fn finish(&self, result: &WaitResult, elapsed: Duration) -> io::Result<Trial> {
        let to_seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        let WaitResult { status, usage, .. } = *result;
        Ok(Trial {
            seconds: elapsed.as_secs_f64(),
            cpu_seconds: to_seconds(usage.ru_utime) + to_seconds(usage.ru_stime),
            peak_bytes: usage.ru_maxrss as u64 * 1024,
            status,
            output_digest: compute_digest(&self.stdout)?,
            stderr_tail: match status.success() {
                true => Vec::new(),
                false => read_tail(&self.stderr)?,
            },
        })
    }
}

pub fn wait_for(pid: Pid, flags: libc::c_int) -> io::Result<WaitResult> {
    let mut status = 0;
    // SAFETY: all zeros is a valid `rusage`, and both pointers are valid for the results.
    unsafe {
        let mut usage = mem::zeroed();
        let pid = Errno::result(libc::wait4(pid.as_raw(), &mut status, flags, &mut usage))?;
        Ok(WaitResult {
            pid: Pid::from_raw(pid),
            status: ExitStatus::from_raw(status),
            usage,
        })
    }
}

fn read_tail(mut file: &File) -> io::Result<Vec<u8>> {
    let start = file.metadata()?.len().saturating_sub(STDERR_TAIL_BYTES);
    let mut tail = Vec::new();
    file.seek(SeekFrom::Start(start))?;
    file.read_to_end(&mut tail)?;
    Ok(tail)
}

fn compute_digest(mut file: &File) -> io::Result<u64> {
    file.rewind()?;
    let mut reader = BufReader::with_capacity(64 << 10, file);
    let mut hasher = DefaultHasher::new();
    while let part @ [_, ..] = reader.fill_buf()? {
        hasher.write(part);
        let len = part.len();
        reader.consume(len);
    }
    Ok(hasher.finish())
}
