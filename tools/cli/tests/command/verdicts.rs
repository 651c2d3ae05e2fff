//! Status 0 from `kerf check` means that every process was checked to its end, and had no bug.

use std::os::unix::process::ExitStatusExt;

use crate::common::cases::{Cases, functions};
use crate::common::{build_folder, compile, kerf, succeed};

fn cases() -> Cases {
    Cases::of("verdicts.c", &[])
}

#[test]
fn findings_get_out_of_daemons_and_sandboxes() {
    let cases = cases();
    for (case, kind) in [
        ("after_setuid", "double-free"),
        ("after_daemon", "double-free"),
        ("spawned_and_left", "double-free"),
        ("in_a_sandbox", "double-free"),
        ("damage_in_a_sandbox", "overflow-write"),
        ("damage_then_fork_and_exec", "overflow-write"),
        ("leak_then_quick_exit", "leak-definite"),
    ] {
        println!("{case}");
        let outcome = cases.check(&[], case);
        assert!(functions(&outcome.has(23, &[kind])[0], "allocated").starts_with(&["make"]));
    }
}

#[test]
fn a_process_that_was_not_checked_to_its_end_is_named() {
    let cases = cases();
    for (case, why) in [
        ("child_killed", "child_killed) was killed or left without"),
        (
            "child_leaves_raw",
            "child_leaves_raw) was killed or left without",
        ),
        ("child_stays", "child_stays) was still running after 0 s"),
        ("only_a_sandbox", "was not seen at exit"),
    ] {
        cases
            .check(&["--linger", "0"], case)
            .says(why)
            .has(125, &[]);
        (cases.check(&["--linger", "0", "--skip", "*/verdicts"], case)).has(0, &[]);
    }
    (cases.shell(
        &["--no-leaks"],
        "KERF_RECORDS=/nowhere ./verdicts clean_daemon; true",
    ))
    .says("the checker never started in /")
    .has(125, &[]);
}

#[test]
fn correct_programs_and_death_tests_pass() {
    let cases = cases();
    for case in [
        "clean_daemon",
        "child_stays",
        "failed_exec",
        "sees_no_descriptor",
        "aborts",
        "argument_of_an_unjoined_thread",
        "handlers_look_like_its_own",
        "no_junk_written",
        "kernel_meets_new_blocks",
        "untouched_blocks",
        "leaks_after_its_last_leak_check",
    ] {
        println!("{case}");
        cases.check(&[], case).has(0, &[]);
    }
    cases.check(&[], "death_tests").has(23, &["crash"; 3]);
    let expected = ["--expect-crash", "follow_*", "--expect-crash", "trap"];
    cases.check(&expected, "death_tests").has(0, &[]);
    cases
        .check(&expected[..2], "death_tests")
        .has(23, &["crash"]);
    (cases.check(&["--guard-front"], "kernel_meets_new_blocks")).has(0, &[]);
}

#[test]
fn a_program_that_is_stopped_is_checked() {
    let cases = cases();
    (cases.check(&[], "damage_then_sigterm")).has(23, &["overflow-write"]);
    let outcome = cases.check(&[], "leak_then_stopped_in_a_wait");
    assert_eq!(outcome.has(23, &["leak-definite"])[0]["bytes"], 40);
    let outcome = cases.check(&[], "stopped_while_busy");
    assert_eq!(
        outcome.says("no errors").ended.status.signal(),
        Some(libc::SIGALRM)
    );
    assert_eq!(outcome.report["summary"]["leaks_checked"], true);
}

#[test]
fn a_handler_may_exit_fork_or_exec_under_every_tool() {
    let cases = cases();
    cases.check(&[], "ends_in_handlers").has(0, &[]);
    for tool in [
        &["profile"][..],
        &["profile", "--exact"],
        &["run", "--collect"],
    ] {
        let mut command = kerf();
        command
            .current_dir(&cases.folder)
            .env("KERF_COLLECT_GROWTH", "100000");
        succeed(command.args(tool).args(["./verdicts", "ends_in_handlers"]));
    }
}

#[test]
fn junk_and_poison_name_their_block() {
    for optimisation in ["-O0", "-O2"] {
        let cases = Cases::of("verdicts.c", &[optimisation]);
        for (case, guard, kind) in [
            ("crash_on_junk", "none", "uninitialised-read"),
            ("crash_on_junk", "sample", "uninitialised-read"),
            ("call_through_junk", "sample", "uninitialised-read"),
            (
                "crash_on_junk_under_a_handler",
                "none",
                "uninitialised-read",
            ),
            ("junk_written", "sample", "uninitialised-read"),
            ("copied_junk_written", "none", "uninitialised-read"),
            ("crash_on_poison", "none", "use-after-free-read"),
        ] {
            println!("{case} {optimisation}");
            let outcome = cases.check(&["--guard", guard], case);
            assert_eq!(outcome.has(23, &[kind])[0]["block"]["size"], 24);
        }
        (cases.check(&["--guard", "none"], "crash_on_red_zone")).has(23, &["overflow-read"]);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_new_block_is_guarded_to_the_byte() {
    let cases = cases();
    for (case, offset) in [("read_in_padding", 40), ("read_before", -1)] {
        let outcome = cases.check(&[], case);
        let finding = &outcome.has(23, &["overflow-read"])[0];
        assert_eq!(finding["block"]["offset"], offset);
        assert_eq!(functions(finding, "fault"), [case, "main"]);
        cases.check(&["--exact", "0"], case).has(0, &[]);
    }
}

#[test]
fn guards_hide_nothing_and_invent_nothing() {
    let cases = cases();
    (cases.check(&["--guard-front"], "read_before_after_a_system_call"))
        .has(23, &["overflow-read"]);
    (cases.check(&[], "list_walked_after_free")).has(23, &["use-after-free-read"]);
    let outcome = cases.check(&[], "received_past_a_guard");
    outcome.has(23, &["overflow-write"]);
    assert_eq!(outcome.ended.stdout, "100\n");
    for (case, guard, kind) in [
        ("read_after_many_frees", "all", "use-after-free-read"),
        ("write_after_many_frees", "none", "use-after-free-write"),
    ] {
        let outcome = cases.check(&["--guard", guard], case);
        assert_eq!(outcome.has(23, &[kind])[0]["block"]["size"], 24);
    }
}

#[test]
fn a_large_block_inherits_only_the_pages_of_the_last() {
    let cases = cases();
    cases.check(&[], "large_blocks_in_turn").has(0, &[]);
    (cases.check(&[], "read_of_a_large_block_whose_pages_moved")).has(23, &["use-after-free-read"]);
    (cases.check(&[], "read_past_a_large_block_on_used_pages")).has(23, &["overflow-read"]);
}

#[test]
fn budgets_are_kept_and_can_be_raised() {
    (Cases::bugs().check(
        &["--guard", "all", "--guard-budget", "1000"],
        "read_freed_late_in_a_loop",
    ))
    .says("4,000 blocks came after --guard-budget")
    .has(0, &[]);
    let cases = cases();
    for (depth, frames) in [("12", 4), ("13", 5)] {
        let outcome = cases.check(&["--guard", "none", "--depth", depth], "late_double_free");
        assert_eq!(
            functions(&outcome.has(23, &["double-free"])[0], "freed").len(),
            frames
        );
    }
}

#[test]
fn dead_frames_of_a_coroutine_hide_no_leak() {
    let cases = cases();
    for case in [
        "leak_in_a_suspended_fiber",
        "leak_in_an_ended_fiber",
        "exit_on_allocated_coroutine_stack",
        "exit_on_static_coroutine_stack",
    ] {
        assert_eq!(cases.check(&[], case).lost(), [40, 0, 0], "{case}");
    }
}

#[test]
fn only_a_running_handler_holds_blocks_from_a_signal_stack() {
    let cases = cases();
    for case in [
        "leak_on_a_static_signal_stack",
        "leak_on_an_allocated_signal_stack",
        "exits_on_a_signal_stack",
        "exits_on_an_allocated_signal_stack",
    ] {
        assert_eq!(cases.check(&[], case).lost(), [40, 0, 0], "{case}");
    }
}

#[test]
fn a_program_can_ask_for_a_leak_check() {
    let cases = cases();
    for (case, output) in [
        ("asks_for_leak_checks", "001"),
        ("asks_for_its_last_leak_check", ""),
    ] {
        let outcome = cases.check(&[], case);
        outcome.has(23, &["leak-definite"]);
        assert_eq!(
            (&*outcome.ended.stdout, outcome.lost()),
            (output, [40, 0, 0])
        );
    }
    std::fs::write(cases.path("known"), "leak:lose\n").unwrap();
    let outcome = cases.check(&["--suppressions", "known"], "asks_for_leak_checks");
    outcome.has(0, &[]);
    assert_eq!(outcome.ended.stdout, "000");
}

#[test]
fn a_report_names_the_thread() {
    (cases().check(&[], "in_a_named_thread").says("worker-7")).has(23, &["double-free"]);
}

#[test]
fn a_constructor_is_checked_when_another_library_asks_to_be_first() {
    let cases = cases();
    let early = compile(cases.folder.path(), "early.c", &["-shared", "-fPIC"]);
    let preload = std::env::join_paths([build_folder().join("libkerf.so"), early]).unwrap();
    let mut command = cases.command(&[]);
    command.args(["sh", "-c", "LD_PRELOAD=$OTHERS exec ./verdicts failed_exec"]);
    (cases.outcome(command.env("OTHERS", preload))).has(23, &["use-after-free-read"]);
}
