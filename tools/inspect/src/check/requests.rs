//! Memcheck's client requests: finding them in the program's code, and decoding them.
//!
//! A request is a fixed sequence of instructions that has no effect. At load its last instruction is
//! replaced by one that raises `SIGSEGV`, which the checker never lets the program block.

use std::{array, slice};

use libc::{PROT_EXEC, PROT_READ, PROT_WRITE, siginfo_t, ucontext_t};

use super::annotations::{self, NO_POOL};
use super::{FULL_DEPTH, fills};
use crate::sys::{self, cpu, elf, maps};
use crate::{process, stack};

/// Four rotations of `rdi`, and `xchg rbx, rbx`.
const SEQUENCE: [u8; 19] =
    *b"\x48\xc1\xc7\x03\x48\xc1\xc7\x0d\x48\xc1\xc7\x3d\x48\xc1\xc7\x33\x48\x87\xdb";
const TRAP_OFFSET: usize = 16;
/// `hlt`
const TRAP: u8 = 0xf4;

const RUNNING_ON_VALGRIND: usize = 0x1001;
const MALLOCLIKE_BLOCK: usize = 0x1301;
const FREELIKE_BLOCK: usize = 0x1302;
const CREATE_MEMPOOL: usize = 0x1303;
const DESTROY_MEMPOOL: usize = 0x1304;
const MEMPOOL_ALLOC: usize = 0x1305;
const MEMPOOL_FREE: usize = 0x1306;
const MEMPOOL_TRIM: usize = 0x1307;
const MOVE_MEMPOOL: usize = 0x1308;
const MEMPOOL_CHANGE: usize = 0x1309;
const MEMPOOL_EXISTS: usize = 0x130a;
const RESIZEINPLACE_BLOCK: usize = 0x130b;
const MAKE_MEM_NOACCESS: usize = 0x4d43_0000;
const MAKE_MEM_UNDEFINED: usize = MAKE_MEM_NOACCESS + 1;
const MAKE_MEM_DEFINED: usize = MAKE_MEM_NOACCESS + 2;
const MAKE_MEM_DEFINED_IF_ADDRESSABLE: usize = MAKE_MEM_NOACCESS + 11;

/// Runs while the process has one thread.
pub fn patch_objects(objects: &[elf::Object]) {
    let segments = objects
        .iter()
        .flat_map(|object| object.segments_of(libc::PT_LOAD));
    let code = segments.filter(|(header, _)| header.p_flags == libc::PF_R | libc::PF_X);
    for (_, range) in code.filter(|_| cfg!(target_arch = "x86_64")) {
        // SAFETY: the segment is loaded and readable.
        let bytes = unsafe { slice::from_raw_parts(range.start as *const u8, range.len()) };
        let offsets: Vec<_> = memchr::memmem::find_iter(bytes, &SEQUENCE).collect();
        for offset in offsets {
            write_trap(range.start + offset + TRAP_OFFSET);
        }
    }
}

fn write_trap(address: usize) {
    let page = sys::round_down(address, sys::page_size());
    // SAFETY: the page stays executable, and `try_serve` does what the replaced instruction did.
    unsafe {
        let protect = |access: i32| {
            sys::syscall(
                libc::SYS_mprotect,
                [page, sys::page_size(), access as usize, 0, 0, 0],
            )
        };
        if protect(PROT_READ | PROT_WRITE | PROT_EXEC).is_ok() {
            (address as *mut u8).write_volatile(TRAP);
            _ = protect(PROT_READ | PROT_EXEC);
        }
    }
}

/// Carries out the request that has raised this fault, if one has.
pub fn try_serve(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    let pc = cpu::program_counter(context);
    let is_request = info.si_code == libc::SI_KERNEL
        && maps::read_at(pc) == Some([TRAP, SEQUENCE[TRAP_OFFSET + 1], SEQUENCE[TRAP_OFFSET + 2]])
        && maps::read_at::<8>(pc - 8)
            .is_some_and(|before| SEQUENCE[..TRAP_OFFSET].ends_with(&before));
    if !is_request {
        return false;
    }
    let words = cpu::result_register(context) as *const usize;
    // SAFETY: the request passes an array of six words in that register.
    let words = array::from_fn(|index| unsafe { words.add(index).read_volatile() });
    let mut result = None;
    process::uninterrupted(|| cpu::on_spare_stack(|| result = serve(words, context)));
    cpu::finish_request(context, SEQUENCE.len() - TRAP_OFFSET, result);
    true
}

/// `None` leaves the result that the request has when Valgrind is absent.
fn serve(
    [request, first, second, third, fourth]: [usize; 5],
    context: &ucontext_t,
) -> Option<usize> {
    let capture_stack = || stack::capture_interrupted(context, FULL_DEPTH);
    let lock = || annotations::lock_for_request(cpu::interrupted_registers(context).1);
    let range = first..first.saturating_add(second);
    match request {
        // Pools often make their other requests only then.
        RUNNING_ON_VALGRIND => return Some(1),
        MEMPOOL_EXISTS => return Some(lock().has_pool(first).into()),
        MALLOCLIKE_BLOCK | FREELIKE_BLOCK if first == 0 => {}
        MALLOCLIKE_BLOCK => lock().allocate(NO_POOL, range, Some(third), capture_stack()),
        FREELIKE_BLOCK => lock().free(NO_POOL, first, capture_stack()),
        RESIZEINPLACE_BLOCK => lock().resize(first, third, fourth),
        CREATE_MEMPOOL => lock().create_pool(first, second),
        DESTROY_MEMPOOL => lock().destroy_pool(first, capture_stack()),
        MEMPOOL_ALLOC => lock().allocate(
            first,
            second..second.saturating_add(third),
            None,
            capture_stack(),
        ),
        MEMPOOL_FREE => lock().free(first, second, capture_stack()),
        MEMPOOL_TRIM => {
            lock().trim_pool(first, second..second.saturating_add(third), capture_stack())
        }
        MOVE_MEMPOOL => lock().move_pool(first, second),
        MEMPOOL_CHANGE => lock().move_block(first, second, third, fourth),
        MAKE_MEM_NOACCESS => lock().forbid(range),
        MAKE_MEM_UNDEFINED => lock().allow(range),
        MAKE_MEM_DEFINED => {
            lock().allow(range.clone());
            fills::erase_junk(range);
        }
        MAKE_MEM_DEFINED_IF_ADDRESSABLE => fills::erase_junk(range),
        _ => {}
    }
    None
}
