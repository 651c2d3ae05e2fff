//! Following a process into the programs that it runs.
//!
//! A program started with an environment of its own would escape the check, so what the checker
//! needs is put back. The command hears of each file, and fails the run if it cannot be checked.

use std::arch::naked_asm;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, ptr};

use kerf_records::PATH_VARIABLE;
use kerf_records::check::{Event, SETTINGS_VARIABLE};

use super::{faults, report};
use crate::process;
use crate::sys::{Environment, errno, interpose};

type Text = *const c_char;
type Texts = *const Text;

const PRELOAD: &str = "LD_PRELOAD";

/// Names and values. Of the preloaded libraries, only this one.
static NEEDED: OnceLock<Vec<(&str, Vec<u8>)>> = OnceLock::new();

fn libraries(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|byte| b": ".contains(byte))
}

pub fn remember(environment: Environment) {
    let value = |name: &str| environment.get(name.as_bytes()).unwrap_or_default();
    let own = libraries(value(PRELOAD)).find(|path| path.ends_with(b"libkerf_inspect.so"));
    let others = ["KERF_TOOL", SETTINGS_VARIABLE, PATH_VARIABLE].map(|name| (name, value(name)));
    let all = own.map(|own| (PRELOAD, own)).into_iter().chain(others);
    _ = NEEDED.set(all.map(|(name, value)| (name, value.to_vec())).collect());
}

/// The assignments that `environment` lacks.
fn missing(environment: Environment) -> Vec<CString> {
    let assignment = |(name, needed): &(&str, Vec<u8>)| {
        let value = match environment.get(name.as_bytes()) {
            None => needed.clone(),
            Some(list) if *name == PRELOAD && libraries(list).next() != Some(needed) => {
                [needed, list].join(&b':')
            }
            Some(_) => return None,
        };
        CString::new([name.as_bytes(), &value].join(&b'=')).ok()
    };
    NEEDED
        .get()
        .into_iter()
        .flatten()
        .filter_map(assignment)
        .collect()
}

/// Who is to run a file.
#[derive(Clone, Copy)]
enum Runner {
    /// The calling process, if the call never returns.
    Caller,
    /// A child, whose ID the call leaves here if it returns 0.
    Child(*const c_int),
    Shell,
}

/// Calls `run` with the environment that the new program should have.
///
/// # Safety
/// The arguments are as for `execve`.
unsafe fn follow(
    runner: Runner,
    file: Text,
    search: bool,
    given: Texts,
    run: impl FnOnce(Texts) -> c_int,
) -> c_int {
    if NEEDED.get().is_none() || file.is_null() {
        return run(given);
    }
    // SAFETY: by the caller's contract. Nothing is kept beyond this call.
    let (file, environment) = unsafe { (CStr::from_ptr(file), Environment::new(given)) };
    let tell = |event: Event| process::uninterrupted(|| report::send(|_| event));
    let path = process::uninterrupted(|| errno::preserve(|| locate(file, search)));
    let announce = |pid| {
        let event = |path: &String| Event::Executing {
            path: path.clone(),
            pid,
        };
        process::uninterrupted(|| path.as_ref().map(event).map(tell))
    };
    match runner {
        Runner::Caller => announce(Some(std::process::id())),
        Runner::Shell => announce(None),
        Runner::Child(_) => None,
    };
    let (added, entries) = process::uninterrupted(|| {
        let added = missing(environment);
        let mut entries = Vec::new();
        if !added.is_empty() {
            let is_replaced = |name: &[u8]| {
                let mut names = added
                    .iter()
                    .filter_map(|new| Environment::split_assignment(new.to_bytes()));
                names.any(|(new, _)| new == name)
            };
            // A name is the start of its entry.
            let kept = environment
                .variables()
                .filter(|(name, _)| !is_replaced(name));
            entries.extend(kept.map(|(name, _)| name.as_ptr().cast()));
            entries.extend(added.iter().map(|new| new.as_ptr()).chain([ptr::null()]));
        }
        (added, entries)
    });
    let outcome = run(if added.is_empty() {
        given
    } else {
        entries.as_ptr()
    });
    match runner {
        Runner::Caller if path.is_some() => tell(Event::NotExecuted),
        // SAFETY: the call has written it.
        Runner::Child(id) if outcome == 0 => _ = announce(Some(unsafe { *id } as u32)),
        _ => {}
    }
    process::uninterrupted(|| drop((path, added, entries)));
    outcome
}

/// The file that would be run.
fn locate(file: &CStr, search: bool) -> Option<String> {
    let name = file.to_string_lossy();
    // SAFETY: the name is terminated, and the environment is read at once.
    let path = unsafe { Environment::new(environ) }.get(b"PATH");
    let folders = match search && !name.contains('/') {
        true => String::from_utf8_lossy(path.unwrap_or(b"/bin:/usr/bin")),
        false => "".into(),
    };
    let mut candidates = folders
        .split(':')
        .map(|folder| Path::new(folder).join(&*name));
    let found = candidates.find_map(|candidate| {
        let metadata = fs::metadata(&candidate).ok()?;
        let can_run = metadata.is_file() && metadata.permissions().mode() & 0o111 != 0;
        // These name this process, not the command's.
        let is_own = candidate.starts_with("/proc/self") || candidate.starts_with("/dev/fd");
        match is_own {
            true => fs::read_link(candidate).ok(),
            false if candidate.is_absolute() => Some(candidate),
            false => Some(std::env::current_dir().ok()?.join(candidate)),
        }
        .filter(|_| can_run)
    });
    Some(found?.display().to_string())
}

unsafe extern "C" {
    static mut environ: Texts;
}

/// glibc starts the shell by a call of its own, with whatever `environ` then holds.
///
/// # Safety
/// No other thread is changing the environment.
unsafe fn through_shell(run: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: by the caller's contract.
    unsafe {
        let own = environ;
        follow(
            Runner::Shell,
            c"/bin/sh".as_ptr(),
            false,
            own,
            |completed| {
                if completed == own {
                    return run();
                }
                environ = completed;
                let result = run();
                environ = own;
                result
            },
        )
    }
}

interpose! {
    original;

    fn execve(file: Text, arguments: Texts, environment: Texts) -> c_int {
        faults::before_exec();
        follow(Runner::Caller, file, false, environment, |environment| original(file, arguments, environment))
    }

    fn execvpe(file: Text, arguments: Texts, environment: Texts) -> c_int {
        faults::before_exec();
        follow(Runner::Caller, file, true, environment, |environment| original(file, arguments, environment))
    }

    fn fexecve(file: c_int, arguments: Texts, environment: Texts) -> c_int {
        faults::before_exec();
        let path = format!("/proc/self/fd/{file}\0");
        let run = |environment| original(file, arguments, environment);
        follow(Runner::Caller, path.as_ptr().cast(), false, environment, run)
    }

    fn system(command: Text) -> c_int {
        through_shell(|| original(command))
    }

    fn popen(command: Text, mode: Text) -> *mut c_void {
        let mut stream = ptr::null_mut();
        through_shell(|| {
            stream = original(command, mode);
            0
        });
        stream
    }

    fn posix_spawn(
        id: *mut c_int, file: Text, actions: *const c_void, attributes: *const c_void,
        arguments: Texts, environment: Texts
    ) -> c_int {
        let mut unwanted = 0;
        let id = if id.is_null() { &raw mut unwanted } else { id };
        let run = |environment| original(id, file, actions, attributes, arguments, environment);
        follow(Runner::Child(id), file, false, environment, run)
    }

    fn posix_spawnp(
        id: *mut c_int, file: Text, actions: *const c_void, attributes: *const c_void,
        arguments: Texts, environment: Texts
    ) -> c_int {
        let mut unwanted = 0;
        let id = if id.is_null() { &raw mut unwanted } else { id };
        let run = |environment| original(id, file, actions, attributes, arguments, environment);
        follow(Runner::Child(id), file, true, environment, run)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(file: Text, arguments: Texts) -> c_int {
    // SAFETY: the caller's contract is passed on.
    unsafe { execve(file, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: Text, arguments: Texts) -> c_int {
    // SAFETY: the caller's contract is passed on.
    unsafe { execvpe(file, arguments, environ) }
}

unsafe extern "C" fn execve_listed(file: Text, arguments: Texts) -> c_int {
    // SAFETY: the environment follows the null that ends the arguments.
    unsafe {
        let count = (0..)
            .take_while(|&index| !(*arguments.add(index)).is_null())
            .count();
        execve(file, arguments, (*arguments.add(count + 1)).cast())
    }
}

/// These push the arguments that came in registers next to those that came on the stack. That makes
/// an array of them with no allocation, which the child of a raw `clone` could not risk.
macro_rules! listed {
    ($($name:ident => $with_array:ident),*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "pop rax", "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp", "push rax", "call {}",
                "pop rcx", "add rsp, 40", "push rcx", "ret",
                sym $with_array,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x30, x1, [sp, #-64]!", "stp x2, x3, [sp, #16]", "stp x4, x5, [sp, #32]",
                "stp x6, x7, [sp, #48]", "add x1, sp, #8", "bl {}",
                "ldr x30, [sp], #64", "ret",
                sym $with_array,
            );
        }
    )*};
}

listed!(execl => execv, execlp => execvp, execle => execve_listed);
