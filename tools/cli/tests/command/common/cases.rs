//! Running `kerf check` on a program of named cases, and reading its report.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::{Ended, compile, kerf, read_json, repository, run};

/// A compiled program of named cases, in a folder of its own.
pub struct Cases {
    pub folder: TempDir,
    pub program: PathBuf,
}

#[derive(Debug)]
pub struct Outcome {
    pub ended: Ended,
    pub report: Value,
}

impl Cases {
    pub fn of(source: &str, flags: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let program = compile(folder.path(), source, flags);
        Self { folder, program }
    }

    pub fn bugs() -> Self {
        Self::of("bugs.c", &[])
    }

    pub fn command(&self, options: &[&str]) -> Command {
        let mut command = kerf();
        command
            .current_dir(&self.folder)
            .args(["check", "--json", "report.json"]);
        command.args(options).arg("--");
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn outcome(&self, command: &mut Command) -> Outcome {
        _ = fs::remove_file(self.path("report.json"));
        let ended = run(command);
        assert!(self.path("report.json").exists(), "{ended:#?}");
        let report = read_json(&self.path("report.json"));
        Outcome { ended, report }
    }

    pub fn check(&self, options: &[&str], case: &str) -> Outcome {
        self.outcome(self.command(options).arg(&self.program).arg(case))
    }

    pub fn shell(&self, options: &[&str], script: &str) -> Outcome {
        self.outcome(self.command(options).args(["sh", "-c", script]))
    }
}

impl Outcome {
    pub fn findings(&self) -> &[Value] {
        self.report["findings"].as_array().unwrap()
    }

    /// Checks the status and the kinds, and returns the findings.
    #[track_caller]
    pub fn has(&self, status: i32, kinds: &[&str]) -> &[Value] {
        let found: Vec<_> = self.findings().iter().map(|found| &found["kind"]).collect();
        assert!(
            found == kinds && self.ended.status.code() == Some(status),
            "{found:?}\n{}\n{}",
            self.ended.status,
            self.ended.stderr
        );
        self.findings()
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(
            self.ended.stderr.contains(text),
            "no {text:?} in\n{}",
            self.ended.stderr
        );
        self
    }

    /// The line in `function` at which each finding was caught.
    pub fn list_fault_lines(&self, function: &str) -> Vec<u64> {
        let lines = self.findings().iter().filter_map(|finding| {
            let mut frames = finding["stacks"]["fault"].as_array().unwrap().iter();
            frames.find(|frame| frame["function"] == function)?["line"].as_u64()
        });
        lines.collect()
    }

    /// Bytes definitely, indirectly and possibly lost.
    pub fn lost(&self) -> [u64; 3] {
        let bytes = |class: &str| self.report["summary"][class]["bytes"].as_u64().unwrap();
        ["definitely_lost", "indirectly_lost", "possibly_lost"].map(bytes)
    }
}

pub fn functions<'a>(finding: &'a Value, stack: &str) -> Vec<&'a str> {
    let frames = finding["stacks"][stack].as_array().unwrap().iter();
    frames
        .map(|frame| frame["function"].as_str().unwrap_or(""))
        .collect()
}

/// The numbers of the lines of a case in tests/programs that start with `marker`.
pub fn list_marked_lines(source: &str, case: &str, marker: &str) -> Vec<u64> {
    let source =
        fs::read_to_string(repository().join("tools/cli/tests/programs").join(source)).unwrap();
    let lines = (1..).zip(source.lines());
    let body = lines.skip_while(|(_, line)| !line.starts_with(&format!("CASE({case})")));
    let body = body.take_while(|(_, line)| *line != "}");
    body.filter(|(_, line)| line.trim_start().starts_with(marker))
        .map(|(number, _)| number)
        .collect()
}

/// A suppression.
pub fn rule(kind: &str, lines: &[&str]) -> String {
    format!(
        "# why\n{{\n  name\n  {kind}\n  {}\n}}\n",
        lines.join("\n  ")
    )
}
