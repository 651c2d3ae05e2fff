//! The file through which every inspected process sends its records.
//!
//! A process maps it at load and keeps no descriptor. So a record needs no system call, and gets
//! through after the program has closed its files, changed its user or root, or entered a sandbox.
//!
//! ```text
//!   a cell:  FREE ──► WRITING ──► PART or LAST ──► FREE
//!                            └──► QUESTION ──► PENDING ──► ANSWERED ──► FREE
//! ```
//!
//! A sender waits only for a free cell or for an answer, and only while the receiver's pulse goes
//! on. One that is killed halfway spoils nothing but its own message.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::futex;

const SEAL: u64 = u64::from_le_bytes(*b"kerfmail") + crate::VERSION as u64;
const CELLS: usize = 64;
const CELL_BYTES: usize = 8000;
/// How long either side sleeps before it looks again.
const STEP: Duration = Duration::from_millis(10);
/// A sender gives up after so many steps without a pulse.
const PATIENCE: u32 = 1000;

const FREE: u32 = 0;
const WRITING: u32 = 1;
const PART: u32 = 2;
const LAST: u32 = 3;
const QUESTION: u32 = 4;
const PENDING: u32 = 5;
/// The cell's bytes are the answer.
const ANSWERED: u32 = 6;

/// Zeros are an empty one, and any bytes are safe to use as one.
#[repr(C)]
pub struct Mailbox {
    /// [`SEAL`] while there is a receiver.
    seal: AtomicU64,
    /// Numbers cells, messages and processes.
    counter: AtomicU64,
    /// Messages that a sender gave up on.
    lost: AtomicU64,
    pulse: AtomicU32,
    /// Senders ring it to wake the receiver.
    bell: AtomicU32,
    cells: [Cell; CELLS],
}

#[repr(C)]
struct Cell {
    /// Each Release store pairs with the other side's Acquire.
    state: AtomicU32,
    len: AtomicU32,
    message: AtomicU64,
    /// Its place among all the cells ever sent.
    ticket: AtomicU64,
    bytes: [AtomicU8; CELL_BYTES],
}

impl Cell {
    /// Stores at most `CELL_BYTES` of `bytes`.
    fn write_bytes(&self, bytes: &[u8]) {
        (self.bytes.iter().zip(bytes)).for_each(|(slot, &byte)| slot.store(byte, Relaxed));
        self.len.store(bytes.len() as u32, Relaxed);
    }

    fn read_bytes(&self) -> impl Iterator<Item = u8> {
        let used = self.bytes.iter().take(self.len.load(Relaxed) as usize);
        used.map(|byte| byte.load(Relaxed))
    }
}

fn sleep_while(word: &AtomicU32, value: u32) {
    let limit = STEP.try_into().ok();
    _ = futex::wait(word, futex::Flags::empty(), value, limit.as_ref());
}

fn wake(word: &AtomicU32) {
    _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

impl Mailbox {
    pub fn is_open(&self) -> bool {
        self.seal.load(Relaxed) == SEAL
    }

    /// A number that nothing else in this run gets.
    pub fn unique(&self) -> u64 {
        self.counter.fetch_add(1, AcqRel)
    }

    /// Says whether the message was left where the receiver will find it.
    pub fn send(&self, message: &[u8]) -> bool {
        self.post(message, LAST).is_some()
    }

    /// Sends a message, and waits for the receiver's answer.
    pub fn ask(&self, message: &[u8]) -> Option<Vec<u8>> {
        let cell = self.post(message, QUESTION)?;
        let answer = self.wait_for(&cell.state, || {
            (cell.state.load(Acquire) == ANSWERED).then(|| cell.read_bytes().collect())
        })?;
        cell.state.store(FREE, Release);
        Some(answer)
    }

    fn post(&self, bytes: &[u8], ending: u32) -> Option<&Cell> {
        let (message, mut parts) = (self.unique(), bytes.chunks(CELL_BYTES).peekable());
        loop {
            let part = parts.next().unwrap_or_default();
            let Some(cell) = self.wait_for(&self.pulse, || self.claim()) else {
                self.lost.fetch_add(1, Relaxed);
                return None;
            };
            cell.write_bytes(part);
            cell.message.store(message, Relaxed);
            cell.ticket.store(self.unique(), Relaxed);
            if parts.peek().is_none() {
                cell.state.store(ending, Release);
                return Some(cell);
            }
            cell.state.store(PART, Release);
        }
    }

    fn claim(&self) -> Option<&Cell> {
        let take =
            |cell: &&Cell| (cell.state.compare_exchange(FREE, WRITING, Acquire, Relaxed)).is_ok();
        self.cells.iter().find(take)
    }

    /// Repeats `attempt` each time that the receiver changes `word`.
    fn wait_for<T>(&self, word: &AtomicU32, attempt: impl Fn() -> Option<T>) -> Option<T> {
        let (mut pulse, mut silence) = (self.pulse.load(Relaxed), 0);
        while self.is_open() && silence < PATIENCE {
            let before = word.load(Acquire);
            if let Some(outcome) = attempt() {
                return Some(outcome);
            }
            if silence == 0 {
                self.ring();
            }
            sleep_while(word, before);
            let earlier = std::mem::replace(&mut pulse, self.pulse.load(Relaxed));
            silence = if pulse == earlier { silence + 1 } else { 0 };
            // A question would otherwise be answered by a ring for every pulse, without end.
            silence = silence.max(u32::from(!std::ptr::eq(word, &self.pulse)));
        }
        None
    }

    /// Returns once the receiver has dealt with all that was sent before this call.
    pub fn wait_until_collected(&self) {
        // One round may be under way already, and a round's pulse precedes its use.
        let before = self.pulse.load(Acquire);
        let rounds = || self.pulse.load(Acquire).wrapping_sub(before);
        self.wait_for(&self.pulse, || (rounds() >= 3).then_some(()));
    }

    /// Ends the receiver's wait.
    pub fn ring(&self) {
        self.bell.store(1, Release);
        wake(&self.bell);
    }
}

pub struct Message {
    pub bytes: Vec<u8>,
    /// Its sender is waiting for an answer.
    pub question: Option<Question>,
}

pub struct Question(usize);

impl Question {
    pub fn answer(&self, mailbox: &Mailbox, answer: &[u8]) {
        let cell = &mailbox.cells[self.0];
        cell.write_bytes(answer);
        cell.state.store(ANSWERED, Release);
        wake(&cell.state);
    }
}

/// The one reader of a mailbox. It must [`collect`](Self::collect) at least every few seconds.
pub struct Receiver<'a> {
    mailbox: &'a Mailbox,
    unfinished: HashMap<u64, Vec<u8>>,
}

impl<'a> Receiver<'a> {
    pub fn open(mailbox: &'a Mailbox) -> Self {
        mailbox.seal.store(SEAL, Release);
        let unfinished = HashMap::new();
        Self {
            mailbox,
            unfinished,
        }
    }

    /// Sleeps for a moment, or until a sender needs attention.
    pub fn rest(&self) {
        sleep_while(&self.mailbox.bell, 0);
        self.mailbox.bell.swap(0, Acquire);
    }

    /// The messages that were complete before this call, in the order in which they were sent.
    pub fn collect(&mut self) -> Vec<Message> {
        // A later cell may be seen where one that led to it was passed over.
        let horizon = self.mailbox.counter.load(Acquire);
        let arrived = self
            .mailbox
            .cells
            .iter()
            .enumerate()
            .filter_map(|(index, cell)| {
                let (state, ticket) = (cell.state.load(Acquire), cell.ticket.load(Relaxed));
                ((PART..=QUESTION).contains(&state) && ticket < horizon)
                    .then_some((ticket, index, state))
            });
        let mut arrived: Vec<_> = arrived.collect();
        arrived.sort_unstable();
        let messages =
            (arrived.into_iter()).filter_map(|(_, index, state)| self.take(index, state));
        let messages = messages.collect();
        self.mailbox.pulse.fetch_add(1, Release);
        wake(&self.mailbox.pulse);
        messages
    }

    fn take(&mut self, index: usize, state: u32) -> Option<Message> {
        let cell = &self.mailbox.cells[index];
        let message = cell.message.load(Relaxed);
        (self.unfinished.entry(message).or_default()).extend(cell.read_bytes());
        let question = (state == QUESTION).then_some(Question(index));
        cell.state
            .store(if question.is_some() { PENDING } else { FREE }, Release);
        let bytes = (state != PART).then(|| self.unfinished.remove(&message))??;
        Some(Message { bytes, question })
    }

    /// Turns later senders away. The error says how the records fall short.
    pub fn close(self) -> Result<(), String> {
        if self.mailbox.seal.swap(0, AcqRel) != SEAL {
            return Err("the file of records has been overwritten".into());
        }
        match self.mailbox.lost.load(Relaxed) + self.unfinished.len() as u64 {
            0 => Ok(()),
            lost => Err(format!("records were lost or cut short: {lost}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn empty() -> Box<Mailbox> {
        // SAFETY: zeros are an empty mailbox.
        unsafe { Box::new_zeroed().assume_init() }
    }

    #[test]
    fn each_senders_messages_arrive_whole_and_in_order() {
        const SENDERS: u8 = 4;
        let lens = || {
            (1..60)
                .map(|step| step * step * 50)
                .chain([CELLS * CELL_BYTES * 2])
        };
        let mailbox = &*empty();
        let mut receiver = Receiver::open(mailbox);
        let mut got = vec![Vec::new(); SENDERS.into()];
        std::thread::scope(|scope| {
            for sender in 0..SENDERS {
                scope.spawn(move || {
                    lens().for_each(|len| assert!(mailbox.send(&vec![sender; len])));
                    assert_eq!(mailbox.ask(&[sender]), Some(vec![sender + 1]));
                });
            }
            let mut asked = 0;
            while asked < SENDERS {
                receiver.rest();
                for Message { bytes, question } in receiver.collect() {
                    assert!(bytes.iter().all(|&byte| byte == bytes[0]));
                    match question {
                        Some(question) => {
                            question.answer(mailbox, &[bytes[0] + 1]);
                            asked += 1;
                        }
                        None => got[usize::from(bytes[0])].push(bytes.len()),
                    }
                }
            }
        });
        assert_eq!(got, vec![Vec::from_iter(lens()); SENDERS.into()]);
        assert_eq!(receiver.close(), Ok(()));
        assert!(!mailbox.send(b"late"));
    }
}
