//! Running tests/programs/sites.c under the profiler, and reading what `--json` saved.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::{compile, kerf, read_json, succeed};

pub struct Bench {
    folder: TempDir,
}

impl Bench {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        compile(folder.path(), "sites.c", &[]);
        Self { folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// `kerf` with these words, in the folder that has `./sites`.
    pub fn kerf(&self, words: &str) -> Command {
        let mut kerf = kerf();
        kerf.current_dir(&self.folder).args(words.split(' '));
        kerf
    }

    pub fn saved(&self, name: &str) -> Saved {
        Saved(read_json(&self.path(name)))
    }

    /// The saved profile and the printed report.
    pub fn profile(&self, words: &str) -> (Saved, String) {
        let ended = succeed(&mut self.kerf(&format!("profile --json p.json {words}")));
        (self.saved("p.json"), ended.stderr)
    }
}

pub struct Saved(pub Value);

impl Saved {
    pub fn processes(&self) -> &[Value] {
        self.0["processes"].as_array().unwrap()
    }

    /// The innermost function of a site or a pin.
    pub fn function(&self, site: &Value) -> &str {
        let index = |value: &Value| value.as_u64().unwrap() as usize;
        let frame = &self.0["stacks"][index(&site["stack"])][0];
        self.0["frames"][index(frame)]["name"].as_str().unwrap()
    }

    /// The bytes and blocks of one function, or with "" of all.
    pub fn amount(&self, process: usize, function: &str, measure: &str) -> (i64, i64) {
        let sites = self.processes()[process]["sites"].as_array().unwrap();
        let sites = (sites.iter()).filter(|site| ["", self.function(site)].contains(&function));
        let sum = |unit| {
            (sites
                .clone()
                .map(|site| site[measure][unit].as_i64().unwrap()))
            .sum()
        };
        (sum("bytes"), sum("blocks"))
    }
}
