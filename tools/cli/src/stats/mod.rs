//! `kerf stats`: the figures of a running process's heap, read from outside.

mod locate;
mod reading;
mod render;
mod totals;

use std::collections::HashSet;
use std::io::{self, Write};
use std::process::ExitStatus;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};

use crate::launch;
use crate::processes::{self, Process};
use reading::Reading;

/// Of the JSON.
const VERSION: u32 = 1;
/// The heading comes again after this many rows.
const SCREEN: usize = 22;

/// Show the heap of a running process that has kerf as its malloc
///
/// The process needs no preparation, is not stopped and does no work. Reading its memory takes the
/// same right as attaching a debugger does. The exit status is 125 if a process that was named could
/// not be read.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  kerf stats $(pidof redis-server)
  kerf stats --watch --children 1234
  kerf stats --prometheus $(pidof mariadbd) > kerf.prom")]
pub struct Args {
    /// The processes
    #[arg(value_name = "PID", required = true)]
    pids: Vec<u32>,
    /// Include their descendants that are on kerf
    #[arg(long)]
    children: bool,
    /// Read again and again, until they have ended
    #[arg(long)]
    watch: bool,
    /// The time between readings
    #[arg(long, value_name = "SECONDS", requires = "watch", default_value = "1")]
    #[arg(value_parser = parse_seconds)]
    interval: Duration,
    /// Stop after N readings
    #[arg(long, value_name = "N", requires = "watch")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print a line of JSON for each reading
    #[arg(long)]
    json: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn main(args: Args) -> Result<ExitStatus> {
    let mut failed = false;
    let mut said = HashSet::new();
    let mut complain = |error: Error, is_failure: bool| {
        let message = format!("kerf: {error:#}");
        failed |= is_failure;
        if said.insert(message.clone()) {
            eprintln!("{message}");
        }
    };
    let open = |&id: &u32| {
        let process = Process::open(id).map_err(|error| processes::explain(id, error));
        process.map_err(|error| complain(error, true)).ok()
    };
    let mut named: Vec<_> = args.pids.iter().filter_map(open).collect();
    let mut rows = 0;
    for round in 0..args.count.unwrap_or(if args.watch { u64::MAX } else { 1 }) {
        if round > 0 {
            sleep(args.interval);
            named.retain(Process::is_alive);
        }
        // Later on, a process may be caught as it ends or calls `exec`.
        let readings = read_all(&named, args.children, |error, is_named| {
            complain(error, is_named && round == 0)
        });
        if named.is_empty() || readings.is_empty() && round == 0 {
            break;
        }
        io::stdout().write_all(args.render(&readings, &mut rows)?.as_bytes())?;
    }
    Ok(launch::exited(if failed { 125 } else { 0 }))
}

fn read_all(
    named: &[Process],
    children: bool,
    mut complain: impl FnMut(Error, bool),
) -> Vec<Reading> {
    let (mut readings, mut seen) = (Vec::new(), HashSet::new());
    for process in named {
        let family = if children {
            processes::descendants(process.id)
        } else {
            Vec::new()
        };
        let mut is_accounted_for = false;
        for member in [process].into_iter().chain(&family) {
            let is_new = seen.insert(member.id);
            match is_new.then(|| Reading::take(member)) {
                Some(Ok(None)) => continue,
                Some(Ok(Some(reading))) => readings.push(reading),
                Some(Err(_)) if !member.is_alive() => continue,
                Some(Err(error)) => complain(error, member.id == process.id),
                None => {}
            }
            is_accounted_for = true;
        }
        if !is_accounted_for {
            complain(absence(process), true);
        }
    }
    readings
}

fn absence(process: &Process) -> Error {
    match process.is_alive() {
        false => anyhow!("process {} has ended", process.id),
        true => anyhow!(
            "process {} is not on kerf: start it with `kerf run`, or with libkerf.so in LD_PRELOAD",
            process.id
        ),
    }
}

impl Args {
    /// `rows` is how many have been printed since the last heading.
    fn render(&self, readings: &[Reading], rows: &mut usize) -> Result<String> {
        if self.prometheus {
            return render::prometheus(readings);
        } else if self.json {
            let all = serde_json::json!({ "kerf_stats": VERSION, "processes": readings });
            return Ok(format!("{all}\n"));
        }
        let mut text = if *rows == 0 {
            render::heading()
        } else {
            String::new()
        };
        text += &render::rows(readings);
        *rows = Some(*rows + readings.len())
            .filter(|rows| *rows < SCREEN)
            .unwrap_or(0);
        if let ([only], false) = (readings, self.watch) {
            text += &render::details(only);
        }
        Ok(text)
    }
}
