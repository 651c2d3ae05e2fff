//! Asking one thread to stop, and how that thread answers.
//!
//! The signal is the one with which glibc repeats `setuid` in each thread. It lets no program
//! block, catch or wait for that one, so no thread can miss it and no program can notice it taken.
//!
//! A thread never stops inside the allocator, where a block may be half made and a lock held. It
//! says that it will stop, finishes its call, and stops then:
//!
//! ```text
//!   ASKED ──► PARKED        ASKED ──► FINISHING ──► PARKED        either ──► EXCUSED
//! ```

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use crate::mark::waits;
use crate::process;
use crate::sys::{self, STOP_SIGNAL as SIGNAL, cpu, errno, proc};

/// How long the threads have to stop.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// What a stopped thread holds. Its registers are on its stack, above `sp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Thread {
    pub sp: usize,
    /// The lowest address in use on the stack that it was on when it was asked to stop. That is
    /// not `sp`'s if the request was handled on its stack for signals.
    pub interrupted_sp: usize,
    pub handle: usize,
    /// Often only the kernel remembers where this is.
    signal_stack: usize,
    signal_stack_len: usize,
}

impl Thread {
    pub fn here(sp: usize) -> Self {
        let signal_stack = process::signal_stack::get_current();
        Self {
            sp,
            interrupted_sp: sp,
            // SAFETY: the call has no preconditions.
            handle: unsafe { libc::pthread_self() } as usize,
            signal_stack: signal_stack.ss_sp.addr(),
            signal_stack_len: signal_stack.ss_size,
        }
    }

    /// The part of its stack for signals that no handler is using.
    pub fn idle_signal_stack(&self) -> Range<usize> {
        match self.signal_stack_contains(self.sp) {
            true => self.signal_stack..self.sp,
            false => self.signal_stack..self.signal_stack.saturating_add(self.signal_stack_len),
        }
    }

    fn signal_stack_contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.signal_stack) < self.signal_stack_len
    }

    /// Words that keep the thread's stacks alive, should those be blocks.
    pub fn anchors(&self) -> Range<usize> {
        let start = ptr::from_ref(self).expose_provenance();
        start..start + size_of::<Self>()
    }
}

const ASKED: u32 = 0;
pub const FINISHING: u32 = 1;
pub const PARKED: u32 = 2;
const EXCUSED: u32 = 3;

pub struct Request {
    id: u32,
    /// The Release that stores PARKED pairs with the Acquire in `await_all`.
    state: AtomicU32,
    answer: OnceLock<Thread>,
}

/// Parked threads wait for this to change. Its Release pairs with their Acquire.
static EPOCH: AtomicU32 = AtomicU32::new(0);
/// Counts answers, so that the stopping thread can sleep until the next.
static ANSWERS: AtomicU32 = AtomicU32::new(0);
static GLIBC_HANDLER: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// A request that arrived while the thread was inside the allocator.
    static WAITING: Cell<*const Request> = const { Cell::new(ptr::null()) };
}

fn park_late() {
    // SAFETY: a request is not freed before it is answered.
    if let Some(request) = unsafe { WAITING.replace(ptr::null()).as_ref() } {
        sys::without_signals(|| {
            cpu::with_registers_spilled(&mut |sp| park(request, Thread::here(sp)))
        });
    }
}

/// Lets the parked threads go on.
pub fn release_all() {
    announce(&EPOCH);
}

impl Request {
    pub fn answer(&self) -> Option<Thread> {
        self.answer.get().copied()
    }

    pub fn withdraw(self: Box<Self>) {
        // A thread that has not answered may yet get its signal.
        if self.state.swap(EXCUSED, Relaxed) < PARKED {
            mem::forget(self);
        }
    }

    fn advance(&self, to: u32) -> bool {
        let step = |state| (state < PARKED).then_some(to);
        self.state.try_update(Release, Relaxed, step).is_ok()
    }
}

fn park(request: &Request, thread: Thread) {
    let epoch = EPOCH.load(Acquire);
    _ = request.answer.set(thread);
    if request.advance(PARKED) {
        announce(&ANSWERS);
        while EPOCH.load(Acquire) == epoch {
            sleep_while(&EPOCH, epoch, Duration::from_secs(60));
        }
    }
}

extern "C" fn on_signal(signal: c_int, info: &libc::siginfo_t, context: *mut c_void) {
    // SAFETY: a queued signal has these fields, and only `ask` queues this one to its own process.
    // A request is not freed before it is answered.
    let request = unsafe {
        let ours = info.si_code == libc::SI_QUEUE && info.si_pid() == libc::getpid();
        ours.then(|| &*info.si_ptr().cast::<Request>())
    };
    match request {
        Some(request) if process::is_inside_allocator() => {
            WAITING.set(request);
            process::on_leaving(park_late);
            request.advance(FINISHING);
            announce(&ANSWERS);
        }
        Some(request) => {
            // SAFETY: a handler's third argument is a context.
            let context = unsafe { &*context.cast() };
            cpu::with_registers_spilled(&mut |sp| {
                let mut thread = Thread::here(sp);
                if thread.signal_stack_contains(sp) {
                    thread.interrupted_sp =
                        cpu::interrupted_registers(context).1 - cpu::RED_ZONE_BYTES;
                }
                park(request, thread);
            });
            errno::preserve(|| waits::note_stop(context));
        }
        None if GLIBC_HANDLER.load(Relaxed) > libc::SIG_IGN => {
            type Handler = extern "C" fn(c_int, &libc::siginfo_t, *mut c_void);
            // SAFETY: it was installed for this signal, with SA_SIGINFO.
            let handler: Handler = unsafe { mem::transmute(GLIBC_HANDLER.load(Relaxed)) };
            handler(signal, info, context);
        }
        None => {}
    }
}

/// glibc installs its own with its first thread, so this is done before every stop.
pub fn install_handler() {
    const SA_RESTORER: c_int = 0x0400_0000;
    let handler = on_signal as *const () as usize;
    let flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK | SA_RESTORER;
    let restorer = cpu::return_from_signal as *const () as usize;
    let (new, mut old) = ([handler, flags as usize, restorer, usize::MAX], [0; 4]);
    let (new_at, old_at) = (&raw const new as usize, &raw mut old as usize);
    let arguments = [SIGNAL as usize, new_at, old_at, 8, 0, 0];
    // SAFETY: both have the kernel's layout: handler, flags, restorer and mask.
    _ = unsafe { sys::syscall(libc::SYS_rt_sigaction, arguments) };
    if old[0] != handler {
        GLIBC_HANDLER.store(old[0], Relaxed);
    }
}

fn announce(word: &AtomicU32) {
    word.fetch_add(1, Release);
    sys::futex(word, libc::FUTEX_WAKE, i32::MAX as u32, None);
}

fn sleep_while(word: &AtomicU32, value: u32, limit: Duration) {
    sys::futex(word, libc::FUTEX_WAIT, value, Some(limit));
}

pub fn ask(id: u32) -> Box<Request> {
    let request = Box::new(Request {
        id,
        state: AtomicU32::new(ASKED),
        answer: OnceLock::new(),
    });
    let process = std::process::id() as usize;
    // The signal and an error, the code, the sender, and the value.
    let mut info = [0; size_of::<libc::siginfo_t>() / size_of::<usize>()];
    let (code, value) = (libc::SI_QUEUE as u32 as usize, &raw const *request as usize);
    info[..4].copy_from_slice(&[SIGNAL as usize, code, process, value]);
    // SAFETY: any bytes are a `siginfo_t`, and these have a queued signal's layout.
    let info: libc::siginfo_t = unsafe { mem::transmute(info) };
    if sys::queue_signal(id, &info) == Err(libc::ESRCH) {
        request.advance(EXCUSED);
    }
    request
}

pub fn await_all(requests: &[Box<Request>], state: u32, deadline: Instant) -> io::Result<()> {
    for request in requests {
        loop {
            let answers = ANSWERS.load(Acquire);
            if request.state.load(Acquire) >= state {
                break;
            }
            sleep_while(&ANSWERS, answers, Duration::from_millis(1));
            if ANSWERS.load(Acquire) == answers && never_runs_again(request.id) {
                request.advance(EXCUSED);
            } else if Instant::now() > deadline {
                let (id, seconds) = (request.id, PATIENCE.as_secs());
                let why = format!("thread {id} did not stop within {seconds} s");
                return Err(io::Error::other(why));
            }
        }
    }
    Ok(())
}

/// True of a thread that has ended, and of the kernel's workers for `io_uring`.
fn never_runs_again(id: u32) -> bool {
    const IO_WORKER: u32 = 0x10;
    match proc::stat(&format!("/proc/self/task/{id}/stat")) {
        Ok(stat) => matches!(stat.state, 'Z' | 'X') || stat.flags & IO_WORKER != 0,
        Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
    }
}
