//! Which variable holds an address: a global by the symbol table, and a local by DWARF.

use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use kerf_records::Module;
use kerf_records::check::{Extent, FrameOffsets, Storage, Variable};
use memmap2::Mmap;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use rustc_hash::FxHashMap;

use super::locals::{DebugInfo, FrameLayout};
use super::{demangle, files};
use crate::text::shortened;

/// Other sections are often tables that the linker has gathered, and that are copied as a whole.
const DATA_SECTIONS: [&str; 4] = [".data", ".bss", ".rodata", ".data.rel.ro"];
/// How many symbols may overlap at one address.
const MAX_ALIASES: usize = 16;
/// An answer must fit in one cell of the mailbox.
const MAX_NAME_LEN: usize = 200;

/// A variable near the address in question.
pub struct Candidate<'a> {
    pub name: &'a str,
    /// Relative to that address.
    pub range: Range<i64>,
    pub is_in_scope: bool,
}

/// Opens each module when it is first asked about.
#[derive(Default)]
pub struct VariableFinder(FxHashMap<Module, Option<ModuleFile>>);

struct ModuleFile {
    object: object::File<'static>,
    debug_info: OnceCell<Option<DebugInfo>>,
    /// By program counter.
    frames: FxHashMap<u64, FrameLayout>,
    /// In the order of their addresses.
    globals: Vec<(&'static str, Range<u64>)>,
}

impl VariableFinder {
    /// `address` is a global's address in the file, or with `offsets` the program counter of a frame.
    pub fn find_extent(
        &mut self,
        module: &Module,
        address: u64,
        offsets: Option<FrameOffsets>,
    ) -> Extent {
        let file = self
            .0
            .entry(module.clone())
            .or_insert_with(|| ModuleFile::open(module));
        let Some(file) = file else {
            return choose_extent(&[], Storage::Global);
        };
        let Some(offsets) = offsets else {
            let to_offset = |position: u64| position.wrapping_sub(address) as i64;
            let next_index = file
                .globals
                .partition_point(|(_, range)| range.start <= address);
            let neighbours = file
                .globals
                .iter()
                .take(next_index + 1)
                .skip(next_index.saturating_sub(MAX_ALIASES));
            let candidates = neighbours.map(|(name, range)| Candidate {
                name,
                range: to_offset(range.start)..to_offset(range.end),
                is_in_scope: true,
            });
            return choose_extent(&Vec::from_iter(candidates), Storage::Global);
        };
        let debug_info = file
            .debug_info
            .get_or_init(|| DebugInfo::read(&file.object));
        let read_frame = || debug_info.as_ref()?.read_frame(address);
        let frame = file
            .frames
            .entry(address)
            .or_insert_with(|| read_frame().unwrap_or_default());
        let mut extent = choose_extent(&frame.list_candidates(offsets), Storage::Stack);
        extent
            .variable
            .take_if(|variable| variable.size < frame.max_unlocated_size);
        // A temporary has no entry, and may lie anywhere within a variable that is not live yet.
        if frame.may_overlay_temporaries
            && let Some(variable) = &extent.variable
        {
            match variable.offset {
                0 => extent.range = 0..1,
                offset => {
                    extent.range.start = extent.range.start.max(1 - offset as i64);
                    extent.variable = None;
                }
            }
        }
        extent
    }
}

/// Variables of different scopes share memory, and a compiler may merge those scopes' calls. So the
/// variable that reaches furthest decides, provided that any at the address is in scope.
fn choose_extent(candidates: &[Candidate], storage: Storage) -> Extent {
    let edges = candidates
        .iter()
        .flat_map(|candidate| [candidate.range.start, candidate.range.end]);
    let start = edges
        .clone()
        .filter(|&edge| edge <= 0)
        .max()
        .unwrap_or(i32::MIN.into());
    let end = edges
        .filter(|&edge| edge > 0)
        .min()
        .unwrap_or(i32::MAX.into());
    let containing = candidates
        .iter()
        .filter(|candidate| candidate.range.contains(&0));
    let furthest = containing
        .clone()
        .max_by_key(|candidate| (candidate.range.end, candidate.is_in_scope));
    let chosen = furthest.filter(|_| containing.clone().any(|candidate| candidate.is_in_scope));
    Extent {
        range: start..end,
        variable: chosen.map(|Candidate { name, range, .. }| Variable {
            storage,
            name: shortened(&demangle(name), MAX_NAME_LEN),
            size: range.end.abs_diff(range.start),
            offset: range.start.unsigned_abs(),
        }),
    }
}

impl ModuleFile {
    /// Prefers a separate debug file, which has the full symbol table too.
    fn open(module: &Module) -> Option<Self> {
        let path = files::locate(module, None).ok()?;
        let own = map_file(&path)?;
        // The mapping is needed until the command ends.
        let bytes: &Mmap = Box::leak(Box::new(map_debug_file(module, &path, &own).unwrap_or(own)));
        let file = object::File::parse(&**bytes).ok()?;
        let is_data = |index| {
            (file
                .section_by_index(index)
                .and_then(|section| section.name()))
            .is_ok_and(|name| DATA_SECTIONS.contains(&name))
        };
        let mut globals: Vec<_> = (file.symbols().chain(file.dynamic_symbols()))
            .filter(|symbol| symbol.kind() == SymbolKind::Data && symbol.size() > 0)
            .filter(|symbol| symbol.section_index().is_some_and(is_data))
            .filter_map(|symbol| {
                // GCC numbers a function's static variables, as in `buffer.0`.
                let name = symbol.name().ok()?.split(['.', '@']).next()?;
                Some((
                    name,
                    symbol.address()..symbol.address().checked_add(symbol.size())?,
                ))
            })
            .collect();
        globals.sort_unstable_by_key(|(_, range)| range.start);
        Some(Self {
            frames: FxHashMap::default(),
            object: file,
            debug_info: OnceCell::new(),
            globals,
        })
    }
}

fn map_file(path: &Path) -> Option<Mmap> {
    // SAFETY: a linker replaces such a file and does not change it in place.
    unsafe { Mmap::map(&File::open(path).ok()?) }.ok()
}

fn map_debug_file(module: &Module, path: &Path, bytes: &[u8]) -> Option<Mmap> {
    let file = object::File::parse(bytes).ok()?;
    if file.has_debug_symbols() || module.build_id.is_empty() {
        return None;
    }
    let link = file.gnu_debuglink().ok().flatten();
    let linked = link.and_then(|(name, _)| Some(path.with_file_name(str::from_utf8(name).ok()?)));
    let has_same_id = |candidate: &Mmap| {
        object::File::parse(&**candidate)
            .is_ok_and(|debug| debug.build_id() == Ok(Some(&module.build_id)))
    };
    let paths = linked
        .into_iter()
        .chain([files::debug_file(&module.build_id)]);
    paths.filter_map(|path| map_file(&path)).find(has_same_id)
}
