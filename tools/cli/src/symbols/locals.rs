//! The variables in a C or C++ function's frame, from DWARF.

use std::cell::OnceCell;

use gimli::{AttributeValue, DwAt, EndianSlice, NativeEndian, Operation, Register, UnitOffset};
use kerf_records::check::FrameOffsets;
use object::{Object, ObjectSection};
use rangemap::RangeMap;

use super::variables::Candidate;

type Bytes = EndianSlice<'static, NativeEndian>;
type RawEntry = gimli::DebuggingInformationEntry<Bytes>;

const STACK_POINTER: Register = if cfg!(target_arch = "aarch64") {
    gimli::AArch64::SP
} else {
    gimli::X86_64::RSP
};
const FRAME_POINTER: Register = if cfg!(target_arch = "aarch64") {
    gimli::AArch64::X29
} else {
    gimli::X86_64::RBP
};
/// Bounds a chain of typedefs or origins, which a damaged file could make circular.
const MAX_REFERENCE_DEPTH: usize = 32;

#[derive(Clone, Copy)]
enum Base {
    Cfa,
    StackPointer,
    FramePointer,
}

/// A base, and an offset from it.
type Location = (Base, i64);

struct Local {
    name: &'static str,
    location: Location,
    size: u64,
    is_in_scope: bool,
}

#[derive(Default)]
pub struct FrameLayout {
    /// Those that have one fixed location, in every scope of the function.
    variables: Vec<Local>,
    /// True for optimised C++.
    pub may_overlay_temporaries: bool,
    /// The size of the largest variable in scope that has no fixed location. LLVM may give none to a
    /// variable which shares another's memory.
    pub max_unlocated_size: u64,
}

impl FrameLayout {
    /// The variables, relative to the address that has these `offsets`.
    pub fn list_candidates(&self, offsets: FrameOffsets) -> Vec<Candidate<'static>> {
        let candidates = self.variables.iter().filter_map(|local| {
            let (base, offset) = local.location;
            let start = offset.checked_sub(match base {
                Base::Cfa => offsets.from_cfa,
                Base::StackPointer => offsets.from_stack_pointer,
                Base::FramePointer => offsets.from_frame_pointer,
            })?;
            Some(Candidate {
                name: local.name,
                range: start..start.checked_add_unsigned(local.size)?,
                is_in_scope: local.is_in_scope,
            })
        });
        candidates.collect()
    }
}

/// One file's debug information.
pub struct DebugInfo {
    dwarf: gimli::Dwarf<Bytes>,
    /// In the order of their offsets.
    units: Vec<Unit>,
    /// Indexes into `units`, by code address.
    unit_indexes: RangeMap<u64, usize>,
}

struct Unit {
    raw: gimli::Unit<Bytes>,
    /// By code address. It is built when first needed.
    functions: OnceCell<RangeMap<u64, UnitOffset>>,
}

/// An entry, with what is needed to follow its references.
#[derive(Clone)]
struct Entry<'a> {
    info: &'a DebugInfo,
    unit: &'a Unit,
    raw: RawEntry,
}

fn list_ranges(
    ranges: gimli::Result<gimli::RangeIter<Bytes>>,
) -> impl Iterator<Item = std::ops::Range<u64>> {
    let mut ranges = ranges.ok();
    // A linker leaves the functions that it has discarded at address zero.
    std::iter::from_fn(move || ranges.as_mut()?.next().ok()?)
        .map(|range| range.begin..range.end)
        .filter(|range| range.start != 0 && !range.is_empty())
}

impl DebugInfo {
    /// A compressed section counts as absent.
    pub fn read(file: &object::File<'static>) -> Option<Self> {
        let load_section = |id: gimli::SectionId| {
            let data = file
                .section_by_name(id.name())
                .and_then(|section| section.compressed_data().ok());
            let data = data.filter(|data| data.format == object::CompressionFormat::None);
            Ok::<_, gimli::Error>(Bytes::new(data.map_or(&[], |data| data.data), NativeEndian))
        };
        let dwarf = gimli::Dwarf::load(load_section).ok()?;
        let (mut headers, mut units, mut unit_indexes) =
            (dwarf.units(), Vec::new(), RangeMap::new());
        while let Some(raw) = headers
            .next()
            .ok()?
            .and_then(|header| dwarf.unit(header).ok())
        {
            unit_indexes
                .extend(list_ranges(dwarf.unit_ranges(&raw)).map(|range| (range, units.len())));
            units.push(Unit {
                raw,
                functions: OnceCell::new(),
            });
        }
        Some(Self {
            dwarf,
            units,
            unit_indexes,
        })
    }

    /// The frame of the function that is at `pc`.
    pub fn read_frame(&self, pc: u64) -> Option<FrameLayout> {
        let unit = &self.units[*self.unit_indexes.get(&pc)?];
        let root = self.get_entry(unit, unit.raw.header.root_offset())?;
        let AttributeValue::Language(language) = root.raw.attr_value(gimli::DW_AT_language)? else {
            return None;
        };
        // Other languages' variables may be parts of larger objects, which are copied as a whole.
        let dialect = language
            .static_string()?
            .strip_prefix("DW_LANG_C")
            .filter(|rest| !rest.starts_with(char::is_alphabetic))?;
        let functions = unit.functions.get_or_init(|| {
            let functions = root
                .list_descendants()
                .filter(|entry| entry.raw.tag() == gimli::DW_TAG_subprogram);
            functions
                .flat_map(|entry| {
                    entry
                        .list_code_ranges()
                        .map(move |range| (range, entry.raw.offset()))
                })
                .collect()
        });
        let function = self.get_entry(unit, *functions.get(&pc)?)?;
        let is_from_gcc = root
            .get_text(gimli::DW_AT_producer)
            .is_some_and(|producer| producer.starts_with("GNU"));
        let mut layout = function.collect_variables(pc);
        layout.may_overlay_temporaries &= dialect.starts_with("_plus_plus");
        if is_from_gcc {
            layout.max_unlocated_size = 0;
        }
        Some(layout)
    }

    fn get_entry<'a>(&'a self, unit: &'a Unit, offset: UnitOffset) -> Option<Entry<'a>> {
        Some(Entry {
            info: self,
            unit,
            raw: unit.raw.entry(offset).ok()?,
        })
    }
}

impl<'a> Entry<'a> {
    /// In depth-first order, with depths counted from this entry's.
    fn list_descendants(&self) -> impl Iterator<Item = Self> + use<'a> {
        let Self { info, unit, .. } = *self;
        let mut cursor = unit.raw.entries_at_offset(self.raw.offset()).ok();
        let entries = std::iter::from_fn(move || cursor.as_mut()?.next_dfs().ok()?.cloned());
        entries
            .skip(1)
            .take_while(|raw| raw.depth() > 0)
            .map(move |raw| Self { info, unit, raw })
    }

    fn list_code_ranges(&self) -> impl Iterator<Item = std::ops::Range<u64>> + use<> {
        list_ranges(self.info.dwarf.die_ranges(&self.unit.raw, &self.raw))
    }

    /// The entry that the attribute `name` refers to. After link-time optimisation it is in another unit.
    fn follow(&self, name: DwAt) -> Option<Self> {
        match self.raw.attr_value(name)? {
            AttributeValue::UnitRef(offset) => self.info.get_entry(self.unit, offset),
            AttributeValue::DebugInfoRef(offset) => {
                let units = &self.info.units;
                let index = units
                    .partition_point(|unit| unit.raw.header.debug_info_offset() <= Some(offset));
                let unit = units.get(index.checked_sub(1)?)?;
                self.info
                    .get_entry(unit, offset.to_unit_offset(&unit.raw.header)?)
            }
            _ => None,
        }
    }

    /// This entry and its abstract origins, which have an inlined variable's name and type.
    fn list_origins(&self) -> impl Iterator<Item = Self> + use<'a> {
        std::iter::successors(Some(self.clone()), |entry| {
            entry.follow(gimli::DW_AT_abstract_origin)
        })
        .take(MAX_REFERENCE_DEPTH)
    }

    fn get_text(&self, name: DwAt) -> Option<&'static str> {
        let text = self
            .info
            .dwarf
            .attr_string(&self.unit.raw, self.raw.attr_value(name)?);
        text.ok()?.to_string().ok()
    }

    fn is_variable(&self) -> bool {
        matches!(
            self.raw.tag(),
            gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter
        )
    }

    fn has_fixed_location(&self) -> bool {
        self.raw
            .attr_value(gimli::DW_AT_location)
            .is_some_and(|location| location.exprloc_value().is_some())
    }

    /// For a function.
    fn collect_variables(&self, pc: u64) -> FrameLayout {
        let frame_base = self.find_location(gimli::DW_AT_frame_base, None);
        let mut layout = FrameLayout::default();
        // Of the scopes that `pc` is in: the functions, and the variables that have a fixed location.
        let (mut functions, mut located) = (vec![self.clone()], Vec::new());
        // The depth of the outermost enclosing scope that `pc` is not in, and of a nested function.
        let (mut inactive_depth, mut nested_depth) = (None, None);
        for entry in self.list_descendants() {
            let depth = entry.raw.depth();
            inactive_depth = inactive_depth.filter(|&outer| outer < depth);
            nested_depth = nested_depth.filter(|&outer| outer < depth);
            let is_in_scope = inactive_depth.is_none();
            match entry.raw.tag() {
                _ if nested_depth.is_some() => {}
                gimli::DW_TAG_subprogram => nested_depth = Some(depth),
                // Only optimised code has these.
                gimli::DW_TAG_call_site | gimli::DW_TAG_GNU_call_site => {
                    layout.may_overlay_temporaries = true
                }
                gimli::DW_TAG_lexical_block | gimli::DW_TAG_inlined_subroutine if is_in_scope => {
                    match entry.list_code_ranges().any(|range| range.contains(&pc)) {
                        true => functions.extend(entry.follow(gimli::DW_AT_abstract_origin)),
                        false => inactive_depth = Some(depth),
                    }
                }
                _ if entry.is_variable() && entry.has_fixed_location() => {
                    located.extend(
                        entry
                            .list_origins()
                            .filter(|_| is_in_scope)
                            .map(|origin| origin.raw.offset()),
                    );
                    layout
                        .variables
                        .extend(entry.describe_variable(frame_base, is_in_scope));
                }
                _ => {}
            }
        }
        let declared = functions
            .iter()
            .flat_map(Self::list_origins)
            .flat_map(|function| function.list_descendants());
        let unlocated = declared.filter(|entry| {
            entry.is_variable()
                && !entry.has_fixed_location()
                && !located.contains(&entry.raw.offset())
        });
        layout.max_unlocated_size = unlocated
            .filter_map(|entry| entry.compute_variable_size())
            .max()
            .unwrap_or(0);
        layout
    }

    /// The location in the attribute `name`, if that is one operation.
    fn find_location(&self, name: DwAt, frame_base: Option<Location>) -> Option<Location> {
        let from_register = |register, offset| match register {
            STACK_POINTER => Some((Base::StackPointer, offset)),
            FRAME_POINTER => Some((Base::FramePointer, offset)),
            _ => None,
        };
        let mut operations = self
            .raw
            .attr_value(name)?
            .exprloc_value()?
            .operations(self.unit.raw.encoding());
        let location = match operations.next().ok()?? {
            Operation::CallFrameCFA => (Base::Cfa, 0),
            Operation::Register { register } if name == gimli::DW_AT_frame_base => {
                from_register(register, 0)?
            }
            Operation::FrameOffset { offset } => {
                (frame_base?.0, frame_base?.1.checked_add(offset)?)
            }
            Operation::RegisterOffset {
                register, offset, ..
            } => from_register(register, offset)?,
            _ => return None,
        };
        operations.next().ok()?.is_none().then_some(location)
    }

    fn describe_variable(&self, frame_base: Option<Location>, is_in_scope: bool) -> Option<Local> {
        Some(Local {
            location: self.find_location(gimli::DW_AT_location, frame_base)?,
            size: self.compute_variable_size()?,
            name: self
                .list_origins()
                .find_map(|origin| origin.get_text(gimli::DW_AT_name))
                .unwrap_or("unnamed"),
            is_in_scope,
        })
    }

    fn compute_variable_size(&self) -> Option<u64> {
        self.list_origins()
            .find_map(|origin| origin.follow(gimli::DW_AT_type))?
            .compute_type_size(0)
    }

    fn compute_type_size(&self, depth: usize) -> Option<u64> {
        let compute_inner_size = || {
            self.follow(gimli::DW_AT_type)
                .filter(|_| depth < MAX_REFERENCE_DEPTH)?
                .compute_type_size(depth + 1)
        };
        match (self.raw.attr_value(gimli::DW_AT_byte_size), self.raw.tag()) {
            (Some(size), _) => size.udata_value(),
            (
                None,
                gimli::DW_TAG_pointer_type
                | gimli::DW_TAG_reference_type
                | gimli::DW_TAG_rvalue_reference_type,
            ) => Some(size_of::<usize>() as u64),
            (None, gimli::DW_TAG_array_type) => {
                let mut dimensions = self.list_descendants();
                dimensions.try_fold(compute_inner_size()?, |size, dimension| {
                    size.checked_mul(dimension.count_elements()?)
                })
            }
            (
                None,
                gimli::DW_TAG_typedef
                | gimli::DW_TAG_const_type
                | gimli::DW_TAG_volatile_type
                | gimli::DW_TAG_restrict_type,
            ) => compute_inner_size(),
            _ => None,
        }
    }

    /// For one dimension of an array. `None` if it is not a constant.
    fn count_elements(&self) -> Option<u64> {
        let get_constant = |name| self.raw.attr_value(name)?.udata_value();
        get_constant(gimli::DW_AT_count)
            .or_else(|| get_constant(gimli::DW_AT_upper_bound)?.checked_add(1))
    }
}
