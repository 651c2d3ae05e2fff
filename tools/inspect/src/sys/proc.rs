//! Reading /proc. The calls are raw: the C library's allocate, and are cancellation points.

use std::io;

use procfs_core::FromRead;
use procfs_core::process::{Stat, StatM};
use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags, RawDir};

use super::Descriptor;

pub fn open(path: &str) -> io::Result<Descriptor> {
    Ok(rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty())?.into())
}

/// A whole file. Names in it need not be UTF-8.
pub fn text(path: &str) -> io::Result<String> {
    let (file, mut bytes) = (open(path)?, Vec::new());
    loop {
        bytes.try_reserve(4096)?;
        if rustix::io::read(&file, spare_capacity(&mut bytes))? == 0 {
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        }
    }
}

pub fn parsed<T: FromRead>(path: &str) -> io::Result<T> {
    T::from_read(text(path)?.as_bytes()).map_err(|_| io::ErrorKind::InvalidData.into())
}

pub fn stat(path: &str) -> io::Result<Stat> {
    parsed(path)
}

/// The process's own entry is empty once its first thread has exited, so this is the thread's.
pub fn sizes() -> io::Result<StatM> {
    parsed("/proc/thread-self/statm")
}

pub fn thread_ids() -> io::Result<Vec<u32>> {
    numbers_in("/proc/self/task")
}

/// The entries of a folder whose names are numbers.
pub fn numbers_in(folder: &str) -> io::Result<Vec<u32>> {
    let (mut numbers, mut buffer) = (Vec::new(), Vec::with_capacity(64 << 10));
    let mut entries = RawDir::new(open(folder)?, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next() {
        numbers.extend(entry?.file_name().to_string_lossy().parse::<u32>());
    }
    Ok(numbers)
}
