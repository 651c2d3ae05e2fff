//! Receiving the records of inspected processes.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
pub use kerf_records::Record;
use kerf_records::mailbox::{Mailbox, Message, Question, Receiver};
use kerf_records::{PATH_VARIABLE, VERSION};
use memmap2::MmapRaw;
use nix::sys::signal::{SigSet, SigmaskHow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempDir};

/// A mailbox, and a thread that empties it so that no process waits for the symbolizer.
///
/// A program may change its user and then start another, so anyone who knows the file's name can
/// open it. Nobody else can guess that, or list its folder.
pub struct Inbox {
    mailbox: &'static Mailbox,
    messages: mpsc::Receiver<Result<Message, String>>,
    /// Dropping it closes the mailbox.
    open: Option<mpsc::Sender<()>>,
    file: NamedTempFile,
    _folder: TempDir,
}

/// A record, and the means to answer a sender that is waiting.
pub struct Letter<T> {
    pub record: Result<Record<T>>,
    pub reply: Reply,
}

/// A sender that gets no other answer gets `null`.
pub struct Reply(Option<(&'static Mailbox, Question)>);

impl Reply {
    pub fn send(&mut self, answer: impl Serialize) {
        if let Some((mailbox, question)) = self.0.take() {
            question.answer(mailbox, &serde_json::to_vec(&answer).unwrap_or_default());
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.send(());
    }
}

impl Inbox {
    pub fn create() -> Result<Self> {
        Self::try_create().context("cannot make the file for the records")
    }

    fn try_create() -> Result<Self> {
        let folder = TempDir::with_prefix("kerf-")?;
        File::open(&folder)?.set_permissions(Permissions::from_mode(0o711))?;
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| anyhow!(error))?;
        let name = format!("{:x}", u128::from_ne_bytes(secret));
        let mut file = NamedTempFile::with_prefix_in(name, &folder)?;
        (file.as_file()).set_permissions(Permissions::from_mode(0o666))?;
        // Written out, because a store into a hole in a full disk would kill the program.
        file.write_all(&vec![0; size_of::<Mailbox>()])?;
        let mapping = Box::leak(Box::new(MmapRaw::map_raw(file.as_file())?));
        // SAFETY: the mapping has a mailbox's size and is never removed, and any bytes are one.
        let mailbox = unsafe { &*mapping.as_ptr().cast::<Mailbox>() };

        let ((open, is_open), (deliver, messages)) = (mpsc::channel(), mpsc::channel());
        let mut receiver = Receiver::open(mailbox);
        // Signals are the main thread's to pass on.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        thread::spawn(move || {
            let mut is_last = false;
            while !is_last {
                receiver.rest();
                is_last = is_open.try_recv() == Err(TryRecvError::Disconnected);
                (receiver.collect().into_iter()).for_each(|message| _ = deliver.send(Ok(message)));
            }
            _ = receiver.close().map_err(|fault| deliver.send(Err(fault)));
        });
        mask.thread_set_mask()?;
        Ok(Self {
            mailbox,
            messages,
            open: Some(open),
            file,
            _folder: folder,
        })
    }

    /// The variable that tells the library where to write.
    pub fn environment(&self) -> (&'static str, &Path) {
        (PATH_VARIABLE, self.file.path())
    }

    /// The next record, if one comes in time. A damaged one does not hide the rest.
    pub fn next<T: DeserializeOwned>(&self, patience: Duration) -> Option<Letter<T>> {
        let (record, question) = match self.messages.recv_timeout(patience).ok()? {
            Ok(message) => (parse(&message.bytes, PATH_VARIABLE), message.question),
            Err(fault) => (Err(anyhow!(fault)), None),
        };
        let reply = Reply(question.map(|question| (self.mailbox, question)));
        Some(Letter { record, reply })
    }

    /// Returns once every record that has been sent can be had from `next`.
    pub fn catch_up(&self) {
        self.mailbox.wait_until_collected();
    }

    /// Whether some process can still send records. Each holds a shared lock on the file.
    pub fn has_senders(&self) -> bool {
        let file = self.file.as_file();
        file.try_lock().is_err() || file.unlock().is_err()
    }

    /// Turns later senders away, and returns the records that are left.
    pub fn close<T: DeserializeOwned>(mut self) -> impl Iterator<Item = Letter<T>> {
        self.open = None;
        self.mailbox.ring();
        std::iter::from_fn(move || self.next(Duration::MAX))
    }
}

/// Reads one record. Errors begin with `place`.
fn parse<T: DeserializeOwned>(bytes: &[u8], place: &str) -> Result<Record<T>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let record = serde_json::from_slice::<Record<T>>(bytes);
    let version = match &record {
        Ok(record) => record.version,
        Err(_) => serde_json::from_slice(bytes).map_or(VERSION, |any: Versioned| any.version),
    };
    if version != VERSION {
        bail!("{place}: a record of version {version}, and this kerf reads version {VERSION}");
    }
    record.with_context(|| format!("{place}: damaged record"))
}
