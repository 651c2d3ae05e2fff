//! A profile with names in place of addresses. Every output is made from this, and `--json` saves it.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Neg};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use kerf_records::profile::{HeapMap, Moment, Split};
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

pub type FrameId = u32;
pub type StackId = u32;

#[derive(Serialize, Deserialize, Clone)]
pub struct Profile {
    kerf_profile: u32,
    /// Whether the figures are changes between two profiles.
    pub is_difference: bool,
    pub processes: Vec<Process>,
    pub frames: IndexSet<Frame, FxBuildHasher>,
    /// Innermost first.
    pub stacks: IndexSet<Vec<FrameId>, FxBuildHasher>,
}

/// Free of addresses where there are symbols, so that it means the same in another run.
#[derive(Serialize, Deserialize, Clone, PartialEq, Eq, Hash)]
pub struct Frame {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub module: String,
    /// Part of the C, C++ or Rust runtime, which allocates on its callers' behalf.
    pub runtime: bool,
}

/// One program that one process ran.
#[derive(Serialize, Deserialize, Clone)]
pub struct Process {
    pub pid: u32,
    pub command: Vec<String>,
    /// Milliseconds since 1970.
    pub started: u64,
    pub state: State,
    /// Some blocks went unsampled.
    pub estimated: bool,
    /// Memory or disk space ran out, and some blocks went uncounted.
    pub incomplete: bool,
    pub sites: Vec<Site>,
    /// Entry `n` has the allocations of more than `1 << n - 1` bytes, up to `1 << n`.
    pub sizes: Vec<Amount>,
    pub timeline: Vec<Moment>,
    /// Oldest first.
    pub surveys: Vec<Survey>,
    /// When it had the most live memory. Release 0.1.0 saved none of the fields from here on.
    #[serde(default)]
    pub peak_microseconds: Option<u64>,
    /// In a difference: the earlier survey is from the run that the timeline shows.
    #[serde(default)]
    pub same_run: bool,
    /// Sentences that say why some frames have no names.
    #[serde(default)]
    pub unnamed: Vec<String>,
    #[serde(default)]
    pub python_on_malloc: bool,
    /// How many processes this is the sum of, if it is not a real one.
    #[serde(default)]
    pub stands_for: Option<u32>,
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Exited,
    /// It called `exec`.
    Replaced,
    /// It ended without a last survey: by a signal, or by `exec` of a program without the profiler.
    Vanished,
}

#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Site {
    pub stack: StackId,
    pub allocated: Amount,
    pub peak: Amount,
    pub live: Amount,
}

/// Negative only in a difference.
#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq)]
pub struct Amount {
    pub bytes: i64,
    pub blocks: i64,
}

#[derive(Serialize, Clone, Copy, PartialEq, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    /// Everything that was allocated, freed or not
    Allocated,
    /// What was live when the process had the most
    Peak,
    /// What was live at exit, or is now
    Live,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Survey {
    pub occasion: Occasion,
    pub microseconds: u64,
    pub split: Split,
    pub pins: Vec<Pin>,
    pub map: HeapMap,
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Occasion {
    Peak,
    Exit,
    Now,
    LastSeen,
    Before,
    After,
}

/// Free space that cannot be returned because blocks from one stack share its pages.
#[derive(Serialize, Deserialize, Clone)]
pub struct Pin {
    pub stack: StackId,
    pub bytes: i64,
    /// The number of that stack's live blocks.
    pub blocks: i64,
}

impl Profile {
    pub fn new() -> Self {
        Self {
            kerf_profile: VERSION,
            is_difference: false,
            processes: Vec::new(),
            frames: IndexSet::default(),
            stacks: IndexSet::default(),
        }
    }

    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            kerf_profile: u32,
        }
        const FOREIGN: &str = "it is not a profile that kerf saved with --json";
        let load = || {
            let text = std::fs::read_to_string(path)?;
            let text = text.trim_start_matches('\u{feff}');
            let Versioned { kerf_profile } = serde_json::from_str(text).context(FOREIGN)?;
            ensure!(
                kerf_profile == VERSION,
                "it has version {kerf_profile}, and this kerf reads version {VERSION}"
            );
            let profile: Self = serde_json::from_str(text).context("it is damaged")?;
            ensure!(profile.is_whole(), "it is damaged: a part is missing");
            Ok(profile)
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    fn is_whole(&self) -> bool {
        let mut frames = self.stacks.iter().flatten();
        let surveys = self.processes.iter().flat_map(|process| &process.surveys);
        let pins = surveys.flat_map(|survey| &survey.pins).map(|pin| pin.stack);
        let mut stacks = self.sites().map(|site| site.stack).chain(pins);
        !self.processes.is_empty()
            && frames.all(|&frame| (frame as usize) < self.frames.len())
            && stacks.all(|stack| (stack as usize) < self.stacks.len())
    }

    pub fn add_frame(&mut self, frame: Frame) -> FrameId {
        self.frames.insert_full(frame).0 as FrameId
    }

    pub fn add_stack(&mut self, frames: Vec<FrameId>) -> StackId {
        self.stacks.insert_full(frames).0 as StackId
    }

    pub fn frame(&self, frame: FrameId) -> &Frame {
        &self.frames[frame as usize]
    }

    pub fn stack(&self, stack: StackId) -> &[FrameId] {
        &self.stacks[stack as usize]
    }

    pub fn sites(&self) -> impl Iterator<Item = &Site> {
        self.processes.iter().flat_map(|process| &process.sites)
    }

    /// The processes, the one with the most at its peak first, or with the most growth.
    pub fn largest_first(&self) -> Vec<&Process> {
        let mut processes: Vec<_> = self.processes.iter().collect();
        let measure = self.main_measure();
        processes.sort_by_cached_key(|process| -process.total(measure).bytes.abs());
        processes
    }

    pub fn is_running(&self) -> bool {
        (self.processes.iter()).all(|process| process.state == State::Running)
    }

    /// The measures that mean something here, the most telling first.
    pub fn measures(&self) -> &'static [Measure] {
        match (self.is_difference, self.is_running()) {
            (true, _) => &[Measure::Live, Measure::Allocated],
            (_, true) => &[Measure::Live, Measure::Peak, Measure::Allocated],
            _ => &[Measure::Peak, Measure::Live, Measure::Allocated],
        }
    }

    pub fn main_measure(&self) -> Measure {
        self.measures()[0]
    }

    pub fn title(&self, measure: Measure) -> &'static str {
        match (measure, self.is_difference) {
            (Measure::Allocated, false) => "Allocated",
            (Measure::Allocated, true) => "Allocated in between",
            (Measure::Peak, _) => "Live at the peak",
            (Measure::Live, true) => "Change in live memory",
            (Measure::Live, false) if self.is_running() => "Live now",
            (Measure::Live, false) => "Live at exit",
        }
    }
}

impl Process {
    /// Timelines and surveys do not add up, so it has none.
    pub fn sum(all: &[Self]) -> Self {
        let count = head_count(all);
        let buckets = all.iter().map(|each| each.sizes.len()).max();
        let bucket = |index| {
            all.iter()
                .flat_map(|each| each.sizes.get(index))
                .copied()
                .sum()
        };
        let unnamed: IndexSet<_> = all.iter().flat_map(|each| &each.unnamed).collect();
        Self {
            pid: 0,
            command: vec![format!("({count} small processes, added up)")],
            started: all
                .iter()
                .map(|each| each.started)
                .min()
                .unwrap_or_default(),
            state: State::Exited,
            estimated: all.iter().any(|each| each.estimated),
            incomplete: all.iter().any(|each| each.incomplete),
            sites: merged(all.iter().flat_map(|each| &each.sites).copied()),
            sizes: (0..buckets.unwrap_or_default()).map(bucket).collect(),
            timeline: Vec::new(),
            surveys: Vec::new(),
            peak_microseconds: None,
            same_run: false,
            unnamed: unnamed.into_iter().cloned().collect(),
            python_on_malloc: false,
            stands_for: Some(count),
        }
    }

    pub fn total(&self, measure: Measure) -> Amount {
        self.sites.iter().map(|site| site.amount(measure)).sum()
    }

    /// The command line, cut to about `width` characters.
    pub fn name(&self, width: usize) -> String {
        crate::text::shortened(&crate::text::printable(&self.command.join(" ")), width)
    }

    /// A title and who pinned how much: when the most was pinned, or else what has changed.
    pub fn pinned(&self) -> Option<(String, Vec<(StackId, Amount)>)> {
        if let [before, after] = &self.surveys[..]
            && before.occasion == Occasion::Before
        {
            let mut changes = BTreeMap::<_, Amount>::new();
            let before = before.pinned().map(|(stack, amount)| (stack, -amount));
            for (stack, amount) in after.pinned().chain(before) {
                *changes.entry(stack).or_default() += amount;
            }
            return Some((
                "Change in pinned memory".into(),
                changes.into_iter().collect(),
            ));
        }
        let survey = self
            .surveys
            .iter()
            .max_by_key(|survey| survey.split.external)?;
        Some((
            format!("Pinned {}", survey.occasion.describe()),
            survey.pinned().collect(),
        ))
    }
}

impl State {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Exited => "exited",
            Self::Replaced => "called exec",
            Self::Vanished => "ended abruptly",
        }
    }
}

impl Occasion {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Peak => "near the peak",
            Self::Exit => "at exit",
            Self::Now => "now",
            Self::LastSeen => "when last seen",
            Self::Before => "before",
            Self::After => "after",
        }
    }
}

impl Survey {
    /// The parts of resident memory: a name, what it means, and its bytes.
    pub fn parts(&self) -> [(&'static str, &'static str, u64); 7] {
        let split = &self.split;
        [
            (
                "live",
                "what the program asked for and has touched",
                split.live,
            ),
            (
                "rounding, headers",
                "internal fragmentation",
                split.internal,
            ),
            (
                "pinned",
                "free, in pages shared with live blocks",
                split.external,
            ),
            (
                "returnable",
                "free pages that malloc_trim would give back",
                split.returnable,
            ),
            (
                "bookkeeping",
                "the allocator's own records",
                split.bookkeeping,
            ),
            (
                "code, files",
                "not heap: programs, libraries, mapped files",
                split.files,
            ),
            (
                "stacks, other",
                "not heap: stacks, globals, other mappings",
                split.other,
            ),
        ]
    }

    pub fn resident(&self) -> u64 {
        self.parts().iter().map(|(.., bytes)| bytes).sum()
    }

    fn pinned(&self) -> impl Iterator<Item = (StackId, Amount)> {
        (self.pins.iter()).map(
            |&Pin {
                 stack,
                 bytes,
                 blocks,
             }| (stack, Amount { bytes, blocks }),
        )
    }
}

impl Site {
    pub fn amount(&self, measure: Measure) -> Amount {
        match measure {
            Measure::Allocated => self.allocated,
            Measure::Peak => self.peak,
            Measure::Live => self.live,
        }
    }
}

/// How many real processes these are.
pub fn head_count(processes: &[Process]) -> u32 {
    (processes.iter()).fold(0, |sum, each| {
        sum.saturating_add(each.stands_for.unwrap_or(1))
    })
}

/// Adds up the sites that have the same stack.
pub fn merged(sites: impl IntoIterator<Item = Site>) -> Vec<Site> {
    let mut sites: Vec<_> = sites.into_iter().collect();
    sites.sort_unstable_by_key(|site| site.stack);
    sites.dedup_by(|next, kept| {
        if next.stack == kept.stack {
            kept.allocated += next.allocated;
            kept.peak += next.peak;
            kept.live += next.live;
        }
        next.stack == kept.stack
    });
    sites
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.blocks = self.blocks.saturating_add(other.blocks);
    }
}

impl Neg for Amount {
    type Output = Self;

    fn neg(self) -> Self {
        Self {
            bytes: self.bytes.saturating_neg(),
            blocks: self.blocks.saturating_neg(),
        }
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        let mut sum = Self::default();
        amounts.for_each(|amount| sum += amount);
        sum
    }
}
