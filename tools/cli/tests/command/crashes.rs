//! A crash is a finding of `kerf check`, in every form of its report.

use std::fs;

use crate::common::cases::{Cases, functions, rule};

#[test]
fn a_crash_has_its_address_and_stack() {
    for optimisation in ["-O0", "-O2"] {
        let cases = Cases::of("crashes.c", &[optimisation, "-fno-ipa-icf"]);
        for (case, function, message) in [
            (
                "null_read",
                "null_read",
                "read at 0x8, through a null pointer",
            ),
            ("wild_write", "wild_write", "write at 0x12345678 (SIGSEGV)"),
            ("non_canonical_read", "non_canonical_read", "34567812345678"),
            ("null_call", "null_call", "jump to 0x0"),
            ("null_string", "null_string", "read at 0x0"),
            ("trap", "trap", "trap or illegal instruction"),
            ("in_child", "null_read", "read at 0x8"),
            ("handler_exits", "null_read", "read at 0x8"),
            ("handler_raises", "null_read", "read at 0x8"),
            ("handler_aborts", "null_read", "read at 0x8"),
        ] {
            println!("{case} {optimisation}");
            let outcome = cases.check(&[], case);
            let finding = &outcome.says(message).has(23, &["crash"])[0];
            assert!(
                functions(finding, "fault").contains(&function),
                "{finding:#}"
            );
        }
        assert_eq!(
            cases.check(&[], "null_read").findings()[0]["address"],
            "0x8"
        );
        cases.check(&[], "handler_recovers").has(0, &[]);
    }
}

#[test]
fn a_stack_overflow_has_its_stack() {
    let cases = Cases::of("crashes.c", &[]);
    for (case, function) in [
        ("recursion", "recurse"),
        ("recursion_with_allocations", "recurse"),
        ("recursion_in_thread", "recurse"),
        ("sees_no_signal_stack", "recurse"),
        ("large_frame", "large_frame"),
    ] {
        println!("{case}");
        let outcome = cases.check(&[], case);
        let finding = &outcome.has(23, &["stack-overflow"])[0];
        assert!(
            functions(finding, "fault").contains(&function),
            "{finding:#}"
        );
    }
    (cases
        .check(&[], "recursion_under_plain_handler")
        .says("SA_ONSTACK"))
    .has(23, &["crash"]);
}

#[test]
fn a_crash_counts_in_valgrinds_formats_and_can_be_suppressed() {
    let cases = Cases::of("crashes.c", &[]);
    cases
        .check(&["--log-fd=2", "--xml-file=report.xml"], "wild_write")
        .says("Invalid write of size")
        .says("Address 0x12345678 is not stack'd")
        .says("ERROR SUMMARY: 1 errors");
    let xml = fs::read_to_string(cases.path("report.xml")).unwrap();
    assert!(xml.contains("<kind>InvalidWrite</kind>"), "{xml}");
    fs::write(
        cases.path("rules"),
        rule("Memcheck:Addr1", &["fun:null_read"]),
    )
    .unwrap();
    cases
        .check(&["--suppressions=rules"], "in_child")
        .has(0, &[]);
}

#[test]
fn the_checker_survives_a_data_limit() {
    let cases = Cases::of("crashes.c", &[]);
    let outcome = cases.check(&["--exact", "200"], "exhausts_data_limit");
    outcome.has(0, &[]);
    assert_eq!(outcome.report["summary"]["leaks_checked"], true);
}
