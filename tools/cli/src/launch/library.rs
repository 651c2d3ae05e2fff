//! Finding kerf's libraries at a path that LD_PRELOAD can hold.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};

/// Overrides the search.
const FOLDER_VARIABLE: &str = "KERF_LIBRARY_DIR";

#[derive(Clone, Copy)]
pub enum Library {
    /// The allocator alone.
    Allocator,
    /// The same heap with the checker and the profiler on top.
    Inspect,
}

impl Library {
    /// Looks in KERF_LIBRARY_DIR, or else inside this binary, beside it and in `../lib/kerf`.
    pub fn locate(self) -> Result<PathBuf> {
        let name = self.file_name();
        let folders = if let Some(folder) = env::var_os(FOLDER_VARIABLE) {
            vec![PathBuf::from(folder)]
        } else if let Some(contents) = self.embedded() {
            return cached_copy(name, contents);
        } else {
            let binary = env::current_exe().context("cannot tell where kerf is installed")?;
            vec![
                binary.with_file_name(""),
                binary.with_file_name("../lib/kerf"),
            ]
        };
        match folders
            .iter()
            .map(|at| at.join(name))
            .find(|at| at.exists())
        {
            Some(path) => preloadable(&path),
            None => bail!("{name} is not in {folders:?}; set {FOLDER_VARIABLE} to its folder"),
        }
    }

    /// Whether this process's LD_PRELOAD starts with it.
    pub fn is_preloaded(self) -> bool {
        let preload = env::var_os("LD_PRELOAD").unwrap_or_default();
        let first = env::split_paths(&preload).next();
        first.is_some_and(|path| path.ends_with(self.file_name()))
    }

    fn file_name(self) -> &'static str {
        match self {
            Self::Allocator => "libkerf.so.0",
            Self::Inspect => "libkerf_inspect.so",
        }
    }

    #[cfg(embedded)]
    fn embedded(self) -> Option<&'static [u8]> {
        Some(match self {
            Self::Allocator => include_bytes!(concat!(env!("OUT_DIR"), "/libkerf.so")),
            Self::Inspect => include_bytes!(concat!(env!("OUT_DIR"), "/libkerf_inspect.so")),
        })
    }

    #[cfg(not(embedded))]
    fn embedded(self) -> Option<&'static [u8]> {
        None
    }
}

/// An absolute path to the library at `path`, or to a copy if LD_PRELOAD would split that path.
pub fn preloadable(path: &Path) -> Result<PathBuf> {
    let unreadable = || format!("cannot read {}", path.display());
    let path = path.canonicalize().with_context(unreadable)?;
    if !has_separator(&path) {
        return Ok(path);
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let contents = fs::read(&path).with_context(unreadable)?;
    cached_copy(&name.replace([' ', ':'], "_"), &contents)
}

fn has_separator(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    bytes.contains(&b' ') || bytes.contains(&b':')
}

/// Keeps `contents` in the user's cache. The file must outlive this process, because the program's
/// children load it too.
fn cached_copy(name: &str, contents: &[u8]) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|cache| cache.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .with_context(|| format!("nowhere to keep {name}; set XDG_CACHE_HOME"))?;
    ensure!(
        !has_separator(&cache),
        "LD_PRELOAD cannot hold the space or colon in {}; set XDG_CACHE_HOME to another folder",
        cache.display()
    );
    let mut digest = DefaultHasher::new();
    digest.write(contents);
    let folder = cache.join(format!("kerf/{:016x}", digest.finish()));
    let path = folder.join(name);
    if !fs::metadata(&path).is_ok_and(|file| file.len() == contents.len() as u64) {
        publish(&folder, &path, contents)
            .with_context(|| format!("cannot write {}; set XDG_CACHE_HOME", path.display()))?;
    }
    Ok(path)
}

/// Writes by renaming, so that a run that starts meanwhile never loads half a library.
fn publish(folder: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(folder)?;
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(folder)?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}
