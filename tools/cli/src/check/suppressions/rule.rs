//! One suppression, and which findings it covers.

use std::collections::BTreeSet;

use kerf_records::check::{Act, Kind};
use wildmatch::WildMatch;

use super::view::{Step, View};
use crate::check::finding::Finding;
use crate::check::kinds::{CRASHES, LEAKS, WRITES};
use crate::check::runtime::{self, plain};
use crate::symbols::demangle;

pub enum Rule {
    Valgrind {
        kinds: Vec<Kind>,
        /// What a `Memcheck:Param` is about: `write`, for the line `write(buf)`.
        system_call: Option<String>,
        patterns: Vec<Pattern>,
    },
    /// Covers a leak with any function, file or module that matches.
    Sanitizer(WildMatch),
    /// Covers a crash with any function that matches.
    ExpectedCrash(WildMatch),
}

pub enum Pattern {
    /// `...`
    AnyFrames,
    Function {
        exact: WildMatch,
        /// Its plain, demangled name, unless it has wildcards.
        alias: Option<String>,
    },
    Object(WildMatch),
    Source(WildMatch, Option<u32>),
}

impl Rule {
    pub fn is_about(&self, finding: &Finding) -> bool {
        match self {
            Self::Valgrind { kinds, .. } => kinds.contains(&finding.kind),
            Self::Sanitizer(_) => LEAKS.contains(&finding.kind),
            Self::ExpectedCrash(_) => CRASHES.contains(&finding.kind),
        }
    }

    /// `view` is of the stack that Valgrind would report, and `allocation` of the block's.
    pub fn covers(&self, finding: &Finding, view: &View, allocation: &View) -> bool {
        match self {
            // The empty name lets `*` cover a crash that has no stack or no symbols.
            Self::ExpectedCrash(pattern) => {
                let names = finding
                    .stacks
                    .fault
                    .iter()
                    .filter_map(|frame| frame.function.as_deref());
                names.chain([""]).any(|name| pattern.matches(name))
            }
            Self::Sanitizer(pattern) => finding.stacks.allocated.iter().any(|frame| {
                let names = [&frame.function, &frame.file].into_iter().flatten();
                names
                    .chain([&frame.module])
                    .any(|name| pattern.matches(name))
            }),
            Self::Valgrind {
                system_call: Some(system_call),
                patterns,
                ..
            } => {
                let Some(Act::Call(name, _)) = &finding.act else {
                    return false;
                };
                let name = plain(name);
                // `send` makes the call `sendto`, and `open` makes `openat`.
                !runtime::is_string_function(name)
                    && (system_call.starts_with(name) && matches(patterns, view, 0)
                        || matches_from_entry(patterns, view))
            }
            Self::Valgrind { patterns, .. } => {
                // One write may be caught in the act or noticed afterwards, as the guards fall.
                let names_the_block = WRITES.contains(&finding.kind)
                    && allocation
                        .steps
                        .first()
                        .is_some_and(|step| patterns[0].names(step));
                matches(patterns, view, 0)
                    || matches_from_entry(patterns, view)
                    || names_the_block && matches(patterns, allocation, 0)
            }
        }
    }
}

/// Whether the patterns match the steps that begin at `start`.
fn matches(patterns: &[Pattern], view: &View, start: usize) -> bool {
    let steps = &view.steps;
    // How many steps the patterns so far may have used up.
    let mut used = BTreeSet::from([start]);
    let mut is_anchored = true;
    for pattern in patterns {
        let Some(&least) = used.first() else { break };
        // Every recorded frame has matched in turn, and the rule knows more of the stack than kerf.
        if view.is_cut && is_anchored && used.contains(&steps.len()) {
            return true;
        }
        if let Pattern::AnyFrames = pattern {
            (used, is_anchored) = ((least..=steps.len()).collect(), false);
            continue;
        }
        for at in (least..steps.len()).filter(|&at| steps[at].is_optional) {
            if used.contains(&at) {
                used.insert(at + 1);
            }
        }
        let fits = |&at: &usize| steps.get(at).is_some_and(|step| pattern.matches(step));
        used = used.into_iter().filter(fits).map(|at| at + 1).collect();
    }
    !used.is_empty()
}

/// The two tools notice one bad argument at different places inside the C library. It is enough
/// that the rule names the call that went in, and agrees on who made it.
fn matches_from_entry(patterns: &[Pattern], view: &View) -> bool {
    let Some(entry) = view.entry else {
        return false;
    };
    let inner = (patterns.iter()).take_while(|pattern| !matches!(pattern, Pattern::AnyFrames));
    inner.enumerate().any(|(index, pattern)| {
        pattern.names(&view.steps[entry]) && matches(&patterns[index..], view, entry)
    })
}

impl Pattern {
    pub fn function(name: &str) -> Self {
        Self::Function {
            exact: WildMatch::new(name),
            // A constructor has several mangled names too.
            alias: (!name.contains(['*', '?'])).then(|| demangle(plain(name))),
        }
    }

    /// Whether it is this very function's name, with no wildcard.
    fn names(&self, step: &Step) -> bool {
        matches!(self, Self::Function { alias: Some(_), .. }) && self.matches(step)
    }

    fn matches(&self, step: &Step) -> bool {
        match self {
            Self::AnyFrames => true,
            Self::Function { exact, alias } => step.functions.iter().any(|name| {
                let plain = plain(name);
                exact.matches(name) || exact.matches(plain) || alias.as_deref() == Some(plain)
            }),
            Self::Object(path) => step.objects.iter().any(|object| path.matches(object)),
            Self::Source(name, line) => step.frame.is_some_and(|frame| {
                let file = frame
                    .file
                    .as_deref()
                    .and_then(|path| path.rsplit('/').next());
                file.is_some_and(|file| name.matches(file))
                    && (line.is_none() || *line == frame.line)
            }),
        }
    }
}
