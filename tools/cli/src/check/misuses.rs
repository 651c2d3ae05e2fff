//! Telling a new misuse from one that has been seen already, in any process.

use std::collections::HashMap;

use kerf_records::check::Kind;

use super::finding::{Finding, Stack, innermost};
use super::runtime;

/// Where a frame is: its file and line, or else its module and offset.
type Line = (String, u64);
/// A kind, and the stack that allocated the block.
type Origin = (Kind, Stack);

/// Each map tells whether the misuse fails the check.
#[derive(Default)]
pub struct SeenMisuses {
    by_stack: HashMap<(Origin, Stack), bool>,
    by_lines: HashMap<(Origin, Vec<Line>), bool>,
    /// The latest misuse that was not a repeated use of a freed block.
    first_uses: HashMap<Origin, bool>,
}

fn get_origin(finding: &Finding) -> Origin {
    (finding.kind, innermost(&finding.stacks.allocated).to_vec())
}

/// One line may have several accesses, and a call may be caught on entry and again inside the C library.
fn list_lines(finding: &Finding) -> Vec<Line> {
    let frames = finding
        .stacks
        .fault
        .iter()
        .skip_while(|frame| runtime::is_c_library(&frame.module));
    let lines = frames.map(|frame| match (&frame.file, frame.line) {
        (Some(file), Some(line)) => (file.clone(), line.into()),
        _ => (frame.module.clone(), frame.offset),
    });
    lines.collect()
}

impl SeenMisuses {
    /// Whether the finding fails the check, if that is decided already. `is_repeat` is true for a later
    /// use of a freed block. Whatever excuses its first use excuses that too.
    pub fn find_verdict(&self, finding: &Finding, is_repeat: bool) -> Option<bool> {
        let origin = get_origin(finding);
        if !is_repeat {
            return self
                .by_stack
                .get(&(origin, finding.stacks.fault.clone()))
                .copied();
        }
        match self.first_uses.get(&origin) {
            Some(false) => Some(false),
            _ => self.by_lines.get(&(origin, list_lines(finding))).copied(),
        }
    }

    pub fn insert(&mut self, finding: &Finding, is_repeat: bool, fails: bool) {
        let origin = get_origin(finding);
        // The same bug may leave damage in another process, which has less to tell.
        for stack in [Stack::new(), finding.stacks.fault.clone()] {
            self.by_stack.insert((origin.clone(), stack), fails);
        }
        self.by_lines
            .insert((origin.clone(), list_lines(finding)), fails);
        if !is_repeat {
            self.first_uses.insert(origin, fails);
        }
    }
}
