//! What a check has found, as `--json` writes it.

use indexmap::IndexSet;
use kerf_records::check::Amount;
use serde::Serialize;

use super::finding::Finding;

/// Of the JSON form.
pub const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    /// Misuses in the order of their discovery, and then leaks, largest first.
    pub findings: Vec<Finding>,
    pub summary: Summary,
    /// Why the run cannot be called clean, even without findings.
    pub unchecked: IndexSet<String>,
    pub notes: Vec<String>,
}

/// Of the processes whose heaps were seen at exit.
#[derive(Serialize, Default)]
pub struct Summary {
    pub processes: u64,
    pub allocations: u64,
    pub frees: u64,
    pub bytes_allocated: u64,
    pub leaks_checked: bool,
    pub definitely_lost: Amount,
    pub indirectly_lost: Amount,
    pub possibly_lost: Amount,
    pub still_reachable: Amount,
    pub suppressed_leaks: Amount,
    pub suppressed_misuses: u64,
    pub scan_seconds: f64,
}

impl Report {
    pub fn new() -> Self {
        Self {
            version: VERSION,
            findings: Vec::new(),
            summary: Summary::default(),
            unchecked: IndexSet::new(),
            notes: Vec::new(),
        }
    }

    pub fn count(&self, test: impl Fn(&Finding) -> bool) -> u64 {
        self.findings.iter().filter(|found| test(found)).count() as u64
    }

    /// Those that the baseline does not have, largest first.
    pub fn new_leaks(&self) -> impl Iterator<Item = &Finding> {
        (self.findings.iter()).filter(|found| found.lost.is_some() && !found.known)
    }
}

impl Summary {
    /// The four classes of blocks that were in use at exit.
    pub fn classes(&self) -> [(&'static str, Amount); 4] {
        [
            ("definitely lost", self.definitely_lost),
            ("indirectly lost", self.indirectly_lost),
            ("possibly lost", self.possibly_lost),
            ("still reachable", self.still_reachable),
        ]
    }
}
