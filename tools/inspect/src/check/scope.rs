//! Which code is under test: everything that is not installed in the system's directories.
//!
//! The costly checks are kept to that. The system's vector code also reads beyond blocks on purpose.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::stack;
use crate::sys::{self, elf};

pub fn is_program_path(path: &str) -> bool {
    let relative = path.strip_prefix("/usr").unwrap_or(path);
    let is_system = ["/lib", "/bin/", "/sbin/"]
        .iter()
        .any(|start| relative.starts_with(start));
    // The vDSO has a name without a directory.
    path.contains('/') && !is_system && !stack::is_loader(path) && !path.contains("/libc.so")
}

pub fn is_program_code(pc: usize) -> bool {
    !sys::own_code().contains(&pc) && stack::path_at(pc).is_some_and(is_program_path)
}

/// The objects under test that are loaded now.
pub fn list_program_objects() -> Vec<elf::Object> {
    let mut objects = Vec::new();
    elf::for_each(|object| {
        let first_segment = object.segments_of(libc::PT_LOAD).next();
        if first_segment.is_some_and(|(_, range)| is_program_code(range.start)) {
            objects.push(object);
        }
    });
    objects
}

static HAS_FORWARDING_MALLOC: AtomicBool = AtomicBool::new(false);

/// Runs at load.
pub fn detect_forwarding_malloc() {
    let program = elf::find_map(Some).and_then(elf::Object::symbols);
    HAS_FORWARDING_MALLOC.store(
        program.is_some_and(|symbols| symbols.defines("malloc")),
        Relaxed,
    );
}

/// Whether `malloc` is the program's own copy of kerf, whose frames then begin every stack.
pub fn has_forwarding_malloc() -> bool {
    HAS_FORWARDING_MALLOC.load(Relaxed)
}
