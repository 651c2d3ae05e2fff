//! The HTML page: one file that holds its data, style and scripts, and may fetch nothing.

use std::cmp::Reverse;
use std::io::Write;

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::model::{
    self, Amount, FrameId, Measure, Occasion, Process, Profile, Site, StackId, Survey,
};
use super::remarks;
use super::sites::{self, Ranked};

/// The page stays quick to load by drawing only the largest processes and stacks.
const PROCESSES: usize = 12;
const STACKS_PER_GRAPH: usize = 4000;
const SITES: usize = 40;

const MARKUP: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(
    include_str!("elements.js"),
    include_str!("tree.js"),
    include_str!("flame.js"),
    include_str!("stacks.js"),
    include_str!("charts.js"),
    include_str!("map.js"),
    include_str!("page.js"),
);

pub fn write(profile: &Profile, callers: usize, out: &mut dyn Write) -> Result<()> {
    let mut page = Page {
        profile,
        callers,
        stacks: IndexSet::new(),
    };
    let processes = profile.largest_first();
    let mut views = Vec::from_iter((processes.len() > 1).then(|| page.all_processes()));
    views.extend((processes.iter().take(PROCESSES)).map(|each| page.process(each)));
    let (frames, stacks) = page.tables();
    let data = json!({
        "difference": profile.is_difference,
        "remarks": remarks::about(profile),
        "views": views,
        "frames": frames,
        "stacks": stacks,
    });
    // No name can end the script element or open a comment once `<` is gone.
    let data = data.to_string().replace('<', "\\u003c");
    let markup = MARKUP
        .replace("/*style*/", STYLE)
        .replace("/*script*/", SCRIPT);
    Ok(out.write_all(markup.replace("/*data*/", &data).as_bytes())?)
}

struct Page<'a> {
    profile: &'a Profile,
    callers: usize,
    /// Those that some graph draws.
    stacks: IndexSet<&'a [FrameId]>,
}

/// One measure, by stack for the flame graph and by site for the table.
#[derive(Serialize)]
struct Ranking {
    title: String,
    total: Amount,
    measure: Option<Measure>,
    stacks: Vec<Drawn>,
    /// The smaller stacks of the sites in the table, as far as the table shows them.
    cut: Vec<Drawn>,
    /// What all other stacks add up to: those that grew, and those that shrank.
    rest: [Amount; 2],
    sites: Vec<Ranked>,
}

/// The stack's index, its bytes and blocks, and its site's row in the table.
type Drawn = (usize, i64, i64, Option<usize>);

impl Page<'_> {
    fn process(&mut self, process: &Process) -> Value {
        json!({
            "name": process.name(200),
            "pid": process.stands_for.is_none().then_some(process.pid),
            "state": process.state.describe(),
            "started": process.started,
            "estimated": process.estimated,
            "peak": (!self.profile.is_difference).then(|| peak(process)),
            "rankings": self.rankings(&process.sites),
            "sizes": process.sizes,
            "timeline": process.timeline,
            "surveys": Vec::from_iter(process.surveys.iter().map(|each| survey(each, process))),
            "pinned": process.pinned().map(|(title, pins)| self.ranking(title, None, pins)),
        })
    }

    fn all_processes(&mut self) -> Value {
        let processes = &self.profile.processes;
        let sum = Process::sum(processes);
        json!({
            "name": format!("All {} processes, added up", model::head_count(processes)),
            "processes": true,
            "started": sum.started,
            "estimated": sum.estimated,
            "rankings": self.rankings(&sum.sites),
            "sizes": sum.sizes,
            "timeline": [],
            "surveys": [],
        })
    }

    fn rankings(&mut self, sites: &[Site]) -> Vec<Ranking> {
        let profile = self.profile;
        let ranking = |&measure: &Measure| {
            let amounts = sites.iter().map(|site| (site.stack, site.amount(measure)));
            self.ranking(
                profile.title(measure).into(),
                Some(measure),
                amounts.collect(),
            )
        };
        profile.measures().iter().map(ranking).collect()
    }

    fn ranking(
        &mut self,
        title: String,
        measure: Option<Measure>,
        mut amounts: Vec<(StackId, Amount)>,
    ) -> Ranking {
        let profile = self.profile;
        let sites = sites::rank(profile, amounts.iter().copied(), self.callers, SITES);
        let rows: FxHashMap<_, _> = (sites.iter().enumerate())
            .flat_map(|(row, site)| site.stacks.iter().map(move |&stack| (stack, row)))
            .collect();
        amounts.retain(|(_, amount)| *amount != Amount::default());
        amounts.sort_unstable_by_key(|(_, amount)| Reverse(amount.bytes.unsigned_abs()));
        let (whole, small) = amounts.split_at(amounts.len().min(STACKS_PER_GRAPH));

        let mut cut = IndexMap::<_, Amount>::new();
        let mut rest = [Amount::default(); 2];
        for &(stack, amount) in small {
            let shrank = amount.bytes < 0;
            match rows.get(&stack) {
                Some(&row) => {
                    let frames = sites::as_far_as_shown(profile, stack, self.callers);
                    *cut.entry((frames, row, shrank)).or_default() += amount;
                }
                None => rest[usize::from(shrank)] += amount,
            }
        }
        let mut draw = |frames, Amount { bytes, blocks }, row| {
            (self.stacks.insert_full(frames).0, bytes, blocks, row)
        };
        let stacks = (whole.iter())
            .map(|&(stack, amount)| draw(profile.stack(stack), amount, rows.get(&stack).copied()))
            .collect();
        let cut = (cut.into_iter())
            .map(|((frames, row, _), amount)| draw(frames, amount, Some(row)))
            .collect();
        Ranking {
            title,
            total: amounts.iter().map(|(_, amount)| *amount).sum(),
            measure,
            stacks,
            cut,
            rest,
            sites,
        }
    }

    /// The frames and the stacks that the graphs refer to.
    fn tables(&self) -> (Vec<Value>, Vec<Vec<usize>>) {
        let mut frames = IndexSet::<FrameId>::new();
        let stacks = self.stacks.iter().map(|stack| {
            let outermost_first = stack.iter().rev();
            outermost_first
                .map(|&frame| frames.insert_full(frame).0)
                .collect()
        });
        let stacks = stacks.collect();
        let frames = frames.into_iter().map(|frame| {
            let frame = self.profile.frame(frame);
            json!({
                "name": frame.name,
                "short": sites::label(frame),
                "place": sites::place(frame, |file| file),
                "module": sites::file_name(&frame.module),
                "runtime": frame.runtime,
            })
        });
        (frames.collect(), stacks)
    }
}

fn peak(process: &Process) -> Option<Value> {
    let highest = || {
        process
            .timeline
            .iter()
            .rev()
            .max_by_key(|moment| moment.live)
    };
    let microseconds = (process.peak_microseconds).or_else(|| Some(highest()?.microseconds))?;
    let live = process.total(Measure::Peak).bytes;
    let roughly = process.peak_microseconds.is_none();
    (live > 0).then(|| json!({ "microseconds": microseconds, "live": live, "roughly": roughly }))
}

fn survey(survey: &Survey, process: &Process) -> Value {
    let is_before = survey.occasion == Occasion::Before;
    json!({
        "occasion": survey.occasion.describe(),
        "atPeak": survey.occasion == Occasion::Peak,
        "isBefore": is_before,
        "elsewhere": is_before && !process.same_run,
        "microseconds": survey.microseconds,
        "parts": survey.parts(),
        "map": survey.map,
    })
}
