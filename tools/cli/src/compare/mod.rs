//! `kerf compare`: the user's program on several allocators, run in shuffled rounds.

mod allocators;
mod contender;
mod input;
mod paired;
mod progress;
mod report;
mod statistics;
mod trace;
mod trial;
mod verdict;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitStatus;

use anyhow::{Result, bail};
use contender::Contender;
use input::Input;
use progress::Progress;
use report::{Method, Report, WarmUp};
use trial::{Trial, run_to_completion};

use crate::launch::{self, Program};
use crate::{fit, text};

/// A program whose CPU time exceeds its elapsed time by this factor runs on several CPUs at once.
const MIN_PARALLEL_CPU_RATIO: f64 = 1.1;

/// Time a program on glibc, on kerf and on other allocators
///
/// After one run on glibc to warm the caches, each round runs the program once on every allocator,
/// in a new random order. The table has each allocator's speed and peak memory relative to the
/// baseline's, with 95% confidence intervals, and says whether standard output and the exit status
/// matched glibc's. If they did not, the exit status is 1. Every run gets the same standard input.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  kerf compare -- python3 report.py
  kerf compare --runs 20 --with /usr/lib/x86_64-linux-gnu/libjemalloc.so.2 -- sort < words.txt
  kerf compare --paired --baseline /usr/lib/x86_64-linux-gnu/libmimalloc.so.2 -- perl report.pl
  kerf compare --fit all -- ./parser input.txt
  kerf compare -- sh -c 'make clean && make'")]
pub struct Args {
    /// Also run on this malloc library; may be repeated
    #[arg(long, value_name = "LIB.so")]
    with: Vec<PathBuf>,
    /// The allocator that ratios are relative to: a row's name, or the path of a malloc library
    #[arg(long, value_name = "NAME|LIB.so", default_value = "glibc")]
    baseline: PathBuf,
    #[command(flatten)]
    policies: fit::Policies,
    /// How many times to run on each allocator
    #[arg(short = 'n', long, value_name = "N", default_value_t = 7)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    runs: u32,
    /// Run each allocator together with the baseline, in alternating time slices, which cancels
    /// most noise. Two copies of the program must be able to run at once
    #[arg(long)]
    paired: bool,
    /// With --paired, use every CPU and compare elapsed times, even if the warm-up used one CPU
    #[arg(long, requires = "paired")]
    threaded: bool,
    /// Go on even if the program fails on glibc
    #[arg(long)]
    allow_failure: bool,
    /// Also write the results, with every run, to FILE
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    program: Program,
}

pub fn main(args: Args) -> Result<ExitStatus> {
    let program = &args.program;
    if let Some(obstacle) = program.obstacle() {
        bail!("nothing to compare: {obstacle}");
    }
    if let Some(library) = allocators::find_linked_allocator(program) {
        bail!(
            "nothing to compare with: the program is linked with {library}, so it never uses glibc's malloc"
        );
    }
    if let Some(path) = &args.json {
        text::ensure_writable(path)?;
    }
    let (mut contenders, baseline_index) =
        contender::list_contenders(program, &args.with, &args.policies, &args.baseline)?;
    let input = Input::from_stdin()?;

    let mut progress = Progress::new(args.runs);
    progress.show(0, "glibc");
    let warm_up = run_warm_up(program, &input)?;
    if !warm_up.other_allocators.is_empty() {
        contenders[0].name = "default".into();
    }
    let Trial {
        status,
        stderr_tail,
        ..
    } = &warm_up.trial;
    if !status.success() && !args.allow_failure {
        drop(progress);
        io::stderr().write_all(stderr_tail)?;
        bail!("the program ended with {status} on glibc; --allow-failure times it anyway");
    }

    let method = choose_method(&args, &warm_up.trial);
    if method != Method::Consecutive {
        let commands = contenders
            .iter_mut()
            .map(|contender| &mut contender.command);
        paired::prepare_commands(commands, method == Method::PairedCpuTime)?;
    }
    for round in 1..=args.runs {
        let mut order: Vec<usize> = (0..contenders.len()).collect();
        fastrand::shuffle(&mut order);
        for index in order {
            progress.show(round, &contenders[index].name);
            run_contender(&mut contenders, index, baseline_index, method, &input)?;
        }
    }
    drop(progress);
    let packings = (args.policies).measure(program, |command| {
        run_to_completion(command, input.replay()?).map(drop)
    })?;

    let report = Report::new(
        program,
        method,
        &warm_up,
        &contenders,
        baseline_index,
        packings,
    );
    write!(io::stdout(), "{report}")?;
    if let Some(path) = &args.json {
        text::write_file(path, |out| Ok(serde_json::to_writer_pretty(out, &report)?))?;
    }
    Ok(launch::exited(report.any_differs().into()))
}

/// Runs the program with nothing preloaded, and finds out which allocators its processes use.
fn run_warm_up(program: &Program, input: &Input) -> Result<WarmUp> {
    let (mut trial, mut files) = trace::run_traced(program.command(), input.replay()?)?;
    let mut is_traced = !files.is_empty();
    if !is_traced && let Ok(executable) = which::which(&program.words()[0]) {
        files.insert(executable, Default::default());
    }
    // Debuggers and setuid programs fail under ptrace, and the trace then ends early.
    if is_traced && !trial.status.success() {
        let untraced = run_to_completion(&mut program.command(), input.replay()?)?;
        is_traced = untraced.status == trial.status;
        trial = untraced;
    }
    Ok(WarmUp {
        trial,
        other_allocators: allocators::describe_other_allocators(&files),
        is_traced,
    })
}

fn choose_method(args: &Args, warm_up: &Trial) -> Method {
    if !args.paired {
        Method::Consecutive
    } else if args.threaded || warm_up.cpu_seconds > MIN_PARALLEL_CPU_RATIO * warm_up.seconds {
        Method::PairedElapsedTime
    } else {
        Method::PairedCpuTime
    }
}

/// Adds one round's trial to the contender at `index`, with the baseline's that it is compared to.
fn run_contender(
    contenders: &mut [Contender],
    index: usize,
    baseline_index: usize,
    method: Method,
    input: &Input,
) -> Result<()> {
    if method == Method::Consecutive {
        let trial = run_to_completion(&mut contenders[index].command, input.replay()?)?;
        if index == baseline_index {
            for contender in contenders.iter_mut() {
                contender.baseline_trials.push(trial.clone());
            }
        }
        contenders[index].trials.push(trial);
    } else if let Ok([contender, baseline]) = contenders.get_disjoint_mut([index, baseline_index]) {
        let [trial, baseline_trial] =
            paired::run_pair([&mut contender.command, &mut baseline.command], input)?;
        contender.trials.push(trial);
        contender.baseline_trials.push(baseline_trial.clone());
        baseline.trials.push(baseline_trial);
    }
    Ok(())
}
