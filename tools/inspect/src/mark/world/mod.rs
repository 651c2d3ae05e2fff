//! Stopping every other thread, without ptrace.
//!
//! The locks are frozen while [`request`]s go out, and again once every thread has parked.

mod request;

use std::collections::HashSet;
use std::io;
use std::time::Instant;

use kerf::tool::Frozen;
pub use request::Thread;
use request::{FINISHING, PARKED, PATIENCE, Request, await_all};
use rustc_hash::FxBuildHasher;

use super::stacks;
use crate::memory::private;
use crate::stack;
use crate::sys::maps::{self, Mapping};
use crate::sys::{self, Freeze, Mutex, clib, cpu, errno, proc};

/// The process while only the calling thread runs. That thread may allocate and free.
pub struct Stopped {
    /// The calling thread is the last of them.
    pub threads: Vec<Thread>,
    pub mappings: Vec<Mapping>,
    pub heap: Frozen,
}

/// Held by the thread that is stopping the others.
static TURN: Mutex<()> = Mutex::new(());

/// The first in the lock order.
pub fn lock() -> &'static dyn Freeze {
    &TURN
}

/// Those that every tool uses, in lock order. They come after each tool's own.
pub fn common_locks() -> impl Iterator<Item = &'static dyn Freeze> {
    [
        crate::process::signals::lock(),
        stacks::lock(),
        stack::lock(),
    ]
    .into_iter()
    .chain(private::locks())
}

type Locks<'a> = &'a [&'static dyn Freeze];

fn each_lock(own: Locks, act: fn(&'static dyn Freeze)) {
    own.iter().copied().chain(common_locks()).for_each(act);
}

/// Runs `work` with every other thread stopped, and none of them holding one of the tool's `locks`.
/// All the caller's pointers are above `sp`.
pub fn stop<T>(sp: usize, locks: Locks, work: impl FnOnce(&Stopped) -> T) -> io::Result<T> {
    let _turn = TURN.lock();
    let mut work = Some(work);
    let mut result = Err(io::ErrorKind::Other.into());
    let mut attempt = || {
        let mut requests = Vec::new();
        let stopped = gather(&mut requests, locks).and_then(|heap| {
            let others = requests.iter().filter_map(|request| request.answer());
            Ok(Stopped {
                threads: others.chain([Thread::here(sp)]).collect(),
                mappings: maps::read()?,
                heap,
            })
        });
        result = stopped.map(|stopped| work.take().expect("called once")(&stopped));
        requests.into_iter().for_each(Request::withdraw);
        each_lock(locks, Freeze::thaw);
        request::release_all();
    };
    let careful = || sys::without_signals(|| cpu::on_spare_stack(&mut attempt));
    errno::preserve(|| clib::without_cancellation(careful));
    result
}

#[allow(clippy::vec_box, reason = "a signal carries the address")]
type Requests = Vec<Box<Request>>;

/// Threads are signalled with every lock frozen, so that none stops while it holds one.
fn gather(requests: &mut Requests, locks: Locks) -> io::Result<Frozen> {
    let freeze = || {
        each_lock(locks, Freeze::freeze);
        // SAFETY: this thread does not use the heap meanwhile.
        unsafe { kerf::tool::freeze() }
    };
    let heap = freeze();
    if clib::is_single_threaded() {
        return Ok(heap);
    }
    request::install_handler();
    let deadline = Instant::now() + PATIENCE;
    let mut known = HashSet::with_hasher(FxBuildHasher);
    known.insert(sys::thread_id());
    // One that had not answered yet may have started another.
    loop {
        let before = requests.len();
        let new = proc::thread_ids()?
            .into_iter()
            .filter(|&id| known.insert(id));
        requests.extend(new.map(request::ask));
        if requests.len() == before {
            break;
        }
        await_all(&requests[before..], FINISHING, deadline)?;
    }
    drop(heap);
    each_lock(locks, Freeze::thaw);
    await_all(requests, PARKED, deadline)?;
    Ok(freeze())
}
