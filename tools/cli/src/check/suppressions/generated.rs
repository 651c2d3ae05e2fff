//! A suppression that covers one finding, in Valgrind's format.

use std::fmt;

use kerf_records::check::{Act, FaultCause, Kind};

use super::view::{Step, View};
use crate::check::finding::{DEFAULT_DEPTH, Finding, own_frame};
use crate::check::kinds::{self, FREES, LEAKS};
use crate::text::printable;

pub struct Generated {
    pub name: String,
    pub kind: &'static str,
    pub detail: Option<String>,
    /// `fun` or `obj`, and a pattern.
    pub frames: Vec<(&'static str, String)>,
}

impl Generated {
    pub fn of(finding: &Finding) -> Self {
        let (kind, detail) = match (finding.kind, &finding.act) {
            (kind, _) if LEAKS.contains(&kind) => (
                "Memcheck:Leak",
                Some(format!("match-leak-kinds: {}", kinds::leak_class(kind))),
            ),
            (kind, _) if FREES.contains(&kind) => ("Memcheck:Free", None),
            (Kind::Overlap, _) => ("Memcheck:Overlap", None),
            (Kind::UninitialisedRead, Some(Act::Call(name, _))) => {
                ("Memcheck:Param", Some(format!("{name}(buf)")))
            }
            (_, Some(Act::Format(_))) => ("Memcheck:Cond", None),
            (_, Some(Act::Fault(fault))) if fault.cause == FaultCause::Jump => {
                ("Memcheck:Jump", None)
            }
            (Kind::UninitialisedRead, _) => ("Memcheck:Value8", None),
            _ => ("Memcheck:Addr1", None),
        };
        let stack = finding.main_stack();
        let culprit = stack.get(own_frame(stack).unwrap_or(0));
        let place = culprit.map_or(String::new(), |frame| format!(" in {}", frame.name()));
        let view = View::of(finding);
        let steps = view.steps.iter().filter(|step| !step.is_optional);
        let mut frames: Vec<_> = steps.take(DEFAULT_DEPTH).map(pattern).collect();
        if frames.is_empty() {
            frames.push(("obj", "*".to_owned()));
        }
        Self {
            name: printable(&(finding.kind.name() + &place)),
            kind,
            detail,
            frames,
        }
    }
}

/// A character that would break the line becomes a wildcard.
fn pattern(step: &Step) -> (&'static str, String) {
    let (field, name) = match step.frame.filter(|frame| frame.symbol.is_none()) {
        Some(frame) if frame.module.is_empty() => ("obj", "*".to_owned()),
        Some(frame) => ("obj", format!("*/{}*", frame.module_name())),
        None => ("fun", step.functions[0].clone()),
    };
    (field, name.replace(char::is_control, "?"))
}

impl fmt::Display for Generated {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{{\n   {}\n   {}", self.name, self.kind)?;
        if let Some(detail) = &self.detail {
            writeln!(f, "   {detail}")?;
        }
        for (field, name) in &self.frames {
            writeln!(f, "   {field}:{name}")?;
        }
        writeln!(f, "}}")
    }
}
