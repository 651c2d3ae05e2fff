//! Standing between a caller and the program without changing what signals do to it.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use anyhow::Result;
use nix::sys::prctl;
use nix::sys::signal::Signal::*;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::StartError;

/// Signals that stop a job, or that report a fault of this process: these are not passed on.
const KEPT: [Signal; 9] = [
    SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPIPE,
];

/// A running program that receives the signals sent to this process.
///
/// Start it before any thread: threads inherit the mask that routes signals here.
pub struct Supervisor {
    child: Child,
    signals: SignalFd,
    mask: SigSet,
}

impl Supervisor {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut passed = SigSet::all();
        KEPT.into_iter().for_each(|kept| passed.remove(kept));
        let mask = passed.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let signals = SignalFd::with_flags(&passed, SfdFlags::SFD_CLOEXEC)?;
        // SAFETY: installs no handler. With SIGCHLD ignored, the kernel would discard the status.
        let on_child = unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        // SAFETY: the closure makes only async-signal-safe system calls, and `on_child` is an
        // inherited disposition, so not a handler.
        unsafe {
            command.pre_exec(move || {
                signal(SIGCHLD, on_child)?;
                // SIGKILL cannot be caught, so the kernel passes that one on.
                prctl::set_pdeathsig(SIGKILL)?;
                Ok(mask.thread_set_mask()?)
            })
        };
        let child = command
            .spawn()
            .map_err(|cause| StartError::new(command, cause))?;
        Ok(Self {
            child,
            signals,
            mask,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Passes signals on until the program ends.
    pub fn wait(mut self) -> Result<ExitStatus> {
        loop {
            if let Some(status) = self.child.try_wait()? {
                self.mask.thread_set_mask()?;
                return Ok(status);
            }
            let Some(info) = self.signals.read_signal()? else {
                continue;
            };
            // What the terminal sends reaches the whole process group without help.
            let from_a_process = info.ssi_code <= libc::SI_USER;
            if from_a_process && info.ssi_pid != self.id() {
                // SAFETY: no memory is passed, and the unreaped child still owns its ID.
                unsafe { libc::kill(self.id() as i32, info.ssi_signo as i32) };
            }
        }
    }
}

/// Raises `signal` with its default action, leaving the program's core dump as the only one.
pub fn die_of(signal: i32) {
    let _ = prctl::set_dumpable(false);
    let _ = SigSet::all().thread_unblock();
    // SAFETY: installs no handler and passes no memory.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Runs before Rust's runtime, which overwrites the disposition that this process inherited.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: all zeros is a valid `sigaction`, and a null new action only reads the old one.
        let inherited = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
            action
        };
        SIGPIPE_WAS_IGNORED.store(inherited.sa_sigaction == libc::SIG_IGN, Relaxed);
    }
    note
};

/// `Command` resets SIGPIPE, which would kill a service that systemd started with it ignored.
pub fn restore_sigpipe(command: &mut Command) {
    if SIGPIPE_WAS_IGNORED.load(Relaxed) {
        // SAFETY: `signal` is async-signal-safe, and no handler is installed.
        unsafe { command.pre_exec(|| Ok(signal(SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
    }
}
