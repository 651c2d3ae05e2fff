//! The profiler's thread. It draws the timeline, and surveys the heap when the command asks, from
//! time to time in case the process is killed, and at exit.
//!
//! A thread does this where a signal could not: it answers for a server that is asleep, and it
//! interrupts no system call. It blocks every signal and shares no descriptor with the program.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use kerf_records::profile::{EXITED, MOMENTS, Window};

use super::{TALLY, bare_thread, clock, is_recording, resident, unrecorded};
use crate::process;
use crate::sys::{self, Mutex};

/// The timeline's step grows with the process's age: quickly between these two, and then slowly.
const FIRST_STEP: Duration = Duration::from_millis(4);
const USUAL_STEP: Duration = Duration::from_millis(25);
/// The longest that a request goes unnoticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// How often to look whether the program has any thread left.
const TICKS_PER_ROLL_CALL: u64 = 8;
/// Unasked surveys are at least this far apart, and take at most one part in so many of the time.
const SURVEY_GAP: Duration = Duration::from_millis(500);
const SURVEY_SHARE: u32 = 200;
/// Of what the sampler remembers.
const HALF_LIFE: Duration = Duration::from_secs(2);
/// How long `exit` waits for the survey to get hold of the heap. It never will if a signal handler
/// that interrupted `malloc` is exiting.
const PATIENCE: Duration = Duration::from_secs(1);

const ABSENT: u32 = 0;
const WATCHING: u32 = 1;
const ASKED_TO_LEAVE: u32 = 2;
const ASKED_TO_FINISH: u32 = 3;
const FINISHING: u32 = 4;
/// Release stores pair with the Acquire loads of whoever waits for the change.
static STATE: AtomicU32 = AtomicU32::new(ABSENT);

fn announce(state: u32) {
    STATE.store(state, Release);
    wake();
}

fn wake() {
    sys::futex(&STATE, libc::FUTEX_WAKE, c_int::MAX as u32, None);
}

fn sleep_while(state: u32, limit: Duration) {
    sys::futex(&STATE, libc::FUTEX_WAIT, state, Some(limit));
}

fn ask(request: u32) -> bool {
    let asked = STATE
        .compare_exchange(WATCHING, request, Release, Relaxed)
        .is_ok();
    wake();
    asked
}

/// Without a watcher the counts are still kept: only the timeline and snapshots are lost.
pub fn start() {
    STATE.store(WATCHING, Release);
    // SAFETY: any earlier watcher has left or is the parent's, and `watch` allocates privately.
    if !unrecorded(|| unsafe { bare_thread::start(watch) }) {
        STATE.store(ABSENT, Release);
    }
}

/// Threads do not survive `fork`.
pub fn forget() {
    STATE.store(ABSENT, Relaxed);
    // Only a thread that is gone can be holding it.
    if EXCUSES.is_locked() {
        // SAFETY: that thread's guard went with it.
        unsafe { EXCUSES.force_unlock(Default::default()) };
    }
    *EXCUSES.lock() = 0;
}

/// How many calls the watcher is staying away for.
static EXCUSES: Mutex<usize> = Mutex::new(0);

/// Makes `call` while there is no watcher. The next one inherits what the call has changed.
pub fn away_during<T>(call: impl FnOnce() -> T) -> T {
    if !is_recording() || !process::owns_memory() {
        return call();
    }
    unrecorded(|| {
        let mut excuses = EXCUSES.lock();
        *excuses += 1;
        if ask(ASKED_TO_LEAVE) {
            bare_thread::join();
        }
    });
    let result = call();
    unrecorded(|| {
        let mut excuses = EXCUSES.lock();
        *excuses = excuses.saturating_sub(1);
        if *excuses == 0 && STATE.load(Relaxed) == ASKED_TO_LEAVE {
            start();
        }
    });
    result
}

/// Has the last survey taken, and waits for it.
pub fn finish() {
    if !is_recording() || process::has_interrupted_heap() {
        return;
    } else if !ask(ASKED_TO_FINISH) {
        return unrecorded(take_last_survey);
    }
    let deadline = clock::monotonic() + PATIENCE;
    loop {
        match STATE.load(Acquire) {
            ASKED_TO_FINISH if clock::monotonic() < deadline => {
                sleep_while(ASKED_TO_FINISH, PATIENCE)
            }
            FINISHING => sleep_while(FINISHING, PATIENCE),
            _ => return,
        }
    }
}

fn watch() {
    let mut schedule = Schedule::new();
    loop {
        sleep_while(WATCHING, schedule.step.min(LONGEST_SLEEP));
        match STATE.load(Acquire) {
            WATCHING => schedule.tick(),
            ASKED_TO_FINISH => break take_last_survey(),
            _ => break,
        }
    }
}

/// The main thread's wait status, if only this thread is left. That happens when the last of the
/// program's ends without glibc's knowledge, by a raw `exit` or by a seccomp filter.
fn status_if_abandoned() -> Option<c_int> {
    let stat = sys::proc::stat("/proc/self/stat").ok()?;
    stat.exit_code
        .filter(|_| stat.state == 'Z' && stat.num_threads == 2)
}

fn end_if_abandoned() {
    if let Some(status) = status_if_abandoned() {
        let code = match libc::WIFSIGNALED(status) {
            true => 128 + libc::WTERMSIG(status),
            false => libc::WEXITSTATUS(status),
        };
        // SAFETY: no other thread is left.
        _ = unsafe { sys::syscall(libc::SYS_exit_group, [code as usize, 0, 0, 0, 0, 0]) };
    }
}

fn take_last_survey() {
    if let Some(tally) = &mut *TALLY.lock() {
        // If the exiting thread holds a lock of the heap, this is where the watcher stays.
        // SAFETY: this thread does not use the heap meanwhile.
        drop(unsafe { kerf::tool::freeze() });
        announce(FINISHING);
        tally.survey(Window::Latest);
        tally.flag(EXITED);
    }
    announce(ABSENT);
}

struct Schedule {
    ticks: u64,
    step: Duration,
    /// By the clock.
    next_moment: Duration,
    /// These are ages of the process.
    next_survey: Duration,
    next_ageing: Duration,
}

impl Schedule {
    fn new() -> Self {
        Self {
            ticks: 0,
            step: FIRST_STEP,
            next_moment: Duration::ZERO,
            next_survey: SURVEY_GAP,
            next_ageing: HALF_LIFE,
        }
    }

    fn tick(&mut self) {
        self.ticks += 1;
        if self.ticks.is_multiple_of(TICKS_PER_ROLL_CALL) {
            end_if_abandoned();
        }
        // The kernel is slow to answer, so the program is not kept waiting meanwhile.
        let usage = (clock::monotonic() >= self.next_moment).then(resident::usage);
        let Some(tally) = &mut *TALLY.lock() else {
            return;
        };
        let now = tally.age();
        tally.logbook.header().beat += 1;
        tally.peak.time_has_passed();
        if let Some(pace) = tally.pace.as_mut().filter(|_| now >= self.next_ageing) {
            pace.age();
            self.next_ageing = now + HALF_LIFE;
        }
        if let Some(usage) = usage {
            tally.note_moment(usage);
            self.step = (now / 5)
                .clamp(FIRST_STEP, USUAL_STEP)
                .max(now * 2 / MOMENTS as u32);
            self.next_moment = clock::monotonic() + self.step;
        }
        let request = tally.logbook.request();
        if request > tally.logbook.header().served || tally.changed && now >= self.next_survey {
            tally.survey(Window::Latest);
            tally.changed = false;
            tally.peak.has_time_to_spare = true;
            tally.logbook.header().served = request;
            self.next_survey = now + SURVEY_GAP.max((tally.age() - now) * SURVEY_SHARE);
        }
    }
}
