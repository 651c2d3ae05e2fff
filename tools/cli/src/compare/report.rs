//! The results, as a table and as JSON.

use std::fmt;

use serde::Serialize;

use super::contender::Contender;
use super::statistics::{Ratio, get_median};
use super::trial::Trial;
use super::verdict;
use crate::fit::Packings;
use crate::launch::Program;
use crate::text;

/// Fields may be added within a version.
const JSON_VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Consecutive,
    /// Both programs of a pair are pinned to one CPU.
    PairedCpuTime,
    PairedElapsedTime,
}

/// The untimed run with nothing preloaded.
pub struct WarmUp {
    pub trial: Trial,
    /// A description of each executable that did not use glibc's malloc.
    pub other_allocators: Vec<String>,
    /// Whether every process was inspected.
    pub is_traced: bool,
}

#[derive(Serialize)]
pub struct Report<'a> {
    version: u32,
    command: String,
    method: Method,
    baseline: &'a str,
    allocators: Vec<Summary<'a>>,
    other_allocators: &'a [String],
    traced: bool,
    policies: Packings,
}

/// Medians over one allocator's runs, and ratios to the baseline's runs.
#[derive(Serialize)]
struct Summary<'a> {
    name: &'a str,
    seconds: f64,
    /// The median distance of a run's time from `seconds`.
    spread_seconds: f64,
    cpu_seconds: f64,
    peak_bytes: u64,
    /// `None` for the baseline, as is `memory`.
    speed: Option<Ratio>,
    memory: Option<Ratio>,
    output: Output,
    /// How a run ended, if not as the warm-up did.
    ending: Option<String>,
    runs: &'a [Trial],
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Output {
    Same,
    Differs,
    /// It changes from run to run with nothing preloaded too, so it cannot be compared.
    Varies,
}

impl<'a> Report<'a> {
    /// The first contender preloads nothing.
    pub fn new(
        program: &Program,
        method: Method,
        warm_up: &'a WarmUp,
        contenders: &'a [Contender],
        baseline_index: usize,
        policies: Packings,
    ) -> Self {
        let reference = &warm_up.trial;
        let has_same_output = |trial: &Trial| trial.output_digest == reference.output_digest;
        let is_repeatable = contenders[0].trials.iter().all(has_same_output);
        let get_time = |trial: &Trial| match method {
            Method::PairedCpuTime => trial.cpu_seconds,
            Method::Consecutive | Method::PairedElapsedTime => trial.seconds,
        };
        let allocators = contenders.iter().enumerate().map(|(index, contender)| {
            let trials = &contender.trials;
            let median_of = |get: &dyn Fn(&Trial) -> f64| get_median(trials.iter().map(get));
            let estimate_ratio = |divide: &dyn Fn(&Trial, &Trial) -> f64| {
                let pairs = trials.iter().zip(&contender.baseline_trials);
                (index != baseline_index)
                    .then(|| Ratio::from_rounds(pairs.map(|(own, baseline)| divide(own, baseline))))
            };
            let seconds = median_of(&|trial| trial.seconds);
            let mismatch = trials.iter().find(|trial| trial.status != reference.status);
            Summary {
                name: &contender.name,
                seconds,
                spread_seconds: median_of(&|trial| (trial.seconds - seconds).abs()),
                cpu_seconds: median_of(&|trial| trial.cpu_seconds),
                peak_bytes: median_of(&|trial| trial.peak_bytes as f64) as u64,
                speed: estimate_ratio(&|own, baseline| get_time(baseline) / get_time(own)),
                memory: estimate_ratio(&|own, baseline| {
                    own.peak_bytes as f64 / baseline.peak_bytes as f64
                }),
                output: match (is_repeatable, trials.iter().all(has_same_output)) {
                    (false, _) => Output::Varies,
                    (true, true) => Output::Same,
                    (true, false) => Output::Differs,
                },
                ending: mismatch.map(|trial| trial.status.to_string()),
                runs: trials,
            }
        });
        Self {
            version: JSON_VERSION,
            command: program.to_string(),
            method,
            baseline: &contenders[baseline_index].name,
            allocators: allocators.collect(),
            other_allocators: &warm_up.other_allocators,
            traced: warm_up.is_traced,
            policies,
        }
    }

    pub fn any_differs(&self) -> bool {
        self.allocators.iter().any(Summary::differs)
    }

    fn write_table(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let round_counts = self.allocators.iter().map(|summary| summary.runs.len());
        let runs = match round_counts.min().unwrap_or(0) {
            1 => "one run".into(),
            count => format!("medians of {count} runs"),
        };
        let method = match self.method {
            Method::Consecutive => "",
            Method::PairedCpuTime => ", paired on one CPU; speed is by CPU time",
            Method::PairedElapsedTime => ", paired on every CPU",
        };
        writeln!(f, "{}: {runs}{method}\n", text::printable(&self.command))?;
        let heading = "allocator|time|spread|CPU|speed|95% CI|peak memory|ratio|95% CI|output";
        let rows = [heading.split('|').map(String::from).collect()].into_iter();
        let rows = rows.chain(self.allocators.iter().map(Summary::format_row));
        writeln!(f, "{}\n", text::table("<>>>>>>>><", rows))
    }

    fn write_verdicts(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (reference, baseline) = (self.allocators[0].name, self.baseline);
        let baseline_differs =
            (self.allocators.iter()).any(|summary| summary.speed.is_none() && summary.differs());
        for summary in &self.allocators {
            let name = summary.name;
            if summary.differs() {
                writeln!(
                    f,
                    "{name} did not give {reference}'s result, so its time says little."
                )?;
            } else if !baseline_differs
                && let Some((speed, memory)) = summary.speed.zip(summary.memory)
            {
                writeln!(
                    f,
                    "{name} {}.",
                    verdict::format_verdict(speed, memory, baseline)
                )?;
            }
        }
        let mut speeds = self.allocators.iter().filter_map(|summary| summary.speed);
        if !self.any_differs() && speeds.any(verdict::is_inconclusive) {
            match self.method {
                Method::Consecutive => {
                    writeln!(f, "--paired or more --runs may resolve the difference.")?
                }
                _ => writeln!(f, "More --runs may resolve the difference.")?,
            }
        }
        Ok(())
    }

    fn write_notes(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let reference = &self.allocators[0];
        if reference.output == Output::Varies {
            let name = reference.name;
            writeln!(
                f,
                "The output varies from run to run on {name} too, so it was not compared."
            )?;
        }
        if !self.other_allocators.is_empty() {
            writeln!(
                f,
                "\nThe row `default` preloads nothing, and some of its processes have another allocator:"
            )?;
            for description in self.other_allocators {
                writeln!(f, "- {description}.")?;
            }
        }
        if !self.traced {
            writeln!(
                f,
                "The program could not be fully traced, so its child processes may have other allocators."
            )?;
        }
        Ok(())
    }
}

impl Summary<'_> {
    fn differs(&self) -> bool {
        self.output == Output::Differs || self.ending.is_some()
    }

    fn format_row(&self) -> Vec<String> {
        let output = match (&self.ending, self.output) {
            (Some(ending), _) => format!("ended with {ending}"),
            (None, Output::Same) => "same".into(),
            (None, Output::Differs) => "differs".into(),
            (None, Output::Varies) => "varies".into(),
        };
        let [[speed, speed_interval], [memory, memory_interval]] =
            [self.speed, self.memory].map(format_ratio);
        vec![
            self.name.into(),
            text::duration(self.seconds),
            format!("±{:.1}%", 100.0 * self.spread_seconds / self.seconds),
            text::duration(self.cpu_seconds),
            speed,
            speed_interval,
            text::bytes(self.peak_bytes),
            memory,
            memory_interval,
            output,
        ]
    }
}

/// The cells for the estimate and for the interval.
fn format_ratio(ratio: Option<Ratio>) -> [String; 2] {
    let interval = ratio.and_then(|ratio| ratio.interval);
    [
        format!("{:.2}x", ratio.map_or(1.0, |ratio| ratio.estimate)),
        interval.map_or("-".into(), |interval| {
            format!("{:.2}-{:.2}", interval.low, interval.high)
        }),
    ]
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.write_table(f)?;
        self.write_verdicts(f)?;
        self.write_notes(f)?;
        self.policies.fmt(f)
    }
}
