//! Which processes were checked to their end.

use std::collections::{BTreeMap, HashMap};

use kerf_records::check::Event;
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::finding::Process;
use crate::records::Record;

/// One program's run in one process.
struct Life {
    process: Process,
    /// Whether its findings count.
    is_watched: bool,
    has_ended: bool,
}

/// A file that a process has been told to run, in which the checker has not started yet.
struct Launch {
    path: String,
    is_watched: bool,
}

#[derive(Default)]
pub struct Processes {
    lives: BTreeMap<u64, Life>,
    /// Each process's latest life.
    latest: HashMap<u32, u64>,
    launches: BTreeMap<u32, Launch>,
}

impl Processes {
    /// Must see every record, in order. `is_wanted` says that the file that it runs must be checked.
    pub fn note(&mut self, record: &Record<Event>, is_watched: bool, is_wanted: bool) {
        match &record.body {
            Event::Started | Event::Forked => self.begin(record, is_watched),
            Event::Executing {
                path,
                pid: Some(pid),
            } => {
                let is_own = *pid == record.pid;
                // A spawned child may be heard before its parent.
                if is_own || self.latest.get(pid).is_none_or(|&life| life < record.life) {
                    let (path, is_watched) = (path.clone(), is_wanted);
                    self.launches.insert(*pid, Launch { path, is_watched });
                }
                if is_own {
                    self.set_ended(record, true);
                }
            }
            Event::NotExecuted => {
                self.launches.remove(&record.pid);
                self.set_ended(record, false);
            }
            Event::Crashed { .. }
            | Event::Inspected
            | Event::Stopping
            | Event::Finished(..)
            | Event::Unfinished(_) => {
                self.set_ended(record, true);
            }
            _ => {}
        }
    }

    fn begin(&mut self, record: &Record<Event>, is_watched: bool) {
        let pid = record.pid;
        self.launches.remove(&pid);
        self.latest.insert(pid, record.life);
        let life = Life {
            process: Process::of_record(record),
            is_watched,
            has_ended: false,
        };
        self.lives.insert(record.life, life);
    }

    /// A child of `vfork` sends records in its parent's life.
    fn set_ended(&mut self, record: &Record<Event>, has_ended: bool) {
        let life = self.lives.get_mut(&record.life);
        if let Some(life) = life.filter(|life| life.process.pid == record.pid) {
            life.has_ended = has_ended;
        }
    }

    pub fn has_started(&self, pid: u32) -> bool {
        self.latest.contains_key(&pid)
    }

    pub fn awaits_a_start(&self) -> bool {
        self.launches.keys().any(|&pid| is_running(pid))
    }

    pub fn has_a_survivor(&self) -> bool {
        (self.lives.values()).any(|life| !life.has_ended && is_running(life.process.pid))
    }

    /// Those whose heaps were never seen at their end, and whether each is still running.
    pub fn unfinished(&self) -> impl Iterator<Item = (&Process, bool)> {
        let lives = self
            .lives
            .iter()
            .filter(|(_, life)| life.is_watched && !life.has_ended);
        lives.map(|(number, Life { process, .. })| {
            (
                process,
                self.latest[&process.pid] == *number && is_running(process.pid),
            )
        })
    }

    /// The files in which the checker should have started, and did not.
    pub fn unstarted(&self) -> impl Iterator<Item = &str> {
        let launches = self.launches.values().filter(|launch| launch.is_watched);
        launches.map(|launch| &*launch.path)
    }
}

fn is_running(pid: u32) -> bool {
    kill(Pid::from_raw(pid as i32), None) != Err(Errno::ESRCH)
}
