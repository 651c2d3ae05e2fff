//! A finding as Memcheck would put it. CTest and others know an error by the wording of its headline.

use std::rc::Rc;

use kerf_records::check::{Act, Fault, FaultCause, Kind, Origin, Release};

use crate::check::finding::{Address, Finding, Place, Stack};
use crate::check::message::name_signal;
use crate::symbols::Location;
use crate::text::count;

/// The module of the allocator's own frames.
const CHECKER: &str = "libkerf_inspect.so";

pub struct Error {
    /// As the XML names it.
    pub kind: &'static str,
    pub headline: String,
    pub stack: Stack,
    /// Further lines, each with a stack that may be empty.
    pub details: Vec<(String, Stack)>,
}

impl Error {
    /// A leak is the first of two numbers' loss record, out of the second.
    pub fn of(finding: &Finding, loss_record: (usize, usize)) -> Self {
        let (kind, headline) = headline(finding, loss_record);
        let stacks = &finding.stacks;
        let allocated = below(finding.origin.map(allocator), &stacks.allocated);
        let stack = match &finding.act {
            None | Some(Act::Damage) => allocated.clone(),
            Some(Act::Instruction | Act::Crash | Act::Fault(_)) => stacks.fault.clone(),
            Some(Act::Call(name, _) | Act::Format(name)) => below(Some(name), &stacks.fault),
            Some(Act::Release(call, _)) => below(Some(releaser(*call)), &stacks.fault),
        };
        let mut details = Vec::new();
        match finding.block.as_ref().map(position) {
            Some(position) if stacks.freed.is_empty() => {
                details.push((format!("{position} alloc'd"), allocated));
            }
            Some(position) => details.extend([
                (
                    format!("{position} free'd"),
                    below(Some("free"), &stacks.freed),
                ),
                ("Block was alloc'd at".to_owned(), allocated),
            ]),
            None => {}
        }
        if let Some(Address(address)) = finding.address {
            details.push((
                format!("Address {address:#x} is not stack'd, malloc'd or (recently) free'd"),
                Stack::new(),
            ));
        }
        if finding.lost.is_none() {
            let (name, message) = (finding.kind.name(), &finding.message);
            let remark = format!("kerf: {name}: {message}, in {}", finding.whereabouts());
            details.push((remark, Stack::new()));
        }
        Self {
            kind,
            headline,
            stack,
            details,
        }
    }
}

fn headline(finding: &Finding, (record, records): (usize, usize)) -> (&'static str, String) {
    // How wide an instruction's access was is not known.
    let (call, size) = match &finding.act {
        Some(Act::Call(name, len)) => (Some(name.as_str()), *len),
        _ => (None, 1),
    };
    let leak = |state| {
        let lost = finding.lost.unwrap_or_default();
        let [bytes, blocks, record, records] =
            [lost.bytes, lost.blocks, record as u64, records as u64].map(count);
        format!("{bytes} bytes in {blocks} blocks are {state} in loss record {record} of {records}")
    };
    match (finding.kind, call) {
        (Kind::DoubleFree | Kind::InvalidFree, _) => (
            "InvalidFree",
            "Invalid free() / delete / delete[] / realloc()".into(),
        ),
        (Kind::MismatchedFree, _) => (
            "MismatchedFree",
            "Mismatched free() / delete / delete []".into(),
        ),
        (Kind::OverflowRead | Kind::UseAfterFreeRead, _) => {
            ("InvalidRead", format!("Invalid read of size {size}"))
        }
        (Kind::OverflowWrite | Kind::UnderflowWrite | Kind::UseAfterFreeWrite, _) => {
            ("InvalidWrite", format!("Invalid write of size {size}"))
        }
        (Kind::Crash | Kind::StackOverflow, _) => describe_crash(finding),
        (Kind::UninitialisedRead, _) if matches!(finding.act, Some(Act::Format(_))) => (
            "UninitCondition",
            "Conditional jump or move depends on uninitialised value(s)".into(),
        ),
        (Kind::UninitialisedRead, Some(call)) => (
            "SyscallParam",
            format!("Syscall param {call}(buf) points to uninitialised byte(s)"),
        ),
        (Kind::UninitialisedRead, None) => {
            ("UninitValue", "Use of uninitialised value of size 8".into())
        }
        (Kind::Overlap, _) => (
            "Overlap",
            format!(
                "Source and destination overlap in {}",
                call.unwrap_or("a copy")
            ),
        ),
        (Kind::LeakDefinite, _) => ("Leak_DefinitelyLost", leak("definitely lost")),
        (Kind::LeakIndirect, _) => ("Leak_IndirectlyLost", leak("indirectly lost")),
        (Kind::LeakPossible, _) => ("Leak_PossiblyLost", leak("possibly lost")),
        (Kind::LeakReachable, _) => ("Leak_StillReachable", leak("still reachable")),
    }
}

fn describe_crash(finding: &Finding) -> (&'static str, String) {
    let Some(Act::Fault(Fault { signal, cause })) = finding.act else {
        return ("FatalSignal", "Process terminating".into());
    };
    match cause {
        FaultCause::Read | FaultCause::NonCanonical => {
            ("InvalidRead", "Invalid read of size 1".into())
        }
        FaultCause::Write => ("InvalidWrite", "Invalid write of size 1".into()),
        FaultCause::Jump => (
            "InvalidJump",
            "Jump to the invalid address stated on the next line".into(),
        ),
        FaultCause::Other => (
            "FatalSignal",
            format!(
                "Process terminating with default action of signal {signal} ({})",
                name_signal(signal)
            ),
        ),
    }
}

fn position(
    Place {
        address,
        size,
        offset,
    }: &Place,
) -> String {
    let (distance, side) = match usize::try_from(*offset) {
        Err(_) => (offset.unsigned_abs(), "before"),
        Ok(offset) if offset >= *size => (offset - size, "after"),
        Ok(offset) => (offset, "inside"),
    };
    let address = address.wrapping_add_signed(*offset);
    let [distance, size] = [distance as u64, *size as u64].map(count);
    format!("Address {address:#x} is {distance} bytes {side} a block of size {size}")
}

/// Memcheck's stacks begin with the function that it has replaced.
fn below(function: Option<&str>, stack: &Stack) -> Stack {
    let first = function.map(|name| {
        Rc::new(Location {
            function: Some(name.to_owned()),
            module: CHECKER.to_owned(),
            ..Location::default()
        })
    });
    first.into_iter().chain(stack.iter().cloned()).collect()
}

fn allocator(origin: Origin) -> &'static str {
    match origin {
        Origin::Memalign => "memalign",
        Origin::Pool => "VALGRIND_MALLOCLIKE_BLOCK",
        Origin::New => "operator new(unsigned long)",
        Origin::NewArray => "operator new[](unsigned long)",
        Origin::AlignedNew => "operator new(unsigned long, std::align_val_t)",
        Origin::AlignedNewArray => "operator new[](unsigned long, std::align_val_t)",
        _ => origin.name(),
    }
}

fn releaser(call: Release) -> &'static str {
    match call {
        Release::Delete => "operator delete(void*)",
        Release::DeleteArray => "operator delete[](void*)",
        Release::AlignedDelete => "operator delete(void*, std::align_val_t)",
        Release::AlignedDeleteArray => "operator delete[](void*, std::align_val_t)",
        _ => call.name(),
    }
}
