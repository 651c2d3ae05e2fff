//! The findings as a SARIF 2.1.0 log, within what GitHub's code scanning accepts.

use std::collections::BTreeSet;
use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kerf_records::check::Kind;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};

use super::finding::{Finding, own_frame};
use super::kinds;
use super::report::Report;
use crate::symbols::Frame;

const BASE: &str = "%SRCROOT%";
/// GitHub rejects a run with more.
const MOST_RESULTS: usize = 25_000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

pub fn log(report: &Report, source_root: Option<&Path>) -> Result<Value> {
    let root = Root::find(source_root)?;
    let kinds: BTreeSet<_> = report.findings.iter().map(|found| found.kind).collect();
    let results = report.findings.iter().take(MOST_RESULTS);
    let cut = (report.findings.len() > MOST_RESULTS)
        .then(|| format!("only the first {MOST_RESULTS} findings are listed"));
    let notice = |level| move |text| json!({"level": level, "message": {"text": text}});
    let errors = report.unchecked.iter().map(notice("error"));
    let notices = errors.chain(report.notes.iter().chain(&cut).map(notice("note")));
    Ok(json!({
        "version": "2.1.0",
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "runs": [{
            "tool": {"driver": {
                "name": "kerf",
                "version": env!("CARGO_PKG_VERSION"),
                "rules": Value::from_iter(kinds.into_iter().map(rule)),
            }},
            "originalUriBaseIds": {BASE: {"uri": format!("file://{}", escaped(&root.0.join("")))}},
            "invocations": [{
                "executionSuccessful": report.unchecked.is_empty(),
                "toolExecutionNotifications": Value::from_iter(notices),
            }],
            "results": Value::from_iter(results.map(|finding| root.result(finding))),
        }],
    }))
}

fn rule(kind: Kind) -> Value {
    let (meaning, advice) = kinds::explanation(kind);
    json!({
        "id": kind.name(),
        "shortDescription": {"text": kind.name().replace('-', " ")},
        "fullDescription": {"text": meaning},
        "help": {"text": format!("{meaning} {advice}")},
    })
}

fn escaped(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

/// The top of the sources, with no links in its path.
struct Root(PathBuf);

impl Root {
    /// Tests usually run in a build folder, and a code host wants paths from the repository's top.
    fn find(given: Option<&Path>) -> Result<Self> {
        let here = env::current_dir().context("cannot find the working directory")?;
        let work_tree = || here.ancestors().find(|folder| folder.join(".git").exists());
        let root = given.or_else(work_tree).unwrap_or(&here);
        let real = root.canonicalize();
        Ok(Self(real.with_context(|| {
            format!("cannot find {}", root.display())
        })?))
    }

    /// A relative path in debug information is from a build that mapped its prefix away, which is
    /// this project's only if the file is here.
    fn resolve(&self, file: &str) -> Option<PathBuf> {
        let gone = || Some(path_clean::clean(file)).filter(|path| path.is_absolute());
        let real = self
            .0
            .join(file)
            .canonicalize()
            .or_else(|_| Path::new(file).canonicalize());
        real.ok().filter(|_| !file.is_empty()).or_else(gone)
    }

    fn source(&self, frame: &Frame) -> Option<PathBuf> {
        self.resolve(frame.file.as_ref()?)
    }

    /// The innermost frame among the sources, since only those can be shown.
    fn culprit<'a>(&self, stack: &'a Vec<Frame>) -> Option<&'a Frame> {
        let is_here = |frame: &&Frame| {
            self.source(frame)
                .is_some_and(|path| path.starts_with(&self.0))
        };
        let in_a_file = || stack.iter().find(|frame| !frame.module.is_empty());
        (stack.iter().find(is_here))
            .or_else(|| stack.get(own_frame(stack)?))
            .or_else(in_a_file)
    }

    fn result(&self, finding: &Finding) -> Value {
        let stacks = finding.labelled_stacks().map(|(label, stack)| {
            let frames = (stack.iter()).map(|frame| json!({"location": self.location(frame)}));
            json!({"message": {"text": label}, "frames": Value::from_iter(frames)})
        });
        let related = finding
            .labelled_stacks()
            .skip(1)
            .filter_map(|(label, stack)| {
                let mut place = self.location(self.culprit(stack)?);
                place["message"] = json!({"text": label});
                Some(place)
            });
        // Every result needs a file and a line, even one in generated or stripped code.
        let culprit = self.culprit(finding.main_stack());
        let mut place = culprit.map_or(json!({}), |frame| self.location(frame));
        let physical = &mut place["physicalLocation"];
        if physical.is_null() {
            let program = finding.process.command.first();
            let program = program.and_then(|name| which::which(name).ok()?.canonicalize().ok());
            physical["artifactLocation"] = self.artifact(&program.unwrap_or("unknown".into()));
        }
        if physical.get("region").is_none() {
            physical["region"] = json!({"startLine": 1});
        }
        json!({
            "ruleId": finding.kind.name(),
            "level": if finding.is_error { "error" } else { "warning" },
            "baselineState": if finding.known { "unchanged" } else { "new" },
            "message": {"text": finding.message},
            "locations": [place],
            "relatedLocations": Value::from_iter(related),
            "stacks": Value::from_iter(stacks),
        })
    }

    fn location(&self, frame: &Frame) -> Value {
        let mut location = json!({"logicalLocations": [{"name": frame.name()}]});
        let source = self.source(frame);
        if let (Some(_), Some(line @ 1..)) = (&source, frame.line) {
            location["physicalLocation"]["region"] = json!({"startLine": line});
        }
        if let Some(path) = source.or_else(|| self.resolve(&frame.module)) {
            location["physicalLocation"]["artifactLocation"] = self.artifact(&path);
        }
        location
    }

    fn artifact(&self, path: &Path) -> Value {
        match path.strip_prefix(&self.0).unwrap_or(path) {
            outside if outside.is_absolute() => {
                json!({"uri": format!("file://{}", escaped(outside))})
            }
            inside => json!({"uri": escaped(inside), "uriBaseId": BASE}),
        }
    }
}
