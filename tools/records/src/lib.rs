//! What the inspect library and the `kerf` command tell each other: the record that every tool
//! writes, and a module for each tool's own formats.

pub mod check;
pub mod fit;
pub mod mailbox;
pub mod profile;

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 3;

/// Names the file, made by the command, that holds the [`mailbox`].
pub const PATH_VARIABLE: &str = "KERF_RECORDS";

/// One message, in JSON. It refers to no other, so a lost record spoils nothing else.
#[derive(Serialize, Deserialize)]
pub struct Record<T> {
    pub version: u32,
    pub pid: u32,
    /// Tells apart the processes of a run, and the programs that one of them runs in turn.
    pub life: u64,
    /// The path of the file that the process runs.
    pub program: String,
    pub command: Vec<String>,
    pub stacks: Stacks,
    pub body: T,
}

/// The stacks that a record's body refers to by index.
#[derive(Serialize, Deserialize, Default)]
pub struct Stacks {
    pub modules: Vec<Module>,
    /// Innermost first.
    pub frames: Vec<Vec<Frame>>,
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Eq, Hash)]
pub struct Module {
    pub path: String,
    /// Empty if the file has none.
    pub build_id: Vec<u8>,
}

/// A module's index and an address in its file, inside the calling or faulting instruction.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Frame(pub u64);

impl Frame {
    const ADDRESS_BITS: u32 = 48;
    /// How many modules frames can tell apart.
    pub const MODULES: usize = (1 << (u64::BITS - Self::ADDRESS_BITS)) - 1;

    /// Generated code has no module, and keeps its address in memory.
    pub fn new(module: Option<usize>, address: usize) -> Self {
        let module = module.unwrap_or(Self::MODULES) as u64;
        Self(module << Self::ADDRESS_BITS | Self(address as u64).address())
    }

    pub fn module(self) -> Option<usize> {
        Some((self.0 >> Self::ADDRESS_BITS) as usize).filter(|&index| index != Self::MODULES)
    }

    pub fn address(self) -> u64 {
        self.0 & ((1 << Self::ADDRESS_BITS) - 1)
    }
}
