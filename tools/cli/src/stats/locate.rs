//! Finding the heaps in another process by the ELF note that each carries.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Error, Result, anyhow, bail};
use bytemuck::Pod;
use object::NativeEndian;
use object::elf::{FileHeader64, PT_LOAD, PT_NOTE};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};
use procfs::ProcError;
use procfs::process::MMPermissions;

use crate::processes::{self, Process};
use kerf_table::{Table, VERSION};

type Header = FileHeader64<NativeEndian>;

/// Linkers put the program headers and the notes first, and keep them small.
const HEADERS_LEN: usize = 4096;
const MOST_NOTES: u64 = 64 << 10;

/// Reading it neither stops the process nor sends it anything.
pub struct Memory(File);

impl Memory {
    pub fn open(process: &Process) -> Result<Self> {
        process.thread.mem().map(Self).map_err(|error| match error {
            ProcError::PermissionDenied(_) => refusal(process.id),
            other => processes::explain(process.id, other),
        })
    }

    pub fn bytes(&self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.0.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    pub fn value<T: Pod>(&self, address: u64) -> io::Result<T> {
        Ok(bytemuck::pod_read_unaligned(
            &self.bytes(address, size_of::<T>())?,
        ))
    }
}

fn refusal(id: u32) -> Error {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let policy = match scope.trim() {
        "" | "0" => String::new(),
        scope => format!(", or kernel.yama.ptrace_scope, which is {scope}, forbids it"),
    };
    anyhow!(
        "process {id} may not be read: it is another user's or has changed its identity{policy}. \
         Run this as root, with CAP_SYS_PTRACE in a container"
    )
}

pub struct Heap {
    pub address: u64,
    pub table: Table,
}

/// None if it is not on kerf, and several if it has libraries with a copy each.
pub fn heaps(process: &Process, memory: &Memory) -> Result<Vec<Heap>> {
    let id = process.id;
    let files = (process.mapped_files()).map_err(|error| processes::explain(id, error))?;
    // Reading any other file's mapping might start a disk or a device.
    let code = (files.iter()).filter(|(_, mapping)| mapping.perms.contains(MMPermissions::EXECUTE));
    let code: std::collections::HashSet<_> = code.map(|(path, _)| path).collect();
    let starts =
        (files.iter()).filter(|(path, mapping)| mapping.offset == 0 && code.contains(path));

    let mut heaps = Vec::<Heap>::new();
    for (path, mapping) in starts {
        match note(memory, mapping.address.0) {
            Some((VERSION, description)) => {
                let heap = follow(memory, description).ok();
                heaps.extend(heap.filter(|new| heaps.iter().all(|old| old.address != new.address)));
            }
            Some((version, _)) => bail!(
                "process {id} has layout version {version}, and this kerf reads version {VERSION}: \
                 use the kerf command that came with {}",
                path.display()
            ),
            None => {}
        }
    }
    match code.iter().find(|path| is_kerf(path)) {
        Some(path) if heaps.is_empty() => bail!(
            "process {id} has an older kerf, which publishes no figures: restart it on this \
             release in place of {}",
            path.display()
        ),
        _ => Ok(heaps),
    }
}

fn is_kerf(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("libkerf.so") || name.starts_with("libkerf_inspect.so")
}

/// The type of kerf's note and the address of its description, in the object loaded at `start`.
fn note(memory: &Memory, start: u64) -> Option<(u32, u64)> {
    let bytes = memory.bytes(start, HEADERS_LEN).ok()?;
    let endian = NativeEndian;
    let segments = (Header::parse(&*bytes)
        .ok()?
        .program_headers(endian, &*bytes))
    .ok()?;
    let of_kind = |kind| {
        segments
            .iter()
            .filter(move |each| each.p_type(endian) == kind)
    };
    let first = of_kind(PT_LOAD).next()?;
    let bias = start.wrapping_sub(first.p_vaddr(endian).wrapping_sub(first.p_offset(endian)));
    of_kind(PT_NOTE).find_map(|segment| {
        let address = bias.wrapping_add(segment.p_vaddr(endian));
        let len = segment.p_memsz(endian).min(MOST_NOTES);
        let bytes = memory.bytes(address, len as usize).ok()?;
        let notes = NoteIterator::<Header>::new(endian, segment.p_align(endian), &bytes).ok()?;
        let note = notes
            .map_while(Result::ok)
            .find(|note| note.name() == b"kerf")?;
        let offset = note.desc().as_ptr().addr() - bytes.as_ptr().addr();
        Some((note.n_type(endian).0, address + offset as u64))
    })
}

/// The description is two distances, each from where it is stored.
fn follow(memory: &Memory, description: u64) -> io::Result<Heap> {
    let target = |at: u64| io::Result::Ok(at.wrapping_add_signed(memory.value::<i32>(at)?.into()));
    Ok(Heap {
        table: memory.value(target(description)?)?,
        address: memory.value(target(description + 4)?)?,
    })
}
