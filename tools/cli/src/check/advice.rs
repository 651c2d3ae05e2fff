//! The notes under a summary: which budgets ran out, and what to do about them.

use std::path::Path;

use indexmap::IndexSet;
use kerf_records::check::Totals;

use super::message::counted;
use super::options::{Args, Guarded};
use super::report::Report;
use crate::text;

/// What even a clean run says nothing about.
pub const NOT_CHECKED: &str = "not checked: branches on uninitialised values, uninitialised stack \
    memory, and stack or global overruns outside library calls";

/// The sum of what each process has left unchecked.
#[derive(Default)]
pub struct Coverage {
    guarded: u64,
    refused_guards: u64,
    beyond_guard_budget: u64,
    beyond_exact_budget: u64,
    has_filled_quarantine: bool,
}

impl Coverage {
    pub fn add_totals(&mut self, totals: &Totals) {
        self.guarded += totals.guarded;
        self.refused_guards += totals.unguarded;
        self.beyond_guard_budget += totals.beyond_budget;
        self.beyond_exact_budget += totals.beyond_exact_budget;
        self.has_filled_quarantine |= totals.has_filled_quarantine;
    }

    pub fn list_notes(
        &self,
        args: &Args,
        allocation_count: u64,
    ) -> impl Iterator<Item = String> + use<> {
        let unsampled = allocation_count.saturating_sub(self.guarded + self.refused_guards);
        let notes = [
            (matches!(args.guard, Guarded::Sample) && unsampled > 0).then(|| {
                format!(
                    "{} had no guard page, so direct reads of them were \
                     not checked (--guard all guards them)",
                    counted(unsampled, "block")
                )
            }),
            (matches!(args.guard, Guarded::All) && self.refused_guards > 0).then(|| {
                format!(
                    "{} could have only red zones",
                    counted(self.refused_guards, "block")
                )
            }),
            (self.beyond_guard_budget > 0).then(|| {
                let blocks = counted(self.beyond_guard_budget, "block");
                format!(
                    "{blocks} came after --guard-budget, so only a sample \
                     of them had guards (raise it from {})",
                    args.guard_budget
                )
            }),
            (self.beyond_exact_budget > 0).then(|| {
                let blocks = counted(self.beyond_exact_budget, "block");
                format!(
                    "the budget for checking reads to the byte ran out \
                     for {blocks} (raise --exact from {})",
                    args.exact
                )
            }),
            self.has_filled_quarantine.then(|| {
                format!(
                    "the quarantine filled, so late uses of freed blocks \
                     may be missed (raise --quarantine from {})",
                    text::bytes(args.quarantine)
                )
            }),
        ];
        notes.into_iter().flatten()
    }
}

/// Suggests `--skip` if errors come from installed programs that the first one has started.
pub fn suggest_skip(report: &Report, first_pid: u32) -> Option<String> {
    const MAX_NAMES: usize = 4;
    let failing = report.findings.iter().filter(|finding| finding.fails());
    let children = failing
        .map(|finding| &finding.process)
        .filter(|process| process.pid != first_pid);
    let installed: Vec<_> = children
        .filter(|process| process.program.starts_with("/usr/"))
        .collect();
    let names: IndexSet<_> = (installed.iter())
        .filter_map(|process| Path::new(&process.program).file_name()?.to_str())
        .collect();
    (!installed.is_empty()).then(|| {
        let names = Vec::from_iter(names.into_iter().take(MAX_NAMES)).join(", ");
        format!(
            "{} came from installed programs ({names}), which --skip '/usr/*' ignores",
            counted(installed.len() as u64, "error")
        )
    })
}
