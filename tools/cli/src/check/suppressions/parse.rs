//! Reading a suppression file, which may mix Valgrind's blocks and LeakSanitizer's lines.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kerf_records::check::Kind::{self, Crash, MismatchedFree, Overlap, UninitialisedRead};
use wildmatch::WildMatch;

use super::rule::{Pattern, Rule};
use crate::check::kinds::{CRASHES, FREES, LEAKS, LeakKinds, READS, WRITES};
use crate::text::shortened;

/// Memcheck's other errors, without any size that ends their names.
const NEVER_FOUND: [&str; 11] = [
    "CoreMem",
    "Mempool",
    "FishyValue",
    "User",
    "ReallocZero",
    "BadAlign",
    "BadSize",
    "UnsafeZeroSize",
    "FdBadClose",
    "FdBadUse",
    "FdNotClosed",
];
/// What the other sanitizers' lines begin with, as projects keep them in one file.
const OTHER_SANITIZERS: [&str; 10] = [
    "interceptor_name",
    "interceptor_via_fun",
    "interceptor_via_lib",
    "odr_violation",
    "race",
    "race_top",
    "mutex",
    "thread",
    "deadlock",
    "called_from_lib",
];

pub fn rules(text: &str, path: &Path) -> Result<Vec<Rule>> {
    let mut lines = Lines {
        rest: text.lines(),
        number: 0,
    };
    let mut rules = Vec::new();
    while let Some(first) = lines.next() {
        let rule = match first
            .split_once(':')
            .map(|(kind, rest)| (kind.trim(), rest.trim()))
        {
            Some(("leak", pattern)) => sanitizers(pattern).map(Some),
            Some((kind, _)) if OTHER_SANITIZERS.contains(&kind) => Ok(None),
            _ if first == "{" => valgrinds(&mut lines, path),
            _ => Err(anyhow!(
                "expected `{{` or `leak:` to begin a suppression, found {}",
                quoted(first)
            )),
        };
        rules.extend(rule.with_context(|| format!("{}:{}", path.display(), lines.number))?);
    }
    Ok(rules)
}

/// The lines that are not blank, comments, or a log's own around generated suppressions.
struct Lines<'a> {
    rest: std::str::Lines<'a>,
    number: usize,
}

impl<'a> Lines<'a> {
    fn next(&mut self) -> Option<&'a str> {
        let is_logged = |line: &str| {
            let pid = line
                .strip_prefix("==")
                .and_then(|rest| rest.split_once("=="));
            pid.is_some_and(|(pid, _)| pid.parse::<u32>().is_ok())
        };
        let lines = self.rest.by_ref().inspect(|_| self.number += 1);
        (lines.map(str::trim))
            .find(|line| !line.is_empty() && !line.starts_with('#') && !is_logged(line))
    }

    /// The next line of the suppression whose `{` is on line `opened`.
    fn next_in_block(&mut self, opened: usize) -> Result<&'a str> {
        let line = self.next().filter(|line| *line != "{");
        line.ok_or_else(|| anyhow!("the suppression from line {opened} has no `}}`"))
    }
}

fn quoted(line: &str) -> String {
    format!("{:?}", shortened(line, 60))
}

/// A pattern matches anywhere in a name, unless `^` or `$` ties it to an end.
fn sanitizers(pattern: &str) -> Result<Rule> {
    ensure!(
        !pattern.is_empty(),
        "`leak:` needs a function, file or library after it"
    );
    let pattern = pattern
        .strip_prefix('^')
        .map_or(format!("*{pattern}"), str::to_owned);
    let pattern = pattern
        .strip_suffix('$')
        .map_or(format!("{pattern}*"), str::to_owned);
    Ok(Rule::Sanitizer(WildMatch::new(&pattern)))
}

/// `None` for one that is about something that kerf never reports.
fn valgrinds(lines: &mut Lines, path: &Path) -> Result<Option<Rule>> {
    let opened = lines.number;
    ensure!(
        lines.next_in_block(opened)? != "}",
        "the suppression has no name"
    );
    let heading = lines.next_in_block(opened)?;
    // Skipping a rule can only add findings, and a later Valgrind may have more kinds.
    let mut kinds = parse_kinds(heading)?.unwrap_or_else(|| {
        eprintln!(
            "kerf: {}:{}: ignoring a suppression: {} is not one of \
                 Memcheck's kinds, such as Leak, Free or Addr4",
            path.display(),
            lines.number,
            quoted(heading)
        );
        Vec::new()
    });
    let is_relevant = !kinds.is_empty();
    let is_param = heading.ends_with("Param");
    let mut system_call = is_param.then(String::new);
    let mut patterns = Vec::new();
    loop {
        let line = lines.next_in_block(opened)?;
        match (line.strip_prefix("match-leak-kinds:"), pattern(line)) {
            _ if line == "}" => break,
            _ if !is_relevant => {}
            (Some(list), _) if kinds == LEAKS => {
                kinds = list.parse::<LeakKinds>().map_err(|why| anyhow!(why))?.0;
            }
            (_, Err(_)) if is_param && patterns.is_empty() => {
                let call = line.trim_start_matches("socketcall.").split('(').next();
                system_call = call.map(str::to_owned);
            }
            (_, pattern) => patterns.push(pattern?),
        }
    }
    ensure!(
        !is_relevant || !patterns.is_empty(),
        "the suppression has no frames"
    );
    Ok(is_relevant.then_some(Rule::Valgrind {
        kinds,
        system_call,
        patterns,
    }))
}

/// `None` for a kind that Memcheck does not have.
fn parse_kinds(line: &str) -> Result<Option<Vec<Kind>>> {
    let found = quoted(line);
    let Some((tools, name)) = line.split_once(':').filter(|_| pattern(line).is_err()) else {
        bail!("expected a tool and a kind such as `Memcheck:Leak`, found {found}");
    };
    let is_memcheck = (tools.split(',')).any(|tool| tool.trim().eq_ignore_ascii_case("Memcheck"));
    let accesses = READS.into_iter().chain(WRITES);
    let name = name
        .trim()
        .trim_end_matches(|digit: char| digit.is_ascii_digit());
    Ok(Some(match name {
        _ if !is_memcheck => Vec::new(),
        "Leak" => LEAKS.into(),
        "Free" => FREES.into(),
        "Addr" => accesses.chain(CRASHES).collect(),
        "Jump" => vec![Crash],
        "SizeMismatch" | "AlignMismatch" => vec![MismatchedFree],
        "Param" => accesses.chain([UninitialisedRead]).collect(),
        "Value" | "Cond" => vec![UninitialisedRead],
        "Overlap" => vec![Overlap],
        other if NEVER_FOUND.contains(&other) => Vec::new(),
        _ => return Ok(None),
    }))
}

fn pattern(line: &str) -> Result<Pattern> {
    Ok(
        match line.split_once(':').map(|(kind, rest)| (kind, rest.trim())) {
            None if line == "..." => Pattern::AnyFrames,
            Some(("fun", name)) => Pattern::function(name),
            Some(("obj", path)) => Pattern::Object(WildMatch::new(path)),
            Some(("src", place)) => match place.rsplit_once(':') {
                Some((file, line)) => {
                    let number = line.parse();
                    let number =
                        number.with_context(|| format!("{} is not a line number", quoted(line)))?;
                    Pattern::Source(WildMatch::new(file), Some(number))
                }
                None => Pattern::Source(WildMatch::new(place), None),
            },
            _ => bail!(
                "expected `fun:`, `obj:`, `src:`, `...` or `}}`, found {}",
                quoted(line)
            ),
        },
    )
}
