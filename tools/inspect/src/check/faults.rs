//! What the checker does about a fault: on one of its guards, or one that ends the process.

use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use kerf_records::check::{Act, Event};
use libc::{siginfo_t, ucontext_t};

use super::crashes::{self, Outcome};
use super::ledger::{self, Access, Block, Home};
use super::report::caught;
use super::{
    FORKED_AMONG_THREADS, FULL_DEPTH, exact, fills, report, requests, scope, slots, zones,
};
use crate::mark::pages::PageMap;
use crate::process::Tool;
use crate::process::signals::{self, Verdict, Watch};
use crate::sys::{self, clib, cpu, errno};
use crate::{process, stack};

pub const WATCH: Watch = Watch {
    first,
    before_death,
    after_abort,
};

fn first(info: &siginfo_t, context: &mut ucontext_t) -> Verdict {
    if exact::claims(info, context) {
        return Verdict::Resume;
    }
    if !signals::is_fault(info) {
        return Verdict::Foreign;
    }
    if requests::try_serve(info, context) {
        return Verdict::Resume;
    }
    let (mut verdict, mut is_explained) = (Verdict::Foreign, false);
    if matches!(info.si_signo, libc::SIGSEGV | libc::SIGBUS) {
        if let Some((kind, block)) = cpu::wild_pointers(info, context).find_map(fills::source) {
            caught(context, |stack| report::crash(kind, block.as_ref(), stack));
            is_explained = true;
        }
        // SAFETY: a fault has an address.
        verdict = on_guard(unsafe { info.si_addr() }.addr(), context);
    }
    match verdict {
        Verdict::Resume => {}
        Verdict::Fatal => crashes::record_fault(info, context, true),
        Verdict::Foreign => crashes::record_fault(info, context, is_explained),
    }
    verdict
}

fn on_guard(address: usize, context: &mut ucontext_t) -> Verdict {
    let Some(block) = ledger::in_slot_at(address).filter(|block| slots::is_guard(block, address))
    else {
        return Verdict::Foreign;
    };
    let access = Access::of_fault(context);
    let is_later_use = !block.is_live() && scope::is_program_code(cpu::program_counter(context));
    if !block.was_reported(access) || is_later_use {
        // A loop has crossed the red zone on its way to the guard.
        let is_overflow = block.is_live() && access == Access::Write && address > block.address;
        // SAFETY: it is live.
        let first = is_overflow.then(|| unsafe { zones::overflow(&block) });
        let address = first.flatten().unwrap_or(address);
        caught(context, |stack| {
            report::access(&block, address, access, Act::Instruction, stack)
        });
    }
    if !process::uninterrupted(|| slots::allow(&block, address, access)) {
        return Verdict::Fatal;
    }
    exact::resume_watching_freed(&block, address, context);
    Verdict::Resume
}

/// Reports damage to a block that is held, whether live or freed.
pub fn inspect(block: &Block) {
    // SAFETY: only a freed block in a slot cannot be read.
    unsafe {
        match block.home {
            _ if block.is_inherited() && FORKED_AMONG_THREADS.load(Relaxed) => {}
            _ if block.is_live() && !is_readable(block) => {}
            _ if block.is_live() => zones::verify(block),
            Home::Heap { .. } => zones::verify_poison(block),
            Home::Slot { .. } => {}
        }
    }
}

/// A program that protects its block takes the zones in the same pages with it.
fn is_readable(block: &Block) -> bool {
    let ends = [zones::front(block).start, zones::tail(block).end - 8];
    !block.address.is_multiple_of(sys::page_size()) && block.size < sys::page_size()
        || ends.into_iter().all(crate::sys::maps::is_readable)
}

/// A process that is stopped is checked as if it had exited. One that crashes has no leaks to speak
/// of, but the damage that led to it may not have been noticed yet.
fn before_death(info: &siginfo_t, context: &ucontext_t) {
    let signal = info.si_signo;
    if signal == libc::SIGABRT || signals::FAULTS.contains(&signal) {
        return cpu::on_spare_stack(|| report_death(signal, context));
    }
    if process::take_last_turn() {
        // The signal's frame has holes, with stale words in them that would hide leaks.
        let (registers, sp) = cpu::interrupted_registers(context);
        let frame = ptr::from_ref(context).addr();
        let signal_stack = &context.uc_stack;
        let signal_stack =
            signal_stack.ss_sp.addr()..signal_stack.ss_sp.addr() + signal_stack.ss_size;
        if cpu::was_in_system_call(context) {
            super::finish(sp, registers);
        } else if signal_stack.contains(&frame) && !signal_stack.contains(&sp) {
            let word_count = (signal_stack.end - frame) / size_of::<usize>();
            // SAFETY: the signal's frame, with every register, reaches the top of that stack.
            let saved = unsafe { slice::from_raw_parts(frame as *const usize, word_count) };
            super::finish(sp - cpu::RED_ZONE_BYTES, saved);
        } else {
            super::finish(frame, &[]);
        }
        process::end_last_turn();
    }
}

fn report_death(signal: i32, context: &ucontext_t) {
    let is_inside_checker = process::is_inside_allocator();
    // The damage comes first, as it may be the cause. It cannot be looked for halfway through a call.
    if !is_inside_checker {
        inspect_all();
    }
    let outcome = crashes::report_unless_recovered(Some(context));
    if is_inside_checker && outcome != Outcome::Reported {
        let reason = format!(
            "it died of signal {signal} inside the checker, which may be out of memory or overwritten"
        );
        return report::send(|_| Event::Unfinished(reason));
    }
    let stack = stack::capture_interrupted(context, FULL_DEPTH);
    report::send(|draft| Event::Crashed {
        signal,
        stack: draft.stack(stack),
        is_reported: outcome == Outcome::Reported,
    });
}

fn after_abort() {
    if process::owns_memory() {
        cpu::on_spare_stack(|| {
            inspect_all();
            report::send(|_| Event::Inspected);
        });
    }
}

/// A forked child leaves the blocks that it has inherited to its parent.
pub fn before_exec() {
    let inspect_own = || inspect_those(|block| !block.is_inherited());
    if Tool::chosen() == Tool::Check && process::owns_memory() {
        errno::preserve(|| cpu::on_spare_stack(inspect_own));
    }
}

pub fn inspect_all() {
    inspect_those(|_| true);
}

fn inspect_those(is_wanted: fn(&Block) -> bool) {
    let inspect_each = || {
        ledger::each_held(&PageMap::open(&[]), |block| {
            if is_wanted(block) {
                inspect(block);
            }
        });
    };
    if clib::is_single_threaded() {
        process::uninterrupted(inspect_each);
    } else if !process::is_inside_allocator() {
        _ = super::stop_world(0, |_| inspect_each());
    }
}
