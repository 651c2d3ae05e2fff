//! `kerf profile` on services: under a manager, as daemons, and with children that come and go.

use std::fs;
use std::io::Read;
use std::process::Command;

use crate::common::profiles::Bench;
use crate::common::talk::{Talk, wait_until};
use crate::common::{compile, succeed};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

fn bench() -> Bench {
    let bench = Bench::new();
    compile(&bench.path(""), "service.c", &[]);
    fs::create_dir(bench.path("tmp")).unwrap();
    bench
}

fn start(bench: &Bench, words: &str) -> Talk {
    Talk::start(bench.kerf(words).env("TMPDIR", bench.path("tmp")))
}

fn entries(folder: std::path::PathBuf) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn await_keeper(bench: &Bench) {
    wait_until(|| entries(bench.path("tmp")).is_empty());
}

#[test]
fn a_service_keeps_its_id_its_sockets_and_its_status() {
    let bench = bench();
    for (setting, option) in [
        ("LISTEN_PID=$$", ""),
        ("NOTIFY_SOCKET=@unused SYSTEMD_EXEC_PID=$$", ""),
        ("", "--keep-pid"),
    ] {
        let script = format!(
            r#"{setting} exec "$0" profile {option} -o report --json p.json ./service activated"#
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_kerf")]);
        (shell
            .current_dir(bench.path(""))
            .env("TMPDIR", bench.path("tmp")))
        .env("KERF_LIBRARY_DIR", crate::common::build_folder());
        let mut service = Talk::start(&mut shell);
        assert_eq!(service.number(), service.child.id());
        assert_eq!(service.output.read(&mut [0]).unwrap(), 0);
        let report = succeed(&mut bench.kerf(&format!("snapshot {}", service.child.id())));
        assert!(report.stdout.contains("in_worker"), "{report:#?}");
        assert_eq!(service.finish().code(), Some(7));
        await_keeper(&bench);
        assert_eq!(
            bench.saved("p.json").amount(0, "in_worker", "live"),
            (7000, 1)
        );
        fs::remove_file(bench.path("p.json")).unwrap();
    }
}

#[test]
fn a_service_that_its_manager_stops_leaves_its_profile() {
    let bench = bench();
    let mut service = start(&bench, "profile --keep-pid -o report ./service activated");
    let id = service.number();
    let is_keeper = |process: &procfs::process::Process| {
        process.pid != id as i32 && process.cwd().is_ok_and(|folder| folder == bench.path(""))
    };
    let keeper = procfs::process::all_processes()
        .unwrap()
        .flatten()
        .find(is_keeper);
    for process in [keeper.unwrap().pid, id as i32] {
        kill(Pid::from_raw(process), Signal::SIGTERM).unwrap();
    }
    service.child.wait().unwrap();
    await_keeper(&bench);
    assert!(bench.read("report").contains("in_worker"));
}

#[test]
fn a_daemon_and_its_later_children_are_followed_to_their_end() {
    let bench = bench();
    let mut daemon = start(&bench, "profile --json p.json -o report ./service daemon");
    assert!(daemon.child.wait().unwrap().success());
    let master = daemon.number();
    fs::write(bench.path("report"), "the user's own").unwrap();
    daemon.go_on();
    let worker = daemon.number();

    succeed(&mut bench.kerf(&format!("snapshot {worker} --json one")));
    assert_eq!(bench.saved("one").amount(0, "in_worker", "live"), (7000, 1));
    succeed(&mut bench.kerf(&format!("snapshot --all {worker} --json all")));
    let all = bench.saved("all");
    let ids = Vec::from_iter(all.processes().iter().map(|process| &process["pid"]));
    assert_eq!(ids, [master, worker]);

    daemon.finish();
    await_keeper(&bench);
    let last = bench.saved("p.json");
    assert_eq!(last.amount(2, "in_worker", "live"), (7000, 1));
    assert!(
        last.processes()
            .iter()
            .all(|process| process["state"] != "running")
    );
    assert_eq!(bench.read("report"), "the user's own");
}

#[test]
fn dead_children_leave_their_counts_and_no_files() {
    let bench = bench();
    let mut server = start(
        &bench,
        "profile --json p.json -o report ./service children 640",
    );
    server.number();
    let folder = entries(bench.path("tmp")).remove(0);
    wait_until(|| entries(folder.clone()).len() == 1);
    assert!(server.finish().success());
    assert!(entries(bench.path("tmp")).is_empty());

    let saved = bench.saved("p.json");
    let listed = saved.processes().len();
    let blocks: i64 = (0..listed)
        .map(|each| saved.amount(each, "in_child", "live").1)
        .sum();
    assert!(blocks == 640 && listed < 600, "{blocks} in {listed}");
    assert!(bench.read("report").contains("(641 processes;"));
}

#[test]
fn a_process_whose_main_thread_has_ended_still_answers() {
    let bench = bench();
    let mut server = start(&bench, "profile -o /dev/null ./service headless");
    let process = procfs::process::Process::new(server.number() as i32).unwrap();
    wait_until(|| process.stat().unwrap().state == 'Z');
    let report = succeed(&mut bench.kerf(&format!("snapshot {}", process.pid))).stdout;
    assert!(report.contains("in_worker"), "{report}");
    server.finish();
}
