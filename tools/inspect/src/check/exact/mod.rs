//! Accesses that a guard page misses: those in a block's own page, and later uses of a freed block.
//!
//! A block must be aligned, so up to 15 bytes lie between its end and its guard, and its start has
//! none. For a while after it is made its own page is therefore closed too. Each access faults, is
//! compared with the block's bounds, and is then run as a single step with the page open:
//!
//! ```text
//!   closed ── SIGSEGV or SIGSYS ──► open, stepping ── SIGTRAP ──► closed
//! ```
//!
//! The kernel must never meet a closed page. So it is told to turn each system call from outside
//! this library into `SIGSYS`. Plain I/O is then made as a single step, and any other call ends every
//! watch. That holds only for one thread, so only a process with one thread has watches, and needs no
//! lock for them. Nothing may block `SIGSYS` and then call the C library's kernel entries without
//! [`end_all`].

mod budget;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use budget::Budget;
pub use budget::take_skipped_count;
use kerf_records::check::Act;
use libc::{PROT_NONE, PROT_READ, PROT_WRITE, SIGSEGV, SIGSYS, SIGTRAP, siginfo_t, ucontext_t};

use super::ledger::{self, Access, Block};
use super::{report, scope, settings, slots};
use crate::process::{self, signals};
use crate::stack;
use crate::sys::{self, clib, cpu, stepping};

/// A larger block may be a stack, on which no signal could be delivered.
const LARGEST: usize = 2048;
/// Further before a block, a read is more likely an allocator's probe of the page than a slip.
const NEAREST_FRONT: usize = 64;
/// How far out from `malloc` to look for the program's own code.
const CALLERS: usize = 4;
/// Each watch that outlasts a system call costs as much as a step, so only the latest do.
const KEPT_OVER_SYSTEM_CALL: usize = 4;
const WATCH_COUNT: usize = 64;

struct Watch {
    /// The block's, or zero.
    address: AtomicUsize,
    page: AtomicUsize,
    size: AtomicUsize,
    /// An index into [`Budget::ALL`].
    budget_index: AtomicUsize,
    step_count: AtomicUsize,
    is_open: AtomicBool,
}

/// The latest blocks, in a ring.
static WATCHES: [Watch; WATCH_COUNT] = [const {
    Watch {
        address: AtomicUsize::new(0),
        page: AtomicUsize::new(0),
        size: AtomicUsize::new(0),
        budget_index: AtomicUsize::new(0),
        step_count: AtomicUsize::new(0),
        is_open: AtomicBool::new(false),
    }
}; _];
static BEGUN: AtomicUsize = AtomicUsize::new(0);
static IS_DISABLED: AtomicBool = AtomicBool::new(false);
static IS_STEPPING: AtomicBool = AtomicBool::new(false);
static IS_WATCHING: AtomicBool = AtomicBool::new(false);
/// The kernel reads this at each system call.
static IS_DIVERTING: AtomicBool = AtomicBool::new(false);
/// The process for which the kernel does so. A child has to ask again.
static ARMED: AtomicU32 = AtomicU32::new(0);
/// A closed page does not count against `RLIMIT_DATA`, so the program may use up its share. This
/// mapping of a page for each watch is then given up, so that the pages can be opened again.
static QUOTA_RESERVE: AtomicUsize = AtomicUsize::new(0);

impl Watch {
    fn get_page(&self) -> Range<usize> {
        let start = self.page.load(Relaxed);
        start..start + sys::page_size()
    }

    fn get_budget(&self) -> Budget {
        Budget::ALL[self.budget_index.load(Relaxed)]
    }

    fn is_on(&self) -> bool {
        self.address.load(Relaxed) != 0
    }

    fn close(&self) -> bool {
        self.is_open.store(false, Relaxed);
        slots::protect(self.get_page(), PROT_NONE)
    }

    fn open(&self) {
        self.is_open.store(true, Relaxed);
        if !slots::protect(self.get_page(), PROT_READ | PROT_WRITE) {
            IS_DISABLED.store(true, Relaxed);
            if let reserve @ 1.. = QUOTA_RESERVE.swap(0, Relaxed) {
                // SAFETY: nothing uses the mapping.
                unsafe { sys::unmap(reserve, WATCH_COUNT * sys::page_size()) };
                end_all();
                slots::protect(self.get_page(), PROT_READ | PROT_WRITE);
            }
        }
    }

    /// A freed block stays read-only until a write to it has been reported.
    fn end(&self) {
        if let address @ 1.. = self.address.swap(0, Relaxed) {
            let is_freed = matches!(self.get_budget(), Budget::Freed);
            match ledger::find_in_slot(address) {
                Some(block) if is_freed && !block.was_reported(Access::Write) => {
                    slots::protect(self.get_page(), PROT_READ);
                }
                _ => self.open(),
            }
        }
    }

    /// Opens the page for one instruction if the budget allows, and else for good.
    fn open_for_step(&self) {
        let budget = self.get_budget();
        match budget.try_charge(
            self.size.load(Relaxed),
            self.step_count.fetch_add(1, Relaxed),
        ) {
            true => self.open(),
            false => self.end(),
        }
    }
}

#[inline]
fn is_available() -> bool {
    stepping::IS_POSSIBLE
        && clib::is_single_threaded()
        && !IS_DISABLED.load(Relaxed)
        && settings().exact_steps > 0
}

/// Watches a block that is ready for the program, if it is guarded and that is worth it.
#[inline]
pub fn begin(address: usize) {
    if is_available()
        && let Some(block) = ledger::find_in_slot(address)
        && (1..=LARGEST).contains(&block.size)
    {
        consider(&block);
    }
}

#[inline(never)]
fn consider(block: &Block) {
    let path = |frame: &kerf_records::Frame| Some(&*stack::module(frame.module()?)?.path);
    let mut callers = block
        .allocated
        .frames()
        .iter()
        .take(CALLERS)
        .filter_map(path)
        .peekable();
    let is_loaders = callers.peek().is_some_and(|path| stack::is_loader(path));
    if !is_loaders && callers.any(scope::is_program_path) {
        try_watch(
            block,
            block.address,
            Budget::classify(block),
            sys::blocked_signals,
        );
    }
}

/// Watches the page at `address` of a block that has been opened after a use, if it is a freed one.
pub fn watch_freed(block: &Block, address: usize) {
    try_watch_freed(block, address, sys::blocked_signals);
}

/// The same in the handler of the fault. If there is then a watch, the handler ends here.
pub fn resume_watching_freed(block: &Block, address: usize, context: &mut ucontext_t) {
    // SAFETY: the kernel's mask is the set's first word.
    let blocked = unsafe { (&raw const context.uc_sigmask).cast::<u64>().read() };
    if try_watch_freed(block, address, || blocked) {
        // SAFETY: the caller has nothing left to do. The C library's way back is a system call.
        unsafe { stepping::resume(context) };
    }
}

fn try_watch_freed(block: &Block, address: usize, get_blocked: impl Fn() -> u64) -> bool {
    let is_in_block = (block.address..block.address + block.size).contains(&address);
    // A process that stops at a misuse must have no closed page.
    is_available() && settings().stop.is_none() && !block.is_live() && is_in_block && {
        end(block.address);
        try_watch(block, address, Budget::Freed, get_blocked)
    }
}

fn try_watch(block: &Block, address: usize, budget: Budget, get_blocked: impl Fn() -> u64) -> bool {
    if !budget.try_charge(block.size, 0) || !can_catch_signals(get_blocked()) || !arm() {
        return false;
    }
    // A signal ends every watch, and must not meet one that is half begun.
    sys::without_signals(|| {
        let watch = &WATCHES[BEGUN.fetch_add(1, Relaxed) % WATCHES.len()];
        watch.end();
        if IS_DISABLED.load(Relaxed) {
            return;
        }
        watch.address.store(block.address, Relaxed);
        watch
            .page
            .store(sys::round_down(address, sys::page_size()), Relaxed);
        watch.size.store(block.size, Relaxed);
        watch.budget_index.store(budget as usize, Relaxed);
        watch.step_count.store(0, Relaxed);
        IS_WATCHING.store(true, Relaxed);
        IS_DIVERTING.store(true, Relaxed);
        if !watch.close() {
            watch.end();
        }
    });
    true
}

/// The mask changes only by a system call or for a handler, and either ends every watch.
fn can_catch_signals(blocked: u64) -> bool {
    let can_catch = |signal| signals::is_caught(signal) && blocked & sys::signal_bit(signal) == 0;
    [SIGSEGV, SIGTRAP, SIGSYS].into_iter().all(can_catch)
}

fn arm() -> bool {
    let pid = rustix::process::getpid().as_raw_pid() as u32;
    if ARMED.load(Relaxed) != pid && process::owns_memory() {
        if QUOTA_RESERVE.load(Relaxed) == 0 {
            QUOTA_RESERVE.store(
                sys::map(WATCH_COUNT * sys::page_size()).unwrap_or(0),
                Relaxed,
            );
        }
        match QUOTA_RESERVE.load(Relaxed) != 0 && stepping::divert_system_calls(&IS_DIVERTING) {
            true => ARMED.store(pid, Relaxed),
            false => IS_DISABLED.store(true, Relaxed),
        }
    }
    ARMED.load(Relaxed) == pid
}

/// Comes before the checker itself touches a guarded block.
#[inline]
pub fn end(address: usize) {
    if IS_WATCHING.load(Relaxed) {
        WATCHES
            .iter()
            .filter(|watch| watch.address.load(Relaxed) == address)
            .for_each(Watch::end);
    }
}

#[inline]
pub fn end_all() {
    if IS_WATCHING.load(Relaxed) {
        WATCHES.iter().for_each(Watch::end);
        IS_DIVERTING.store(false, Relaxed);
        IS_WATCHING.store(false, Relaxed);
    }
}

/// No block is watched from now on.
pub fn give_up() {
    end_all();
    IS_DISABLED.store(true, Relaxed);
}

/// Deals with a signal if a watch has raised it. Any other ends every watch.
pub fn claims(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    // Another signal must not meet a watch that is half opened or closed. Returning restores the mask.
    let mask = IS_WATCHING
        .load(Relaxed)
        .then(|| sys::block_signals(u64::MAX));
    let is_own = match (info.si_signo, info.si_code) {
        // SAFETY: a fault has an address.
        (SIGSEGV, 1..) => on_access(unsafe { info.si_addr() }.addr(), context),
        (SIGTRAP, libc::TRAP_TRACE) if IS_STEPPING.swap(false, Relaxed) => {
            stepping::set(context, false);
            let open = WATCHES
                .iter()
                .filter(|watch| watch.is_on() && watch.is_open.load(Relaxed));
            open.for_each(|watch| _ = watch.close());
            IS_DIVERTING.store(IS_WATCHING.load(Relaxed), Relaxed);
            true
        }
        (SIGSYS, stepping::DIVERTED) if IS_WATCHING.load(Relaxed) => {
            on_system_call(context);
            true
        }
        _ => false,
    };
    if !is_own {
        end_all();
        // The signal may have interrupted a step, whose trap would come after the handler's own steps.
        if IS_STEPPING.load(Relaxed) && stepping::is_set(context) {
            IS_STEPPING.store(false, Relaxed);
            stepping::set(context, false);
        }
        mask.map(sys::block_signals);
    } else if IS_WATCHING.load(Relaxed) {
        // SAFETY: the handler has nothing left to do. The C library's way back is a system call.
        unsafe { stepping::resume(context) };
    }
    is_own
}

fn start_step(context: &mut ucontext_t) {
    if WATCHES
        .iter()
        .any(|watch| watch.is_on() && watch.is_open.load(Relaxed))
    {
        IS_STEPPING.store(true, Relaxed);
        stepping::set(context, true);
    }
}

fn on_system_call(context: &mut ucontext_t) {
    stepping::repeat_system_call(context);
    if stepping::is_plain_io(context) {
        let next_index = BEGUN.load(Relaxed) % WATCH_COUNT;
        let (newer, older) = WATCHES.split_at(next_index);
        let mut latest_first = older
            .iter()
            .chain(newer)
            .rev()
            .filter(|watch| watch.is_on());
        latest_first
            .by_ref()
            .take(KEPT_OVER_SYSTEM_CALL)
            .for_each(Watch::open_for_step);
        latest_first.for_each(Watch::end);
        if WATCHES.iter().any(Watch::is_on) {
            IS_DIVERTING.store(false, Relaxed);
            return start_step(context);
        }
    }
    end_all();
}

fn on_access(address: usize, context: &mut ucontext_t) -> bool {
    let is_hit = |watch: &&Watch| watch.is_on() && watch.get_page().contains(&address);
    let Some(watch) = WATCHES.iter().find(is_hit) else {
        return false;
    };
    let block = ledger::find(watch.address.load(Relaxed));
    if let Some(block) = block.filter(|block| is_misuse(block, address, context)) {
        let access = Access::of_fault(context);
        match block.is_live() {
            true => end_all(),
            false => IS_DIVERTING.store(false, Relaxed),
        }
        report::caught(context, |stack| {
            report::access(&block, address, access, Act::Instruction, stack)
        });
        IS_DIVERTING.store(IS_WATCHING.load(Relaxed), Relaxed);
    }
    if watch.is_on() {
        watch.open_for_step();
        start_step(context);
    }
    true
}

/// Red zones would notice a write too, but not who made it.
fn is_misuse(block: &Block, address: usize, context: &ucontext_t) -> bool {
    let pc = cpu::program_counter(context);
    if !block.is_live() {
        return !block.was_reported(Access::of_fault(context)) || scope::is_program_code(pc);
    }
    let is_before = (block.address - NEAREST_FRONT..block.address).contains(&address);
    // A wide aligned load may begin before the block that it is for.
    let is_rounded_down = || address.is_multiple_of(32) && stepping::is_wide_vector_instruction(pc);
    (address >= block.address + block.size || is_before && !is_rounded_down())
        && scope::is_program_code(pc)
}
