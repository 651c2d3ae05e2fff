//! The command line of `kerf check`, and what it asks for.

use std::path::PathBuf;

use clap::builder::TypedValueParser;
use kerf_records::check::{Guard, Kind, Stop};

use super::finding::DEFAULT_DEPTH;
use super::kinds::LEAKS;
use super::valgrind::flags::{Flags, LeakCheck};
use crate::launch::Program;
use crate::text;

const FINDINGS_STATUS: u8 = 23;
const DEEPEST: u16 = 256;

/// Find heap bugs and leaks in a program and its children
///
/// Reports double, invalid and mismatched frees, overflows, uses after free, crashes and leaks on
/// standard error, with stacks. The program needs no recompiling. The exit status is 23 for any finding but
/// a possible leak, 125 if something could not be checked, and otherwise the program's own.
#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_long_help = "Examples:
  kerf check -- ./parser input.txt
  kerf check --skip '/usr/*' -- make test
  kerf check --guard all -- ./parser crash.txt
  kerf check --skip '/usr/*' --baseline known.json --sarif kerf.sarif -- ctest
  meson test --wrapper 'kerf check'"
)]
pub struct Args {
    /// Which blocks get guard pages, which catch the faulting instruction
    #[arg(long, value_name = "WHICH", default_value = "sample")]
    pub guard: Guarded,
    /// With --guard all, guard so many blocks of each process, and then a sample
    #[arg(long, value_name = "N", default_value_t = 1 << 20)]
    pub guard_budget: u64,
    /// Start each guarded block at a guard, instead of ending it at one
    #[arg(long)]
    pub guard_front: bool,
    /// The unit of a process's budgets for checking accesses to the byte, which total 10 times N
    #[arg(long, value_name = "N", default_value_t = 2000)]
    pub exact: u32,
    /// Keep so much freed memory from reuse
    #[arg(
        long,
        alias = "freelist-vol",
        value_name = "SIZE",
        default_value = "8MiB"
    )]
    #[arg(value_parser = text::parse_size)]
    pub quarantine: u64,
    /// How many frames to record for every block; guarded blocks and faults get at least 64
    #[arg(long, value_name = "N", default_value_t = DEFAULT_DEPTH as u16)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(DEEPEST)))]
    depth: u16,
    /// Do not look for leaks
    #[arg(long)]
    no_leaks: bool,
    /// Fail each process's Nth allocation
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub fail_alloc: Option<u64>,
    /// Stop a process at its first misuse that is not suppressed
    #[arg(long, value_name = "HOW")]
    stop: Option<Stopping>,
    /// Ignore what a suppression file of Valgrind's or LeakSanitizer's describes (may be repeated)
    #[arg(long, value_name = "FILE")]
    pub suppressions: Vec<PathBuf>,
    /// Accept a crash that has a matching function on its stack, as in a death test (may be repeated)
    #[arg(long, value_name = "PATTERN")]
    pub expect_crash: Vec<String>,
    /// Follow each finding with a suppression for it
    #[arg(long, value_name = "WHICH", num_args = 0..=1, require_equals = true)]
    #[arg(value_parser = ["all", "yes", "no"], default_missing_value = "all")]
    gen_suppressions: Option<String>,
    /// Fail only on findings that are not in this earlier --json report
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Ignore the programs whose paths match, such as '/usr/*', but not their children (may be repeated)
    #[arg(long, value_name = "PATTERN")]
    pub skip: Vec<String>,
    /// How long to wait for children that outlive the program
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    pub linger: u16,
    /// The exit status for a finding; with 0 it is the program's own
    #[arg(long, value_name = "N", default_value_t = FINDINGS_STATUS, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i32).map(|status| status as u8))]
    pub error_exitcode: u8,
    /// Print only findings, and what could not be checked
    #[arg(long, short)]
    pub quiet: bool,
    /// Print at most so many misuses, and so many leaks; 0 prints all
    #[arg(long, value_name = "N", default_value_t = 20)]
    pub limit: usize,
    /// Write the report as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write the findings as SARIF, for code scanning
    #[arg(long, value_name = "FILE")]
    pub sarif: Option<PathBuf>,
    /// What SARIF's paths are relative to [default: the Git work tree, or the working directory]
    #[arg(long, value_name = "FOLDER", requires = "sarif")]
    pub source_root: Option<PathBuf>,
    #[command(flatten)]
    pub program: Program,
    #[command(flatten)]
    pub valgrind: Flags,
}

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum Guarded {
    /// Each call site's first blocks, large blocks, and a sample of the rest
    Sample,
    /// Every block up to --guard-budget, at a page and a few microseconds each
    All,
    /// Red zones and poison only
    None,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Stopping {
    /// End it at once
    Exit,
    /// Abort it, with a core dump
    Core,
    /// Attach gdb to it
    Gdb,
}

impl From<Guarded> for Guard {
    fn from(guarded: Guarded) -> Self {
        match guarded {
            Guarded::Sample => Self::Sample,
            Guarded::All => Self::All,
            Guarded::None => Self::None,
        }
    }
}

impl Args {
    pub fn depth(&self) -> usize {
        let callers = self.valgrind.num_callers;
        callers.unwrap_or(self.depth).min(DEEPEST).into()
    }

    pub fn stop(&self) -> Option<Stop> {
        let on_first_error = self.valgrind.exit_on_first_error.then_some(Stopping::Exit);
        Some(match self.stop.or(on_first_error)? {
            // A process that was cut short must not seem to have succeeded.
            Stopping::Exit if self.error_exitcode == 0 => Stop::Exit(FINDINGS_STATUS),
            Stopping::Exit => Stop::Exit(self.error_exitcode),
            Stopping::Core => Stop::Core,
            Stopping::Gdb => Stop::Debugger {
                started_by: std::process::id(),
            },
        })
    }

    pub fn scans_for_leaks(&self) -> bool {
        !self.no_leaks && self.valgrind.leak_check != LeakCheck::No
    }

    pub fn generates_suppressions(&self) -> bool {
        self.gen_suppressions
            .as_ref()
            .is_some_and(|which| which != "no")
    }

    /// What would catch a write of this kind in the act, unless that is on already.
    pub fn suggest_for_damage(&self, kind: Kind) -> Option<&'static str> {
        let needs_front = kind == Kind::UnderflowWrite && !self.guard_front;
        match (matches!(self.guard, Guarded::All), needs_front) {
            (false, true) => Some("--guard all --guard-front"),
            (false, false) => Some("--guard all"),
            (true, true) => Some("--guard-front"),
            (true, false) => (kind == Kind::OverflowWrite).then_some("a larger --exact"),
        }
    }

    pub fn fails_on(&self, kind: Kind) -> bool {
        !LEAKS.contains(&kind) || self.valgrind.errors_for_leak_kinds.contains(kind)
    }

    /// Whether this kind is a finding at all. One that fails the check always is.
    pub fn reports(&self, kind: Kind) -> bool {
        let flags = &self.valgrind;
        match kind {
            Kind::MismatchedFree => flags.show_mismatched_frees,
            Kind::UninitialisedRead => flags.undef_value_errors,
            _ if !LEAKS.contains(&kind) => true,
            _ if flags.leak_check != LeakCheck::Full => false,
            _ => self.fails_on(kind) || flags.shows_leaks(kind),
        }
    }
}
