//! What a reader should know before trusting a profile's figures. The report and the page both say it.

use indexmap::IndexSet;

use super::model::{Measure, Process, Profile, Survey};
use super::sites;

/// A test suite may delete every program that it builds.
const UNNAMED_SHOWN: usize = 5;
/// An interpreter that has only started has less than this outside its heap and its files.
const PYTHON_AT_REST: u64 = 16 << 20;

pub fn about(profile: &Profile) -> Vec<String> {
    let processes = profile.largest_first();
    let mut remarks = Vec::new();
    if processes.iter().any(|process| process.incomplete) {
        remarks.push("memory or room in TMPDIR ran out, so some blocks went uncounted".into());
    }
    let unnamed: IndexSet<_> = processes.iter().flat_map(|each| &each.unnamed).collect();
    remarks.extend(unnamed.iter().take(UNNAMED_SHOWN).map(ToString::to_string));
    if let more @ 1.. = unnamed.len().saturating_sub(UNNAMED_SHOWN) {
        remarks.push(format!("frames have no names in {more} more files"));
    }
    let hides_objects = |process: &&&Process| {
        !process.python_on_malloc && is_mostly_not_heap(process) && is_python(profile, process)
    };
    remarks.extend(processes.iter().find(hides_objects).map(|process| {
        format!(
            "most of process {} is not heap: Python has an allocator of its own for small objects. \
             Set PYTHONMALLOC=malloc to see them",
            process.pid
        )
    }));
    remarks
}

/// At its largest, which only the timeline may have seen: Python frees its objects before it exits.
fn is_mostly_not_heap(process: &Process) -> bool {
    let most = |part: fn(&Survey) -> u64| process.surveys.iter().map(part).max().unwrap_or(0);
    let timeline = process.timeline.iter().map(|moment| moment.resident);
    let resident = timeline.fold(most(Survey::resident), u64::max);
    let heap = most(|survey| survey.resident() - survey.split.files - survey.split.other)
        .max(process.total(Measure::Peak).bytes.max(0) as u64);
    let not_heap = resident.saturating_sub(heap);
    not_heap > heap && not_heap.saturating_sub(most(|survey| survey.split.files)) > PYTHON_AT_REST
}

/// By its code, because a server's command line says whatever the server likes.
fn is_python(profile: &Profile, process: &Process) -> bool {
    let mut frames = (process.sites.iter()).flat_map(|site| profile.stack(site.stack));
    frames.any(|&frame| {
        let module = sites::file_name(&profile.frame(frame).module);
        module.trim_start_matches("lib").starts_with("python")
    })
}
