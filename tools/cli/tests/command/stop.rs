//! `kerf check --stop`.

use std::fs::{self, File};

use crate::common::cases::{Cases, rule};
use crate::common::refused;

#[test]
fn each_process_ends_at_its_first_misuse_that_is_not_excused() {
    let known = Cases::of("known.c", &[]);
    known.check(&["--stop=exit"], "").has(23, &["double-free"]);
    let flags = [
        "--exit-on-first-error=yes",
        "--error-exitcode=7",
        "--no-leaks",
    ];
    let outcome = known.shell(&flags, "./known; echo $?; ./known; echo $?");
    outcome.has(7, &["double-free"]);
    assert_eq!(outcome.ended.stdout, "7\n7\n");
    assert_eq!(outcome.report["unchecked"], serde_json::json!([]));

    fs::write(known.path("rules"), rule("Memcheck:Free", &["..."])).unwrap();
    let outcome = known.check(&["--stop=exit", "--suppressions=rules"], "");
    outcome.has(23, &["use-after-free-read"]);
    known.check(&["--stop=exit"], "tidy").has(0, &[]);
}

#[test]
fn a_core_is_by_sigabrt_whatever_the_program_does_with_that() {
    let bugs = Cases::bugs();
    let script = "ulimit -c 0; trap '' ABRT; ./bugs read_freed; echo $?";
    let outcome = bugs.shell(&["--stop=core", "--no-leaks"], script);
    outcome.has(23, &["use-after-free-read"]);
    assert_eq!(outcome.ended.stdout, "134\n");
}

#[test]
fn gdb_shows_the_misuse_and_can_go_on() {
    let bugs = Cases::bugs();
    fs::write(bugs.path("typed"), "continue\n").unwrap();
    for case in ["double_free", "read_freed", "by_memcpy"] {
        let mut command = bugs.command(&["--stop=gdb"]);
        command.stdin(File::open(bugs.path("typed")).unwrap());
        let outcome = bugs.outcome(command.env("DEBUGINFOD_URLS", "").args(["./bugs", case]));
        let said = &outcome.ended.stdout;
        assert!(
            said.contains("SIGTRAP") && said.contains(&format!(" {case} ()")),
            "{outcome:#?}"
        );
        assert!(said.contains("exited normally"), "{outcome:#?}");
        assert_eq!(outcome.ended.status.code(), Some(23));
    }
    let mut without = bugs.command(&["--stop=gdb"]);
    refused(
        without.env("PATH", "/nowhere").arg("./bugs"),
        125,
        "needs gdb",
    );
}
