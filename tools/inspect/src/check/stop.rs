//! Stopping at a misuse, once the command has said that no suppression or baseline excuses it.

use std::thread;
use std::time::{Duration, Instant};

use kerf_records::check::Stop;
use libc::{SIGABRT, SIGTRAP};
use rustix::process::{self, PTracer, Pid, Resource};

use super::exact;
use crate::process::signals;
use crate::sys::{self, proc};

/// A debugger that has not attached by then has failed to.
const PATIENCE: Duration = Duration::from_secs(30);
const STEP: Duration = Duration::from_millis(20);

/// Comes before the command hears of the misuse, and so before it starts a debugger.
pub fn prepare(how: Stop) {
    exact::end_all();
    if let Stop::Debugger { started_by } = how
        && let Some(command) = Pid::from_raw(started_by as i32)
    {
        // Yama otherwise lets only an ancestor attach.
        _ = process::set_ptracer(PTracer::ProcessID(command));
    }
}

/// Runs on the program's own stack, so that a backtrace leads to the misuse.
pub fn now(how: Stop) {
    match how {
        Stop::Exit(status) => {
            // SAFETY: no memory is passed. This library's `_exit` would take a last look at the heap.
            _ = unsafe { libc::syscall(libc::SYS_exit_group, libc::c_long::from(status)) }
        }
        Stop::Core => {
            let mut limit = process::getrlimit(Resource::Core);
            limit.current = limit.maximum;
            _ = process::setrlimit(Resource::Core, limit);
            signals::restore_default(SIGABRT);
            raise(SIGABRT);
        }
        Stop::Debugger { .. } => {
            // A debugger would take the single steps for its own.
            exact::give_up();
            let deadline = Instant::now() + PATIENCE;
            while !is_traced() && Instant::now() < deadline {
                thread::sleep(STEP);
            }
            if is_traced() {
                raise(SIGTRAP);
            }
        }
    }
}

fn raise(signal: i32) {
    let mask = sys::block_signals(!sys::signal_bit(signal));
    // SAFETY: it has no preconditions.
    unsafe { libc::raise(signal) };
    sys::block_signals(mask);
}

fn is_traced() -> bool {
    let status = proc::text("/proc/thread-self/status").unwrap_or_default();
    let tracer = status
        .lines()
        .find_map(|line| line.strip_prefix("TracerPid:"));
    tracer.is_some_and(|pid| pid.trim() != "0")
}
