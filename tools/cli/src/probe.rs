//! Questions that only a process running on an allocator can answer, so kerf starts itself on it.
//!
//! The child answers before it parses a command line, while its heap is still untouched.

use std::ffi::CStr;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, mem};

use anyhow::{Context, Result, ensure};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};
use serde::{Deserialize, Serialize};

const QUESTION_VARIABLE: &str = "KERF_PROBE";

/// Whether such a request is mapped depends on what earlier ones left at the top of glibc's heap,
/// so each gets a process of its own.
const NEAR_THRESHOLD: Range<u64> = 120 << 10..272 << 10;

#[derive(Serialize, Deserialize)]
enum Question {
    Owner,
    Sizes(RangeInclusive<u64>),
}

/// What `malloc` returned, or `None` for null.
pub type Answer = Option<Reported>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Reported {
    pub header: u64,
    pub usable: u64,
}

/// Consecutive requests that get the same answer.
#[derive(Serialize, Deserialize)]
pub struct Step {
    pub requests: RangeInclusive<u64>,
    pub answer: Answer,
}

/// The file whose `malloc` a process gets when LD_PRELOAD is as `command` would have it.
pub fn malloc_owner(command: &Command) -> Result<PathBuf> {
    let mut probe = probe(&Question::Owner)?;
    probe.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    Ok(serde_json::from_slice(&ask(probe)?)?)
}

/// Measures `requests` on `library`, or on glibc. The steps ascend and leave no gap.
pub fn sizes(library: Option<&Path>, requests: RangeInclusive<u64>) -> Result<Vec<Step>> {
    // Large requests leave mappings behind, which would slow every fork for the smaller ones.
    let (first, last) = requests.clone().into_inner();
    if first < NEAR_THRESHOLD.end && NEAR_THRESHOLD.end <= last {
        let mut steps = sizes(library, first..=NEAR_THRESHOLD.end - 1)?;
        steps.extend(sizes(library, NEAR_THRESHOLD.end..=last)?);
        steps.dedup_by(|next, kept| {
            let same = next.answer == kept.answer;
            if same {
                kept.requests = *kept.requests.start()..=*next.requests.end();
            }
            same
        });
        return Ok(steps);
    }
    let mut probe = probe(&Question::Sizes(requests))?;
    probe.env("LD_PRELOAD", library.unwrap_or(Path::new("")));
    let output = ask(probe)?;
    let steps = serde_json::Deserializer::from_slice(&output).into_iter();
    let mut steps = steps.collect::<Result<Vec<Step>, _>>()?;
    steps.reverse();
    Ok(steps)
}

fn probe(question: &Question) -> Result<Command> {
    let mut probe = Command::new(env::current_exe()?);
    probe.env(QUESTION_VARIABLE, serde_json::to_string(question)?);
    Ok(probe)
}

fn ask(mut probe: Command) -> Result<Vec<u8>> {
    let output = probe.output().context("cannot start a test process")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let status = output.status;
    ensure!(
        status.success(),
        "a test process ended with {status}\n{complaint}"
    );
    Ok(output.stdout)
}

/// Answers, if this process is a probe.
pub fn answer() -> Option<Result<()>> {
    let question = env::var(QUESTION_VARIABLE).ok()?;
    Some(match serde_json::from_str(&question) {
        Ok(Question::Owner) => name_owner(),
        Ok(Question::Sizes(requests)) => list_steps(requests),
        Err(error) => Err(error).context(QUESTION_VARIABLE),
    })
}

fn name_owner() -> Result<()> {
    // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` names a file whenever it succeeds.
    let owner = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        let malloc = libc::dlsym(libc::RTLD_DEFAULT, c"malloc".as_ptr());
        ensure!(
            libc::dladdr(malloc, &mut found) != 0,
            "malloc is in no file"
        );
        CStr::from_ptr(found.dli_fname)
    };
    Ok(serde_json::to_writer(
        io::stdout(),
        &owner.to_string_lossy(),
    )?)
}

/// Works downward, so that small requests have left nothing behind when large ones are measured.
fn list_steps(requests: RangeInclusive<u64>) -> Result<()> {
    let (lowest, mut last) = requests.into_inner();
    let mut out = io::stdout().lock();
    let mut width = 0;
    loop {
        let answer = measure(last)?;
        // The answer never falls as the request grows, so bisection finds where this step starts.
        // Most steps are as wide as their neighbour, which the first two guesses confirm.
        let (mut low, mut first) = (lowest, last);
        let mut guesses = [width, width + 1]
            .into_iter()
            .map(|back| last.saturating_sub(back));
        while low < first {
            let guess = guesses.find(|guess| (low..first).contains(guess));
            let request = guess.unwrap_or(low.midpoint(first));
            if measure(request)? == answer {
                first = request;
            } else {
                low = request + 1;
            }
        }
        let requests = first..=last;
        serde_json::to_writer(&mut out, &Step { requests, answer })?;
        if first == lowest {
            return Ok(out.flush()?);
        }
        (width, last) = (last - first, first - 1);
    }
}

fn measure(request: u64) -> Result<Answer> {
    if !NEAR_THRESHOLD.contains(&request) {
        return Ok(allocate(request));
    }
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: a probe has one thread, and the child leaves through `_exit`.
    match unsafe { fork() }? {
        ForkResult::Child => {
            let failed = serde_json::to_writer(writer, &allocate(request)).is_err();
            // SAFETY: ends the child without flushing the parent's buffers again.
            unsafe { libc::_exit(failed.into()) }
        }
        ForkResult::Parent { child } => {
            waitpid(child, None)?;
            drop(writer);
            let mut text = [0; 128];
            let len = reader.read(&mut text)?;
            Ok(serde_json::from_slice(&text[..len])?)
        }
    }
}

fn allocate(request: u64) -> Answer {
    // SAFETY: glibc and kerf both keep a readable word before each block, which is freed once.
    unsafe {
        let block = black_box(libc::malloc(request as usize));
        let answer = (!block.is_null()).then(|| Reported {
            header: block.cast::<u64>().sub(1).read_volatile(),
            usable: libc::malloc_usable_size(block) as u64,
        });
        // Freeing a mapped block would move the mmap threshold, and shrinking it does not.
        let is_mapped = answer.is_some_and(Reported::is_mapped);
        libc::free(if is_mapped {
            libc::realloc(block, 1)
        } else {
            block
        });
        answer
    }
}
