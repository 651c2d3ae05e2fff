//! Standing between the kernel and the program's signal handlers, unnoticed.
//!
//! The kernel has [`on_signal`] in place of each handler, with the program's flags and mask. A
//! signal that finds its thread inside a tool waits until the thread has left, so a handler may
//! call `exit`, `fork` or `free` as it can on glibc. A tool may also [`Watch`] signals first.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{mem, ptr};

use libc::{
    SA_ONSTACK, SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGABRT, SIGSEGV, sighandler_t,
    siginfo_t, sigset_t, ucontext_t,
};

use super::{inside, owns_memory};
use crate::sys::{self, Freeze, Mutex, cpu, errno, interpose};

type Action = libc::sigaction;

/// Those that an instruction can raise.
pub const FAULTS: [c_int; 6] = [
    SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
];
/// Those that cannot be caught, or whose default action leaves the process alive.
const NOT_FATAL: [c_int; 9] = [
    libc::SIGKILL,
    libc::SIGSTOP,
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGURG,
    libc::SIGWINCH,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];
const LAST_STANDARD: c_int = 31;

pub enum Verdict {
    /// The signal is the program's own business.
    Foreign,
    /// It has been dealt with, and the thread can go on.
    Resume,
    /// The process must end, whatever handler the program has.
    Fatal,
}

/// A tool's part in signals. `SIGSEGV` is then never blocked or ignored, or a fault would kill the
/// process without a word.
pub struct Watch {
    /// Sees each signal before the program does.
    pub first: fn(&siginfo_t, &mut ucontext_t) -> Verdict,
    /// Runs when a signal's default action is about to end the process.
    pub before_death: fn(&siginfo_t, &ucontext_t),
    /// Runs when the program's handler has returned to `abort`, which does not come back here.
    pub after_abort: fn(),
}

static WATCH: OnceLock<Watch> = OnceLock::new();
static IS_ACTIVE: AtomicBool = AtomicBool::new(false);

/// What the program has asked for, in one word that a handler can read at any time.
#[derive(Clone, Copy)]
struct Wanted {
    handler: sighandler_t,
    /// Of those that the kernel may have otherwise.
    flags: c_int,
}

const CHANGED_FLAGS: [c_int; 3] = [SA_SIGINFO, SA_RESETHAND, SA_ONSTACK];
const HANDLER_BITS: usize = 56;
static WANTED: [AtomicU64; 65] = [const { AtomicU64::new(0) }; _];
/// Keeps the kernel and `WANTED` in step. No handler of the program's runs while it is held.
static CHANGING: Mutex<()> = Mutex::new(());

impl Wanted {
    fn of(signal: c_int) -> Self {
        let word = WANTED[signal as usize].load(Relaxed) as usize;
        let flags =
            (CHANGED_FLAGS.iter().zip(HANDLER_BITS..)).filter(|(_, bit)| word >> bit & 1 != 0);
        Self {
            handler: word & ((1 << HANDLER_BITS) - 1),
            flags: flags.fold(0, |flags, (flag, _)| flags | flag),
        }
    }

    fn store(signal: c_int, action: &Action) {
        let flags = (CHANGED_FLAGS.iter().zip(HANDLER_BITS..))
            .filter(|(flag, _)| action.sa_flags & *flag != 0);
        let word = flags.fold(action.sa_sigaction, |word, (_, bit)| word | 1 << bit);
        WANTED[signal as usize].store(word as u64, Relaxed);
    }
}

pub fn lock() -> &'static dyn Freeze {
    &CHANGING
}

pub fn start(watch: Option<Watch>) {
    IS_ACTIVE.store(true, Relaxed);
    if let Some(watch) = watch {
        _ = WATCH.set(watch);
        sys::without_signals(|| {
            (1..=LAST_STANDARD)
                .filter(|&signal| is_watched(signal))
                .for_each(adopt)
        });
        sys::unblock_signals(sys::signal_bit(SIGSEGV));
    }
}

/// Whether a fault of this kind would come to the tool, unless it is blocked.
pub fn is_caught(signal: c_int) -> bool {
    is_watched(signal) && Wanted::of(signal).handler != SIG_IGN
}

fn is_watched(signal: c_int) -> bool {
    WATCH.get().is_some() && signal <= LAST_STANDARD && !NOT_FATAL.contains(&signal)
}

fn stand_in() -> sighandler_t {
    on_signal as *const () as usize
}

fn action(handler: sighandler_t) -> Action {
    Action {
        sa_sigaction: handler,
        // SAFETY: zeros are no flags, an empty mask and no restorer.
        ..unsafe { mem::zeroed() }
    }
}

/// Returns the kernel's action until now, or `None` with `errno` set.
fn tell_kernel(signal: c_int, new: Option<&Action>) -> Option<Action> {
    let (new, mut old) = (new.map_or(ptr::null(), ptr::from_ref), action(SIG_DFL));
    // SAFETY: any handler is this module's or the program's.
    (unsafe { sigaction::original()(signal, new, &mut old) } == 0).then_some(old)
}

/// Notes what the program wants, and gives that to the kernel in disguise.
fn install(signal: c_int, mut new: Action) -> Option<Action> {
    if new.sa_sigaction != stand_in() {
        Wanted::store(signal, &new);
    }
    let needs_stand_in = match new.sa_sigaction {
        SIG_DFL => is_watched(signal),
        // Ignoring is inherited across `exec`, and only the kernel can do that.
        SIG_IGN => is_watched(signal) && signal == SIGSEGV,
        _ => true,
    };
    if needs_stand_in {
        new.sa_flags |= if new.sa_sigaction == SIG_DFL {
            SA_ONSTACK
        } else {
            0
        };
        new.sa_flags = new.sa_flags & !SA_RESETHAND | SA_SIGINFO;
        new.sa_sigaction = stand_in();
    }
    new.sa_mask = sparing_faults(new.sa_mask);
    tell_kernel(signal, Some(&new))
}

/// Takes over an action that the kernel got in some other way.
fn adopt(signal: c_int) {
    let now = tell_kernel(signal, None).filter(|now| now.sa_sigaction != stand_in());
    now.and_then(|now| install(signal, now));
}

/// A child of `vfork` has its own handlers and its parent's memory.
fn stands_in_for(signal: c_int) -> bool {
    IS_ACTIVE.load(Relaxed) && (1..WANTED.len() as c_int).contains(&signal) && owns_memory()
}

/// A thread that is stopping the others holds the lock until each has answered its signal.
fn changing<T>(work: impl FnOnce() -> T) -> T {
    inside::uninterrupted(|| {
        sys::without_handlers(|| {
            let _turn = CHANGING.lock();
            work()
        })
    })
}

/// Does what `sigaction` does, and answers in the program's terms.
fn exchange(signal: c_int, new: Option<Action>) -> Option<Action> {
    let wanted = || WANTED.get(signal as usize).map(|_| Wanted::of(signal));
    let (wanted, old) = match new {
        Some(new) if stands_in_for(signal) => changing(|| (wanted(), install(signal, new))),
        _ => (wanted(), tell_kernel(signal, new.as_ref())),
    };
    let mut old = old?;
    if let Some(wanted) = wanted.filter(|_| old.sa_sigaction == stand_in()) {
        old.sa_sigaction = wanted.handler;
        old.sa_flags = CHANGED_FLAGS
            .iter()
            .fold(old.sa_flags, |flags, flag| flags & !flag)
            | wanted.flags;
    }
    Some(old)
}

/// For `signal` and its kin, which know best what flags they stand for.
fn adopting(signal: c_int, set: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let old = set();
    if old == libc::SIG_ERR {
        return old;
    }
    let old = if old == stand_in() {
        Wanted::of(signal).handler
    } else {
        old
    };
    if stands_in_for(signal) {
        errno::preserve(|| changing(|| adopt(signal)));
    }
    old
}

/// Whether running the same instruction again raises the signal again, or has to.
pub fn is_fault(info: &siginfo_t) -> bool {
    info.si_code > 0 && FAULTS.contains(&info.si_signo)
}

fn is_raised_by_abort(info: &siginfo_t) -> bool {
    // SAFETY: a signal from `tgkill` has a sender.
    info.si_signo == SIGABRT
        && info.si_code == libc::SI_TKILL
        && unsafe { info.si_pid() == libc::getpid() }
}

extern "C" fn on_signal(signal: c_int, info: &mut siginfo_t, context: &mut ucontext_t) {
    let watch = WATCH.get();
    let verdict = watch.map_or(Verdict::Foreign, |watch| {
        errno::preserve(|| (watch.first)(info, context))
    });
    let can_wait = !is_fault(info) && !is_raised_by_abort(info);
    let wanted = Wanted::of(signal);
    match (verdict, wanted.handler) {
        (Verdict::Resume, _) => {}
        (Verdict::Fatal, _) => die(info, context),
        _ if can_wait && inside::is_inside_allocator() && postpone(info, context) => {}
        (_, SIG_IGN) if can_wait => {}
        // The first process of a container is immune to what it does not handle.
        (_, SIG_DFL) if can_wait && std::process::id() == 1 => {}
        (_, SIG_DFL | SIG_IGN) => die(info, context),
        (_, handler) => {
            if wanted.flags & SA_RESETHAND != 0 {
                errno::preserve(|| exchange(signal, Some(action(SIG_DFL))));
            }
            type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
            // SAFETY: the kernel passes all three arguments to every handler.
            let handler: Handler = unsafe { mem::transmute(handler) };
            let is_abort = is_raised_by_abort(info);
            inside::handling(cpu::program_counter(context), || {
                handler(signal, info, ptr::from_mut(context).cast())
            });
            if let Some(watch) = watch.filter(|_| is_abort) {
                errno::preserve(watch.after_abort);
            }
        }
    }
}

/// Queues the signal again, blocked until the thread leaves the tool.
fn postpone(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    let signal = info.si_signo;
    // Returning restores the mask from the context.
    let before = sys::block_signals(u64::MAX);
    if sys::queue_signal(sys::thread_id(), info).is_err() {
        sys::block_signals(before);
        return false;
    }
    // SAFETY: the set is valid.
    unsafe { libc::sigaddset(&mut context.uc_sigmask, signal) };
    inside::unblock_on_leaving(signal);
    true
}

/// Neither the program nor a tool hears of the signal after this.
pub fn restore_default(signal: c_int) {
    tell_kernel(signal, Some(&action(SIG_DFL)));
}

fn die(info: &siginfo_t, context: &mut ucontext_t) {
    let signal = info.si_signo;
    if let Some(watch) = WATCH.get().filter(|_| owns_memory()) {
        (watch.before_death)(info, context);
    }
    sys::block_signals(u64::MAX);
    restore_default(signal);
    // It arrives as this handler returns, which leaves a truthful core dump. The mask that is then
    // restored may be the one from before a `sigsuspend`.
    // SAFETY: the set is valid, and `raise` has no preconditions.
    unsafe {
        libc::sigdelset(&mut context.uc_sigmask, signal);
        if sys::queue_signal(sys::thread_id(), info).is_err() {
            libc::raise(signal);
        }
    }
}

fn sparing_faults(mut mask: sigset_t) -> sigset_t {
    if WATCH.get().is_some() {
        // SAFETY: the set is valid.
        unsafe { libc::sigdelset(&mut mask, SIGSEGV) };
    }
    mask
}

/// # Safety
/// The mask is null or valid.
unsafe fn with_mask(
    how: c_int,
    mask: *const sigset_t,
    set: impl FnOnce(*const sigset_t) -> c_int,
) -> c_int {
    // SAFETY: by the caller's contract.
    match unsafe { mask.as_ref() } {
        Some(&mask) if how != libc::SIG_UNBLOCK => set(&sparing_faults(mask)),
        _ => set(mask),
    }
}

interpose! {
    original;

    fn sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int {
        let _ = original;
        let Some(before) = exchange(signal, new.as_ref().copied()) else {
            return -1;
        };
        old.as_mut().into_iter().for_each(|old| *old = before);
        0
    }

    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        adopting(signal, || original(signal, handler))
    }

    fn bsd_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        adopting(signal, || original(signal, handler))
    }

    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        adopting(signal, || original(signal, handler))
    }

    /// What `signal` becomes under `-std=c99`.
    fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        adopting(signal, || original(signal, handler))
    }

    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t {
        adopting(signal, || original(signal, handler))
    }

    fn sigprocmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
        with_mask(how, new, |new| original(how, new, old))
    }

    fn pthread_sigmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
        with_mask(how, new, |new| original(how, new, old))
    }
}
