//! An object's dynamic symbol table.

use std::ffi::{CStr, c_char};
use std::ptr::with_exposed_provenance_mut as pointer;

use libc::{Elf64_Rela, Elf64_Sym};

use super::Object;

const DT_NULL: usize = 0;
const DT_PLTRELSZ: usize = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const DT_GNU_HASH: usize = 0x6fff_fef5;

const UNDEFINED: u16 = 0;
pub(super) const TYPE_BITS: u8 = 0xf;
pub(super) const STT_GNU_IFUNC: u8 = 10;

#[derive(Clone, Copy)]
pub struct Symbols {
    pub object: Object,
    dynamic: &'static [[usize; 2]],
    names: *const c_char,
    pub(super) table: *mut Elf64_Sym,
    index: Index,
}

#[derive(Clone, Copy)]
enum Index {
    /// Four words, a Bloom filter, the buckets, and a hash for each symbol from some point on.
    Gnu(*const u32),
    /// Two words, the buckets, and a link for each symbol.
    SystemV(*const u32),
}

impl Symbols {
    pub(super) fn of(object: Object) -> Option<Self> {
        let (_, range) = object.segments_of(libc::PT_DYNAMIC).next()?;
        // SAFETY: the segment is an array of tags and values.
        let dynamic = unsafe { std::slice::from_raw_parts(pointer(range.start), range.len() / 16) };
        let table = |tag| table_address(object, dynamic, tag);
        Some(Self {
            object,
            dynamic,
            names: pointer(table(DT_STRTAB)?),
            table: pointer(table(DT_SYMTAB)?),
            index: match table(DT_GNU_HASH) {
                Some(address) => Index::Gnu(pointer(address)),
                None => Index::SystemV(pointer(table(DT_HASH)?)),
            },
        })
    }

    /// Empty if it has none.
    pub fn soname(&self) -> &'static [u8] {
        self.value(DT_SONAME)
            .map_or(b"", |offset| self.text(offset))
    }

    pub fn defines(&self, name: &str) -> bool {
        self.definitions(name).next().is_some()
    }

    /// What the loader binds `name` to, if it looks in this object.
    pub fn address(&self, name: &str) -> Option<usize> {
        // SAFETY: `definitions` yields valid symbols.
        let symbol = unsafe { *self.definitions(name).next()? };
        let address = self.object.base.wrapping_add(symbol.st_value as usize);
        if symbol.st_info & TYPE_BITS != STT_GNU_IFUNC {
            return Some(address);
        }
        // SAFETY: the address is a resolver's, which may want to know what the processor can do.
        unsafe {
            let resolve = std::mem::transmute::<usize, extern "C" fn(u64, usize) -> usize>(address);
            Some(resolve(libc::getauxval(libc::AT_HWCAP), 0))
        }
    }

    /// The names that it takes from other objects, some more than once.
    pub fn imports(&self) -> impl Iterator<Item = &'static [u8]> {
        let undefined = self
            .references()
            .filter(|(symbol, _)| symbol.st_shndx == UNDEFINED);
        undefined.map(|(symbol, _)| self.text(symbol.st_name as usize))
    }

    /// Each symbol that the loader binds for it, and the address where it puts the result.
    pub(super) fn references(&self) -> impl Iterator<Item = (&'static Elf64_Sym, usize)> {
        let table = |address, size| -> Option<&[Elf64_Rela]> {
            let start = pointer(table_address(self.object, self.dynamic, address)?);
            // SAFETY: the dynamic section describes the table.
            Some(unsafe {
                std::slice::from_raw_parts(start, self.value(size)? / size_of::<Elf64_Rela>())
            })
        };
        let without_symbols = self.value(DT_RELACOUNT).unwrap_or(0);
        let data = table(DT_RELA, DT_RELASZ).and_then(|all| all.get(without_symbols..));
        let all = [table(DT_JMPREL, DT_PLTRELSZ), data]
            .into_iter()
            .flatten()
            .flatten();
        all.filter(|relocation| relocation.r_info >> 32 != 0)
            .map(|relocation| {
                // SAFETY: a relocation names one of the object's symbols.
                let symbol = unsafe { &*self.table.add((relocation.r_info >> 32) as usize) };
                (
                    symbol,
                    self.object.base.wrapping_add(relocation.r_offset as usize),
                )
            })
    }

    /// The entries that define `name`, one for each version.
    pub(super) fn definitions(&self, name: &str) -> impl Iterator<Item = *mut Elf64_Sym> {
        let mut next = self.index.first(name);
        std::iter::from_fn(move || self.next_in_chain(name, &mut next))
    }

    /// Every entry that defines a name.
    pub(super) fn all_definitions(&self) -> impl Iterator<Item = *mut Elf64_Sym> {
        let (index, table) = (self.index, self.table);
        let chains = index.buckets().flat_map(move |bucket| {
            let first = Some(index.word(bucket)).filter(|&number| number != 0);
            std::iter::successors(first, move |&number| index.after(number))
        });
        chains
            .map(move |number| table.wrapping_add(number as usize))
            // SAFETY: the chains list valid symbols.
            .filter(|&entry| unsafe { (*entry).st_shndx } != UNDEFINED)
    }

    /// `None` if the name is not ASCII.
    pub(super) fn get_name(&self, symbol: &Elf64_Sym) -> Option<&'static str> {
        let name = self.text(symbol.st_name as usize);
        // SAFETY: ASCII is valid UTF-8.
        name.is_ascii()
            .then(|| unsafe { str::from_utf8_unchecked(name) })
    }

    #[inline(never)]
    fn next_in_chain(&self, name: &str, next: &mut Option<u32>) -> Option<*mut Elf64_Sym> {
        loop {
            let number = (*next)?;
            *next = self.index.after(number);
            let entry = self.table.wrapping_add(number as usize);
            // SAFETY: the chains list valid symbols.
            let symbol = unsafe { &*entry };
            if symbol.st_shndx != UNDEFINED && self.has_name(symbol, name) {
                return Some(entry);
            }
        }
    }

    /// Most names differ in their first byte, so this measures none.
    fn has_name(&self, symbol: &Elf64_Sym, name: &str) -> bool {
        let start = self
            .names
            .wrapping_add(symbol.st_name as usize)
            .cast::<u8>();
        let mut wanted = name.bytes().chain([0]).enumerate();
        // SAFETY: it is a C string, and the comparison stops at its end.
        wanted.all(|(index, byte)| unsafe { *start.add(index) } == byte)
    }

    fn text(&self, offset: usize) -> &'static [u8] {
        // SAFETY: the object's own tables give the offset of a C string.
        unsafe { CStr::from_ptr(self.names.add(offset)) }.to_bytes()
    }

    fn value(&self, tag: usize) -> Option<usize> {
        value_of(self.dynamic, tag)
    }
}

fn value_of(dynamic: &[[usize; 2]], wanted: usize) -> Option<usize> {
    let mut entries = dynamic.iter().take_while(|[tag, _]| *tag != DT_NULL);
    entries.find_map(|&[tag, value]| (tag == wanted).then_some(value))
}

/// glibc's loader has added the base to these entries where they are writable, and musl's never.
fn table_address(object: Object, dynamic: &[[usize; 2]], tag: usize) -> Option<usize> {
    let value = value_of(dynamic, tag)?;
    Some(if object.contains(value) {
        value
    } else {
        object.base.wrapping_add(value)
    })
}

impl Index {
    fn word(self, index: u32) -> u32 {
        let (Self::Gnu(words) | Self::SystemV(words)) = self;
        // SAFETY: every index is worked out from the table's own counts.
        unsafe { *words.add(index as usize) }
    }

    fn buckets(self) -> std::ops::Range<u32> {
        let start = match self {
            Self::Gnu(_) => 4 + 2 * self.word(2),
            Self::SystemV(_) => 2,
        };
        start..start + self.word(0)
    }

    /// The first symbol in the chain that `name` would be in.
    #[inline(never)]
    fn first(self, name: &str) -> Option<u32> {
        let hash = match self {
            Self::Gnu(_) => Some(gnu_hash(name)).filter(|&hash| self.passes_filter(hash))?,
            Self::SystemV(_) => system_v_hash(name),
        };
        let bucket = hash.checked_rem(self.word(0))?;
        Some(self.word(self.buckets().start + bucket)).filter(|&symbol| symbol != 0)
    }

    /// The filter spares most look-ups the touch of any other page.
    fn passes_filter(self, hash: u32) -> bool {
        let first_word = 4 + 2 * ((hash / 64) & self.word(2).wrapping_sub(1));
        let is_set = |bit: u32| self.word(first_word + bit / 32 % 2) >> (bit % 32) & 1 == 1;
        is_set(hash) && is_set(hash >> (self.word(3) % 32))
    }

    fn after(self, symbol: u32) -> Option<u32> {
        let chains = self.buckets().end;
        match self {
            Self::Gnu(_) => {
                (self.word(chains + symbol - self.word(1)) & 1 == 0).then_some(symbol + 1)
            }
            Self::SystemV(_) => Some(self.word(chains + symbol)).filter(|&next| next != 0),
        }
    }
}

fn gnu_hash(name: &str) -> u32 {
    let step = |hash: u32, byte: u8| hash.wrapping_mul(33).wrapping_add(byte.into());
    name.bytes().fold(5381, step)
}

fn system_v_hash(name: &str) -> u32 {
    name.bytes().fold(0, |hash: u32, byte| {
        let hash = (hash << 4).wrapping_add(byte.into());
        (hash ^ (hash >> 24 & 0xf0)) & 0x0fff_ffff
    })
}
