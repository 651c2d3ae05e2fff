//! Sending records to the command, through its [`Mailbox`].

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use indexmap::IndexSet;
use kerf_records::mailbox::Mailbox;
use kerf_records::{Frame, PATH_VARIABLE, Record, Stacks, VERSION};
use rustc_hash::FxBuildHasher;
use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::stack::{self, StackId};
use crate::sys::{Descriptor, Environment, Line, errno, proc};

/// Enough of a command line to tell which it was.
const COMMAND_BYTES: usize = 1024;

struct Sender {
    mailbox: &'static Mailbox,
    command: Vec<String>,
}

static SENDER: OnceLock<Sender> = OnceLock::new();
static LIFE: AtomicU64 = AtomicU64::new(0);

pub fn start(environment: Environment) {
    if let Some(Ok(mailbox)) = environment.get(PATH_VARIABLE.as_bytes()).map(map) {
        let command = command();
        _ = SENDER.set(Sender { mailbox, command });
        begin_life();
    }
}

/// At load, and in the child of a `fork`.
pub fn begin_life() {
    if let Some(sender) = SENDER.get() {
        LIFE.store(sender.mailbox.unique(), Relaxed);
    }
}

/// The lock lasts as long as any process has the mapping, which tells the command when all are gone.
fn map(path: &[u8]) -> io::Result<&'static Mailbox> {
    let file = rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    let (file, len) = (Descriptor::from(file), size_of::<Mailbox>());
    if rustix::fs::fstat(&file)?.st_size != len as i64 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    rustix::fs::flock(&file, FlockOperation::LockShared)?;
    let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new and is never removed, and any bytes are a mailbox.
    unsafe { Ok(&*rustix::mm::mmap(anywhere, len, access, MapFlags::SHARED, &file, 0)?.cast()) }
}

/// The start of this process's command line.
pub fn command() -> Vec<String> {
    let mut words = proc::text("/proc/self/cmdline").unwrap_or_default();
    words.truncate(words.floor_char_boundary(COMMAND_BYTES));
    words.split_terminator('\0').map(str::to_owned).collect()
}

/// A record that is collecting the stacks that its body will refer to.
#[derive(Default)]
pub struct Draft {
    stacks: IndexSet<StackId, FxBuildHasher>,
}

impl Draft {
    pub fn new() -> Self {
        Self::default()
    }

    /// The index by which the body refers to `stack`.
    pub fn stack(&mut self, stack: StackId) -> u32 {
        self.stacks.insert_full(stack).0 as u32
    }

    fn encode(self, sender: &Sender, body: &impl Serialize) -> Vec<u8> {
        let mut modules = IndexSet::with_hasher(FxBuildHasher);
        let mut renumber = |frame: &Frame| {
            let module = frame.module().map(|index| modules.insert_full(index).0);
            Frame::new(module, frame.address() as usize)
        };
        let frames = (self.stacks.iter())
            .map(|stack| stack.frames().iter().map(&mut renumber).collect())
            .collect();
        let modules = modules.into_iter().filter_map(stack::module).cloned();
        let record = Record {
            version: VERSION,
            // A system call by the C library would interrupt exact checking.
            pid: rustix::process::getpid().as_raw_pid() as u32,
            life: LIFE.load(Relaxed),
            program: stack::program().to_owned(),
            command: sender.command.clone(),
            stacks: Stacks {
                modules: modules.collect(),
                frames,
            },
            body,
        };
        serde_json::to_vec(&record).unwrap_or_default()
    }

    pub fn append(self, body: &impl Serialize) {
        self.deliver(body, |mailbox, record| mailbox.send(record).then_some(()));
    }

    /// Sends the record, and waits for the command's answer, if it has one.
    pub fn ask<T: DeserializeOwned>(self, body: &impl Serialize) -> Option<T> {
        serde_json::from_slice(&self.deliver(body, Mailbox::ask)?).ok()
    }

    fn deliver<T>(self, body: &impl Serialize, by: fn(&Mailbox, &[u8]) -> Option<T>) -> Option<T> {
        static HAS_FAILED: AtomicBool = AtomicBool::new(false);
        let deliver = |sender: &Sender| by(sender.mailbox, &self.encode(sender, body));
        let outcome = errno::preserve(|| SENDER.get().and_then(deliver));
        if outcome.is_none() && !HAS_FAILED.swap(true, Relaxed) {
            let pid = std::process::id();
            Line::print(format_args!(
                "kerf: process {pid} is not heard: the command has ended, or ${PATH_VARIABLE} is out of reach"
            ));
        }
        outcome
    }
}
