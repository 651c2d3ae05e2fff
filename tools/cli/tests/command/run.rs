//! `kerf run`, and the launching that every subcommand shares.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::common::{build_folder, compile, kerf, refused, run, succeed};
use tempfile::tempdir;

fn executable(path: PathBuf, contents: impl AsRef<[u8]>) -> PathBuf {
    // Written by another process: a sibling test's fork could otherwise hold it open for writing.
    let draft = path.with_extension("draft");
    fs::write(&draft, contents).unwrap();
    succeed(Command::new("install").arg(draft).arg(&path));
    path
}

fn warning(program: &Path) -> String {
    run(kerf().arg("run").arg(program)).stderr
}

#[test]
fn the_program_runs_on_kerf_with_other_preloads_kept() {
    let folder = tempdir().unwrap();
    let owner = compile(folder.path(), "owner.c", &[]);
    let ended = succeed(kerf().args(["run", "--"]).arg(owner));
    assert!(ended.stdout.contains("libkerf.so"), "{ended:?}");
    assert_eq!(ended.stderr, "");

    let mut printenv = kerf();
    printenv.args(["run", "printenv", "LD_PRELOAD"]);
    let preload = succeed(printenv.env("LD_PRELOAD", "libm.so.6")).stdout;
    let (first, rest) = preload.split_once(':').unwrap();
    assert!(
        first.contains("libkerf.so") && rest == "libm.so.6\n",
        "{preload}"
    );
}

#[test]
fn a_library_in_a_folder_with_a_space_is_preloaded() {
    let folder = tempdir().unwrap();
    let libraries = folder.path().join("my libraries");
    fs::create_dir(&libraries).unwrap();
    fs::copy(
        build_folder().join("libkerf.so"),
        libraries.join("libkerf.so.0"),
    )
    .unwrap();
    let ended = succeed(
        kerf()
            .env("KERF_LIBRARY_DIR", libraries)
            .env("XDG_CACHE_HOME", folder.path())
            .arg("run")
            .arg(compile(folder.path(), "owner.c", &[])),
    );
    assert!(ended.stdout.contains("libkerf.so"), "{ended:?}");
}

#[test]
fn programs_that_ignore_preloading_are_named_and_still_run() {
    let folder = tempdir().unwrap();
    let at = folder.path();
    let own = compile(at, "owner.c", &["-DOWN_MALLOC"]);
    assert!(warning(&own).contains("has its own malloc"));

    let fixed = compile(at, "owner.c", &["-DSTATIC", "-static"]);
    let ended = succeed(kerf().arg("run").arg(&fixed));
    assert!(ended.stderr.contains("is statically linked"), "{ended:?}");
    assert_eq!(ended.stdout, "static\n");

    for line in ["#!{}\n", "#! /usr/bin/env -S A=b {} -x\n"] {
        let script = executable(
            at.join("script"),
            line.replace("{}", fixed.to_str().unwrap()),
        );
        let expected = format!("which interprets {}, is statically", script.display());
        assert!(warning(&script).contains(&expected), "{line}");
    }
    assert!(warning(&executable(at.join("small"), b"\x7fELF\x01\x01\x01\0")).contains("32-bit"));
}

#[test]
fn setuid_matters_only_when_it_changes_the_user() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let owner = compile(folder.path(), "owner.c", &[]);
    let make_setuid = || fs::set_permissions(&owner, Permissions::from_mode(0o4755)).unwrap();
    make_setuid();
    assert_eq!(warning(&owner), "");
    // Only root can give a file away.
    if std::os::unix::fs::chown(&owner, Some(65534), None).is_ok() {
        make_setuid();
        let ended = succeed(kerf().arg("run").arg(&owner));
        assert_eq!(
            ended.stderr.contains("is setuid"),
            !ended.stdout.contains("libkerf")
        );
    }
}

#[test]
fn failures_to_start_have_the_statuses_of_env() {
    refused(
        kerf().args(["run", "no-such-program"]),
        127,
        "cannot run no-such-program",
    );
    refused(
        kerf().args(["run", "/etc/passwd"]),
        126,
        "Permission denied",
    );
    let mut lost = kerf();
    lost.env("KERF_LIBRARY_DIR", "/nowhere")
        .args(["run", "true"]);
    refused(&mut lost, 125, "libkerf.so.0 is not in");
}

#[test]
fn status_signals_and_dispositions_pass_through() {
    for tool in ["run", "profile"] {
        let shell = |script: &str| run(kerf().args([tool, "sh", "-c", script]));
        assert_eq!(shell("exit 7").status.code(), Some(7));
        assert_eq!(shell("kill -USR1 $$").status.signal(), Some(libc::SIGUSR1));

        let dispositions = |setup: &str, wrapper: &str| {
            let script =
                format!("{setup}; exec {wrapper} grep -E '^Sig(Ign|Blk)' /proc/self/status");
            succeed(kerf().args(["run", "bash", "-c", &script])).stdout
        };
        let wrapper = format!("{} {tool}", env!("CARGO_BIN_EXE_kerf"));
        for setup in ["true", "trap '' PIPE HUP CHLD"] {
            assert_eq!(
                dispositions(setup, &wrapper),
                dispositions(setup, ""),
                "{tool}"
            );
        }

        let script = "trap 'exit 9' TERM; echo ready; for i in $(seq 500); do sleep 0.02; done";
        let mut server = kerf();
        server
            .args([tool, "sh", "-c", script])
            .stderr(Stdio::null());
        let mut server = server.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
        succeed(Command::new("sh").args(["-c", &format!("kill {}", server.id())]));
        assert_eq!(server.wait().unwrap().code(), Some(9));
    }
}

#[test]
fn completions_and_man_pages_cover_the_subcommands() {
    let script = succeed(kerf().args(["completions", "bash"])).stdout;
    assert!(script.contains("--pprof") && script.contains("--with"));
    succeed(Command::new("bash").args(["-n", "-c", &script]));

    let folder = tempdir().unwrap();
    succeed(kerf().arg("manual").arg(folder.path()));
    let page = fs::read_to_string(folder.path().join("kerf-compare.1")).unwrap();
    assert!(page.contains(r"\-\-runs") && page.contains("Kerf Manual"));
    assert!(!folder.path().join("kerf-manual.1").exists());
}

#[test]
fn an_ifunc_resolver_may_allocate() {
    let folder = tempfile::tempdir().unwrap();
    let program = crate::common::compile(folder.path(), "resolver.c", &["-Wl,-z,now"]);
    for subcommand in ["run", "check", "profile"] {
        succeed(kerf().current_dir(&folder).arg(subcommand).arg(&program));
    }
}
