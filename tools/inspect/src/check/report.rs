//! Naming a misuse, and telling the command of it once.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kerf::tool::{ALIGN, WORD};
use kerf_records::Frame;
use kerf_records::check::{Act, Event, Kind, Misuse, Release, Stop, Subject, Thread, Variable};
use rustc_hash::FxBuildHasher;

use super::ledger::{self, Access, Block};
use super::{FULL_DEPTH, full_stack, innermost, settings, stop};
use crate::records::Draft;
use crate::stack::{self, StackId};
use crate::sys::{Freeze, Mutex, cpu, errno};
use crate::{process, sys};

/// A kind, where the block was allocated, and the faulting stack.
type Key = (Kind, Option<&'static [Frame]>, Option<StackId>);

static SENT: Mutex<HashSet<Key, FxBuildHasher>> = Mutex::new(HashSet::with_hasher(FxBuildHasher));
static SEEN_OVERFLOW: AtomicBool = AtomicBool::new(false);

pub fn lock() -> &'static dyn Freeze {
    &SENT
}

pub fn has_seen_overflow() -> bool {
    SEEN_OVERFLOW.load(Relaxed)
}

pub fn send(event: impl FnOnce(&mut Draft) -> Event) {
    let mut draft = Draft::new();
    let event = event(&mut draft);
    draft.append(&event);
}

pub fn misuse(kind: Kind, address: usize, act: Act, block: Option<&Block>, fault: Option<StackId>) {
    SEEN_OVERFLOW.fetch_or(kind == Kind::OverflowWrite, Relaxed);
    send_once(kind, address, act, block, None, fault);
}

fn send_once(
    kind: Kind,
    address: usize,
    act: Act,
    block: Option<&Block>,
    variable: Option<&Variable>,
    fault: Option<StackId>,
) {
    let is_repeat = block.is_some_and(|block| match kind {
        Kind::UseAfterFreeRead => block.was_reported(Access::Read),
        Kind::UseAfterFreeWrite => block.was_reported(Access::Write),
        _ => false,
    });
    let allocated = block.map(|block| innermost(block.allocated));
    let mut sent = SENT.lock();
    let is_new = sent.insert((kind, allocated, fault));
    // A bug caught in the act will leave damage in other blocks too, which has less to tell.
    sent.insert((kind, allocated, None));
    drop(sent);
    let event = |draft: &mut Draft| {
        Event::Misuse(Misuse {
            kind,
            address,
            act: act.clone(),
            variable: variable.cloned(),
            is_repeat,
            fault: fault.map(|stack| draft.stack(stack)),
            thread: fault.and_then(|_| this_thread()),
            block: block.map(|block| Subject {
                address: block.address,
                size: block.size,
                origin: block.origin,
                allocated: draft.stack(block.allocated),
                freed: (!block.is_live()).then(|| draft.stack(block.freed)),
            }),
        })
    };
    if is_new {
        errno::preserve(|| match settings().stop {
            None => cpu::on_spare_stack(|| send(event)),
            Some(how) => send_and_stop(event, how),
        });
    }
}

fn send_and_stop(event: impl Fn(&mut Draft) -> Event, how: Stop) {
    let mut is_to_stop = false;
    stop::prepare(how);
    cpu::on_spare_stack(|| {
        let mut draft = Draft::new();
        let event = event(&mut draft);
        is_to_stop = draft.ask(&event) == Some(true);
        if is_to_stop {
            send(|_| Event::Stopping);
        }
    });
    if is_to_stop {
        stop::now(how);
    }
}

/// The calling thread, unless it is the main one.
fn this_thread() -> Option<Thread> {
    let id = Some(sys::thread_id()).filter(|&id| id != std::process::id())?;
    let name = rustix::thread::name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    Some(Thread { id, name })
}

/// Runs `report` with the stack of the instruction that a signal has stopped.
pub fn caught(context: &libc::ucontext_t, report: impl Fn(StackId)) {
    let report = || report(stack::capture_interrupted(context, FULL_DEPTH));
    process::uninterrupted(|| cpu::on_spare_stack(report));
}

/// A word that the checker had put in or around a block was taken for a pointer.
pub fn crash(kind: Kind, block: Option<&Block>, stack: StackId) {
    let address = block.map_or(0, |block| block.address);
    misuse(kind, address, Act::Crash, block, Some(stack));
}

/// A call was given junk, which is at `address` or was copied from there.
pub fn uninitialised(block: &Block, address: usize, act: Act) {
    misuse(
        Kind::UninitialisedRead,
        address,
        act,
        Some(block),
        Some(full_stack()),
    );
}

pub fn without_block(kind: Kind, address: usize, act: Act, stack: StackId) {
    send_once(kind, address, act, None, None, Some(stack));
}

/// A call has reached `address`, which is the first byte past `variable`.
pub fn variable_overrun(
    variable: &Variable,
    address: usize,
    access: Access,
    act: Act,
    stack: StackId,
) {
    send_once(
        classify_access(access, None, address),
        address,
        act,
        None,
        Some(variable),
        Some(stack),
    );
}

pub fn damage(kind: Kind, block: &Block, address: usize) {
    misuse(kind, address, Act::Damage, Some(block), None);
}

pub fn classify_access(access: Access, block: Option<&Block>, address: usize) -> Kind {
    match (access, block.is_none_or(Block::is_live)) {
        (Access::Read, false) => Kind::UseAfterFreeRead,
        (Access::Write, false) => Kind::UseAfterFreeWrite,
        (Access::Read, true) => Kind::OverflowRead,
        (Access::Write, true) if block.is_some_and(|block| address < block.address) => {
            Kind::UnderflowWrite
        }
        (Access::Write, true) => Kind::OverflowWrite,
    }
}

/// An access to `address`, which is out of the block's bounds or after its end of life.
pub fn access(block: &Block, address: usize, access: Access, act: Act, stack: StackId) {
    let kind = classify_access(access, Some(block), address);
    ledger::mark_reported(block, access);
    misuse(kind, address, act, Some(block), Some(stack));
}

/// `address` is where a copy's source and destination begin to overlap.
pub fn overlap(address: usize, act: Act, stack: StackId) {
    let block = ledger::around(address);
    misuse(Kind::Overlap, address, act, block.as_ref(), Some(stack));
}

#[cold]
#[inline(never)]
pub fn mismatch(start: usize, call: Release, address: usize, size: Option<usize>) {
    let Some(mut block) = ledger::find(start) else {
        return;
    };
    block.state = ledger::State::Live;
    let act = Act::Release(call, size);
    misuse(
        Kind::MismatchedFree,
        address,
        act,
        Some(&block),
        Some(full_stack()),
    );
}

/// `address` is not the start of a live block.
#[cold]
#[inline(never)]
pub fn bad_release(call: Release, address: usize, size: Option<usize>) {
    let stack = full_stack();
    let block = ledger::around(address).or_else(|| ledger::find_gone(address));
    let kind = match &block {
        Some(block) if block.address == address => Kind::DoubleFree,
        Some(block) if is_off_by_a_count(block, call, address) => {
            if let Some(claimed) = ledger::claim(block.address, stack) {
                mismatch(claimed.address, call, address, size);
                return super::dispose(claimed);
            }
            Kind::DoubleFree
        }
        _ => Kind::InvalidFree,
    };
    misuse(
        kind,
        address,
        Act::Release(call, size),
        block.as_ref(),
        Some(stack),
    );
}

/// An array of objects with destructors starts with their number, which `delete[]` steps back over.
fn is_off_by_a_count(block: &Block, call: Release, address: usize) -> bool {
    use Release::{AlignedDeleteArray, DeleteArray};
    let is_count = |len: usize, array| match array {
        AlignedDeleteArray => len.is_power_of_two() && block.address.is_multiple_of(len),
        _ => len == WORD || len == ALIGN,
    };
    match (block.origin.release(), call) {
        (DeleteArray | AlignedDeleteArray, DeleteArray | AlignedDeleteArray) => false,
        (right @ (DeleteArray | AlignedDeleteArray), _) => {
            is_count(address.wrapping_sub(block.address), right)
        }
        (_, DeleteArray | AlignedDeleteArray) => {
            is_count(block.address.wrapping_sub(address), call)
        }
        _ => false,
    }
}
