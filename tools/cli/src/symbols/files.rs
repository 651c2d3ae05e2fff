//! Finding the file that a module was loaded from, which an upgrade may since have replaced.

use std::path::{Path, PathBuf};

use blazesym::helper::read_elf_build_id;
use kerf_records::Module;

use crate::processes::{DELETED, Process};

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    Deleted,
    Replaced,
    Unreadable,
}

impl Loss {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Deleted => "it was deleted after it was loaded",
            Self::Replaced => "it was replaced after it was loaded",
            Self::Unreadable => "it cannot be read",
        }
    }
}

/// A `process` that still has the module loaded keeps its file within reach.
pub fn locate(module: &Module, process: Option<&Process>) -> Result<PathBuf, Loss> {
    let path = Path::new(module.path.trim_end_matches(DELETED));
    let is_the_one = |candidate: &PathBuf| {
        candidate.is_file()
            && read_elf_build_id(candidate).is_ok_and(|id| {
                module.build_id.is_empty() || id.is_some_and(|id| *id == *module.build_id)
            })
    };
    let by_name = [Some(path.to_owned()), process.map(|own| own.resolve(path))];
    let mut by_name = by_name.into_iter().flatten();
    let found = if module.build_id.is_empty() {
        // Only the kernel can tell such a file from its successor.
        let mut kept = deleted_files(process, Some(path)).into_iter().peekable();
        match kept.peek().is_some() || module.path.ends_with(DELETED) {
            true => kept.find(is_the_one),
            false => by_name.rfind(is_the_one),
        }
    } else {
        (by_name.find(is_the_one))
            .or_else(|| deleted_files(process, None).into_iter().find(is_the_one))
            .or_else(|| Some(debug_file(&module.build_id)).filter(is_the_one))
    };
    found.ok_or_else(|| match path.try_exists() {
        Ok(false) => Loss::Deleted,
        _ if read_elf_build_id(path).is_ok() => Loss::Replaced,
        _ => Loss::Unreadable,
    })
}

/// Links to the code that a process runs from deleted files. Only root can follow those to libraries.
fn deleted_files(process: Option<&Process>, called: Option<&Path>) -> Vec<PathBuf> {
    let Some(process) = process else {
        return Vec::new();
    };
    let program = process.thread.exe().unwrap_or_default();
    let mappings = process.mapped_files().unwrap_or_default().into_iter();
    let links = mappings.filter_map(|(path, mapping)| {
        let name = Path::new(path.to_str()?.strip_suffix(DELETED)?);
        let (start, end) = mapping.address;
        let is_wanted = mapping.offset == 0 && called.is_none_or(|called| called == name);
        is_wanted.then(|| match path == program {
            true => process.entry("exe"),
            false => process.entry(&format!("map_files/{start:x}-{end:x}")),
        })
    });
    links.collect()
}

pub fn debug_file(build_id: &[u8]) -> PathBuf {
    let digits: String = build_id.iter().map(|byte| format!("{byte:02x}")).collect();
    let (folder, name) = digits.split_at(2);
    format!("/usr/lib/debug/.build-id/{folder}/{name}.debug").into()
}
