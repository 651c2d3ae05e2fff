//! Shell completions and man pages, generated from the definitions that give `--help`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::{fs, io};

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::Cli;

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_long_help = "Example:\n  source <(kerf completions bash)")]
pub struct Completions {
    /// The shell that will read the script
    shell: clap_complete::Shell,
}

/// Write the man pages
#[derive(clap::Args)]
pub struct Manual {
    /// Where kerf.1 and a page for each subcommand go
    folder: PathBuf,
}

pub fn completions(args: Completions) -> Result<ExitStatus> {
    // The generator panics on a write error, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "kerf", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitStatus::default())
}

pub fn pages(Manual { folder }: Manual) -> Result<ExitStatus> {
    let mut kerf = Cli::command().disable_help_subcommand(true);
    kerf.build();
    fs::create_dir_all(&folder)
        .and_then(|()| write_pages(&kerf, &folder))
        .with_context(|| format!("cannot write man pages to {}", folder.display()))?;
    Ok(ExitStatus::default())
}

fn write_pages(command: &clap::Command, folder: &Path) -> io::Result<()> {
    // `make uninstall` knows these pages by the manual's name.
    let page = clap_mangen::Man::new(command.clone()).manual("Kerf Manual");
    let source = concat!("kerf ", env!("CARGO_PKG_VERSION"));
    page.source(source).generate_to(folder)?;
    let mut shown = command.get_subcommands().filter(|sub| !sub.is_hide_set());
    shown.try_for_each(|subcommand| write_pages(subcommand, folder))
}
