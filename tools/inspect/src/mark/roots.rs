//! Where a program can keep pointers outside the heap.
//!
//! That is all its writable and anonymous memory. Globals, stacks and thread-local storage are
//! there, and so are the registers of stopped threads.

use std::ops::Range;

use super::world::Stopped;
use crate::memory::private;
use crate::sys::maps::{Backing, Mapping};
use crate::sys::own_code;

unsafe extern "C" {
    /// The end of this library's data.
    static _end: u8;
}

pub struct Root {
    pub range: Range<usize>,
    /// Code that was generated at run time has pointers inside its instructions, at any address.
    pub is_code: bool,
}

/// The roots, less the ranges in `skipped`.
pub fn find(world: &Stopped, mut skipped: Vec<Range<usize>>) -> Vec<Root> {
    world.heap.regions(|region| skipped.push(region));
    skipped.extend(private::regions());
    skipped.push(own_code().start..&raw const _end as usize);
    skipped.sort_unstable_by_key(|range| range.start);

    let mut roots = Vec::new();
    let mut skipped = skipped.into_iter().peekable();
    let mut from = 0;
    for mapping in world.mappings.iter().filter(|found| holds_pointers(found)) {
        from = from.max(mapping.range.start);
        let is_code = mapping.executable;
        while let Some(gap) = skipped.next_if(|gap| gap.start < mapping.range.end) {
            roots.push(Root {
                range: from..gap.start,
                is_code,
            });
            from = from.max(gap.end);
        }
        roots.push(Root {
            range: from..mapping.range.end,
            is_code,
        });
    }
    roots.retain(|root| !root.range.is_empty());
    roots.extend(world.threads.iter().map(|thread| Root {
        range: thread.anchors(),
        is_code: false,
    }));
    roots
}

fn holds_pointers(mapping: &Mapping) -> bool {
    let name = mapping.path().unwrap_or_default();
    let is_anonymous = match &mapping.backing {
        Backing::Anonymous | Backing::Heap | Backing::Stack | Backing::Vsys(_) => true,
        Backing::Other(label) => label.starts_with("anon"),
        _ => name.starts_with("/dev/zero") || name.starts_with("/memfd:"),
    };
    // Reading a device's memory can have effects.
    let is_data = mapping.writable && !mapping.shared && !name.starts_with("/dev/");
    mapping.readable && (is_anonymous || is_data)
}
