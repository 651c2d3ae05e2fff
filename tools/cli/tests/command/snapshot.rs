//! `kerf snapshot`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::common::profiles::Bench;
use crate::common::talk::Talk;
use crate::common::{refused, succeed};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};

/// Sleeps in `read`, keeps 6,400 bytes for each request, and ends if that call is interrupted.
struct Server(Talk);

impl Server {
    fn start(bench: &Bench) -> Self {
        let mut server = Self(Talk::start(
            &mut bench.kerf("profile -o /dev/null ./sites serve"),
        ));
        assert_eq!(server.0.line(), "ready");
        server.request();
        server
    }

    fn request(&mut self) {
        self.0.go_on();
        assert_eq!(self.0.line(), "ready");
    }

    /// Saves a snapshot, and gives the ID of the program itself.
    fn save(&self, bench: &Bench, name: &str) -> i32 {
        succeed(&mut bench.kerf(&format!("snapshot {} --json {name}", self.0.child.id())));
        bench.saved(name).processes()[0]["pid"].as_i64().unwrap() as i32
    }
}

#[test]
fn a_sleeping_server_answers_and_two_snapshots_differ_by_its_growth() {
    let bench = Bench::new();
    let mut server = Server::start(&bench);
    let pid = server.save(&bench, "first.json");
    let first = bench.saved("first.json");
    assert_eq!(first.amount(0, "kept", "live"), (6400, 10));
    let survey = &first.processes()[0]["surveys"][0];
    assert_eq!(survey["occasion"], "now");
    assert_eq!(survey["split"]["live"], 6400);

    server.request();
    server.request();
    let words = format!("snapshot {pid} --diff first.json --json growth.json --html page");
    let report = succeed(&mut bench.kerf(&words)).stdout;
    assert!(
        report.contains("Change in live memory: +12.5 KiB in +20 blocks"),
        "{report}"
    );
    assert_eq!(
        bench.saved("growth.json").amount(0, "kept", "live"),
        (12_800, 20)
    );

    server.save(&bench, "second.json");
    let report = succeed(&mut bench.kerf("snapshot first.json --diff second.json")).stdout;
    assert!(report.contains("-12.5 KiB in -20 blocks"), "{report}");
    refused(
        &mut bench.kerf("snapshot first.json --diff growth.json"),
        125,
        "compared again",
    );
}

#[test]
fn a_stopped_server_gives_its_counts_and_a_warning() {
    let bench = Bench::new();
    let server = Server::start(&bench);
    let pid = Pid::from_raw(server.save(&bench, "first.json"));
    kill(pid, Signal::SIGSTOP).unwrap();
    let ended = crate::common::run(&mut bench.kerf(&format!("snapshot {pid}")));
    kill(pid, Signal::SIGCONT).unwrap();
    assert!(
        ended.stdout.contains("Live now: 6.2 KiB in 10 blocks"),
        "{ended:#?}"
    );
    assert!(ended.stderr.contains("is stopped"), "{ended:#?}");
}

#[test]
fn another_user_cannot_ask() {
    let bench = Bench::new();
    let server = Server::start(&bench);
    // Root asks as somebody else, and anybody else asks about init, which is root's.
    let copy = bench.path("kerf");
    succeed(
        Command::new("install")
            .arg(env!("CARGO_BIN_EXE_kerf"))
            .arg(&copy),
    );
    let mut stranger = Command::new(copy);
    match geteuid().is_root() {
        true => stranger
            .uid(65534)
            .args(["snapshot", &server.save(&bench, "p").to_string()]),
        false => stranger.args(["snapshot", "1"]),
    };
    refused(&mut stranger, 125, "another user's");
}

#[test]
fn what_is_not_a_profile_is_refused_by_name() {
    let bench = Bench::new();
    let own = format!("snapshot {}", std::process::id());
    refused(
        &mut bench.kerf(&own),
        125,
        "not running under `kerf profile`",
    );
    refused(
        &mut bench.kerf("snapshot 99999999"),
        125,
        "no process 99999999",
    );
    refused(
        &mut bench.kerf("snapshot nothing"),
        125,
        "cannot read nothing",
    );

    let (mut saved, report) = bench.profile("--exact ./sites known");
    let text = format!("\u{feff}{:#}\n", saved.0).replace('\n', "\r\n");
    fs::write(bench.path("edited"), text).unwrap();
    assert_eq!(succeed(&mut bench.kerf("snapshot edited")).stdout, report);

    saved.0["frames"] = serde_json::json!([]);
    for (text, reason) in [
        ("main;f 12", "not a profile"),
        (r#"{"kerf_profile": 99}"#, "version 99"),
        (&saved.0.to_string(), "damaged"),
    ] {
        fs::write(bench.path("bad"), text).unwrap();
        refused(&mut bench.kerf("snapshot bad"), 125, reason);
    }
}
