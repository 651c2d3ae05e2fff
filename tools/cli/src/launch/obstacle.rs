//! Telling from a program's file that a preloaded malloc would not serve it.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, ptr};

use nix::sys::statvfs::{FsFlags, fstatvfs};
use nix::unistd::{getgid, getuid};
use object::read::elf::{FileHeader, ProgramHeader, Sym};
use object::{Endianness, ReadCache, elf};

/// The kernel reads this much of a `#!` line, and follows this many interpreters.
const SHEBANG_BYTES: u64 = 256;
const INTERPRETERS: usize = 5;

const MACHINE: elf::Machine = if cfg!(target_arch = "aarch64") {
    elf::EM_AARCH64
} else {
    elf::EM_X86_64
};

const HAS_OWN_KERF: &str = "has kerf compiled in as its malloc, which comes before a preloaded one";

/// Reads as a sentence: "/bin/busybox is statically linked, so ...".
#[derive(Debug)]
pub struct Obstacle {
    file: PathBuf,
    /// The script that `file` interprets.
    script: Option<PathBuf>,
    reason: &'static str,
}

impl Obstacle {
    pub fn of(program: &OsStr) -> Option<Self> {
        find(program)
    }

    /// A program's own copy of kerf forwards its calls to the checker and the profiler.
    pub fn stops_tools(&self) -> bool {
        self.reason != HAS_OWN_KERF
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        if let Some(script) = &self.script {
            write!(f, ", which interprets {},", script.display())?;
        }
        write!(f, " {}", self.reason)
    }
}

/// A file that cannot be found or read shows no obstacle: starting it gives the better error.
pub fn find(name: &OsStr) -> Option<Obstacle> {
    let program = which::which(name).ok()?;
    let mut path = program.clone();
    for _ in 0..=INTERPRETERS {
        let file = File::open(&path).ok()?;
        let mut head = Vec::new();
        (&file).take(SHEBANG_BYTES).read_to_end(&mut head).ok()?;
        if let Some(line) = head.strip_prefix(b"#!") {
            path = interpreter(line)?;
        } else if head.starts_with(b"\x7fELF\x01") {
            return Some(blame(
                path,
                program,
                "is a 32-bit program, and kerf is 64-bit",
            ));
        } else {
            let reason = privilege(&file, &path).or_else(|| linkage(file, &path))?;
            return Some(blame(path, program, reason));
        }
    }
    None
}

fn blame(file: PathBuf, program: PathBuf, reason: &'static str) -> Obstacle {
    let script = (program != file).then_some(program);
    Obstacle {
        file,
        script,
        reason,
    }
}

/// The program that a `#!` line runs, looking through env(1).
fn interpreter(line: &[u8]) -> Option<PathBuf> {
    let line = line.split(|&byte| byte == b'\n').next()?;
    let mut words = line
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    let first = words.next()?;
    if !first.ends_with(b"/env") {
        return Some(OsStr::from_bytes(first).into());
    }
    let name = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?;
    which::which(OsStr::from_bytes(name)).ok()
}

/// The loader ignores LD_PRELOAD only when starting the file really grants something.
fn privilege(file: &File, path: &Path) -> Option<&'static str> {
    if fstatvfs(file).ok()?.flags().contains(FsFlags::ST_NOSUID) {
        return None;
    }
    let metadata = file.metadata().ok()?;
    let has = |bit| metadata.mode() & bit != 0;
    if has(libc::S_ISUID) && metadata.uid() != getuid().as_raw() {
        Some("is setuid, so the loader ignores LD_PRELOAD")
    } else if has(libc::S_ISGID) && metadata.gid() != getgid().as_raw() {
        Some("is setgid, so the loader ignores LD_PRELOAD")
    } else if !getuid().is_root() && has_capabilities(path) {
        Some("has file capabilities, so the loader ignores LD_PRELOAD")
    } else {
        None
    }
}

fn has_capabilities(path: &Path) -> bool {
    let attribute = c"security.capability";
    CString::new(path.as_os_str().as_bytes()).is_ok_and(|path| {
        // SAFETY: both strings are terminated, and a size of 0 asks only for the length.
        unsafe { libc::getxattr(path.as_ptr(), attribute.as_ptr(), ptr::null_mut(), 0) > 0 }
    })
}

fn linkage(file: File, path: &Path) -> Option<&'static str> {
    let data = &ReadCache::new(file);
    let header = elf::FileHeader64::<Endianness>::parse(data).ok()?;
    let endian = header.endian().ok()?;
    if header.e_machine(endian) != MACHINE {
        return Some("is built for another processor");
    }
    let segments = header.program_headers(endian, data).ok()?;
    let loader = segments
        .iter()
        .find_map(|segment| segment.interpreter(endian, data).ok()?);
    match loader.map(String::from_utf8_lossy) {
        None if path.file_name()?.as_bytes().starts_with(b"ld-linux") => return None,
        None => return Some("is statically linked, so no library can be preloaded"),
        Some(loader) if loader.contains("ld-musl") => return Some("uses musl, not glibc"),
        Some(_) => {}
    }
    let sections = header.sections(endian, data).ok()?;
    let symbols = sections.symbols(endian, data, elf::SHT_DYNSYM).ok()?;
    // One read for all names, where the table's own lookup would make one for each.
    let names = sections.section(symbols.string_section()).ok()?;
    let names = object::read::elf::SectionHeader::data(names, endian, data).ok()?;
    let get_name = |symbol: &elf::Sym64<Endianness>| names.get(symbol.st_name(endian) as usize..);
    let forwards = || {
        symbols
            .iter()
            .filter_map(get_name)
            .any(|name| name.starts_with(b"kerf_tool_allocator_v1\0"))
    };
    symbols.iter().find_map(|symbol| {
        let name = get_name(symbol)?;
        if name.starts_with(b"__asan_init\0") || name.starts_with(b"__tsan_init\0") {
            Some("is built with a sanitizer, which has its own malloc")
        } else if name.starts_with(b"malloc\0") && !symbol.is_undefined(endian) {
            Some(if forwards() {
                HAS_OWN_KERF
            } else {
                "has its own malloc, which comes before a preloaded one"
            })
        } else {
            None
        }
    })
}
