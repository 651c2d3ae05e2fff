//! A finding's sentence.

use crate::text;
use kerf_records::check::{
    Act, Amount, Fault, FaultCause, Kind, Misuse, Storage, Subject, Variable,
};
use nix::sys::signal::Signal;

pub fn counted(number: u64, noun: &str) -> String {
    let ending = match (number, noun.ends_with('s')) {
        (1, _) => "",
        (_, true) => "es",
        (_, false) => "s",
    };
    format!("{} {noun}{ending}", text::count(number))
}

pub fn amount(Amount { bytes, blocks }: Amount) -> String {
    format!("{} in {}", counted(bytes, "byte"), counted(blocks, "block"))
}

pub fn offset(address: usize, block: &Subject) -> isize {
    address.wrapping_sub(block.address) as isize
}

pub fn of_leak(kind: Kind, lost: Amount) -> String {
    let why = match kind {
        Kind::LeakIndirect => "that only lost blocks point to",
        Kind::LeakPossible => "reached only through a pointer into the middle of a block",
        Kind::LeakReachable => "still in use at exit",
        _ => "that nothing points to",
    };
    format!("{} {why}", amount(lost))
}

pub fn name_signal(signal: i32) -> String {
    Signal::try_from(signal).map_or(format!("signal {signal}"), |signal| signal.to_string())
}

fn describe_fault(kind: Kind, Fault { signal, cause }: Fault, address: usize) -> String {
    /// Linux maps nothing below this by default.
    const NULL_PAGES_END: usize = 64 << 10;
    let pointer = if address < NULL_PAGES_END {
        ", through a null pointer"
    } else {
        ""
    };
    let detail = match (cause, signal) {
        _ if kind == Kind::StackOverflow => format!("the stack is exhausted at {address:#x}"),
        (FaultCause::Read, _) => format!("read at {address:#x}{pointer}"),
        (FaultCause::Write, _) => format!("write at {address:#x}{pointer}"),
        (FaultCause::Jump, _) => format!("jump to {address:#x}{pointer}"),
        (FaultCause::NonCanonical, _) => {
            format!("use of a non-canonical address, probably {address:#x}")
        }
        (_, libc::SIGFPE) => "arithmetic error, such as a division by zero".to_owned(),
        (_, libc::SIGILL | libc::SIGTRAP) => "trap or illegal instruction".to_owned(),
        (_, libc::SIGSYS) => "forbidden system call".to_owned(),
        _ => "misaligned access or privileged instruction".to_owned(),
    };
    format!("{detail} ({})", name_signal(signal))
}

pub fn describe_variable(
    Variable {
        storage,
        name,
        size,
        ..
    }: &Variable,
) -> String {
    match storage {
        Storage::Global => format!("the {size}-byte global variable `{name}`"),
        Storage::Stack => format!("the {size}-byte stack variable `{name}`"),
        Storage::Frame => format!(
            "the {} up to a stack frame's saved registers",
            counted(*size, "byte")
        ),
    }
}

pub fn of_misuse(misuse: &Misuse) -> String {
    let Misuse {
        kind, address, act, ..
    } = misuse;
    let bytes = |len: usize| counted(len as u64, "byte");
    let is_read = matches!(kind, Kind::OverflowRead | Kind::UseAfterFreeRead);
    let access = if is_read { "read" } else { "write" };
    let Some(block) = &misuse.block else {
        return match act {
            Act::Fault(fault) => describe_fault(*kind, *fault, *address),
            Act::Release(call, _) => {
                format!("{} of {address:#x}, which is not a heap block", call.name())
            }
            Act::Call(function, len) if *kind == Kind::Overlap => {
                format!(
                    "{function}'s source and destination of {} overlap at {address:#x}",
                    bytes(*len)
                )
            }
            Act::Call(function, len) => {
                let target = match &misuse.variable {
                    Some(variable) => format!("overruns {}", describe_variable(variable)),
                    None => {
                        format!("reaches {address:#x}, which the program has marked inaccessible")
                    }
                };
                format!("{function}'s {access} of {} {target}", bytes(*len))
            }
            Act::Crash if *kind == Kind::OverflowRead => {
                "use of a pointer that was read from outside a block".to_owned()
            }
            Act::Crash => "use of a pointer that was read from a freed block".to_owned(),
            _ => format!("use of {address:#x}, which is not a heap block"),
        };
    };
    let is_freed =
        block.freed.is_some() && !matches!(kind, Kind::OverflowWrite | Kind::UnderflowWrite);
    let state = if is_freed { "freed " } else { "" };
    let subject = format!(
        "the {state}{}-byte block at {:#x}",
        block.size, block.address
    );
    let place = format!("offset {} of {subject}", offset(*address, block));
    match (kind, act) {
        (_, Act::Release(call, size)) => {
            let (name, right) = (call.name(), block.origin.release());
            match (kind, size) {
                (Kind::InvalidFree, _) => format!("{name} of a pointer to {place}"),
                (Kind::MismatchedFree, Some(size)) if *call == right => {
                    format!("{name} of {subject} as if it had {}", bytes(*size))
                }
                (Kind::MismatchedFree, _) => {
                    let (origin, right) = (block.origin.name(), right.name());
                    format!("{name} of {subject}, which came from {origin} and needs {right}")
                }
                _ => format!("{name} of {subject}"),
            }
        }
        (Kind::Overlap, Act::Call(function, len)) => {
            format!(
                "{function}'s source and destination of {} overlap at {place}",
                bytes(*len)
            )
        }
        (Kind::UninitialisedRead, Act::Call(function, _)) => {
            format!("{function} is given bytes that were never written, at {place}")
        }
        (_, Act::Format(function)) => {
            format!("{function} is given a value that was never written, from {subject}")
        }
        (Kind::UninitialisedRead, _) => format!("use of a value never written, from {subject}"),
        (_, Act::Crash) => format!("use of a pointer that was read from {subject}"),
        (_, Act::Instruction | Act::Fault(_)) => format!("{access} at {place}"),
        (_, Act::Call(function, len)) => {
            format!("{function}'s {access} of {} reaches {place}", bytes(*len))
        }
        (_, Act::Damage) => format!("write at {place}, noticed afterwards"),
    }
}
