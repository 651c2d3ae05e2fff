//! `kerf check` on printed junk, overruns of variables, and accesses that only exact checking sees.

use std::fs;

use serde_json::json;

use crate::common::cases::{Cases, Outcome, list_marked_lines};

const PLAIN: [&str; 2] = ["-fno-stack-protector", "-U_FORTIFY_SOURCE"];

fn build_cases(flags: &[&str]) -> Cases {
    Cases::of("textbook.c", &[&PLAIN, flags].concat())
}

/// Requires one finding of `kind` on each of the case's marked lines, and no other.
#[track_caller]
fn check_lines(cases: &Cases, options: &[&str], case: &str, kind: &str) -> Outcome {
    println!("{case}");
    let outcome = cases.check(&[&["--no-leaks"], options].concat(), case);
    let expected = list_marked_lines("textbook.c", case, "BUG(");
    outcome.has(23, &vec![kind; expected.len()]);
    assert_eq!(outcome.list_fault_lines(case), expected);
    outcome
}

#[test]
fn each_bad_call_is_found_at_its_line() {
    for flags in [&["-O0"][..], &["-O2"], &["-O2", "-gdwarf-4", "-no-pie"]] {
        println!("{flags:?}");
        let cases = build_cases(flags);
        let outcome = check_lines(&cases, &[], "printed_junk", "uninitialised-read");
        assert!(
            outcome
                .findings()
                .iter()
                .all(|finding| finding["block"]["size"] == 32)
        );
        check_lines(&cases, &[], "printed_junk_string", "uninitialised-read");
        check_lines(&cases, &[], "stack_writes", "overflow-write")
            .says("strcpy's write of 21 bytes overruns the 8-byte stack variable `name`");
        check_lines(&cases, &[], "global_writes", "overflow-write")
            .says("the 8-byte global variable `local_name`");
        check_lines(&cases, &[], "variable_reads", "overflow-read");
        check_lines(&cases, &["--guard", "none"], "heap_scans", "overflow-write");
        let outcome = cases.check(&[], "write_in_callee");
        assert_eq!(
            outcome.has(23, &["overflow-write"])[0]["variable"],
            json!({"storage": "stack", "name": "name", "size": 20, "offset": 20})
        );
        for case in ["printed_values", "correct_calls"] {
            cases.check(&["--no-leaks"], case).has(0, &[]);
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn without_debug_information_a_write_is_bounded_by_its_frame() {
    let cases = build_cases(&["-g0", "-O2"]);
    (cases.check(&[], "smashed_frame").says("saved registers")).has(23, &["overflow-write"]);
    cases.check(&["--no-leaks"], "correct_calls").has(0, &[]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn exact_checking_outlasts_earlier_accesses_and_system_calls() {
    let cases = build_cases(&[]);
    check_lines(
        &cases,
        &["--exact", "300"],
        "late_over_reads",
        "overflow-read",
    )
    .says("(raise --exact from 300)");
    check_lines(&cases, &[], "over_read_after_input", "overflow-read");
    cases
        .check(&["--no-leaks"], "interrupted_input")
        .has(0, &[]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn each_line_that_uses_a_freed_block_is_reported_unless_the_first_is_excused() {
    let cases = build_cases(&[]);
    let mut report = check_lines(&cases, &[], "later_uses", "use-after-free-read").report;
    report["findings"].as_array_mut().unwrap().truncate(1);
    fs::write(cases.path("known.json"), report.to_string()).unwrap();
    (cases.check(&["--baseline=known.json"], "later_uses")).has(0, &["use-after-free-read"]);
}
