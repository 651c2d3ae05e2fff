//! The heap's figures in glibc's formats. No lock is held while anything is written.

use std::ffi::c_int;
use std::fmt::{self, Write};

use super::Process;
use crate::heap::{ArenaStats, Caller, HEAP, Heap};
use crate::policy::Counter;
use crate::sys::Line;
use crate::sys::clib::{self, Mallinfo};

pub fn mallinfo2() -> Mallinfo<usize> {
    let (totals, mapped) = (HEAP.get_totals(Some(Process.thread())), &HEAP.arenas.mapped);
    Mallinfo {
        arena: totals.mapped,
        ordblks: totals.free_count,
        smblks: 0,
        hblks: mapped.count.get(),
        hblkhd: mapped.bytes.get(),
        usmblks: 0,
        fsmblks: 0,
        uordblks: totals.taken,
        fordblks: totals.mapped - totals.taken,
        keepcost: totals.dirty,
    }
}

/// The figures wrap, as glibc's do.
pub fn mallinfo() -> Mallinfo<c_int> {
    let wide = mallinfo2();
    Mallinfo {
        arena: wide.arena as c_int,
        ordblks: wide.ordblks as c_int,
        smblks: 0,
        hblks: wide.hblks as c_int,
        hblkhd: wide.hblkhd as c_int,
        usmblks: 0,
        fsmblks: 0,
        uordblks: wide.uordblks as c_int,
        fordblks: wide.fordblks as c_int,
        keepcost: wide.keepcost as c_int,
    }
}

/// A C stream.
struct Stream(*mut libc::FILE);

impl Write for Stream {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: whoever made this vouched for the stream.
        let written = unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
        if written == text.len() {
            Ok(())
        } else {
            Err(fmt::Error)
        }
    }
}

/// # Safety
/// `stream` is open for writing.
unsafe fn print(stream: *mut libc::FILE, write: fn(&mut Stream) -> fmt::Result) {
    super::tool::flush_cache();
    // Cancellation would unwind through frames that cannot allow it.
    clib::without_cancellation(|| _ = write(&mut Stream(stream)));
}

pub fn malloc_stats() {
    // SAFETY: it is glibc's own stream.
    unsafe { print(clib::standard_error(), write_stats) }
}

fn write_stats(out: &mut Stream) -> fmt::Result {
    let bytes = |out: &mut Stream, system: usize, in_use: usize| {
        writeln!(
            out,
            "system bytes     = {system:10}\nin use bytes     = {in_use:10}"
        )
    };
    let mapped = &HEAP.arenas.mapped;
    let (mut system, mut in_use) = (mapped.bytes.get(), mapped.bytes.get());
    for arena in HEAP.arenas.iter() {
        let stats = HEAP.get_arena_stats(arena);
        writeln!(out, "Arena {}:", arena.number())?;
        bytes(out, stats.mapped, stats.taken)?;
        system += stats.mapped;
        in_use += stats.taken;
    }
    writeln!(out, "Total (incl. mmap):")?;
    bytes(out, system, in_use)?;
    writeln!(out, "max mmap regions = {:10}", mapped.count.get_max())?;
    writeln!(out, "max mmap bytes   = {:10}", mapped.bytes.get_max())
}

/// # Safety
/// `stream` is open for writing.
pub unsafe fn malloc_info(options: c_int, stream: *mut libc::FILE) -> c_int {
    if options != 0 {
        return libc::EINVAL;
    }
    // SAFETY: by the caller's contract.
    unsafe { print(stream, write_info) };
    0
}

fn write_info(out: &mut Stream) -> fmt::Result {
    writeln!(out, r#"<malloc version="1">"#)?;
    for arena in HEAP.arenas.iter() {
        writeln!(out, "<heap nr=\"{}\">\n<sizes>", arena.number())?;
        for free in Heap::list_free_blocks(arena) {
            let (from, to, total, count) = (free.min_size, free.max_size, free.bytes, free.count);
            writeln!(
                out,
                r#"  <size from="{from}" to="{to}" total="{total}" count="{count}"/>"#
            )?;
        }
        writeln!(out, "</sizes>")?;
        write_totals(out, HEAP.get_arena_stats(arena), false)?;
        writeln!(out, "</heap>")?;
    }
    write_totals(out, HEAP.get_totals(None), true)?;
    writeln!(out, "</malloc>")
}

fn write_totals(out: &mut Stream, stats: ArenaStats, with_mapped: bool) -> fmt::Result {
    let mut total = |kind, count: usize, size: usize| {
        writeln!(
            out,
            r#"<total type="{kind}" count="{count}" size="{size}"/>"#
        )
    };
    if clib::glibc_version() < 43 {
        total("fast", 0, 0)?;
    }
    total("rest", stats.free_count, stats.mapped - stats.taken)?;
    if with_mapped {
        total(
            "mmap",
            HEAP.arenas.mapped.count.get(),
            HEAP.arenas.mapped.bytes.get(),
        )?;
    }
    let sizes = [
        ("system", "current", stats.mapped),
        ("system", "max", stats.max_mapped),
        ("aspace", "total", stats.mapped),
        ("aspace", "mprotect", stats.mapped),
    ];
    sizes.iter().try_for_each(|(element, kind, size)| {
        writeln!(out, r#"<{element} type="{kind}" size="{size}"/>"#)
    })
}

pub(super) extern "C" fn print_summary() {
    let crate::heap::Stats {
        live,
        idle,
        resident,
        mapped,
    } = super::stats();
    Line::print(format_args!(
        "kerf: {live} bytes live, {idle} idle, {resident} resident, {mapped} mapped"
    ));
    for &counter in Counter::ALL {
        if let count @ 1.. = HEAP.get_count(counter) {
            Line::print(format_args!("kerf: {} {count}", counter.name()));
        }
    }
}
