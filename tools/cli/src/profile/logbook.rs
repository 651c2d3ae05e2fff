//! Reading the logbook of a process that may be running, or may have died at any instruction.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use kerf_records::profile::{
    EXITED, EXTENSION, Entry, Header, HeapMap, REQUEST, Site, Survey, VERSION, Window,
};
use kerf_records::{Frame, Module};
use procfs::ProcResult;

use crate::processes::{self, Process};

/// How long running processes get to survey their heaps.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(2);

/// No descriptor is kept, for a build can leave more logbooks than a process may open.
pub struct Logbook {
    pub path: PathBuf,
    /// The process's ID as this process knows it.
    pub pid: u32,
    /// The same process has a later logbook.
    pub is_superseded: bool,
    pub beat: u64,
    has_exited: bool,
}

/// A logbook at one moment.
pub struct Contents {
    pub header: Header,
    pub sites: Vec<Site>,
    /// Of the sites after the bookmark that it was read from.
    pub stacks: Vec<Vec<Frame>>,
    /// Where the next reading may go on.
    pub bookmark: Bookmark,
    pub peak: Option<Survey>,
    pub latest: Option<Survey>,
    /// False if the process has not answered the last request for a survey.
    pub answered: bool,
}

/// How far a journal has been read, and what it has said so far apart from stacks.
#[derive(Default)]
pub struct Bookmark {
    offset: usize,
    sites: usize,
    pub command: Vec<String>,
    pub modules: Vec<Option<Module>>,
}

/// How much of the surveys to read.
#[derive(Clone, Copy, PartialEq)]
pub enum Surveys {
    None,
    WithoutMaps,
    Whole,
}

impl Logbook {
    /// In the order in which they were started.
    pub fn all_in(folder: &Path) -> Result<Vec<Self>> {
        let list = || {
            fs::read_dir(folder)?
                .map(|entry| Ok(entry?.path()))
                .collect()
        };
        let paths: std::io::Result<Vec<_>> = list();
        let mut paths = paths.with_context(|| format!("cannot read {}", folder.display()))?;
        paths.retain(|path| is_logbook(path));
        paths.sort();
        let ready = |path: PathBuf| {
            // A process that was killed as it started leaves a file that is empty or all zeros.
            let header = header(&File::open(&path).ok()?).ok()?;
            (header.version != 0).then(|| Self {
                beat: header.beat,
                has_exited: header.flags & EXITED != 0,
                ..Self::at(path, header.pid as u32)
            })
        };
        let mut logbooks: Vec<_> = paths.into_iter().filter_map(ready).collect();
        let mut later = HashSet::new();
        for logbook in logbooks.iter_mut().rev() {
            logbook.is_superseded = !later.insert(logbook.pid);
        }
        Ok(logbooks)
    }

    fn at(path: PathBuf, pid: u32) -> Self {
        Self {
            path,
            pid,
            is_superseded: false,
            beat: 0,
            has_exited: false,
        }
    }

    /// The logbook that a running process has mapped. A new child still has its parent's as well.
    pub fn of_process(process: &Process) -> ProcResult<Option<Self>> {
        let paths = process.mapped_files()?.into_iter().map(|(path, _)| path);
        let newest = paths.filter(|path| is_logbook(path)).max();
        Ok(newest.map(|path| Self::at(process.resolve(&path), process.id)))
    }

    /// Those of the running processes that keep theirs in `folder`, oldest first.
    pub fn running_in(folder: &Path) -> Vec<Self> {
        let of_process = |id| Self::of_process(&Process::open(id).ok()?).ok()?;
        let mut all: Vec<_> = processes::ids().filter_map(of_process).collect();
        all.retain(|logbook| logbook.folder().file_name() == folder.file_name());
        all.sort_by_key(Self::name);
        all.dedup_by_key(|logbook| logbook.name());
        all
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Names sort by the time of starting.
    pub fn name(&self) -> OsString {
        self.path.file_name().unwrap_or_default().into()
    }

    /// The process, if it is seen to be keeping this logbook.
    pub fn writer(&self) -> Option<Process> {
        let process = Process::open(self.pid).ok()?;
        (Self::of_process(&process).ok()??.name() == self.name()).then_some(process)
    }

    /// Cheaper than [`writer`](Self::writer), and true also of a process that may not be looked at.
    pub fn may_be_running(&self) -> bool {
        !self.has_exited && !self.is_superseded && processes::is_alive(self.pid)
    }

    /// Asks the process for a survey.
    fn ask(&self) -> Result<()> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        let request = read_value::<u64>(&file, REQUEST as u64)? + 1;
        Ok(file.write_all_at(&request.to_ne_bytes(), REQUEST as u64)?)
    }

    fn is_awaited(&self) -> bool {
        let answered = File::open(&self.path).map_or(true, |file| answered(&file).unwrap_or(true));
        !answered && self.writer().is_some_and(|writer| !writer.is_stopped())
    }

    /// Nothing if the process has just ended and taken the way to its file with it.
    pub fn read(&self, from: Bookmark, surveys: Surveys) -> Result<Option<Contents>> {
        let read = || match File::open(&self.path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            file => read_contents(&file?, from, surveys, || self.writer().is_some()).map(Some),
        };
        read().with_context(|| format!("cannot read the profile of process {}", self.pid))
    }
}

/// Has every process that is still running survey its heap, and waits for them.
pub fn refresh(logbooks: &[Logbook]) {
    let running = logbooks
        .iter()
        .filter(|logbook| logbook.may_be_running() && logbook.writer().is_some());
    let asked: Vec<_> = running.filter(|logbook| logbook.ask().is_ok()).collect();
    let deadline = Instant::now() + PATIENCE;
    for logbook in asked {
        while logbook.is_awaited() && Instant::now() < deadline {
            sleep(POLL);
        }
    }
}

fn is_logbook(path: &Path) -> bool {
    path.extension().is_some_and(|found| found == EXTENSION)
}

fn read_value<T: Pod>(file: &File, offset: u64) -> Result<T> {
    let mut value = T::zeroed();
    file.read_exact_at(bytemuck::bytes_of_mut(&mut value), offset)?;
    Ok(value)
}

fn header(file: &File) -> Result<Header> {
    read_value(file, 0)
}

fn answered(file: &File) -> Result<bool> {
    let header = header(file)?;
    Ok(header.flags & EXITED != 0 || header.served >= read_value(file, REQUEST as u64)?)
}

/// What a window holds beyond its first `skipped` bytes.
fn read_window<T: Pod>(
    file: &File,
    header: &Header,
    window: Window,
    skipped: usize,
) -> Result<Vec<T>> {
    let len = header.filled[window as usize];
    ensure!(
        (skipped as u64..=header.window).contains(&len),
        "it is damaged"
    );
    let mut items = vec![<T as Zeroable>::zeroed(); (len as usize - skipped) / size_of::<T>()];
    file.read_exact_at(
        bytemuck::cast_slice_mut(&mut items),
        window.offset(header.window) + skipped as u64,
    )?;
    Ok(items)
}

/// Both surveys, whole, unless the process died while it was replacing one.
fn read_surveys(file: &File, is_running: impl Fn() -> bool) -> Result<[Vec<u8>; 2]> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let before = header(file)?;
        let peak = read_window(file, &before, Window::Peak, 0)?;
        let latest = read_window(file, &before, Window::Latest, 0)?;
        if before.rewrites % 2 == 0 && header(file)?.rewrites == before.rewrites {
            return Ok([peak, latest]);
        }
        if !is_running() || Instant::now() > deadline {
            return Ok(Default::default());
        }
        sleep(POLL);
    }
}

/// The map comes last, and is most of a survey.
fn decode_survey(bytes: &[u8], with_map: bool) -> Option<Survey> {
    let ((microseconds, split, holders), map) = postcard::take_from_bytes(bytes).ok()?;
    let map = if with_map {
        postcard::from_bytes(map).ok()?
    } else {
        HeapMap::default()
    };
    Some(Survey {
        microseconds,
        split,
        holders,
        map,
    })
}

/// Each part refers only to parts that are read after it, and those only grow.
fn read_contents(
    file: &File,
    mut bookmark: Bookmark,
    surveys: Surveys,
    is_running: impl Fn() -> bool,
) -> Result<Contents> {
    let version = header(file)?.version;
    ensure!(
        version == VERSION,
        "it has version {version}, and this kerf reads version {VERSION}"
    );
    let answered = answered(file)?;
    let [peak, latest] = match surveys {
        Surveys::None => [None, None],
        _ => read_surveys(file, is_running)?
            .map(|bytes| decode_survey(&bytes, surveys == Surveys::Whole)),
    };
    let header = header(file)?;
    let sites: Vec<Site> = read_window(file, &header, Window::Sites, 0)?;
    let journal: Vec<u8> =
        read_window(file, &self::header(file)?, Window::Journal, bookmark.offset)?;

    let (mut stacks, mut rest) = (Vec::new(), journal.as_slice());
    while !rest.is_empty() {
        let (entry, after) = postcard::take_from_bytes(rest).context("it is damaged")?;
        match entry {
            Entry::Command(words) => bookmark.command = words,
            Entry::Module(index, module) => {
                ensure!(index < Frame::MODULES, "it is damaged");
                let modules = &mut bookmark.modules;
                modules.resize(modules.len().max(index + 1), None);
                modules[index] = Some(module);
            }
            Entry::Stack(_) if bookmark.sites + stacks.len() >= sites.len() => break,
            Entry::Stack(frames) => stacks.push(frames),
        }
        rest = after;
    }
    bookmark.offset += journal.len() - rest.len();
    bookmark.sites += stacks.len();
    Ok(Contents {
        header,
        sites,
        stacks,
        bookmark,
        peak,
        latest,
        answered,
    })
}
