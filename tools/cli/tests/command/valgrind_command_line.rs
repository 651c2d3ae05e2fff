//! The ways in which scripts and harnesses call Valgrind.

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::common::cases::{Cases, rule};
use crate::common::{kerf, refused, run, succeed};

fn create_command(cases: &Cases, arguments: &[&str]) -> Command {
    let mut command = kerf();
    command.current_dir(&cases.folder).args(arguments);
    command
}

#[test]
fn a_program_may_come_first() {
    let bugs = Cases::bugs();
    refused(
        &mut create_command(&bugs, &["./bugs", "double_free"]),
        23,
        "Invalid free()",
    );
    succeed(kerf().arg("true"));
    refused(kerf().arg("./missing"), 127, "cannot run ./missing");
    refused(kerf().arg("chekc"), 2, "a similar subcommand");
}

#[test]
fn a_harness_can_detect_valgrind() {
    refused(&mut kerf(), 1, "Usage");
    refused(kerf().arg0("valgrind"), 1, "Usage");
    refused(
        kerf().arg0("valgrind").args(["--bogus", "true"]),
        1,
        "--bogus",
    );
    assert!(
        succeed(kerf().arg0("valgrind").arg("--version"))
            .stdout
            .starts_with("valgrind-3.")
    );
    assert!(
        succeed(kerf().arg0("valgrind").arg("--help"))
            .stdout
            .contains("--tool")
    );
}

#[test]
fn every_flag_in_valgrinds_help_is_known() {
    let help = succeed(Command::new("valgrind").arg("--help-debug")).stdout;
    let flags = help
        .lines()
        .filter_map(|line| line.strip_prefix("    --")?.split_once('='));
    let flags = flags.filter(|(name, _)| !name.contains(' '));
    let flags = Vec::from_iter(flags.map(|(name, _)| format!("--{name}=1")));
    assert!(flags.len() > 100, "{help}");
    for flag in flags {
        let said = run(kerf().args(["check", &flag])).stderr;
        assert!(!said.contains("unexpected argument"), "{said}");
    }
}

#[test]
fn defaults_come_from_the_environment_and_from_files() {
    let bugs = Cases::bugs();
    let get_status = |flags: &[&str], variable: &str| {
        let mut command = create_command(&bugs, flags);
        run(command
            .args(["./bugs", "double_free"])
            .env("VALGRIND_OPTS", variable))
        .status
        .code()
    };
    assert_eq!(get_status(&["check"], "-q  --error-exitcode=-1"), Some(255));
    assert_eq!(
        get_status(&[], "--memcheck:error-exitcode=5 --massif:depth=3"),
        Some(5)
    );
    assert_eq!(
        get_status(&["--error-exitcode=6"], "--error-exitcode=5"),
        Some(6)
    );
    assert_eq!(
        get_status(&["--command-line-only=yes"], "--error-exitcode=5"),
        Some(23)
    );
    fs::write(bugs.path(".valgrindrc"), "# why\n--error-exitcode=7\n").unwrap();
    assert_eq!(get_status(&[], "--error-exitcode=5"), Some(7));
    assert_eq!(get_status(&["check"], ""), Some(23));
}

#[test]
fn children_can_be_skipped_by_their_arguments() {
    let options = ["--no-leaks", "--trace-children-skip-by-arg=double_*"];
    (Cases::bugs().shell(&options, "./bugs double_free; ./bugs read_freed"))
        .has(23, &["use-after-free-read"]);
}

#[test]
fn a_log_can_go_to_a_socket() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    succeed(kerf().args([
        &format!("--log-socket={}", listener.local_addr().unwrap()),
        "true",
    ]));
    let mut log = String::new();
    listener
        .accept()
        .unwrap()
        .0
        .read_to_string(&mut log)
        .unwrap();
    assert!(log.contains("ERROR SUMMARY: 0 errors"), "{log}");
}

#[test]
fn a_size_mismatch_has_its_own_kind_of_suppression() {
    let cases = Cases::of("operators.cc", &[]);
    let rules = rule("Memcheck:UnsafeZeroSize", &["..."])
        + &rule("Memcheck:SizeMismatch", &["fun:_ZdlPvm"]);
    fs::write(cases.path("rules"), rules).unwrap();
    let outcome = cases.check(&["-q", "--suppressions=rules"], "deleted_as_its_base");
    outcome.has(0, &[]);
    assert_eq!(outcome.ended.stderr, "");
}
