//! One bug, with its stacks.

use std::fmt;

use serde::{Serialize, Serializer};

use super::message;
use crate::records::Record;
use crate::symbols::{Frame, is_kerf_source};
use crate::text::{printable, shortened};
use kerf_records::check::{Act, Amount, Fault, FaultCause, Kind, Misuse, Origin, Thread, Variable};

/// The frames that every block has by default, and so those by which stacks are compared.
pub const DEFAULT_DEPTH: usize = 12;
/// For a command or a line of source, in characters.
pub const WIDEST_LINE: usize = 160;

pub type Stack = Vec<Frame>;

#[derive(Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub message: String,
    /// The first process that had it.
    pub process: Process,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thread: Option<Thread>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block: Option<Place>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variable: Option<Variable>,
    /// Where a crash was reading, writing or jumping.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<Address>,
    /// What has leaked, in all processes.
    #[serde(flatten)]
    pub lost: Option<Amount>,
    pub stacks: Stacks,
    /// Whether the baseline has it.
    pub known: bool,
    /// Whether its kind fails the check.
    #[serde(skip)]
    pub is_error: bool,
    #[serde(skip)]
    pub origin: Option<Origin>,
    #[serde(skip)]
    pub act: Option<Act>,
}

#[derive(Serialize, Clone)]
pub struct Process {
    pub pid: u32,
    pub command: Vec<String>,
    /// The path of the file that it runs.
    #[serde(skip)]
    pub program: String,
}

impl Process {
    pub fn of_record<T>(record: &Record<T>) -> Self {
        Self {
            pid: record.pid,
            command: record.command.clone(),
            program: record.program.clone(),
        }
    }
}

#[derive(Serialize, Clone, Copy)]
pub struct Address(#[serde(serialize_with = "hexadecimal")] pub usize);

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let command = shortened(&self.command.join(" "), WIDEST_LINE);
        write!(f, "process {} ({})", self.pid, printable(&command))
    }
}

#[derive(Serialize)]
pub struct Place {
    #[serde(serialize_with = "hexadecimal")]
    pub address: usize,
    pub size: usize,
    /// Of the faulting address, from the block's start.
    pub offset: isize,
}

fn hexadecimal<S: Serializer>(address: &usize, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{address:#x}"))
}

#[derive(Serialize, Default)]
pub struct Stacks {
    pub fault: Stack,
    pub freed: Stack,
    pub allocated: Stack,
}

impl Finding {
    pub fn of_misuse(misuse: Misuse, process: Process, stack: impl Fn(u32) -> Stack) -> Self {
        let block = misuse.block.as_ref();
        let stack = |index: Option<u32>| index.map(&stack).unwrap_or_default();
        Self {
            kind: misuse.kind,
            message: message::of_misuse(&misuse),
            process,
            thread: misuse.thread,
            variable: misuse.variable,
            address: matches!(misuse.act, Act::Fault(fault) if fault.cause != FaultCause::Other)
                .then_some(Address(misuse.address)),
            block: block.map(|block| Place {
                address: block.address,
                size: block.size,
                offset: message::offset(misuse.address, block),
            }),
            lost: None,
            stacks: Stacks {
                fault: stack(misuse.fault),
                freed: stack(block.and_then(|block| block.freed)),
                allocated: stack(block.map(|block| block.allocated)),
            },
            known: false,
            is_error: true,
            origin: block.map(|block| block.origin),
            act: Some(misuse.act),
        }
    }

    /// A crash that only the command can tell from a deliberate end.
    pub fn of_death(signal: i32, message: String, process: Process, fault: Stack) -> Self {
        let act = Act::Fault(Fault {
            signal,
            cause: FaultCause::Other,
        });
        Self {
            message,
            stacks: Stacks {
                fault,
                ..Stacks::default()
            },
            origin: None,
            act: Some(act),
            ..Self::of_leak(Kind::Crash, Origin::Malloc, Stack::new(), process)
        }
    }

    /// With nothing lost yet.
    pub fn of_leak(kind: Kind, origin: Origin, allocated: Stack, process: Process) -> Self {
        Self {
            kind,
            message: String::new(),
            process,
            thread: None,
            block: None,
            variable: None,
            address: None,
            lost: None,
            stacks: Stacks {
                allocated,
                ..Stacks::default()
            },
            known: false,
            is_error: true,
            origin: Some(origin),
            act: None,
        }
    }

    pub fn add_lost(&mut self, more: Amount) {
        let lost = self.lost.get_or_insert_default();
        *lost += more;
        self.message = message::of_leak(self.kind, *lost);
    }

    pub fn fails(&self) -> bool {
        self.is_error && !self.known
    }

    /// The stack that says most about it.
    pub fn main_stack(&self) -> &Stack {
        match self.stacks.fault.is_empty() {
            true => &self.stacks.allocated,
            false => &self.stacks.fault,
        }
    }

    /// The process, and the thread if that is not the main one.
    pub fn whereabouts(&self) -> String {
        match &self.thread {
            Some(Thread { id, name }) => {
                format!("thread {id} ({}) of {}", printable(name), self.process)
            }
            None => self.process.to_string(),
        }
    }

    /// The stacks that it has, each with a heading.
    pub fn labelled_stacks(&self) -> impl Iterator<Item = (String, &Stack)> {
        let origin = self.origin.map_or("", Origin::name);
        let all = [
            ("at".to_owned(), &self.stacks.fault),
            ("freed at".to_owned(), &self.stacks.freed),
            (format!("allocated by {origin} at"), &self.stacks.allocated),
        ];
        all.into_iter().filter(|(_, stack)| !stack.is_empty())
    }
}

/// The frames by which stacks are compared. How many more there are depends on the block.
pub fn innermost<T>(stack: &[T]) -> &[T] {
    &stack[..stack.len().min(DEFAULT_DEPTH)]
}

/// The frame that a reader would look at first: the innermost in the program's own source.
pub fn own_frame(stack: &Stack) -> Option<usize> {
    let is_systems = |path: &str| {
        ["/usr/include", "/usr/lib", "/lib", "/rustc/"]
            .iter()
            .any(|start| path.starts_with(start))
    };
    let is_own = |frame: &Frame| {
        frame
            .file
            .as_deref()
            .is_some_and(|file| !is_systems(file) && !is_kerf_source(file))
            && !is_systems(&frame.module)
    };
    let has_line = |frame: &Frame| frame.line.is_some();
    (stack.iter().position(is_own)).or_else(|| stack.iter().position(has_line))
}

/// The frames of a stack's innermost `calls` calls, with what is inlined in them.
pub fn within_calls(stack: &[Frame], calls: usize) -> &[Frame] {
    let mut ends = (stack.iter().enumerate()).filter(|(_, frame)| !frame.inlined);
    ends.nth(calls - 1)
        .map_or(stack, |(last, _)| &stack[..=last])
}
