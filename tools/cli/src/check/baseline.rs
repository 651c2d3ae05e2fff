//! Telling the findings of an earlier report from new ones.
//!
//! Findings are the same if their kinds and the functions on their innermost frames are, so that edits and
//! rebuilds do not make old ones new. Each old finding excuses only one.
//!
//! Frames inside the C library are left out: they depend on the processor, on its debug information,
//! and on whether a guard page or a checked call caught the bug.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kerf_records::check::Kind;
use serde::Deserialize;

use super::finding::{DEFAULT_DEPTH, Finding, innermost};
use super::report::VERSION;
use super::runtime;

#[derive(Deserialize)]
struct Saved {
    findings: Vec<SavedFinding>,
}

#[derive(Deserialize)]
struct SavedFinding {
    kind: Kind,
    stacks: SavedStacks,
}

#[derive(Deserialize)]
struct SavedStacks {
    fault: Vec<SavedFrame>,
    allocated: Vec<SavedFrame>,
}

#[derive(Deserialize)]
struct SavedFrame {
    function: Option<String>,
    line: Option<u32>,
    module: String,
}

/// The kind, and the functions that allocated the block.
type Identity = (Kind, Vec<String>);

/// What tells findings of one identity apart.
struct Details {
    /// `None` for a write that was noticed afterwards.
    fault: Option<Vec<String>>,
    lines: Vec<Option<u32>>,
}

impl SavedFinding {
    fn identify(&self) -> (Identity, Details) {
        let name = |frame: &&SavedFrame| {
            let module = || frame.module.rsplit('/').next().unwrap_or_default();
            frame.function.as_deref().unwrap_or_else(module).to_owned()
        };
        let SavedStacks { fault, allocated } = &self.stacks;
        let is_outside = |frame: &&SavedFrame| !runtime::is_c_library(&frame.module);
        let stacks: [Vec<_>; 2] = [
            fault
                .iter()
                .filter(is_outside)
                .take(DEFAULT_DEPTH)
                .collect(),
            innermost(allocated).iter().filter(is_outside).collect(),
        ];
        let lines = stacks.iter().flatten().map(|frame| frame.line).collect();
        let [callers, allocators] = stacks.map(|stack| stack.iter().map(name).collect());
        let fault = (!fault.is_empty()).then_some(callers);
        ((self.kind, allocators), Details { fault, lines })
    }
}

fn identify(finding: &Finding) -> (Identity, Details) {
    let saved = serde_json::to_value(finding).and_then(SavedFinding::deserialize);
    saved.expect("a report is a baseline").identify()
}

/// From the closest likeness to the loosest. Whether a write is caught in the act depends on which
/// blocks get guards.
const LIKENESSES: [fn(&Details, &Details) -> bool; 3] = [
    |old, new| old.fault == new.fault && old.lines == new.lines,
    |old, new| old.fault == new.fault,
    |old, new| old.fault.is_none() || new.fault.is_none(),
];

pub struct Baseline(HashMap<Identity, Vec<Details>>);

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let (text, name) = (crate::text::read_file(path)?, path.display());
        let damaged = || format!("{name} is not a report from `kerf check --json`");
        let Versioned { version } = serde_json::from_str(&text).with_context(damaged)?;
        ensure!(
            version == VERSION,
            "{name} is a report of version {version}, and this kerf reads version {VERSION}"
        );
        let saved: Saved = serde_json::from_str(&text).with_context(damaged)?;
        let mut unmatched = HashMap::<_, Vec<_>>::new();
        for (identity, details) in saved.findings.iter().map(SavedFinding::identify) {
            unmatched.entry(identity).or_default().push(details);
        }
        Ok(Self(unmatched))
    }

    /// Whether it has a finding of this kind from the same functions.
    pub fn has_like(&self, finding: &Finding) -> bool {
        self.0
            .get(&identify(finding).0)
            .is_some_and(|like| !like.is_empty())
    }

    /// Marks the known ones, beginning with those whose lines have not moved.
    pub fn recognise(&mut self, findings: &mut [Finding]) {
        for are_alike in LIKENESSES {
            for finding in findings.iter_mut().filter(|finding| !finding.known) {
                let (identity, details) = identify(finding);
                let candidates = self.0.entry(identity).or_default();
                let found = (candidates.iter()).position(|old| are_alike(old, &details));
                finding.known = found.map(|index| candidates.remove(index)).is_some();
            }
        }
    }
}
