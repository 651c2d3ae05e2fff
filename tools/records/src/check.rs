//! What the checker and `kerf check` tell each other.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Holds the [`Settings`] as JSON.
pub const SETTINGS_VARIABLE: &str = "KERF_CHECK";

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub guard: Guard,
    /// How many blocks of a process [`Guard::All`] applies to.
    pub guard_budget: u64,
    /// Whether a guarded block starts at a guard, instead of ending at one.
    pub guard_front: bool,
    /// The unit of the budgets for checking accesses to guarded blocks to the byte.
    pub exact_steps: u32,
    /// Bytes of freed blocks that are kept from reuse.
    pub quarantine: usize,
    pub depth: usize,
    /// Whether a busy thread's frees may get fewer frames than that.
    pub may_shorten_frees: bool,
    pub leaks: bool,
    /// Whether blocks that are still reachable are listed too, and not only counted.
    pub reachable: bool,
    /// Counts from 1.
    pub fail_alloc: Option<u64>,
    /// With this, each misuse waits for an answer, which is true if the process is to stop.
    pub stop: Option<Stop>,
}

#[derive(Serialize, Deserialize, Clone, Copy)]
pub enum Stop {
    /// With this status.
    Exit(u8),
    Core,
    /// A child of the process with this ID will attach.
    Debugger {
        started_by: u32,
    },
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub enum Guard {
    None,
    Sample,
    All,
}

/// A number in a field named for a stack is an index into the record's stacks.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Started,
    /// The first record of a child of `fork`.
    Forked,
    Misuse(Misuse),
    /// A file is being run: by the sender itself, by a child, or by one whose ID is not known.
    Executing {
        path: String,
        pid: Option<u32>,
    },
    /// That has failed, and the sender goes on.
    NotExecuted,
    /// `--fail-alloc` has acted.
    Refused {
        size: usize,
        stack: u32,
    },
    /// The process is dying of `abort` or of a fault signal. A real fault is a [`Misuse`] too.
    Crashed {
        signal: i32,
        stack: u32,
        is_reported: bool,
    },
    /// Asks which variable holds an address. The answer is an [`Extent`]. The stack's one frame is
    /// the address of a global, or else the program counter of the frame that `offsets` refer to.
    FindVariable {
        stack: u32,
        offsets: Option<FrameOffsets>,
    },
    /// The heap has been searched for damage, as the process may be about to die unseen.
    Inspected,
    /// The process is stopping at a misuse, as it was told to.
    Stopping,
    /// The program has asked for a leak check. The answer is true if these fail it.
    Leaked(Vec<Leak>),
    Finished(Totals, Vec<Leak>),
    /// The last look at the heap could not be taken, for this reason.
    Unfinished(String),
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    DoubleFree,
    InvalidFree,
    MismatchedFree,
    OverflowWrite,
    OverflowRead,
    UnderflowWrite,
    UseAfterFreeRead,
    UseAfterFreeWrite,
    UninitialisedRead,
    Overlap,
    Crash,
    StackOverflow,
    LeakDefinite,
    LeakIndirect,
    LeakPossible,
    LeakReachable,
}

/// The call that made a block.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    Malloc,
    Calloc,
    Realloc,
    Memalign,
    New,
    NewArray,
    /// The forms that take an `align_val_t`.
    AlignedNew,
    AlignedNewArray,
    /// A client request. No heap block has this origin.
    Pool,
}

/// The call that ends one.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub enum Release {
    Free,
    Realloc,
    Delete,
    DeleteArray,
    AlignedDelete,
    AlignedDeleteArray,
}

#[derive(Serialize, Deserialize)]
pub struct Misuse {
    pub kind: Kind,
    pub address: usize,
    pub act: Act,
    pub block: Option<Subject>,
    /// What is overrun, if that is not a heap block.
    pub variable: Option<Variable>,
    /// Whether the same kind of use of this freed block has been reported before.
    pub is_repeat: bool,
    pub fault: Option<u32>,
    /// The one that was caught in the act, unless that is the main thread.
    pub thread: Option<Thread>,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Thread {
    pub id: u32,
    pub name: String,
}

/// How a misuse came to light.
#[derive(Serialize, Deserialize, Clone)]
pub enum Act {
    /// With the size that the call gave, if it gave one.
    Release(Release, Option<usize>),
    /// An instruction touched a guard page.
    Instruction,
    /// A library function was given so many bytes to read or write.
    Call(String, usize),
    /// A red zone or a freed block was found changed.
    Damage,
    /// A word that the checker had filled in was followed as a pointer.
    Crash,
    /// An instruction raised a signal from which the process did not recover.
    Fault(Fault),
    /// A number or a string was given to the named function for formatting.
    Format(String),
}

#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Fault {
    pub signal: i32,
    pub cause: FaultCause,
}

/// How the faulting instruction used [`Misuse::address`].
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub enum FaultCause {
    Read,
    Write,
    Jump,
    /// The kernel names no non-canonical address, so it was taken from a register.
    NonCanonical,
    /// The address is not meaningful.
    Other,
}

/// A stack address minus each base that debug information can refer to.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct FrameOffsets {
    pub from_cfa: i64,
    pub from_stack_pointer: i64,
    pub from_frame_pointer: i64,
}

/// What is known about an address, and about its neighbours.
#[derive(Serialize, Deserialize)]
pub struct Extent {
    /// The offsets from the address that have the same answer. It contains 0.
    pub range: Range<i64>,
    pub variable: Option<Variable>,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Variable {
    pub storage: Storage,
    /// Empty for [`Storage::Frame`].
    pub name: String,
    pub size: u64,
    /// Of the address in question, from the variable's start.
    pub offset: u64,
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Storage {
    Global,
    Stack,
    /// No variable is known. The bytes are those up to the frame's saved registers.
    Frame,
}

#[derive(Serialize, Deserialize)]
pub struct Subject {
    pub address: usize,
    pub size: usize,
    pub origin: Origin,
    pub allocated: u32,
    pub freed: Option<u32>,
}

#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount {
    pub bytes: u64,
    pub blocks: u64,
}

impl Amount {
    pub fn one(size: usize) -> Self {
        Self {
            bytes: size as u64,
            blocks: 1,
        }
    }
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, more: Self) {
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.blocks = self.blocks.saturating_add(more.blocks);
    }
}

/// Of the blocks that this process made itself, not those that it got by `fork`.
#[derive(Serialize, Deserialize, Default)]
pub struct Totals {
    pub freed: Amount,
    pub in_use: Amount,
    pub reachable: Amount,
    /// Blocks for which the kernel had no guard to give.
    pub unguarded: u64,
    /// Blocks that came after [`Settings::guard_budget`].
    pub beyond_budget: u64,
    /// Blocks that had guard pages.
    pub guarded: u64,
    /// Blocks whose exact checking was skipped or cut short by [`Settings::exact_steps`].
    pub beyond_exact_budget: u64,
    /// Whether freed blocks were reused because [`Settings::quarantine`] was full.
    pub has_filled_quarantine: bool,
    pub scan_seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Leak {
    pub kind: Kind,
    pub amount: Amount,
    pub allocated: (Origin, u32),
    /// For an indirect leak, what made the definitely lost blocks that lead to it.
    pub through: Option<(Origin, u32)>,
}

impl Kind {
    pub fn name(self) -> String {
        let name = serde_json::to_value(self).unwrap_or_default();
        name.as_str().unwrap_or_default().to_owned()
    }
}

impl Origin {
    pub fn name(self) -> &'static str {
        match self {
            Self::Malloc => "malloc",
            Self::Calloc => "calloc",
            Self::Realloc => "realloc",
            Self::Memalign => "aligned allocation",
            Self::New => "new",
            Self::NewArray => "new[]",
            Self::AlignedNew => "aligned new",
            Self::AlignedNewArray => "aligned new[]",
            Self::Pool => "a custom pool",
        }
    }

    pub fn is_new(self) -> bool {
        self.release() != Release::Free
    }

    #[inline]
    pub fn release(self) -> Release {
        match self {
            Self::New => Release::Delete,
            Self::NewArray => Release::DeleteArray,
            Self::AlignedNew => Release::AlignedDelete,
            Self::AlignedNewArray => Release::AlignedDeleteArray,
            _ => Release::Free,
        }
    }
}

impl Release {
    pub fn name(self) -> &'static str {
        match self {
            Self::Free => "free",
            Self::Realloc => "realloc",
            Self::Delete => "delete",
            Self::DeleteArray => "delete[]",
            Self::AlignedDelete => "aligned delete",
            Self::AlignedDeleteArray => "aligned delete[]",
        }
    }
}
