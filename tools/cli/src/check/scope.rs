//! Which processes' findings count.

use std::collections::HashSet;

use wildmatch::WildMatch;

use super::options::Args;
use crate::records::Record;
use kerf_records::check::Event;

pub struct Scope {
    skipped: Vec<WildMatch>,
    skipped_arguments: Vec<WildMatch>,
    follows_exec: bool,
    /// The file and the command of the first program, which its forked children have too.
    first: Option<(String, Vec<String>)>,
    /// Processes that have started another program.
    replaced: HashSet<u32>,
}

impl Scope {
    pub fn new(args: &Args) -> Self {
        let skipped = args.skip.iter().chain(&args.valgrind.trace_children_skip);
        Self {
            skipped: skipped.map(|path| WildMatch::new(path)).collect(),
            skipped_arguments: (args.valgrind.trace_children_skip_by_arg.iter())
                .map(|pattern| WildMatch::new(pattern))
                .collect(),
            follows_exec: args.valgrind.trace_children,
            first: None,
            replaced: HashSet::new(),
        }
    }

    /// Must see every record, in order.
    pub fn admits(&mut self, record: &Record<Event>) -> bool {
        if matches!(record.body, Event::Started) && self.first.is_some() {
            self.replaced.insert(record.pid);
        }
        let (program, command) =
            (self.first).get_or_insert_with(|| (record.program.clone(), record.command.clone()));
        let is_first = (&*program, &*command) == (&record.program, &record.command)
            && !self.replaced.contains(&record.pid);
        let is_skipped = |argument: &String| {
            self.skipped_arguments
                .iter()
                .any(|pattern| pattern.matches(argument))
        };
        let is_followed = self.follows_exec && !record.command.iter().skip(1).any(is_skipped);
        (is_followed || is_first) && !self.skips(&record.program)
    }

    /// Whether a program that a process starts is to be checked.
    pub fn follows(&self, program: &str) -> bool {
        self.follows_exec && !self.skips(program)
    }

    fn skips(&self, program: &str) -> bool {
        self.skipped.iter().any(|pattern| pattern.matches(program))
    }
}
