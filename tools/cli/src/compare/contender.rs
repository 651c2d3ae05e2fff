//! The allocators to compare, each with the command that runs the program on it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::trial::Trial;
use crate::launch::{self, Library, Program};
use crate::{fit, probe, text};

pub struct Contender {
    pub name: String,
    pub command: Command,
    pub trials: Vec<Trial>,
    /// For each trial, the baseline's that it is compared to: from the same round or pair.
    pub baseline_trials: Vec<Trial>,
}

impl Contender {
    fn new(name: &str, command: Command) -> Self {
        Self {
            name: text::printable(name),
            command,
            trials: Vec::new(),
            baseline_trials: Vec::new(),
        }
    }

    fn on_glibc(program: &Program) -> Result<Self> {
        let command = program.command();
        let owner = probe::malloc_owner(&command)?;
        ensure!(
            owner.ends_with("libc.so.6"),
            "{} is already preloaded, so no run would be on glibc; unset LD_PRELOAD and use --with",
            owner.display()
        );
        Ok(Self::new("glibc", command))
    }

    /// The loader skips a library that it cannot use, which would time glibc under another name.
    fn on_library(name: &str, library: &Path, program: &Program) -> Result<Self> {
        let command = program.preloading(library);
        let owner = probe::malloc_owner(&command).with_context(|| format!("{name} is unusable"))?;
        ensure!(
            owner == library,
            "{name} does not provide malloc when preloaded"
        );
        Ok(Self::new(name, command))
    }
}

/// Returns glibc, kerf, the libraries and the policies, in that order, and the baseline's index.
pub fn list_contenders(
    program: &Program,
    libraries: &[PathBuf],
    policies: &fit::Policies,
    baseline: &Path,
) -> Result<(Vec<Contender>, usize)> {
    let mut libraries = libraries.to_vec();
    let is_baseline_file = |path: &PathBuf| {
        path == baseline
            || path
                .canonicalize()
                .is_ok_and(|path| baseline.canonicalize().is_ok_and(|other| other == path))
    };
    let is_path = baseline.as_os_str().as_encoded_bytes().contains(&b'/');
    if is_path && !libraries.iter().any(is_baseline_file) {
        libraries.push(baseline.into());
    }

    let mut contenders = vec![
        Contender::on_glibc(program)?,
        Contender::on_library("kerf", &Library::Allocator.locate()?, program)?,
    ];
    let mut baseline_index = None;
    for path in &libraries {
        if is_path && is_baseline_file(path) {
            baseline_index = Some(contenders.len());
        }
        let file_name = path.file_name().unwrap_or_default();
        let is_unique = libraries
            .iter()
            .filter(|other| other.ends_with(file_name))
            .count()
            == 1;
        let name = if is_unique {
            file_name
        } else {
            path.as_os_str()
        };
        let library = launch::preloadable(path)?;
        contenders.push(Contender::on_library(
            &name.to_string_lossy(),
            &library,
            program,
        )?);
    }
    for policy in policies.chosen() {
        let name = format!("{} fit", policy.name());
        contenders.push(Contender::new(&name, fit::command(policy, program)?));
    }
    let baseline_index = match baseline_index {
        Some(index) => index,
        None => find_by_name(&contenders, &baseline.to_string_lossy())?,
    };
    Ok((contenders, baseline_index))
}

/// Accepts `mimalloc` for `libmimalloc.so.2`, if that is unambiguous.
fn find_by_name(contenders: &[Contender], requested: &str) -> Result<usize> {
    let names: Vec<&str> = contenders
        .iter()
        .map(|contender| &*contender.name)
        .collect();
    if let Some(index) = names.iter().position(|name| *name == requested) {
        return Ok(index);
    }
    let has_stem =
        |name: &str| name.trim_start_matches("lib").split(".so").next() == Some(requested);
    let matches: Vec<usize> = (0..names.len())
        .filter(|&index| has_stem(names[index]))
        .collect();
    match matches[..] {
        [index] => Ok(index),
        _ => bail!(
            "--baseline {requested} must be a library's path, with a slash, or one of: {}",
            names.join(", ")
        ),
    }
}
