//! The simulated kernel's threads, which are shuttle's.
//!
//! The model checker may switch threads before each step of a lock and around each system call. A
//! thread that waits on a futex runs again only if it is woken, so a lost wake-up is a deadlock.

use std::cell::RefCell;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use shuttle::sync::mpsc::{Sender, channel};

/// A futex's address, and how to wake one thread that waits there.
type Sleeper = (usize, Sender<()>);

thread_local! {
    static SLEEPERS: RefCell<Option<Vec<Sleeper>>> = const { RefCell::new(None) };
}

/// Runs the bodies as threads, in the order that shuttle chooses, until all have ended.
pub fn interleave(bodies: &[&(dyn Fn() + Sync)]) {
    SLEEPERS.set(Some(Vec::new()));
    shuttle::thread::scope(|scope| {
        for body in bodies {
            scope.spawn(body);
        }
    });
    SLEEPERS.set(None);
}

fn are_running() -> bool {
    SLEEPERS.try_with(|sleepers| sleepers.borrow().is_some()) == Ok(true)
        && !std::thread::panicking()
}

/// Lets the model checker run another thread.
pub fn switch() {
    if are_running() {
        shuttle::thread::sleep(Duration::ZERO);
    }
}

/// Tells the simulated threads apart, as they share one real one.
pub fn current() -> Option<usize> {
    are_running().then(|| usize::from(shuttle::current::me()) + 1)
}

/// Zeros are a valid one, which is not so of shuttle's atomics.
#[repr(transparent)]
pub struct Futex(AtomicU32);

impl Futex {
    pub const fn new(value: u32) -> Self {
        Self(AtomicU32::new(value))
    }
}

impl Deref for Futex {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        switch();
        &self.0
    }
}

pub(super) fn syscall(
    number: libc::c_long,
    arguments: [usize; 6],
    answer: impl FnOnce() -> Option<Result<usize, i32>>,
) -> Option<Result<usize, i32>> {
    if !are_running() {
        return None;
    }
    let [address, operation, value, limit, ..] = arguments;
    switch();
    let result = match (number, super::operation(operation)) {
        (libc::SYS_futex, libc::FUTEX_WAIT) if limit != 0 => {
            shuttle::thread::yield_now();
            Some(Err(libc::ETIMEDOUT))
        }
        (libc::SYS_futex, libc::FUTEX_WAIT) => Some(wait(address, value)),
        (libc::SYS_futex, libc::FUTEX_WAKE) => Some(Ok(wake(address, value))),
        _ => answer(),
    };
    switch();
    result
}

fn wait(address: usize, expected: usize) -> Result<usize, i32> {
    let (sender, receiver) = channel();
    // SAFETY: the caller has passed the address of a futex.
    let word = unsafe { &*ptr::with_exposed_provenance::<AtomicU32>(address) };
    if word.load(Relaxed) as usize != expected {
        return Err(libc::EAGAIN);
    }
    SLEEPERS.with_borrow_mut(|sleepers| sleepers.as_mut().unwrap().push((address, sender)));
    receiver.recv().unwrap();
    Ok(0)
}

fn wake(address: usize, most: usize) -> usize {
    let woken: Vec<_> = SLEEPERS.with_borrow_mut(|sleepers| {
        let sleepers = sleepers.as_mut().unwrap();
        let here = sleepers.extract_if(.., |sleeper| sleeper.0 == address);
        here.take(most).collect()
    });
    for (_, sender) in &woken {
        sender.send(()).unwrap();
    }
    woken.len()
}
