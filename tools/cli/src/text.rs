//! Sizes, counts and tables as people type and read them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};

/// Reads 4096, 0x1000, 4k and 1MiB. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).map_err(|error| error.to_string()),
        None => (parse_size::Config::new().with_binary().parse_size(text))
            .map_err(|error| error.to_string()),
    };
    size.map_err(|why| format!("{text:?} is not a size such as 4096, 0x1000, 4k or 1MiB: {why}"))
}

pub fn bytes(size: u64) -> String {
    bytesize::ByteSize(size).display().iec().to_string()
}

/// A count with its thousands set apart.
pub fn count(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", count(thousands), number % 1000),
    }
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.1} ms", seconds * 1000.0),
        _ => format!("{seconds:.2} s"),
    }
}

/// Escapes what could move a terminal's cursor or start a new line.
pub fn printable(name: &str) -> String {
    let mut safe = String::with_capacity(name.len());
    for character in name.chars() {
        if character.is_control() {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Cuts `name` to `width` characters, the last of which then shows that there was more.
pub fn shortened(name: &str, width: usize) -> String {
    match name.chars().nth(width) {
        Some(_) => name.chars().take(width - 1).chain(['…']).collect(),
        None => name.to_owned(),
    }
}

/// Lines up `rows`. `alignment` has `<` or `>` for each column.
pub fn table(alignment: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for (column, side) in table.column_iter_mut().zip(alignment.chars()) {
        column.set_padding((2, 0));
        if side == '>' {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// A file that people write, with its lines ended by `\n` whatever system saved it.
pub fn read_file(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Creates `path` and fills it, naming it in any error.
pub fn write_file(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let write = || {
        let mut file = BufWriter::new(File::create(path)?);
        fill(&mut file)?;
        anyhow::Ok(file.flush()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Fails before a long run, not after it, if `path` cannot be written. Changes nothing.
pub fn ensure_writable(path: &Path) -> Result<()> {
    let attempt = match path.metadata() {
        // Opening a pipe to try it would look like the end of the data to its reader.
        Ok(found) if !found.is_file() && !found.is_dir() => Ok(()),
        Ok(_) => File::options().append(true).open(path).map(drop),
        Err(_) => File::create_new(path).and_then(|_| std::fs::remove_file(path)),
    };
    attempt.with_context(|| format!("cannot write {}", path.display()))
}

/// Whether `error` only says that the reader of our output has gone, as `head` does.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    kind == Some(io::ErrorKind::BrokenPipe)
}
