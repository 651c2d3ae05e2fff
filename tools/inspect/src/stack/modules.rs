//! The programs and libraries that have appeared in a stack, including those since unloaded.

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, slice};

use kerf_records::{Frame, Module};
use libc::{Elf64_Ehdr, Elf64_Phdr};

use crate::sys;
use crate::sys::maps;

/// Something that the loader has mapped now.
#[derive(Clone, PartialEq)]
pub struct Object {
    pub range: Range<usize>,
    /// What is added to an address in the file to get the address in memory.
    pub bias: usize,
    pub eh_frame_hdr: usize,
    name: usize,
}

/// glibc's `struct dl_find_object`.
#[repr(C)]
struct Found {
    flags: u64,
    start: usize,
    end: usize,
    link_map: *const LinkMap,
    eh_frame_hdr: usize,
    reserved: [u64; 7],
}

#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
}

type FindObject = unsafe extern "C" fn(usize, *mut Found) -> c_int;

/// In glibc from 2.35. Unlike `dl_iterate_phdr`, it takes no lock.
static FIND_OBJECT: OnceLock<FindObject> = OnceLock::new();

pub fn start() {
    program();
    // SAFETY: the name is terminated, and this is the function's type.
    let found: Option<FindObject> =
        unsafe { mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"_dl_find_object".as_ptr())) };
    found.map(|find| FIND_OBJECT.set(find));
}

/// The path of the file that the process runs. It is read at load, before any `chroot`.
pub fn program() -> &'static str {
    static PATH: OnceLock<String> = OnceLock::new();
    PATH.get_or_init(|| {
        let link = rustix::fs::readlink("/proc/self/exe", Vec::new()).unwrap_or_default();
        link.to_string_lossy().into_owned()
    })
}

impl Object {
    pub fn containing(address: usize) -> Option<Self> {
        let Some(find) = FIND_OBJECT.get() else {
            return Self::search(address);
        };
        // SAFETY: zeros are a valid `Found`, which on success points at a live link map.
        unsafe {
            let mut found: Found = mem::zeroed();
            (find(address, &mut found) == 0)
                .then(|| Self {
                    range: found.start..found.end,
                    bias: (*found.link_map).bias,
                    eh_frame_hdr: found.eh_frame_hdr,
                    name: (*found.link_map).name as usize,
                })
                // For a program with gaps between its segments, glibc gives only one of them.
                .and_then(|object| match object.range.contains(&object.eh_frame_hdr) {
                    true => Some(object),
                    false => Self::search(address),
                })
        }
    }

    fn search(address: usize) -> Option<Self> {
        let object = sys::elf::Object::containing(address)?;
        let mut loaded = segments(object.segments, libc::PT_LOAD, object.base);
        let first = loaded.next()?;
        let index = segments(object.segments, libc::PT_GNU_EH_FRAME, object.base).next();
        Some(Self {
            range: first.start..loaded.last().unwrap_or(first).end,
            bias: object.base,
            eh_frame_hdr: index.map_or(0, |index| index.start),
            name: object.path().as_ptr().expose_provenance(),
        })
    }

    fn describe(&self) -> Module {
        // SAFETY: the loader keeps the name while the object is loaded.
        let name = unsafe { CStr::from_ptr(self.name as *const c_char) }.to_string_lossy();
        // The program has no name here, and a relative one may be from another directory.
        let mapped = || {
            let mappings = maps::read().ok()?;
            Some(
                maps::containing(&mappings, self.range.start)?
                    .path()?
                    .to_owned(),
            )
        };
        let absolute = (!name.starts_with('/')).then(mapped).flatten();
        let absolute = absolute.or_else(|| name.is_empty().then(|| program().to_owned()));
        Module {
            path: absolute.unwrap_or_else(|| name.into_owned()),
            build_id: self.build_id().unwrap_or_default().to_vec(),
        }
    }

    fn build_id(&self) -> Option<&[u8]> {
        /// A name of 4 bytes, any length of contents, the type, and the name.
        fn contents(note: &[u8]) -> Option<&[u8]> {
            let len = u32::from_ne_bytes(*note.strip_prefix(b"\x04\0\0\0")?.first_chunk()?);
            let contents = note.get(8..)?.strip_prefix(b"\x03\0\0\0GNU\0")?;
            contents.get(..len as usize)
        }
        // SAFETY: the first page is loaded, and the program headers are read only if it has them.
        let headers = unsafe {
            let file = &*(self.range.start as *const Elf64_Ehdr);
            let (offset, count) = (file.e_phoff as usize, usize::from(file.e_phnum));
            if !file.e_ident.starts_with(b"\x7fELF")
                || offset + count * size_of::<Elf64_Phdr>() > sys::page_size()
            {
                return None;
            }
            slice::from_raw_parts((self.range.start + offset) as *const Elf64_Phdr, count)
        };
        let mut notes = segments(headers, libc::PT_NOTE, self.bias);
        notes.find_map(|notes| {
            // SAFETY: the segment is loaded.
            let notes = (maps::is_readable(notes.start))
                .then(|| unsafe { slice::from_raw_parts(notes.start as *const u8, notes.len()) })?;
            ((0..notes.len()).step_by(4)).find_map(|at| contents(&notes[at..]))
        })
    }
}

fn segments(headers: &[Elf64_Phdr], kind: u32, bias: usize) -> impl Iterator<Item = Range<usize>> {
    let of_kind = headers.iter().filter(move |header| header.p_type == kind);
    of_kind.map(move |header| {
        let start = bias.wrapping_add(header.p_vaddr as usize);
        start..start + header.p_memsz as usize
    })
}

pub struct Modules {
    all: Vec<&'static Module>,
    loaded: Vec<(Object, usize)>,
}

impl Modules {
    pub const fn new() -> Self {
        Self {
            all: Vec::new(),
            loaded: Vec::new(),
        }
    }

    pub fn get(&self, index: usize) -> Option<&'static Module> {
        self.all.get(index).copied()
    }

    /// A library keeps its number however often it is loaded.
    pub fn index_of(&mut self, object: &Object) -> Option<usize> {
        if let Some((_, index)) = self.loaded.iter().find(|(known, _)| known == object) {
            return Some(*index);
        }
        let module = object.describe();
        let index = self.all.iter().position(|known| **known == module);
        let index = index.or_else(|| {
            (self.all.len() < Frame::MODULES).then(|| {
                self.all.push(Box::leak(Box::new(module)));
                self.all.len() - 1
            })
        })?;
        self.loaded.push((object.clone(), index));
        Some(index)
    }

    /// The addresses of objects that have been unloaded since the last call.
    pub fn take_unloaded(&mut self) -> Vec<Range<usize>> {
        let is_gone = |(object, _): &mut (Object, usize)| {
            Object::containing(object.range.start).as_ref() != Some(object)
        };
        let gone = self.loaded.extract_if(.., is_gone);
        gone.map(|(object, _)| object.range).collect()
    }
}

/// The file that the code at `pc` is from, as the loader names it. This takes no lock of the tools'.
pub fn path_at(pc: usize) -> Option<&'static str> {
    // SAFETY: the loader keeps the name while the code can run.
    let name = unsafe { CStr::from_ptr(Object::containing(pc)?.name as *const c_char) };
    Some(if name.is_empty() {
        program()
    } else {
        name.to_str().ok()?
    })
}

pub fn is_loader(path: &str) -> bool {
    path.rsplit('/')
        .next()
        .is_some_and(|name| name.starts_with("ld-"))
}
