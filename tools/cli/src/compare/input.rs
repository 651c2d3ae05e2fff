//! Giving every run the same standard input.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, PipeWriter, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::sync::Arc;
use std::thread;

use anyhow::Context;

pub enum Input {
    /// Nobody wants to type the same thing for every run.
    Terminal,
    /// Each run starts from this offset.
    File(File, u64),
    /// What has been read from a pipe so far. It is read only as runs ask for it, because a pipe
    /// that the program ignores may never end.
    Recorded(Arc<File>),
}

impl Input {
    pub fn from_stdin() -> io::Result<Self> {
        let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        Ok(if stdin.is_terminal() {
            Self::Terminal
        } else if let Ok(start) = stdin.stream_position() {
            Self::File(stdin, start)
        } else {
            Self::Recorded(Arc::new(tempfile::tempfile()?))
        })
    }

    pub fn replay(&self) -> io::Result<Stdio> {
        Ok(match self {
            Self::Terminal => Stdio::null(),
            Self::File(file, start) => {
                let mut file = file.try_clone()?;
                file.seek(SeekFrom::Start(*start))?;
                file.into()
            }
            Self::Recorded(recording) => {
                let (reader, writer) = io::pipe()?;
                let recording = Arc::clone(recording);
                thread::spawn(move || match feed(&recording, writer) {
                    Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                        eprintln!("kerf: cannot pass standard input on: {error}");
                    }
                    _ => {}
                });
                reader.into()
            }
        })
    }

    /// For a run that overlaps another, and so cannot share a file offset with it.
    pub fn replay_concurrently(&self) -> anyhow::Result<Stdio> {
        let Self::File(file, start) = self else {
            return Ok(self.replay()?);
        };
        let mut file = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
            .context("cannot reopen standard input for --paired; pass it through a pipe")?;
        file.seek(SeekFrom::Start(*start))?;
        Ok(file.into())
    }
}

fn feed(mut recording: &File, mut program: PipeWriter) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    let mut fed = 0;
    loop {
        let len = recording.read_at(&mut buffer, fed)?;
        program.write_all(&buffer[..len])?;
        fed += len as u64;
        if len > 0 {
            continue;
        }
        // An earlier run's feeder may hold this lock, and record more before it lets go.
        let mut stdin = io::stdin().lock();
        if recording.metadata()?.len() == fed {
            let fresh = stdin.fill_buf()?;
            let len = fresh.len();
            if len == 0 {
                return Ok(());
            }
            recording.write_all(fresh)?;
            stdin.consume(len);
        }
    }
}
