//! Turning a command line that was meant for Valgrind into one for `kerf check`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::error::ErrorKind;

use super::flags::STANDING_IN;

const SUBCOMMAND: &str = "check";
/// The release whose flags and suppressions are accepted. Harnesses choose their flags by it.
const VALGRIND_VERSION: &str = "3.27";
/// Their options, such as `--callgrind:dump-instr=yes`, may share a `.valgrindrc` with Memcheck's.
const OTHER_TOOLS: [&str; 9] = [
    "cachegrind",
    "callgrind",
    "dhat",
    "drd",
    "exp-bbv",
    "helgrind",
    "lackey",
    "massif",
    "none",
];

/// Parses kerf's command line, or exits with a usage error.
///
/// kerf stands in for Valgrind if its name has "valgrind" in it, or if an option of `kerf check` or a
/// program comes first. Valgrind's status for a usage error is 1, and harnesses detect it by that.
pub fn parse_command_line<T: clap::Parser>(mut words: Vec<OsString>) -> T {
    let command = T::command();
    let name = words
        .first()
        .and_then(|name| Path::new(name).file_name())
        .unwrap_or_default();
    let is_renamed = name.to_string_lossy().contains("valgrind");
    let first = words.get(1).map(|word| word.to_string_lossy().into_owned());
    if is_renamed && first.as_deref() == Some("--version") {
        _ = writeln!(
            io::stdout(),
            "valgrind-{VALGRIND_VERSION} (kerf {})",
            env!("CARGO_PKG_VERSION")
        );
        std::process::exit(0);
    }
    let is_standing_in = is_renamed
        || first
            .as_deref()
            .is_some_and(|word| is_option(&command, word) || is_program(&command, word));
    if is_standing_in {
        // CTest puts `--log-file` ahead of the words that it is given, so `check` may follow options.
        let after_flags = 1 + count_flags(&words[1..]);
        if !is_renamed
            && words
                .get(after_flags)
                .is_some_and(|word| word == SUBCOMMAND)
        {
            words.remove(after_flags);
        }
        words.splice(1..1, [SUBCOMMAND.into(), format!("--{STANDING_IN}").into()]);
    }
    if words.get(1).is_some_and(|word| word == SUBCOMMAND) {
        let given = Vec::from_iter(words.drain(2..2 + count_flags(&words[2..])));
        let has_defaults = !given.iter().any(|flag| flag == "--command-line-only=yes");
        let defaults = if has_defaults {
            read_default_flags(is_standing_in)
        } else {
            Vec::new()
        };
        words.splice(
            2..2,
            defaults.into_iter().chain(given).filter_map(normalise_flag),
        );
    }
    T::try_parse_from(words).unwrap_or_else(|error| {
        let is_usage_error = !matches!(
            error.kind(),
            ErrorKind::DisplayHelp | ErrorKind::DisplayVersion
        );
        if is_usage_error && (is_standing_in || first.is_none()) {
            _ = error.print();
            std::process::exit(1);
        }
        error.exit()
    })
}

fn count_flags(words: &[OsString]) -> usize {
    words
        .iter()
        .take_while(|&word| word != "--" && word.as_encoded_bytes().starts_with(b"-"))
        .count()
}

fn is_option(command: &clap::Command, word: &str) -> bool {
    let name = word.split('=').next().unwrap_or_default();
    let mut options = command
        .find_subcommand(SUBCOMMAND)
        .into_iter()
        .flat_map(clap::Command::get_arguments);
    split_tool(word).is_some()
        || options.any(|option| {
            let mut longs =
                (option.get_all_aliases().into_iter().flatten()).chain(option.get_long());
            let mut shorts =
                (option.get_all_short_aliases().into_iter().flatten()).chain(option.get_short());
            longs.any(|long| name.strip_prefix("--") == Some(long))
                || shorts.any(|letter| name == format!("-{letter}"))
        })
}

/// A misspelt subcommand is no program, and gets clap's suggestion.
fn is_program(command: &clap::Command, word: &str) -> bool {
    let is_reserved =
        word.starts_with('-') || word == "help" || command.find_subcommand(word).is_some();
    !is_reserved && (word.contains('/') || which::which(word).is_ok())
}

/// The tool and the option in `--memcheck:leak-check=full`.
fn split_tool(flag: &str) -> Option<(&str, &str)> {
    let parts = flag.strip_prefix("--")?.split_once(':');
    parts.filter(|(tool, _)| *tool == "memcheck" || OTHER_TOOLS.contains(tool))
}

/// `None` for another tool's flag.
fn normalise_flag(flag: OsString) -> Option<OsString> {
    let Some(text) = flag.to_str() else {
        return Some(flag);
    };
    match split_tool(text) {
        Some(("memcheck", option)) => Some(format!("--{option}").into()),
        Some(_) => None,
        None if matches!(text, "--help-debug" | "--help-dyn-options") => Some("--help".into()),
        None => Some(flag),
    }
}

/// In Valgrind's order, so that later ones override earlier ones.
fn read_default_flags(with_files: bool) -> Vec<OsString> {
    // As in Valgrind, a file that another user could have written is ignored.
    let read_file = |directory: PathBuf| {
        let path = directory.join(".valgrindrc");
        let metadata = fs::metadata(&path).ok().filter(|_| with_files)?;
        let is_trusted = metadata.uid() == nix::unistd::geteuid().as_raw()
            && metadata.mode() & libc::S_IWOTH == 0;
        is_trusted.then(|| crate::text::read_file(&path).ok())?
    };
    let sources = [
        env::home_dir().and_then(read_file),
        env::var("VALGRIND_OPTS").ok(),
        read_file(".".into()),
    ];
    let lines = sources.iter().flatten().flat_map(|text| text.lines());
    let words = lines
        .filter(|line| !line.trim_start().starts_with('#'))
        .flat_map(str::split_whitespace);
    words.map(OsString::from).collect()
}
