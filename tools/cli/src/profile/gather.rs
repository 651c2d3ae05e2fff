//! Making one profile, with names, out of the logbooks of several processes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::Result;
use kerf_records::profile::{
    self as format, ESTIMATED, EXITED, INCOMPLETE, MOMENTS, PYTHON_ON_MALLOC,
};

use super::logbook::{Bookmark, Contents, Logbook, Surveys};
use super::model::{
    self, Amount, Measure, Occasion, Pin, Process, Profile, Site, StackId, State, Survey,
};
use super::naming::{Detail, Named, Namer, has_generated_code};
use crate::processes;

/// A server may fork for ever, so only this many of the processes that have ended are kept apart.
const KEPT_APART: usize = 500;

pub struct Gatherer {
    /// Frames and stacks only.
    names: Profile,
    pub namer: Namer,
    /// What has been named while a process runs, by its logbook. Nothing, if it has to wait.
    ahead: BTreeMap<OsString, Option<(Bookmark, Named)>>,
    /// By the name of the logbook that they had.
    retired: BTreeMap<OsString, Process>,
    /// The sum of those that there was no room for.
    crowd: Option<Process>,
}

impl Gatherer {
    pub fn new(detail: Detail) -> Self {
        Self {
            names: Profile::new(),
            namer: Namer::new(detail),
            ahead: BTreeMap::new(),
            retired: BTreeMap::new(),
            crowd: None,
        }
    }

    /// Keeps what the logbook of a process that has ended says.
    pub fn retire(&mut self, logbook: &Logbook) -> Result<()> {
        let process = self.read(logbook)?;
        (self.retired).extend(process.map(|process| (logbook.name(), process)));
        if self.retired.len() > KEPT_APART + KEPT_APART / 4 {
            self.make_room();
        }
        Ok(())
    }

    /// Names the stacks that are new, so that the report does not have to.
    pub fn keep_up(&mut self, logbook: &Logbook) {
        let slot = self.ahead.entry(logbook.name());
        let slot = slot.or_insert_with(|| Some(Default::default()));
        let Some((bookmark, mut named)) = slot.take() else {
            return;
        };
        if let Ok(Some(contents)) = logbook.read(bookmark, Surveys::None)
            && has_lasting_names(&contents)
        {
            if !contents.stacks.is_empty() {
                (self.namer).name(&mut self.names, &mut named, &contents, logbook.writer());
            }
            // A file that is lost now may be found through the process later.
            *slot = (named.complaints.is_empty()).then_some((contents.bookmark, named));
        }
    }

    /// Adds up the smallest, but never the first, which the profile is named after.
    fn make_room(&mut self) {
        let mut names: Vec<_> = self.retired.keys().skip(1).cloned().collect();
        names.sort_by_cached_key(|name| Reverse(self.retired[name].total(Measure::Peak).bytes));
        let smallest = (names[KEPT_APART..].iter()).filter_map(|name| self.retired.remove(name));
        let all: Vec<_> = self.crowd.take().into_iter().chain(smallest).collect();
        self.crowd = Some(Process::sum(&all));
    }

    /// Of the retired processes and those of `logbooks`, if there are any.
    pub fn profile(&mut self, logbooks: &[Logbook]) -> Result<Option<Profile>> {
        let mut processes = self.retired.clone();
        for logbook in logbooks {
            processes.extend(self.read(logbook)?.map(|process| (logbook.name(), process)));
        }
        let mut profile = self.names.clone();
        profile.processes = processes.into_values().chain(self.crowd.clone()).collect();
        Ok((!profile.processes.is_empty()).then_some(profile))
    }

    /// What the logbook says, and as many of its stacks as are named for good.
    fn catch_up(&mut self, logbook: &Logbook) -> Result<Option<(Contents, Named)>> {
        let surveys = match self.namer.detail {
            Detail::Whole => Surveys::Whole,
            Detail::Callers(_) => Surveys::WithoutMaps,
        };
        if let Some(Some((bookmark, named))) = self.ahead.remove(&logbook.name())
            && let Some(contents) = logbook.read(bookmark, surveys)?.filter(has_lasting_names)
        {
            return Ok(Some((contents, named)));
        }
        let contents = logbook.read(Bookmark::default(), surveys)?;
        Ok(contents.map(|contents| (contents, Named::default())))
    }

    fn read(&mut self, logbook: &Logbook) -> Result<Option<Process>> {
        let Some((contents, names)) = self.catch_up(logbook)? else {
            return Ok(None);
        };
        let (state, running) = if contents.header.flags & EXITED != 0 {
            (State::Exited, None)
        } else if logbook.is_superseded {
            (State::Replaced, None)
        } else if let Some(writer) = logbook.writer() {
            (State::Running, Some(writer))
        } else {
            (State::Vanished, None)
        };
        // Most children of a shell only allocate on their way to `exec`.
        let matters = state != State::Replaced || !contents.sites.is_empty();
        Ok(matters.then(|| self.process(logbook.pid, state, contents, names, running)))
    }

    fn process(
        &mut self,
        pid: u32,
        state: State,
        contents: Contents,
        mut names: Named,
        running: Option<processes::Process>,
    ) -> Process {
        (self.namer).name(&mut self.names, &mut names, &contents, running);
        let (header, stacks) = (&contents.header, names.stacks);
        let sites = (contents.sites.iter().zip(&stacks)).map(|(site, &stack)| Site {
            stack,
            allocated: rounded(site.allocated),
            peak: rounded(site.at_peak(&header.total)),
            live: match state {
                State::Replaced => Amount::default(),
                _ => rounded(site.live),
            },
        });
        let last = match state {
            State::Exited => Occasion::Exit,
            State::Running if contents.answered => Occasion::Now,
            _ => Occasion::LastSeen,
        };
        let latest = contents.latest;
        // A heap that has grown past its last peak survey is best shown by the latest one.
        let outgrown = |peak: &format::Survey| {
            (latest.as_ref()).is_some_and(|latest| held(latest) > held(peak))
        };
        let peak = contents.peak.filter(|peak| !outgrown(peak));
        let mut surveys: Vec<_> = [(Occasion::Peak, peak), (last, latest)]
            .into_iter()
            .filter_map(|(occasion, survey)| Some(named(occasion, survey?, &stacks)))
            .collect();
        surveys.sort_by_key(|survey| survey.microseconds);
        Process {
            pid,
            command: contents.bookmark.command,
            started: header.started,
            state,
            estimated: header.flags & ESTIMATED != 0,
            incomplete: header.flags & INCOMPLETE != 0,
            sites: model::merged(sites),
            sizes: header.sizes.map(rounded).to_vec(),
            timeline: header.timeline[..MOMENTS.min(header.moments as usize)].to_vec(),
            surveys,
            peak_microseconds: (header.total.peaks > 0).then_some(header.peak_microseconds),
            same_run: false,
            unnamed: names.complaints.into_iter().collect(),
            python_on_malloc: header.flags & PYTHON_ON_MALLOC != 0,
            stands_for: None,
        }
    }
}

/// Generated code gets its names late, and they change which frames of other stacks are runtime.
fn has_lasting_names(contents: &Contents) -> bool {
    !(contents.stacks.iter()).any(|calls| has_generated_code(calls))
}

fn held(survey: &format::Survey) -> u64 {
    survey.holders.iter().map(|holder| holder.live.bytes).sum()
}

fn named(occasion: Occasion, survey: format::Survey, stacks: &[StackId]) -> Survey {
    let pins = survey.holders.iter().filter(|holder| holder.pinned > 0);
    let pins = pins.filter_map(|holder| {
        Some(Pin {
            stack: *stacks.get(holder.site as usize)?,
            bytes: holder.pinned as i64,
            blocks: rounded(holder.live).blocks,
        })
    });
    Survey {
        occasion,
        microseconds: survey.microseconds,
        split: survey.split,
        pins: pins.collect(),
        map: survey.map,
    }
}

fn rounded(amount: format::Amount) -> Amount {
    Amount {
        bytes: amount.bytes.try_into().unwrap_or(i64::MAX),
        blocks: amount.blocks.round() as i64,
    }
}
