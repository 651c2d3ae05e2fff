//! `kerf compare`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::common::talk::wait_until;
use crate::common::{Ended, build_folder, compile, kerf, read_json, refused, run, succeed};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::tempdir;

fn compare(script: &str) -> Command {
    let mut compare = kerf();
    compare.args(["compare", "--runs", "2", "--", "sh", "-c", script]);
    compare
}

fn row<'a>(ended: &'a Ended, allocator: &str) -> &'a str {
    let mut lines = ended.stdout.lines();
    let row = lines.find(|line| line.split_whitespace().next() == Some(allocator));
    row.unwrap_or_else(|| panic!("{ended:#?}"))
}

#[test]
fn every_allocator_runs_once_a_round_in_shuffled_order() {
    let folder = tempdir().unwrap();
    fs::copy(
        build_folder().join("libkerf.so"),
        folder.path().join("other.so"),
    )
    .unwrap();
    let ended = succeed(
        kerf()
            .current_dir(&folder)
            .args("compare -n 12 --with other.so --json out.json sh -c".split(' '))
            .arg("echo \"on $LD_PRELOAD\" >> log; echo hello"),
    );
    assert!(ended.stderr.contains("round 1 of 12"));
    assert!(
        ["glibc", "kerf", "other.so"]
            .iter()
            .all(|name| row(&ended, name).ends_with("same"))
    );

    let log = fs::read_to_string(folder.path().join("log")).unwrap();
    let log: Vec<&str> = log.lines().skip(1).collect();
    assert_eq!(log.len(), 36);
    assert!(
        log.chunks(3)
            .all(|r| r[0] != r[1] && r[1] != r[2] && r[0] != r[2])
    );
    assert!(log.chunks(3).any(|round| round != &log[..3]));

    let report = read_json(&folder.path().join("out.json"));
    assert_eq!(
        report["allocators"][2]["runs"].as_array().unwrap().len(),
        12
    );
}

#[test]
fn peak_memory_is_the_programs() {
    let folder = tempdir().unwrap();
    let json = folder.path().join("out.json");
    let dd = "dd if=/dev/zero of=/dev/null bs=64M count=1".split(' ');
    succeed(
        kerf()
            .args(["compare", "-n1", "--json"])
            .arg(&json)
            .args(dd),
    );
    let peak = read_json(&json)["allocators"][0]["peak_bytes"]
        .as_u64()
        .unwrap();
    assert_eq!(peak >> 23, 8, "{peak} is not between 64 and 72 MiB");
}

#[test]
fn a_different_result_fails_unless_glibcs_varies_too() {
    let ended = run(&mut compare("echo $LD_PRELOAD"));
    assert!(row(&ended, "kerf").ends_with("differs"));
    assert_eq!(ended.status.code(), Some(1));

    let ended = run(&mut compare("test -z \"$LD_PRELOAD\" || kill -9 $$"));
    assert!(row(&ended, "kerf").contains("SIGKILL"));
    assert_eq!(ended.status.code(), Some(1));

    assert!(row(&succeed(&mut compare("echo $$")), "kerf").ends_with("varies"));
}

#[test]
fn every_run_gets_the_same_input() {
    let script = "test $(wc -c) = 300000";
    let input = vec![b'x'; 300_000];
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &input).unwrap();
    succeed(compare(script).stdin(File::open(&file).unwrap()));

    let mut piped = compare(script);
    let piped = piped
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut child = piped.spawn().unwrap();
    child.stdin.take().unwrap().write_all(&input).unwrap();
    assert!(child.wait().unwrap().success());

    let (never_ends, _writer) = std::io::pipe().unwrap();
    succeed(compare("true").stdin(never_ends));
}

#[test]
fn comparisons_that_would_mislead_are_refused() {
    refused(
        &mut compare("echo no such file >&2; exit 3"),
        125,
        "no such file",
    );
    refused(
        compare("true").env("LD_PRELOAD", build_folder().join("libkerf.so")),
        125,
        "already",
    );
    let folder = tempfile::tempdir().unwrap();
    let library = build_folder().join("libkerf.so");
    let linked = compile(folder.path(), "bugs.c", &[library.to_str().unwrap()]);
    refused(
        kerf().arg("compare").arg(linked),
        125,
        "linked with libkerf.so.0",
    );
    for (library, reason) in [
        ("/etc/passwd", "does not provide malloc"),
        ("/no.so", "/no.so"),
    ] {
        refused(
            kerf().args(["compare", "--with", library, "true"]),
            125,
            reason,
        );
    }
    refused(
        kerf().args(["compare", "--json", "/no/where", "true"]),
        125,
        "cannot write /no/where",
    );
}

/// Runs `kerf compare` in `directory`, and returns its output and its JSON.
fn compare_with_json(directory: &Path, options: &str, command: &[&str]) -> (Ended, Value) {
    let ended = succeed(
        (kerf().current_dir(directory))
            .args(["compare", "--json", "out.json"])
            .args(options.split_whitespace())
            .arg("--")
            .args(command),
    );
    (ended, read_json(&directory.join("out.json")))
}

#[test]
fn memory_is_judged_against_the_chosen_baseline() {
    let directory = tempdir().unwrap();
    let library = directory.path().join("libother.so.2");
    fs::copy(build_folder().join("libkerf.so"), library).unwrap();
    let script = "case $LD_PRELOAD in *other*) size=32M;; *) size=8M;; esac
        dd if=/dev/zero of=/dev/null bs=$size count=1";
    let options = "-n4 --baseline ./libother.so.2";
    let (ended, report) = compare_with_json(directory.path(), options, &["sh", "-c", script]);
    assert_eq!(report["version"], 1);
    assert_eq!(report["baseline"], "libother.so.2");
    assert!(report["allocators"][2]["memory"].is_null());
    let memory = &report["allocators"][1]["memory"];
    let bounds = [
        &memory["interval"]["low"],
        &memory["estimate"],
        &memory["interval"]["high"],
    ];
    let bounds = bounds.map(|bound| bound.as_f64().unwrap());
    assert!(
        bounds.is_sorted() && bounds[0] > 0.2 && bounds[2] < 0.5,
        "{bounds:?}"
    );
    let verdict = ended
        .stdout
        .lines()
        .find(|line| line.starts_with("kerf "))
        .unwrap();
    assert!(
        verdict.contains("libother.so.2") && verdict.ends_with("% lower."),
        "{verdict}"
    );

    for (baseline, expected) in [("other", "libother.so.2"), ("kerf", "kerf")] {
        let options = format!("-n1 --with libother.so.2 --baseline {baseline}");
        let (_, report) = compare_with_json(directory.path(), &options, &["true"]);
        assert_eq!(report["baseline"], expected);
    }
    refused(
        kerf().args(["compare", "--baseline", "other", "true"]),
        125,
        "one of: glibc, kerf",
    );
}

#[test]
fn a_process_with_another_allocator_is_not_labelled_glibc() {
    let library = build_folder().join("libkerf.so");
    let library = library.to_str().unwrap();
    let run_path = format!("-Wl,-rpath,{}", build_folder().display());
    // Without an exported malloc, the archive leaves what `kerf::Kerf` does: the heap and its note.
    let archive = build_folder().join("libkerf.a");
    let embedded = [
        archive.to_str().unwrap(),
        "-Wl,-u,malloc,--exclude-libs,ALL",
    ];
    let preloading = format!("LD_PRELOAD={library} ./owner");
    let cases: [(&[&str], &str, Option<&str>); 6] = [
        (&[], "./owner", None),
        (&[], &preloading, Some("loads")),
        (&[library, &run_path], "./owner", Some("loads")),
        (
            &["-DOWN_MALLOC"],
            "env -i ./owner",
            Some("has its own malloc"),
        ),
        (
            &["-DSTATIC", "-static"],
            "./owner",
            Some("is statically linked"),
        ),
        (&embedded, "./owner", Some("contains kerf")),
    ];
    for (flags, command, expected_reason) in cases {
        let directory = tempdir().unwrap();
        compile(directory.path(), "owner.c", flags);
        let script = format!("{command} > /dev/null; true");
        let (ended, report) = compare_with_json(directory.path(), "-n1", &["sh", "-c", &script]);
        let expected_name = expected_reason.map_or("glibc", |_| "default");
        assert_eq!(report["allocators"][0]["name"], expected_name, "{ended:#?}");
        if let Some(reason) = expected_reason {
            assert!(
                ended.stdout.contains(&format!("owner {reason}")),
                "{ended:#?}"
            );
        }
    }
}

#[test]
fn the_traced_warm_up_delivers_signals_and_leaves_background_processes_running() {
    let directory = tempdir().unwrap();
    let script = "trap 'echo caught' USR1 40; kill -USR1 $$; kill -40 $$
        (until test -e out.json; do sleep 0.01; done; echo >> finished) &";
    let (ended, report) = compare_with_json(directory.path(), "-n1", &["sh", "-c", script]);
    assert!(
        row(&ended, "glibc").ends_with("same") && report["traced"] == true,
        "{ended:#?}"
    );
    let finished = directory.path().join("finished");
    wait_until(|| fs::read(&finished).is_ok_and(|lines| lines.len() == 3));
}

#[test]
fn paired_runs_overlap_and_each_reads_the_whole_input() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("input"), vec![b'x'; 300_000]).unwrap();
    // After the warm-up, neither run of a pair reads its input until the other has started.
    let script = "echo >> started
        until test $(($(wc -l < started) % 2)) = 1; do sleep 0.001; done
        test $(wc -c) = 300000";
    for (options, method) in [
        ("--paired", "paired_"),
        ("--paired --threaded", "paired_elapsed_time"),
    ] {
        fs::write(directory.path().join("started"), "").unwrap();
        succeed(
            (kerf().current_dir(&directory))
                .args(["compare", "-n1", "--json", "out.json"])
                .args(options.split(' '))
                .args(["timeout", "--foreground", "60", "sh", "-c", script])
                .stdin(File::open(directory.path().join("input")).unwrap()),
        );
        let report = read_json(&directory.path().join("out.json"));
        assert!(
            report["method"].as_str().unwrap().starts_with(method),
            "{report}"
        );
        assert!(
            report["allocators"][1]["speed"]["estimate"].is_f64(),
            "{report}"
        );
    }
}

#[test]
fn terminating_a_paired_comparison_ends_both_process_groups() {
    let directory = tempdir().unwrap();
    let script = "if test -e pids; then sleep 600 & echo $! >> pids; wait; else : > pids; fi";
    let mut child = (kerf().current_dir(&directory))
        .args(["compare", "--paired", "sh", "-c", script])
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let read_pids = || fs::read_to_string(directory.path().join("pids")).unwrap_or_default();
    wait_until(|| read_pids().lines().count() == 2);
    kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    for pid in read_pids().lines() {
        // An exited process has no executable, even before it is reaped.
        wait_until(|| fs::read_link(format!("/proc/{pid}/exe")).is_err());
    }
}
