//! The keeper: a copy of the command that stays in the background to look after a profile, when the
//! command itself has become the program or has returned to its caller.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::{env, process};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::stat::{FileStat, fstat, stat};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork, setsid};

/// Whether a service manager expects this very process to take its sockets or to notify it.
pub fn is_main_process_of_service() -> bool {
    let names_us = |name| {
        env::var(name)
            .ok()
            .map(|id| id == process::id().to_string())
    };
    names_us("LISTEN_PID") == Some(true)
        || env::var_os("NOTIFY_SOCKET").is_some() && names_us("SYSTEMD_EXEC_PID") != Some(false)
}

/// Gives `ward` to a keeper that does `work` with it. The keeper is not this process's child, which
/// a program that waits for all its children would wait for. There must be no other thread.
pub fn start<T>(ward: T, work: impl FnOnce(T) -> Result<()>) -> Result<()> {
    // SAFETY: the process has one thread.
    let fork = || unsafe { fork() }.context("cannot start a process to keep the profile");
    if let ForkResult::Parent { child } = fork()? {
        _ = waitpid(child, None);
        std::mem::forget(ward);
        return Ok(());
    }
    _ = setsid();
    // A service manager stops every process of a service at once, and the report comes after that.
    for stop in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP] {
        // SAFETY: installs no handler.
        _ = unsafe { signal(stop, SigHandler::SigIgn) };
    }
    let outcome = fork().and_then(|side| match side {
        ForkResult::Parent { .. } => process::exit(0),
        ForkResult::Child => work(ward),
    });
    if let Err(error) = &outcome {
        eprintln!("kerf: {error:#}");
    }
    process::exit(outcome.is_err().into())
}

/// Lets go of the descriptors that this process inherited, but for those that `kept` leads to.
/// Someone may be waiting for a pipe or a socket to close.
pub fn release_descriptors<'a>(kept: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let identity = |file: FileStat| (file.st_dev, file.st_ino);
    let kept: Vec<_> = kept.into_iter().flat_map(stat).map(identity).collect();
    let null = File::options().read(true).write(true).open("/dev/null")?;
    for entry in fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_string_lossy().parse()?;
        // SAFETY: it is open, and this process has no other thread to close it.
        let open = unsafe { BorrowedFd::borrow_raw(number) };
        let is_own = fcntl(open, FcntlArg::F_GETFD)? & FdFlag::FD_CLOEXEC.bits() != 0;
        if !is_own && !kept.contains(&identity(fstat(open)?)) {
            // SAFETY: the number stays open, so nothing that holds it is left dangling.
            unsafe { libc::dup2(null.as_raw_fd(), number) };
        }
    }
    Ok(())
}
