//! Looking at other processes through /proc.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Error, anyhow};
use procfs::process::{self, MMapPath, MemoryMap, MemoryMaps};
use procfs::{FromRead, ProcError, ProcResult};

/// What the kernel adds to the name of a mapped file that has been removed or replaced.
pub const DELETED: &str = " (deleted)";

/// One process, which a later one with the same ID is not mistaken for.
pub struct Process {
    pub id: u32,
    /// Its main thread, or another if that has ended and so shows no memory.
    pub thread: process::Process,
}

impl Process {
    pub fn open(id: u32) -> ProcResult<Self> {
        let mut thread = process::Process::new(id as i32)?;
        if thread.stat()?.state == 'Z'
            && let Some(other) = thread.tasks()?.flatten().find(|task| task.tid != task.pid)
        {
            thread = process::Process::new(other.tid)?;
        }
        Ok(Self { id, thread })
    }

    pub fn is_alive(&self) -> bool {
        (self.thread.stat()).is_ok_and(|stat| stat.state != 'Z' || stat.num_threads > 1)
    }

    pub fn is_stopped(&self) -> bool {
        self.thread.stat().is_ok_and(|stat| stat.state == 'T')
    }

    /// The path of one of its entries in /proc.
    pub fn entry(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.thread.pid).into()
    }

    /// What it means by an absolute path: a service may have a root or a /tmp of its own.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        (self.entry("root")).join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Parses an entry that quotes names, which need not be UTF-8.
    pub fn read<T: FromRead>(&self, entry: &str) -> ProcResult<T> {
        let mut bytes = Vec::new();
        self.thread.open_relative(entry)?.read_to_end(&mut bytes)?;
        T::from_read(String::from_utf8_lossy(&bytes).as_bytes())
    }

    pub fn mapped_files(&self) -> ProcResult<Vec<(PathBuf, MemoryMap)>> {
        let named = |mapping: MemoryMap| match &mapping.pathname {
            MMapPath::Path(path) => Some((path.clone(), mapping)),
            _ => None,
        };
        let mappings: MemoryMaps = self.read("maps")?;
        Ok(mappings.into_iter().filter_map(named).collect())
    }
}

pub fn is_alive(id: u32) -> bool {
    Process::open(id).is_ok_and(|process| process.is_alive())
}

/// Every process's ID. Nothing is opened, so this is quick on a crowded machine too.
pub fn ids() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Parents come before their children.
pub fn descendants(id: u32) -> Vec<Process> {
    let parentage = |child| {
        Some((
            process::Process::new(child as i32).ok()?.stat().ok()?.ppid as u32,
            child,
        ))
    };
    let mut all: Vec<_> = ids().filter_map(parentage).collect();
    let (mut found, mut next) = (vec![id], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(
            all.extract_if(.., |(of, _)| *of == parent)
                .map(|(_, child)| child),
        );
        next += 1;
    }
    found[1..]
        .iter()
        .filter_map(|&id| Process::open(id).ok())
        .collect()
}

/// Why a process could not be looked at, in the user's terms.
pub fn explain(id: u32, error: ProcError) -> Error {
    match error {
        ProcError::NotFound(_) => anyhow!("there is no process {id}"),
        ProcError::PermissionDenied(_) => anyhow!(
            "process {id} is another user's or has changed its identity, so only root can ask"
        ),
        other => Error::new(other).context(format!("cannot look at process {id}")),
    }
}
