//! Detecting processes that do not use glibc's malloc although nothing is preloaded.

use std::fs::File;
use std::path::Path;

use memchr::memmem;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol};

use super::trace::LoadedFiles;
use crate::launch::{Obstacle, Program};
use crate::text;

type Elf<'a> = ElfFile64<'a, Endianness>;

/// Text from each allocator's diagnostics, which remains in a stripped executable.
const EMBEDDED_ALLOCATORS: [(&str, &str); 4] = [
    ("jemalloc", "<jemalloc>: "),
    ("mimalloc", "mimalloc: warning: "),
    ("snmalloc", "Failed to initialise snmalloc"),
    ("tcmalloc", "tcmalloc: "),
];

/// One sentence for each executable that has another allocator.
pub fn describe_other_allocators(files: &LoadedFiles) -> Vec<String> {
    let descriptions = files.iter().filter_map(|(executable, libraries)| {
        if let Some(obstacle) = Obstacle::of(executable.as_os_str()) {
            return Some(obstacle.to_string());
        }
        let name = executable.display();
        if let Some(allocator) = inspect_file(executable, find_embedded_allocator) {
            return Some(format!(
                "{name} contains {allocator}, which no preloaded library replaces"
            ));
        }
        let library = libraries
            .iter()
            .find(|library| is_allocator_library(library))?;
        Some(format!(
            "{name} loads {}, which has its own allocator",
            library.display()
        ))
    });
    descriptions.map(|line| text::printable(&line)).collect()
}

/// The allocator that the loader would load for the program itself. It stops there, as for `ldd`.
pub fn find_linked_allocator(program: &Program) -> Option<String> {
    const ALLOCATORS: [&str; 5] = [
        "libkerf.",
        "libjemalloc",
        "libmimalloc",
        "libsnmalloc",
        "libtcmalloc",
    ];
    let mut command = program.command();
    command
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .env_remove("LD_PRELOAD");
    let listing = command.output().ok()?.stdout;
    let is_allocator = |word: &&str| ALLOCATORS.iter().any(|name| word.starts_with(name));
    String::from_utf8_lossy(&listing)
        .split_whitespace()
        .find(is_allocator)
        .map(text::printable)
}

fn is_allocator_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    // Before glibc 2.32 the loader exports a malloc too.
    let is_glibc = ["libc.so", "libc-2.", "ld-"]
        .iter()
        .any(|prefix| name.starts_with(prefix));
    let find_allocator = |elf: &Elf| {
        let defines_malloc = (elf.dynamic_symbols())
            .any(|symbol| symbol.name() == Ok("malloc") && !symbol.is_undefined());
        defines_malloc
            .then_some("malloc")
            .or_else(|| find_embedded_allocator(elf))
    };
    !is_glibc && inspect_file(path, find_allocator).is_some()
}

/// A Rust global allocator, which need not export `malloc`. Other programs that contain one of
/// these, as CPython contains mimalloc, need not use it.
fn find_embedded_allocator(elf: &Elf) -> Option<&'static str> {
    if elf.section_by_name(".note.kerf").is_some() {
        return Some("kerf");
    }
    let constants = elf.section_by_name(".rodata")?.data().ok()?;
    let contains = |text: &str| memmem::find(constants, text.as_bytes()).is_some();
    if !contains("/rustc/") {
        return None;
    }
    let (name, _) = EMBEDDED_ALLOCATORS
        .into_iter()
        .find(|(_, text)| contains(text))?;
    Some(name)
}

fn inspect_file<T>(path: &Path, inspect: impl FnOnce(&Elf) -> Option<T>) -> Option<T> {
    // SAFETY: the mapping is only read, and the command that might truncate the file has ended.
    let contents = unsafe { memmap2::Mmap::map(&File::open(path).ok()?) }.ok()?;
    inspect(&Elf::parse(&*contents).ok()?)
}
