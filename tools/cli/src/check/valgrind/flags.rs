//! The flags that scripts pass to Valgrind.

use std::env;
use std::fs::File;
use std::net::TcpStream;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::ArgAction::{Append, Count, Set};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::check::kinds::LeakKinds;
use crate::text;
use kerf_records::check::Kind;

/// The hidden flag that says that kerf was called in Valgrind's place.
pub const STANDING_IN: &str = "as-valgrind";

#[derive(clap::Args)]
#[command(next_help_heading = "Valgrind's options")]
pub struct Flags {
    /// Write the report here, in Valgrind's words. %p is the process ID, and %q{NAME} a variable
    #[arg(long, value_name = "FILE")]
    log_file: Option<String>,
    /// The same, to an open descriptor
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    #[arg(overrides_with = "log_file")]
    log_fd: Option<RawFd>,
    #[arg(long, hide = true, overrides_with_all = ["log_file", "log_fd"])]
    log_socket: Option<String>,
    /// Write the report as Valgrind's XML. The name is expanded as for --log-file
    #[arg(long, value_name = "FILE")]
    xml_file: Option<String>,
    /// The same, to an open descriptor
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    #[arg(overrides_with = "xml_file")]
    xml_fd: Option<RawFd>,
    #[arg(long, hide = true, overrides_with_all = ["xml_file", "xml_fd"])]
    xml_socket: Option<String>,
    #[arg(long, hide = true, value_parser = yes_or_no())]
    xml: Option<bool>,
    #[arg(long, hide = true)]
    pub xml_user_comment: Option<String>,
    /// Whether to list leaks, only count them, or not look
    #[arg(long, value_name = "HOW", default_value = "full")]
    pub leak_check: LeakCheck,
    /// Which leaks to list: definite, indirect, possible, reachable, all or none
    #[arg(
        long,
        value_name = "KINDS",
        default_value = "definite,indirect,possible"
    )]
    show_leak_kinds: LeakKinds,
    #[arg(long, hide = true, value_parser = yes_or_no())]
    show_reachable: Option<bool>,
    #[arg(long, hide = true, value_parser = yes_or_no())]
    show_possibly_lost: Option<bool>,
    /// Which leaks fail the check
    #[arg(long, value_name = "KINDS", default_value = "definite,indirect")]
    pub errors_for_leak_kinds: LeakKinds,
    /// Another name for --depth
    #[arg(long, value_name = "N", overrides_with = "depth")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=500))]
    pub num_callers: Option<u16>,
    /// Whether to check the programs that the first one starts
    #[arg(long, value_name = "WHETHER", action = Set, default_value = "yes", value_parser = yes_or_no())]
    pub trace_children: bool,
    #[arg(long, hide = true, value_delimiter = ',')]
    pub trace_children_skip: Vec<String>,
    #[arg(long, hide = true, value_delimiter = ',')]
    pub trace_children_skip_by_arg: Vec<String>,
    #[arg(long, hide = true, action = Set, default_value = "yes", value_parser = yes_or_no())]
    pub show_mismatched_frees: bool,
    #[arg(long, hide = true, action = Set, default_value = "yes", value_parser = yes_or_no())]
    pub undef_value_errors: bool,
    #[arg(long, hide = true, action = Set, default_value = "no", value_parser = yes_or_no())]
    pub exit_on_first_error: bool,
    #[arg(long, hide = true, value_parser = ["no", "yes", "all", "bad"])]
    track_fds: Option<String>,
    #[arg(long, hide = true, value_parser = yes_or_no())]
    track_origins: Option<bool>,
    #[arg(long, hide = true)]
    alignment: Option<u64>,
    #[arg(long, hide = true, value_parser = yes_or_no())]
    xtree_leak: Option<bool>,
    #[arg(long, hide = true, value_parser = ["none", "allocs", "full"])]
    xtree_memory: Option<String>,
    /// The only tool is memcheck
    #[arg(long, value_parser = ["memcheck"], hide_possible_values = true)]
    tool: Option<String>,
    #[arg(long = "without-effect", hide = true, action = Append)]
    #[arg(aliases = super::ignored::list_names())]
    without_effect: Vec<String>,
    #[arg(long, short, short_aliases = ['s', 'd'], hide = true, action = Count)]
    verbose: u8,
    #[arg(long = STANDING_IN, hide = true)]
    is_standing_in: bool,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum LeakCheck {
    #[value(alias = "yes")]
    Full,
    Summary,
    No,
}

fn yes_or_no() -> impl TypedValueParser<Value = bool> {
    PossibleValuesParser::new(["yes", "no"]).map(|word| word == "yes")
}

impl Flags {
    /// Whatever reads a log or was set up to run Valgrind expects Valgrind's text.
    pub fn wants_its_words(&self) -> bool {
        self.is_standing_in
            || self.log_file.is_some()
            || self.log_fd.is_some()
            || self.log_socket.is_some()
    }

    pub fn shows_leaks(&self, kind: Kind) -> bool {
        let older_flag = match kind {
            Kind::LeakReachable => self.show_reachable,
            Kind::LeakPossible => self.show_possibly_lost,
            _ => None,
        };
        older_flag.unwrap_or(self.show_leak_kinds.contains(kind))
    }

    /// A sentence for each flag that asks for something that kerf does not do.
    pub fn list_unsupported(&self) -> impl Iterator<Item = &'static str> {
        let is_on =
            |value: &Option<String>| value.as_ref().is_some_and(|value| !value.starts_with("no"));
        let flags = [
            (
                is_on(&self.track_fds),
                "--track-fds has no effect: descriptors are not checked",
            ),
            (
                self.alignment > Some(16),
                "--alignment has no effect: blocks are aligned to 16 bytes",
            ),
            (
                is_on(&self.xtree_memory) || self.xtree_leak == Some(true),
                "no xtree file is written: `kerf profile` shows where memory is allocated",
            ),
        ];
        flags
            .into_iter()
            .filter_map(|(is_set, sentence)| is_set.then_some(sentence))
    }

    /// For a flag that shows that its user counts on a check that is not made. Even `-q` prints it.
    pub fn get_warning(&self) -> Option<&'static str> {
        (self.track_origins == Some(true)).then_some(
            "--track-origins has no effect: uninitialised heap memory is found only where it is printed, \
             written out or followed as a pointer",
        )
    }

    /// Fails before the program starts, when its process ID is not yet known.
    pub fn ensure_writable(&self) -> Result<()> {
        if self.xml == Some(true)
            && self.xml_file.is_none()
            && self.xml_fd.is_none()
            && self.xml_socket.is_none()
        {
            bail!("--xml=yes needs --xml-file or --xml-fd");
        }
        for name in self.log_file.iter().chain(&self.xml_file) {
            text::ensure_writable(&expanded(name, std::process::id())?)?;
        }
        (self.log_fd.into_iter().chain(self.xml_fd)).try_for_each(|number| copy(number).map(drop))
    }

    pub fn open_log(&self, pid: u32) -> Result<Option<File>> {
        open(
            self.log_file.as_deref(),
            self.log_fd,
            self.log_socket.as_deref(),
            pid,
        )
    }

    pub fn open_xml(&self, pid: u32) -> Result<Option<File>> {
        match self.xml {
            Some(false) => Ok(None),
            _ => open(
                self.xml_file.as_deref(),
                self.xml_fd,
                self.xml_socket.as_deref(),
                pid,
            ),
        }
    }
}

fn open(
    name: Option<&str>,
    descriptor: Option<RawFd>,
    socket: Option<&str>,
    pid: u32,
) -> Result<Option<File>> {
    /// That of `valgrind-listener`.
    const DEFAULT_PORT: u16 = 1500;
    if let Some(address) = socket {
        let stream = match address.contains(':') {
            true => TcpStream::connect(address),
            false => TcpStream::connect((address, DEFAULT_PORT)),
        };
        let stream = stream.with_context(|| format!("cannot connect to {address}"))?;
        return Ok(Some(OwnedFd::from(stream).into()));
    }
    let Some(name) = name else {
        return descriptor.map(copy).transpose();
    };
    let path = expanded(name, pid)?;
    let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(Some(file))
}

fn copy(descriptor: RawFd) -> Result<File> {
    // SAFETY: it is only duplicated, which fails if it is not open.
    let copy = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
    Ok(copy
        .with_context(|| format!("cannot write to descriptor {descriptor}"))?
        .into())
}

fn expanded(name: &str, pid: u32) -> Result<PathBuf> {
    let (mut path, mut rest) = (String::new(), name);
    while let Some((before, after)) = rest.split_once('%') {
        path += before;
        let variable = after
            .strip_prefix("q{")
            .and_then(|inside| inside.split_once('}'));
        let value;
        (value, rest) = match (after.split_at_checked(1), variable) {
            (Some(("%", rest)), _) => ("%".to_owned(), rest),
            (Some(("p", rest)), _) => (pid.to_string(), rest),
            (Some(("n", rest)), _) => ("1".to_owned(), rest),
            (_, Some((variable, rest))) => {
                let value = env::var(variable);
                (
                    value.with_context(|| format!("{name} needs ${variable}"))?,
                    rest,
                )
            }
            _ => bail!("{name} has a % that is not %p, %n, %q{{NAME}} or %%"),
        };
        path += &value;
    }
    Ok((path + rest).into())
}
