//! The program and its libraries, as the loader has them in memory.
//!
//! Names are looked up here and not with `dlsym`, which allocates, takes the loader's lock, and is
//! not in an old glibc. What is found is valid for as long as its object stays loaded.

mod patch;
mod symbols;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::with_exposed_provenance;

use libc::{Elf64_Phdr, dl_phdr_info};

pub use symbols::Symbols;

/// The address of a symbol that the process may lack, or null.
macro_rules! optional_import {
    ($name:ident) => {
        $crate::table_entry!(stringify!($name), concat!(".weak ", stringify!($name)))
    };
}
pub(crate) use optional_import;

/// Reads a symbol's entry in the global offset table, which the compiler would take to be non-null.
#[doc(hidden)]
#[macro_export]
macro_rules! table_entry {
    ($symbol:expr, $directive:expr) => {{
        let address: *const ();
        // SAFETY: the entry is filled in before any code runs.
        #[allow(unused_unsafe)]
        unsafe {
            ::std::arch::asm!(
                $directive,
                #[cfg(target_arch = "x86_64")]
                concat!("mov {0}, qword ptr [rip + ", $symbol, "@GOTPCREL]"),
                #[cfg(target_arch = "aarch64")]
                concat!("adrp {0}, :got:", $symbol, "\nldr {0}, [{0}, :got_lo12:", $symbol, "]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        address
    }};
}

#[derive(Clone, Copy)]
pub struct Object {
    /// What is added to an address in the file to get the address in memory.
    pub base: usize,
    pub segments: &'static [Elf64_Phdr],
    path: *const c_char,
}

/// Visits the objects in the order in which they were loaded, until there is a result.
pub fn find_map<T>(mut visit: impl FnMut(Object) -> Option<T>) -> Option<T> {
    let mut found = None;
    visit_until(&mut |object| {
        found = visit(object);
        found.is_some()
    });
    found
}

pub fn for_each(mut visit: impl FnMut(Object)) {
    visit_until(&mut |object| {
        visit(object);
        false
    });
}

/// The first definition of `name` outside kerf.
#[inline(never)]
pub fn first_definition(name: &str) -> Option<usize> {
    find_map(|object| (!object.holds_kerf()).then(|| object.symbols()?.address(name))?)
}

/// The definition of `name` that kerf's hides.
pub fn next_definition(name: &str) -> Option<usize> {
    let mut is_after_kerf = false;
    find_map(|object| {
        let is_candidate = is_after_kerf;
        is_after_kerf |= object.holds_kerf();
        is_candidate.then(|| object.symbols()?.address(name))?
    })
}

type Visitor<'a> = &'a mut dyn FnMut(Object) -> bool;

fn visit_until(mut visitor: Visitor) {
    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded object, and `visitor` is the variable below.
        unsafe {
            let object = Object {
                base: (*info).dlpi_addr as usize,
                segments: std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()),
                path: (*info).dlpi_name,
            };
            (*visitor.cast::<Visitor>())(object).into()
        }
    }
    // SAFETY: `visit` gets the argument that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
}

/// Whether this code is in the executable, whose program headers follow its ELF header.
pub fn kerf_is_in_the_program() -> bool {
    unsafe extern "C" {
        safe static __ehdr_start: libc::Elf64_Ehdr;
    }
    // SAFETY: `getauxval` has no preconditions.
    let headers = unsafe { libc::getauxval(libc::AT_PHDR) };
    headers == (&raw const __ehdr_start).addr() as u64 + __ehdr_start.e_phoff
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.segments, other.segments)
    }
}

impl Object {
    pub fn containing(address: usize) -> Option<Self> {
        find_map(|object| object.contains(address).then_some(object))
    }

    /// The library that the kernel maps into every process. An emulator may not.
    pub fn vdso() -> Option<Self> {
        // SAFETY: the kernel gives the address of an ELF header, which its program headers follow.
        let (start, segments) = unsafe {
            let start = super::errno::preserve(|| libc::getauxval(libc::AT_SYSINFO_EHDR)) as usize;
            let header = with_exposed_provenance::<libc::Elf64_Ehdr>(start).as_ref()?;
            let first = with_exposed_provenance::<Elf64_Phdr>(start + header.e_phoff as usize);
            (
                start,
                std::slice::from_raw_parts(first, header.e_phnum.into()),
            )
        };
        let loaded = segments
            .iter()
            .find(|segment| segment.p_type == libc::PT_LOAD)?;
        Some(Self {
            base: start.wrapping_sub(loaded.p_vaddr as usize),
            segments,
            path: c"".as_ptr(),
        })
    }

    pub fn contains(self, address: usize) -> bool {
        self.segment_at(libc::PT_LOAD, address).is_some()
    }

    pub fn holds_kerf(self) -> bool {
        self.contains((visit_until as *const ()).addr())
    }

    /// Whether the loader finds kerf's symbols before this object's: not so if kerf came by `dlopen`.
    pub fn comes_after_kerf(self) -> bool {
        let first = find_map(|other| {
            let is_this = other == self;
            (is_this || other.holds_kerf()).then_some(!is_this)
        });
        first == Some(true)
    }

    /// The name by which `dlopen` knows it. The program's is empty.
    pub fn path(self) -> &'static CStr {
        // SAFETY: the loader keeps a C string for each object.
        unsafe { CStr::from_ptr(self.path) }
    }

    /// `None` in most static programs.
    pub fn symbols(self) -> Option<Symbols> {
        Symbols::of(self)
    }

    /// Each segment of a kind, with where it is in memory.
    pub fn segments_of(
        self,
        kind: u32,
    ) -> impl Iterator<Item = (&'static Elf64_Phdr, Range<usize>)> {
        let of_kind = self
            .segments
            .iter()
            .filter(move |segment| segment.p_type == kind);
        of_kind.map(move |segment| {
            let start = self.base.wrapping_add(segment.p_vaddr as usize);
            (segment, start..start + segment.p_memsz as usize)
        })
    }

    fn segment_at(self, kind: u32, address: usize) -> Option<(&'static Elf64_Phdr, Range<usize>)> {
        self.segments_of(kind)
            .find(|(_, range)| range.contains(&address))
    }
}
