//! Running the program, and passing on its records as they arrive.

use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use kerf_records::check::Event;
use nix::sys::signal::SigSet;

use crate::launch::Supervisor;
use crate::records::{Inbox, Letter};

/// How long to wait for a record before looking whether the program has ended.
const STEP: Duration = Duration::from_millis(2);

/// How long a new child has to announce itself, whatever `--linger` says.
const GRACE: Duration = Duration::from_secs(2);

pub trait Listener {
    fn receive(&mut self, letter: Letter<Event>);

    /// Whether a process is on its way from one program to the next, with no checker in it.
    fn awaits_a_start(&self) -> bool;

    /// Whether some process has been heard of, and has not had its last word.
    fn knows_a_survivor(&self) -> bool;
}

pub struct Ending {
    pub pid: u32,
    pub status: ExitStatus,
    /// Whether a process that has never sent a record was still running.
    pub left_a_stranger: bool,
}

/// A program that has been started.
pub struct Session {
    supervisor: Supervisor,
    inbox: Inbox,
    mask: SigSet,
}

impl Session {
    pub fn start(mut command: Command, inbox: Inbox) -> Result<Self> {
        let mask = SigSet::thread_get_mask()?;
        Ok(Self {
            supervisor: Supervisor::start(&mut command)?,
            inbox,
            mask,
        })
    }

    pub fn pid(&self) -> u32 {
        self.supervisor.id()
    }

    /// Returns when the program has ended, and its children have too or `linger` has passed.
    pub fn follow(self, linger: Duration, listener: &mut impl Listener) -> Result<Ending> {
        let (pid, inbox) = (self.pid(), self.inbox);
        let (sender, ended) = mpsc::channel();
        thread::spawn(move || sender.send(self.supervisor.wait()));
        let status = loop {
            match ended.try_recv() {
                Err(TryRecvError::Empty) => wait_for_record(&inbox, listener),
                outcome => break outcome??,
            }
        };
        self.mask.thread_set_mask()?;

        let ended = Instant::now();
        let left_a_stranger = loop {
            if are_all_gone(&inbox, listener)
                || ended.elapsed() >= linger && listener.knows_a_survivor()
            {
                break false;
            } else if ended.elapsed() >= linger.max(GRACE) {
                break inbox.has_senders();
            }
            wait_for_record(&inbox, listener);
        };
        inbox.close().for_each(|letter| listener.receive(letter));
        Ok(Ending {
            pid,
            status,
            left_a_stranger,
        })
    }
}

/// A record is read as it arrives, as its sender may be waiting for an answer.
fn wait_for_record(inbox: &Inbox, listener: &mut impl Listener) {
    if let Some(letter) = inbox.next(STEP) {
        listener.receive(letter);
    }
}

fn pass_on(inbox: &Inbox, listener: &mut impl Listener) -> usize {
    let letters = std::iter::from_fn(|| inbox.next(Duration::ZERO));
    letters.map(|letter| listener.receive(letter)).count()
}

/// A process that starts meanwhile sends a record, so it takes a quiet round to be sure.
fn are_all_gone(inbox: &Inbox, listener: &mut impl Listener) -> bool {
    loop {
        let is_busy = inbox.has_senders() || listener.awaits_a_start();
        inbox.catch_up();
        if pass_on(inbox, listener) == 0 || is_busy {
            return !is_busy;
        }
    }
}
