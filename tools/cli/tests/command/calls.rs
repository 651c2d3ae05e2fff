//! `kerf check` on the arguments of calls into the C library.

use crate::common::cases::{Cases, list_marked_lines};
use crate::common::{kerf, succeed};

const AS_BUILT: [&[&str]; 2] = [
    &[],
    &["-O1", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"],
];

#[test]
fn each_bad_call_is_found_once_at_its_line_with_and_without_guards() {
    for flags in AS_BUILT {
        let calls = Cases::of("calls.c", flags);
        for (case, kind) in [
            ("freed_reads", "use-after-free-read"),
            ("long_reads", "overflow-read"),
            ("long_writes", "overflow-write"),
            ("overlaps", "overlap"),
        ] {
            for guard in ["all", "none"] {
                println!("{case} with --guard {guard} and {flags:?}");
                let outcome = calls.check(&["--no-leaks", "--limit=0", "--guard", guard], case);
                let expected = list_marked_lines("calls.c", case, "USE(");
                outcome.has(23, &vec![kind; expected.len()]);
                assert_eq!(outcome.list_fault_lines(case), expected);
            }
        }
    }
}

#[test]
fn good_calls_are_unchanged_under_every_tool() {
    for flags in AS_BUILT {
        let calls = Cases::of("calls.c", flags);
        for guard in ["all", "none"] {
            calls
                .check(&["--no-leaks", "--guard", guard], "correct")
                .has(0, &[]);
        }
        succeed(
            kerf()
                .args(["run", "--collect"])
                .arg(&calls.program)
                .arg("correct"),
        );
    }
}
