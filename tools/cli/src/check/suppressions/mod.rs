//! Suppression files, Valgrind's and LeakSanitizer's: reading them, applying them and writing them.

mod generated;
mod parse;
mod rule;
mod view;

use std::path::PathBuf;

use anyhow::Result;
use wildmatch::WildMatch;

use super::finding::Finding;
use crate::text;
pub use generated::Generated;
use rule::Rule;
use view::View;

/// LeakSanitizer's patterns may name any of the frames that it records by default.
const SANITIZER_DEPTH: usize = 30;

pub struct Suppressions(Vec<Rule>);

impl Suppressions {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut all = Vec::new();
        for path in paths {
            all.extend(parse::rules(&text::read_file(path)?, path)?);
        }
        Ok(Self(all))
    }

    /// Adds a rule for each of the patterns of `--expect-crash`.
    pub fn expect_crashes(&mut self, functions: &[String]) {
        self.0.extend(
            functions
                .iter()
                .map(|function| Rule::ExpectedCrash(WildMatch::new(function))),
        );
    }

    /// How many frames each block must have for these to work.
    pub fn least_depth(&self) -> usize {
        match self.0.iter().any(|rule| matches!(rule, Rule::Sanitizer(_))) {
            true => SANITIZER_DEPTH,
            false => 0,
        }
    }

    pub fn cover(&self, finding: &Finding) -> bool {
        let mut relevant = self
            .0
            .iter()
            .filter(|rule| rule.is_about(finding))
            .peekable();
        relevant.peek().is_some() && {
            let (view, allocation) = (View::of(finding), View::of_allocation(finding));
            relevant.any(|rule| rule.covers(finding, &view, &allocation))
        }
    }
}
