//! One process's profile: counting recorded blocks by call stack, and deciding when to survey.
//!
//! It sits behind one lock, which comes before the heap's.

use std::path::Path;
use std::ptr::NonNull;
use std::time::Duration;
use std::{io, mem};

use bytemuck::Zeroable;
use kerf_records::profile::{self as format, Amount, Entry, Moment, Site, Window, size_bucket};
use kerf_records::{Frame, Module};

use super::live::{self, Live, Sample};
use super::logbook::{Logbook, Origin};
use super::pace::Pace;
use super::peak::Peak;
use super::{clock, resident, sampler, survey};
use crate::memory::private;
use crate::records;
use crate::stack::{self, StackId};

pub struct Tally {
    pub logbook: Logbook,
    started: Duration,
    live: Live,
    /// None if the user has fixed the interval.
    pub pace: Option<Pace>,
    pub peak: Peak,
    /// By site. Sites are numbered on from the parent's, so inherited samples stay meaningful.
    stacks: Vec<StackId>,
    /// The site that is first in this process's logbook.
    first_site: u32,
    /// By stack. Any below `first_site` is out of date.
    sites: Vec<Option<u32>>,
    /// By module: whether the journal has it.
    modules: Vec<bool>,
    /// Whether blocks have come or gone since the latest survey.
    pub changed: bool,
}

impl Tally {
    /// After `fork`, `parent`'s blocks stay known to surveys, but only its logbook counts them.
    pub fn new(folder: &Path, origin: Origin, parent: Option<Self>) -> io::Result<Self> {
        let mut tally = Self {
            logbook: Logbook::create(folder, origin)?,
            started: clock::monotonic(),
            live: Live::default(),
            pace: sampler::is_adaptive().then(Pace::default),
            peak: Peak::default(),
            stacks: Vec::new(),
            first_site: 0,
            sites: Vec::new(),
            modules: Vec::new(),
            changed: true,
        };
        // The parent's logbook stays mapped until now, so the command never loses sight of the child.
        if let Some(parent) = parent {
            tally.first_site = parent.stacks.len() as u32;
            (tally.live, tally.pace) = (parent.live, parent.pace);
            (tally.stacks, tally.sites) = (parent.stacks, parent.sites);
        }
        (tally.journal(Entry::Command(&records::command()))).ok_or(io::ErrorKind::StorageFull)?;
        tally.note_moment(resident::usage());
        Ok(tally)
    }

    pub fn allocated(&mut self, block: NonNull<u8>, mut sample: Sample, stack: StackId) {
        let known = self.stacks.len();
        let Some(site) = self.site_of(stack) else {
            return self.flag(format::INCOMPLETE);
        };
        sample.site = site;
        let amount = sample.amount();
        self.logbook.header().sizes[size_bucket(sample.size as u64)] += amount;
        self.count(site, |site| site.allocated += amount);
        if let Some(pace) = &mut self.pace {
            pace.sampled(sample.lane, sample.size as u64, self.stacks.len() > known);
            sample.is_hearsay = pace.is_hearsay(sample.lane, sample.weight());
        }
        self.kept(block, sample);
        self.note_sampling();
    }

    fn note_sampling(&mut self) {
        if self.logbook.header().flags & format::ESTIMATED == 0 && !sampler::has_taken_all() {
            self.flag(format::ESTIMATED);
            // A program that has come this far will cover much of the filter. A fork has it already.
            if self.first_site == 0 {
                private::populate(live::filter_range().start, live::filter_range().len());
            }
        }
    }

    /// Counts a block as live: a new one, a relocated one, or one that `realloc` failed to move.
    #[inline]
    pub fn kept(&mut self, block: NonNull<u8>, mut sample: Sample) {
        // SAFETY: the block has just been made.
        sample.room = unsafe { kerf::tool::room(block) };
        if self.live.insert(block.addr().get(), sample).is_none() {
            return self.flag(format::INCOMPLETE);
        }
        let amount = sample.amount();
        if let Some(pace) = &mut self.pace {
            pace.kept(sample.lane, amount.bytes);
        }
        self.count(sample.site, |site| site.live += amount);
        let header = self.logbook.header();
        let total = &mut header.total;
        if sample.site >= self.first_site && self.peak.rises_to(total.live.bytes, sample) {
            total.noted_at_peak = total.live;
            total.peaks += 1;
            if self.peak.take_reading() {
                header.peak_microseconds = (clock::monotonic() - self.started).as_micros() as u64;
            }
        }
    }

    /// Call it while the block is still allocated.
    pub fn freeing(&mut self, address: usize) -> Option<Sample> {
        let live = self.logbook.header().total.live.bytes;
        if self.peak.take_survey(live, || self.live.get(address)) {
            self.survey(Window::Peak);
        }
        let sample = self.live.remove(address)?;
        let Amount { bytes, blocks } = sample.amount();
        if let Some(pace) = &mut self.pace {
            pace.freed(sample.lane, bytes);
        }
        if sample.site >= self.first_site {
            self.peak.freed(sample);
        }
        self.count(sample.site, |site| {
            site.live.bytes -= bytes;
            site.live.blocks -= blocks;
        });
        Some(sample)
    }

    /// Applies `change` to a site and to the total, unless the site is the parent's.
    fn count(&mut self, site: u32, change: impl Fn(&mut Site)) {
        self.changed = true;
        if let Some(own) = site.checked_sub(self.first_site) {
            let (header, sites) = self.logbook.counters();
            let site = &mut sites[own as usize];
            (site.noted_at_peak, site.peaks) = (site.at_peak(&header.total), header.total.peaks);
            change(site);
            change(&mut header.total);
        }
    }

    pub fn flag(&mut self, flag: u64) {
        self.logbook.header().flags |= flag;
    }

    #[inline]
    fn site_of(&mut self, stack: StackId) -> Option<u32> {
        let known = self.sites.get(stack.index() as usize).copied().flatten();
        known
            .filter(|site| *site >= self.first_site)
            .or_else(|| self.add_site(stack))
    }

    #[cold]
    fn add_site(&mut self, stack: StackId) -> Option<u32> {
        // After one failure the journal and the sites could no longer be paired by position.
        (self.logbook.header().flags & format::INCOMPLETE == 0).then_some(())?;
        let frames = stack.frames();
        for index in frames.iter().filter_map(|frame| frame.module()) {
            if !mem::replace(grown(&mut self.modules, index), true) {
                self.journal(Entry::Module(index, stack::module(index)?))?;
            }
        }
        self.journal(Entry::Stack(frames))?;
        (self.logbook).append(Window::Sites, bytemuck::bytes_of(&Site::zeroed()))?;
        let site = self.stacks.len() as u32;
        self.stacks.push(stack);
        *grown(&mut self.sites, stack.index() as usize) = Some(site);
        Some(site)
    }

    fn journal(&mut self, entry: Entry<&[String], &Module, &[Frame]>) -> Option<()> {
        let mut bytes = Vec::with_capacity(512);
        postcard::to_extend(&entry, &mut bytes).ok()?;
        self.logbook.append(Window::Journal, &bytes)
    }

    pub fn survey(&mut self, window: Window) {
        if !crate::process::has_interrupted_heap() && self.write_survey(window).is_none() {
            self.flag(format::INCOMPLETE);
        }
    }

    fn write_survey(&mut self, window: Window) -> Option<()> {
        let (mut survey, usage) =
            survey::take(&self.live, self.stacks.len(), self.logbook.resident())?;
        survey.microseconds = self.note_moment(usage);
        for holder in &mut survey.holders {
            holder.site = self.site_of(self.stacks[holder.site as usize])? - self.first_site;
        }
        self.note_sampling();
        self.logbook
            .replace(window, &postcard::to_vec(&survey).ok()?)
    }

    pub fn age(&self) -> Duration {
        clock::monotonic() - self.started
    }

    /// Adds to the timeline, which is halved when full. Returns the time.
    pub fn note_moment(&mut self, usage: Option<resident::Usage>) -> u64 {
        let (microseconds, own) = (self.age().as_micros() as u64, self.logbook.resident());
        let Some(usage) = usage else {
            return microseconds;
        };
        let header = self.logbook.header();
        if header.moments as usize == format::MOMENTS {
            for pair in 0..format::MOMENTS / 2 {
                let [first, second] = [0, 1].map(|which| header.timeline[2 * pair + which]);
                header.timeline[pair] =
                    std::cmp::max_by_key(first, second, |moment| (moment.resident, moment.live));
            }
            header.moments /= 2;
        }
        header.timeline[header.moments as usize] = Moment {
            microseconds,
            live: header.total.live.bytes,
            resident: (usage.anonymous + usage.files).saturating_sub(own) as u64,
        };
        header.moments += 1;
        microseconds
    }
}

fn grown<T: Default + Clone>(items: &mut Vec<T>, index: usize) -> &mut T {
    items.resize(items.len().max(index + 1), T::default());
    &mut items[index]
}
