//! Faults that are not on a guard page, and from which the process does not recover.
//!
//! A program's handler may deal with a fault, as a JVM's does. So each is only recorded. It is
//! reported if the process ends while the faulting frame is still on the stack: by the signal's
//! default action, or because the handler exits, aborts or raises the signal again.

use std::cell::Cell;

use kerf_records::check::{Act, Fault, FaultCause, Kind};
use libc::{SIGBUS, SIGSEGV, siginfo_t, ucontext_t};

use super::{FULL_DEPTH, report};
use crate::sys::{self, cpu, maps};
use crate::{process, stack};

/// How far above an exhausted stack pointer the first access to a frame is looked for.
const MAX_FRAME_BYTES: usize = 1 << 32;

#[derive(Clone, Copy)]
struct Record {
    fault: Fault,
    address: usize,
    pc: usize,
    sp: usize,
    /// Whether a more specific finding has been made for it.
    is_explained: bool,
    is_inside_checker: bool,
}

thread_local!(static LATEST: Cell<Option<Record>> = const { Cell::new(None) });

/// What has become of the thread's latest fault when the process ends.
#[derive(PartialEq)]
pub enum Outcome {
    /// There was none, or the program went on after it.
    Recovered,
    Reported,
    /// The checker's own code faulted.
    InsideChecker,
}

pub fn record_fault(info: &siginfo_t, context: &ucontext_t, is_explained: bool) {
    let (signal, pc) = (info.si_signo, cpu::program_counter(context));
    // SAFETY: a fault has an address.
    let address = unsafe { info.si_addr() }.addr();
    let (cause, address) = match signal {
        SIGSEGV | SIGBUS if info.si_code == libc::SI_KERNEL => {
            let is_non_canonical = |&value: &usize| !matches!(value as isize >> 47, 0 | -1);
            let pointer = cpu::wild_pointers(info, context).find(is_non_canonical);
            pointer.map_or((FaultCause::Other, 0), |pointer| {
                (FaultCause::NonCanonical, pointer)
            })
        }
        SIGSEGV | SIGBUS if address == pc => (FaultCause::Jump, address),
        SIGSEGV | SIGBUS if cpu::fault_was_write(context) => (FaultCause::Write, address),
        SIGSEGV | SIGBUS => (FaultCause::Read, address),
        _ => (FaultCause::Other, 0),
    };
    LATEST.set(Some(Record {
        fault: Fault { signal, cause },
        address,
        pc,
        sp: cpu::interrupted_registers(context).1,
        is_explained,
        is_inside_checker: process::is_inside_allocator(),
    }));
}

impl Record {
    /// A push or a call faults just below the stack pointer. A large frame moves that past the guard.
    fn is_stack_overflow(&self) -> bool {
        let is_push = (1..=sys::page_size()).contains(&self.sp.wrapping_sub(self.address));
        let is_in_frame = self.address.wrapping_sub(self.sp) < MAX_FRAME_BYTES;
        self.fault.signal == SIGSEGV
            && matches!(self.fault.cause, FaultCause::Read | FaultCause::Write)
            && (is_push || is_in_frame && !maps::is_readable(self.sp))
    }
}

/// For a process that is ending. `context` is that of the signal which ends it, if one does.
pub fn report_unless_recovered(context: Option<&ucontext_t>) -> Outcome {
    let Some(record) = LATEST.take() else {
        return Outcome::Recovered;
    };
    let kind = if record.is_stack_overflow() {
        Kind::StackOverflow
    } else {
        Kind::Crash
    };
    if record.is_inside_checker {
        stack::abandon_walk();
    }
    process::uninterrupted(|| {
        let Some(stack) = stack::capture_if_active(context, (record.pc, record.sp), FULL_DEPTH)
        else {
            return Outcome::Recovered;
        };
        if record.is_inside_checker && kind == Kind::Crash && !record.is_explained {
            return Outcome::InsideChecker;
        }
        if !record.is_explained {
            report::without_block(kind, record.address, Act::Fault(record.fault), stack);
        }
        Outcome::Reported
    })
}
