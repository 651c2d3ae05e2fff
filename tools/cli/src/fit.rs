//! `--fit`: running a program under a placement policy, and measuring how well that packs it.

use std::fmt;
use std::process::Command;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
pub use kerf_records::fit::Policy;
use kerf_records::fit::{Outcome, POLICY_VARIABLE};
use serde::Serialize;

use crate::launch::{Library, Program};
use crate::{records, text};

/// Reads a policy's name.
pub fn parser() -> impl TypedValueParser<Value = Policy> {
    PossibleValuesParser::new(Policy::ALL.map(Policy::name))
        .try_map(|name| Policy::named(name.as_bytes()).ok_or("no such policy"))
}

/// The program under a policy.
pub fn command(policy: Policy, program: &Program) -> Result<Command> {
    let mut command = program.preloading(&Library::Inspect.locate()?);
    apply(policy, command.env_remove("KERF_TOOL"));
    Ok(command)
}

/// For a command that already has the inspect library.
pub fn apply(policy: Policy, command: &mut Command) {
    command.env(POLICY_VARIABLE, policy.name());
}

#[derive(clap::Args)]
pub struct Policies {
    /// Also run under these placement policies, and measure how well each packs the heap
    #[arg(long, value_name = "POLICY,...", value_delimiter = ',', value_parser = one_or_all())]
    fit: Vec<Wanted>,
}

/// `None` stands for all of them.
#[derive(Clone)]
struct Wanted(Option<Policy>);

fn one_or_all() -> impl TypedValueParser<Value = Wanted> {
    let names = ["all"].into_iter().chain(Policy::ALL.map(Policy::name));
    PossibleValuesParser::new(names).map(|name| Wanted(Policy::named(name.as_bytes())))
}

impl Policies {
    pub fn chosen(&self) -> impl Iterator<Item = Policy> {
        let is_wanted = |policy: &Policy| {
            (self.fit.iter()).any(|wanted| wanted.0.is_none_or(|one| one == *policy))
        };
        Policy::ALL.into_iter().filter(is_wanted)
    }

    /// Has `run` run the program once more under each policy. The meter would disturb a timed run.
    pub fn measure(
        &self,
        program: &Program,
        mut run: impl FnMut(&mut Command) -> Result<()>,
    ) -> Result<Packings> {
        let measure = |policy: Policy| {
            let (inbox, mut command) = (records::Inbox::create()?, command(policy, program)?);
            run(command.env("KERF_TOOL", "fit").envs([inbox.environment()]))?;
            let outcomes = inbox.close().map(|letter| Ok(letter.record?.body));
            let outcomes: Vec<Outcome> = outcomes.collect::<Result<_>>()?;
            let largest = outcomes.into_iter().max_by_key(|one| one.peak_requested);
            Ok(Packing {
                policy: policy.name(),
                outcome: largest.filter(|outcome| outcome.peak_requested > 0),
            })
        };
        self.chosen()
            .map(measure)
            .collect::<Result<_>>()
            .map(Packings)
    }
}

#[derive(Serialize)]
pub struct Packings(Vec<Packing>);

#[derive(Serialize)]
struct Packing {
    policy: &'static str,
    /// Of the process that asked for most.
    outcome: Option<Outcome>,
}

impl Packing {
    fn row(&self) -> Vec<String> {
        let figures = self.outcome.map(|outcome| {
            let share = |bytes| text::percent(bytes, outcome.peak_heap);
            let examined = outcome.chunks_examined as f64 / outcome.searches.max(1) as f64;
            [
                text::bytes(outcome.peak_heap),
                share(outcome.peak_requested),
                share(outcome.room_at_peak.saturating_sub(outcome.peak_requested)),
                share(outcome.peak_heap.saturating_sub(outcome.room_at_peak)),
                format!("{examined:.1}"),
            ]
        });
        let figures = figures.unwrap_or_else(|| ["-"; _].map(String::from));
        [self.policy.to_owned()]
            .into_iter()
            .chain(figures)
            .collect()
    }
}

impl fmt::Display for Packings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let heading = "policy|peak heap|utilisation|internal|external|examined per search";
        let rows = [heading.split('|').map(String::from).collect()].into_iter();
        let rows = rows.chain(self.0.iter().map(Packing::row));
        writeln!(f, "\n{}\n", text::table("<>>>>>", rows))?;
        writeln!(
            f,
            "Utilisation is the most bytes asked for at once, as a share of the peak heap. The rest is\n\
             fragmentation: internal in headers and padding, external in holes."
        )?;
        if self.0.iter().any(|packing| packing.outcome.is_none()) {
            writeln!(
                f,
                "A dash: no process both allocated a small block and exited normally."
            )?;
        }
        Ok(())
    }
}
