//! The folder in which a profile's processes keep their logbooks, for as long as any of them runs.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kerf_records::profile::FOLDER_VARIABLE;
use procfs::process::FDTarget;
use tempfile::TempDir;

use super::gather::Gatherer;
use super::logbook::{self, Logbook};
use super::model::Profile;
use super::naming::Detail;
use crate::processes::{self, Process};

const PREFIX: &str = "kerf-profile-";
/// Many times the longest pause between two beats of a logbook.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// New stacks are named about this often, and less often as the run grows too long to notice the gain.
const NAMING_PERIOD: Duration = Duration::from_millis(25);
const NAMINGS_PER_AGE: u32 = 16;
const LAST_NAMING: Duration = Duration::from_secs(10);
const WATCH_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_EXEC: Duration = Duration::from_millis(500);
/// A process can fork and end while /proc is being read, so it is read again.
const CENSUS_PASSES: usize = 4;

pub struct Session {
    /// Only this user can enter it.
    folder: TempDir,
    /// Shows `kerf snapshot` whose folder it is.
    _claim: File,
    gatherer: Gatherer,
    /// Each logbook's beat at the last sweep.
    beats: HashMap<PathBuf, u64>,
    next_sweep: Instant,
    started: Instant,
    next_naming: Option<Instant>,
    /// Processes that were there before the program.
    strangers: HashSet<u32>,
}

impl Session {
    pub fn create(detail: Detail) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .context("cannot make a folder for the profile")?;
        let now = Instant::now();
        Ok(Self {
            _claim: File::open(&folder)?,
            folder,
            gatherer: Gatherer::new(detail),
            beats: HashMap::new(),
            next_sweep: now + SWEEP_PERIOD,
            started: now,
            next_naming: Some(now + NAMING_PERIOD),
            strangers: processes::ids().collect(),
        })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Does whatever is due, and says how long it is until more will be.
    pub fn tend(&mut self) -> Duration {
        let now = Instant::now();
        if self.next_naming.take_if(|due| *due <= now).is_some() {
            let logbooks = Logbook::all_in(self.folder()).unwrap_or_default();
            (logbooks.iter()).for_each(|logbook| self.gatherer.keep_up(logbook));
            let age = self.started.elapsed();
            self.next_naming = (age < LAST_NAMING)
                .then(|| Instant::now() + NAMING_PERIOD.max(age / NAMINGS_PER_AGE));
        }
        if self.next_sweep <= now {
            self.sweep();
            self.next_sweep = Instant::now() + SWEEP_PERIOD;
        }
        let next = (self.next_naming).map_or(self.next_sweep, |due| self.next_sweep.min(due));
        next.saturating_duration_since(Instant::now())
    }

    /// Takes in the logbooks of processes that have ended, and deletes them.
    fn sweep(&mut self) {
        let logbooks = Logbook::all_in(self.folder()).unwrap_or_default();
        let beats = (logbooks.iter()).map(|logbook| (logbook.path.clone(), logbook.beat));
        let before = std::mem::replace(&mut self.beats, beats.collect());
        for logbook in logbooks {
            // The ID alone would mislead for a process in another PID namespace.
            let is_silent = before.get(&logbook.path) == Some(&logbook.beat);
            if is_silent && !logbook.may_be_running() && self.gatherer.retire(&logbook).is_ok() {
                _ = fs::remove_file(&logbook.path);
            }
        }
        self.strangers = &self.strangers & &processes::ids().collect();
        self.gatherer.namer.tidy();
    }

    /// Tends the folder until `process` has ended.
    pub fn outlast(&mut self, process: &Process) {
        loop {
            sleep(self.tend().min(WATCH_PERIOD));
            if !process.is_alive() {
                return;
            }
        }
    }

    /// Of every process so far, unless there has been none.
    pub fn profile(&mut self) -> Result<Option<Profile>> {
        let logbooks = Logbook::all_in(self.folder())?;
        logbook::refresh(&logbooks);
        self.gatherer.profile(&logbooks)
    }

    /// Removes the folder. Freeing the names too would only keep the report waiting.
    pub fn end(self) {
        std::mem::forget(self.gatherer);
    }

    /// A process that has a logbook here, or may yet make one or start a program that does.
    pub fn survivor(&self) -> Option<Process> {
        let logbooks = Logbook::all_in(self.folder()).unwrap_or_default();
        let known = (logbooks.iter())
            .filter(|logbook| logbook.may_be_running() && !self.strangers.contains(&logbook.pid))
            .find_map(|logbook| Process::open(logbook.pid).ok());
        let mut seen = self.strangers.clone();
        let mut census = || {
            let newcomers = Vec::from_iter(processes::ids().filter(|&id| seen.insert(id)));
            (!newcomers.is_empty()).then_some(newcomers)
        };
        known.or_else(|| {
            let newcomers = (0..CENSUS_PASSES).map_while(|_| census()).flatten();
            (newcomers.filter_map(|id| Process::open(id).ok())).find(|each| self.is_used_by(each))
        })
    }

    fn is_used_by(&self, process: &Process) -> bool {
        let is_ours = |folder: &Path| folder.file_name() == self.folder().file_name();
        let has_logbook = Logbook::of_process(process)
            .is_ok_and(|own| own.is_some_and(|own| is_ours(own.folder())));
        has_logbook || folder_variable(process).is_some_and(|folder| is_ours(&folder))
    }
}

/// In the middle of `exec` a process has a program but no arguments or variables, so this waits.
fn folder_variable(process: &Process) -> Option<PathBuf> {
    let thread = &process.thread;
    let is_starting = || thread.exe().is_ok() && thread.cmdline().is_ok_and(|all| all.is_empty());
    let deadline = Instant::now() + LONGEST_EXEC;
    let mut variables = thread.environ().unwrap_or_default();
    if variables.is_empty() {
        while is_starting() && Instant::now() < deadline {
            sleep(Duration::from_millis(1));
        }
        variables = thread.environ().ok()?;
    }
    Some(variables.remove(OsStr::new(FOLDER_VARIABLE))?.into())
}

/// The folder that `process` looks after, if it is `kerf profile`.
pub fn folder_kept_by(process: &Process) -> Option<PathBuf> {
    let is_folder = |path: &Path| {
        (path.file_name().and_then(OsStr::to_str)).is_some_and(|name| name.starts_with(PREFIX))
    };
    (process.thread.fd().ok()?.flatten()).find_map(|open| match open.target {
        FDTarget::Path(path) if is_folder(&path) => Some(path),
        _ => None,
    })
}
