//! Running two programs in alternating time slices, so that the machine's noise affects both alike.
//!
//! Each has a process group of its own, which is stopped outside its slices.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM};
use nix::sys::signal::{SigHandler, killpg, signal};
use nix::unistd::Pid;

use super::input::Input;
use super::trial::{Run, Trial, wait_for};

const TIME_SLICE_MS: u8 = 5;

/// The process groups of the current pair, or 0, for the signal handler.
static PROCESS_GROUPS: [AtomicI32; 2] = [const { AtomicI32::new(0) }; _];

/// Configures the commands that `run_pair` will get. With `pin_to_one_cpu` they share one CPU,
/// because the speeds of two virtual CPUs vary independently.
pub fn prepare_commands<'a>(
    commands: impl Iterator<Item = &'a mut Command>,
    pin_to_one_cpu: bool,
) -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(sched_getcpu()?)?;
    for command in commands {
        command.process_group(0);
        if pin_to_one_cpu {
            // SAFETY: the closure makes one async-signal-safe system call.
            unsafe { command.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)) };
        }
    }
    // The terminal's signals no longer reach the programs, which are in other process groups.
    for number in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        // SAFETY: the handler makes only async-signal-safe calls.
        unsafe {
            if let SigHandler::SigIgn = signal(number, SigHandler::Handler(kill_pair_and_exit))? {
                signal(number, SigHandler::SigIgn)?;
            }
        }
    }
    Ok(())
}

extern "C" fn kill_pair_and_exit(number: libc::c_int) {
    kill_pair();
    // SAFETY: installs no handler and passes no memory. The signal is delivered on return.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
    }
}

fn kill_pair() {
    for group in &PROCESS_GROUPS {
        if let id @ 1.. = group.swap(0, Relaxed) {
            _ = killpg(Pid::from_raw(id), SIGKILL);
        }
    }
}

/// A trial's `seconds` is the total length of its slices.
pub fn run_pair(commands: [&mut Command; 2], input: &Input) -> Result<[Trial; 2]> {
    alternate_slices(commands, input).inspect_err(|_| kill_pair())
}

fn alternate_slices(commands: [&mut Command; 2], input: &Input) -> Result<[Trial; 2]> {
    let mut runs = [None, None];
    let mut trials = [None, None];
    let mut index = fastrand::usize(..2);
    loop {
        let run = match &mut runs[index] {
            Some(run) => run,
            empty => empty.insert(SlicedRun::start(commands[index], input, index)?),
        };
        let is_alone = trials[1 - index].is_some();
        trials[index] = run.run_slice(if is_alone {
            PollTimeout::NONE
        } else {
            TIME_SLICE_MS.into()
        })?;
        if let [Some(first), Some(second)] = trials {
            return Ok([first, second]);
        }
        if !is_alone {
            index = 1 - index;
        }
    }
}

struct SlicedRun {
    run: Run,
    pidfd: OwnedFd,
    process_group: &'static AtomicI32,
    elapsed: Duration,
}

impl SlicedRun {
    fn start(command: &mut Command, input: &Input, index: usize) -> Result<Self> {
        let run = Run::start(command, input.replay_concurrently()?)?;
        let process_group = &PROCESS_GROUPS[index];
        process_group.store(run.pid.as_raw(), Relaxed);
        // SAFETY: the call passes no memory, and returns a new descriptor.
        let pidfd = unsafe {
            let result = Errno::result(libc::syscall(libc::SYS_pidfd_open, run.pid.as_raw(), 0));
            OwnedFd::from_raw_fd(result.context("--paired needs pidfd_open (Linux 5.3)")? as i32)
        };
        Ok(Self {
            elapsed: run.start_time.elapsed(),
            run,
            pidfd,
            process_group,
        })
    }

    /// Returns the trial if the program exits within `timeout`.
    fn run_slice(&mut self, timeout: PollTimeout) -> Result<Option<Trial>> {
        let slice_start = Instant::now();
        killpg(self.run.pid, SIGCONT)?;
        let has_exited = poll(
            &mut [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)],
            timeout,
        )? > 0;
        if !has_exited {
            killpg(self.run.pid, SIGSTOP)?;
        }
        self.elapsed += slice_start.elapsed();
        if !has_exited {
            return Ok(None);
        }
        // Once the program is reaped, its ID may be reused.
        self.process_group.store(0, Relaxed);
        let result = wait_for(self.run.pid, 0)?;
        Ok(Some(self.run.finish(&result, self.elapsed)?))
    }
}
