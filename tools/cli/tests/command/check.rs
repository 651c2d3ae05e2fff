//! `kerf check` on programs with known bugs, and on programs without.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use crate::common::cases::{Cases, functions, rule};
use crate::common::{compile, examples, refused, succeed};
use serde_json::{Value, json};
use tempfile::TempDir;

#[test]
fn the_example_has_the_findings_that_the_page_says() {
    let folder = TempDir::new().unwrap();
    let (source, expected) = examples(folder.path(), "checking.md").remove(0);
    let outcome = Cases::of(source.to_str().unwrap(), &[]).check(&[], "");
    let lines = outcome.findings().iter().map(|finding| {
        let text = |value: &Value| value.as_str().unwrap_or("nowhere").to_owned();
        let place = format!(" at {}", text(&finding["block"]["address"]));
        let message = text(&finding["message"]).replace(&place, "");
        format!("{}: {message}\n", text(&finding["kind"]))
    });
    assert_eq!(String::from_iter(lines), expected);
}

#[test]
fn rust_names_are_demangled() {
    let bugs = Cases::bugs();
    fs::write(
        bugs.path("lost.rs"),
        "fn main() { std::mem::forget(vec![1_u8; 77]) }",
    )
    .unwrap();
    succeed(
        Command::new("rustc")
            .args(["-g", "lost.rs"])
            .current_dir(&bugs.folder),
    );
    let outcome = bugs.outcome(bugs.command(&[]).arg("./lost"));
    assert_eq!(outcome.lost()[0], 77, "{}", outcome.ended.stderr);
    outcome.says("    lost::main  lost.rs:1");
}

#[test]
fn each_misuse_is_named_once_with_and_without_guards() {
    let bugs = Cases::bugs();
    for (case, kind, size, offset) in [
        ("double_free", "double-free", 24, 0),
        ("double_free_much_later", "double-free", 7000, 0),
        ("realloc_freed", "double-free", 24, 0),
        ("free_interior", "invalid-free", 100_000, 70_000),
        ("free_with_wrong_size", "mismatched-free", 24, 0),
        ("write_one_past", "overflow-write", 21, 21),
        ("write_past_and_keep", "overflow-write", 21, 22),
        ("write_past_exactly", "overflow-write", 32, 32),
        ("write_past_large", "overflow-write", 3 << 20, 3 << 20),
        ("write_past_aligned", "overflow-write", 256, 256),
        ("write_past_empty", "overflow-write", 0, 0),
        ("write_past_grown", "overflow-write", 101_000, 101_000),
        ("write_through_neighbours", "overflow-write", 24, 24),
        ("write_before", "underflow-write", 24, -16),
        ("write_freed", "use-after-free-write", 24, 20),
        ("write_freed_long_ago", "use-after-free-write", 24, 20),
        ("write_after_realloc", "use-after-free-write", 24, 0),
        ("size_of_freed", "use-after-free-read", 24, 0),
        ("repeated", "use-after-free-write", 24, 0),
        ("by_memcpy", "overflow-write", 21, 21),
        ("by_memcpy_chk", "overflow-write", 21, 21),
        ("by_memcpy_reading", "overflow-read", 21, 21),
        ("by_memcpy_from_freed", "use-after-free-read", 40, 0),
        ("by_memmove", "underflow-write", 21, -1),
        ("by_memset", "overflow-write", 1000, 1000),
        ("by_strcpy", "overflow-write", 21, 21),
        ("by_strncpy", "overflow-write", 21, 21),
        ("by_strcat", "overflow-write", 22, 22),
        ("by_wcscpy", "overflow-write", 12, 12),
        ("by_read", "overflow-write", 21, 21),
        ("by_strlen", "overflow-read", 32, 32),
    ] {
        for guard in ["sample", "none"] {
            println!("{case} with --guard {guard}");
            let outcome = bugs.check(&["--guard", guard], case);
            let finding = &outcome.has(23, &[kind])[0];
            let block = &finding["block"];
            assert_eq!(
                (&block["size"], &block["offset"]),
                (&json!(size), &json!(offset))
            );
            assert!(
                functions(finding, "allocated").ends_with(&[case, "main"]),
                "{finding:#}"
            );
        }
    }
    for case in ["free_global", "free_wild"] {
        bugs.check(&[], case)
            .says("not a heap block")
            .has(23, &["invalid-free"]);
    }
}

#[test]
fn a_report_has_three_stacks_and_the_source_without_frame_pointers() {
    let bugs = Cases::of(
        "bugs.c",
        &["-O2", "-fomit-frame-pointer", "-fno-optimize-sibling-calls"],
    );
    let outcome = bugs.check(&[], "read_freed");
    let finding = &outcome.has(23, &["use-after-free-read"])[0];
    assert_eq!(functions(finding, "fault"), ["read_freed", "main"]);
    assert_eq!(functions(finding, "freed"), ["drop", "read_freed", "main"]);
    assert_eq!(
        functions(finding, "allocated"),
        ["make", "read_freed", "main"]
    );
    let frame = &finding["stacks"]["allocated"][0];
    let source = fs::read_to_string(frame["file"].as_str().unwrap()).unwrap();
    let line = source
        .lines()
        .nth(frame["line"].as_u64().unwrap() as usize - 1);
    assert_eq!(line, Some("  char *block = malloc(size);"));
    outcome
        .says("read at offset 20 of the freed 24-byte block")
        .says("| char *block = malloc(size);");
    assert!(!outcome.ended.stderr.contains('\x1b'));
}

#[test]
fn guards_go_to_new_call_sites_or_to_everything() {
    let bugs = Cases::bugs();
    let read = ["use-after-free-read"];
    bugs.check(&[], "read_past").has(23, &["overflow-read"]);
    bugs.check(&[], "read_freed_after_heavy_use").has(23, &read);
    bugs.check(&[], "read_freed_late_in_a_loop").has(0, &[]);
    bugs.check(&["--guard", "all"], "read_freed_late_in_a_loop")
        .has(23, &read);
    bugs.check(&[], "read_then_write_freed")
        .has(23, &[read[0], "use-after-free-write"]);
    let outcome = bugs.check(&["--guard", "all"], "without_guard_markers");
    outcome
        .says("could have only red zones")
        .has(23, &[read[0], "overflow-read"]);
}

#[test]
fn findings_survive_the_process_and_follow_its_children() {
    let bugs = Cases::bugs();
    for (case, kind) in [
        ("then_killed", "double-free"),
        ("then_aborted", "overflow-write"),
        ("then_exec", "overflow-write"),
        ("by_the_shell_with_no_environment", "double-free"),
        ("runaway", "overflow-write"),
        ("in_a_thread_that_blocks_signals", "use-after-free-read"),
        ("in_a_forked_child", "double-free"),
        ("in_a_child_that_outlives", "double-free"),
        ("after_exec_with_no_environment", "double-free"),
        ("after_closing_every_descriptor", "double-free"),
    ] {
        println!("{case}");
        bugs.check(&[], case).has(23, &[kind]);
    }
    bugs.check(&[], "then_crashed")
        .has(23, &["overflow-write", "crash"]);
    let outcome = bugs.check(&[], "under_own_handler");
    outcome.has(23, &["use-after-free-read"]);
    assert_eq!(outcome.ended.stdout, "went on\n");
    let twice = "./bugs double_free; env -i ./bugs double_free; true";
    bugs.shell(&["--no-leaks"], twice).has(23, &["double-free"]);
    bugs.shell(&["--skip", "/usr/*", "--skip", "/bin/*"], twice)
        .has(23, &["double-free"]);
    bugs.shell(&["--no-leaks", "--skip", "*/bugs"], twice)
        .has(0, &[]);
}

#[test]
fn an_unloaded_library_is_symbolized_from_its_separate_debug_file() {
    let bugs = Cases::bugs();
    compile(
        bugs.folder.path(),
        "plugin_with_a_bug.c",
        &["-shared", "-fPIC"],
    );
    let objcopy = |arguments: &[&str]| {
        succeed(
            Command::new("objcopy")
                .args(arguments)
                .current_dir(&bugs.folder),
        );
    };
    objcopy(&["--only-keep-debug", "plugin_with_a_bug", "plugin.debug"]);
    objcopy(&[
        "--strip-all",
        "--add-gnu-debuglink=plugin.debug",
        "plugin_with_a_bug",
    ]);
    let outcome = bugs.check(&[], "in_an_unloaded_library");
    let finding = &outcome.has(23, &["use-after-free-read"])[0];
    assert_eq!(
        functions(finding, "allocated")[..2],
        ["inlined", "dangling"]
    );
}

#[test]
fn new_and_delete_must_match() {
    let cases = Cases::of("operators.cc", &[]);
    for (case, message) in [
        ("new_then_free", "which came from new and needs delete"),
        ("new_then_free", "shapes::make<int>()"),
        (
            "malloc_then_delete",
            "which came from malloc and needs free",
        ),
        (
            "array_then_delete",
            "which came from new[] and needs delete[]",
        ),
        ("counted_array_then_delete", "which came from new[]"),
        (
            "aligned_then_plain",
            "from aligned new and needs aligned delete",
        ),
        ("plain_then_aligned", "from new[] and needs delete[]"),
        ("deleted_as_its_base", "as if it had 8 bytes"),
    ] {
        cases
            .check(&[], case)
            .says(message)
            .has(23, &["mismatched-free"]);
    }
    let frames = ["fun:free", "fun:_ZN12_GLOBAL__N_15LocalC1Ev"];
    fs::write(cases.path("rules"), rule("Memcheck:Free", &frames)).unwrap();
    cases
        .check(&["--suppressions", "rules"], "in_a_local_class")
        .says("1 misuse suppressed")
        .has(0, &[]);
    cases.check(&[], "correct").has(0, &[]);
    cases.check(&[], "out_of_memory").has(0, &[]);
    let outcome = cases.check(&["--fail-alloc", "3"], "reports_failures");
    outcome.has(0, &[]);
    assert_eq!(outcome.ended.stdout, "threw\n");
    Cases::of("operators.cc", &["-DREPLACED"])
        .check(&[], "others_are_routed")
        .has(0, &[]);
}

#[test]
fn leaks_are_classed_and_counted() {
    let leaks = Cases::of("leaks.c", &[]);
    for (case, lost) in [
        ("every_class", [5332, 96, 64]),
        ("long_list", [32, 199_999 * 32, 0]),
        ("cycle", [32, 32, 0]),
        ("pointer_in_a_freed_block", [32, 0, 0]),
        ("then_exit", [100, 0, 0]),
        ("before_fork", [111, 0, 0]),
        ("in_a_joined_thread", [123, 0, 0]),
    ] {
        for guard in ["sample", "none"] {
            let outcome = leaks.check(&["--guard", guard], case);
            assert_eq!(outcome.lost(), lost, "{case}: {}", outcome.ended.stderr);
            assert_eq!(outcome.ended.status.code(), Some(23));
        }
    }
    let outcome = leaks.check(&[], "every_class");
    let amounts = outcome
        .findings()
        .iter()
        .map(|leak| [&leak["bytes"], &leak["blocks"]]);
    assert_eq!(
        json!(Vec::from_iter(amounts)),
        json!([[5000, 1], [300, 3], [96, 3], [64, 2], [32, 1]])
    );
    let summary = &outcome.report["summary"];
    assert_eq!(summary["still_reachable"], json!({"bytes": 7, "blocks": 1}));
    assert_eq!([&summary["allocations"], &summary["frees"]], [11, 0]);
    let at_once = ["--guard", "none", "--quarantine", "100"];
    assert_eq!(
        leaks.check(&at_once, "at_reused_addresses").lost(),
        [2000, 0, 0]
    );
    leaks.check(&["--no-leaks"], "every_class").has(0, &[]);
}

#[test]
fn correct_programs_have_no_findings() {
    let leaks = Cases::of("leaks.c", &["-O1"]);
    for case in [
        "running_threads",
        "main_ends_first",
        "cancelled_thread",
        "in_mappings",
        "own_fault_handler",
        "contract",
        "growth_by_small_steps",
        "little_address_space",
        "no_address_space",
    ] {
        for guard in ["sample", "none", "all"] {
            println!("{case} with --guard {guard}");
            leaks.check(&["--guard", guard], case).has(0, &[]);
        }
    }
}

#[test]
fn a_failed_allocation_exposes_a_careless_realloc() {
    let bugs = Cases::bugs();
    bugs.check(&[], "careless_realloc").has(0, &[]);
    let outcome = bugs.check(&["--fail-alloc", "2"], "careless_realloc");
    outcome
        .says("refused an allocation of 20 bytes")
        .has(23, &["leak-definite"]);
    let outcome = bugs.check(&["--fail-alloc", "3"], "careless_realloc");
    outcome.says("no process reached allocation 3").has(0, &[]);
}

#[test]
fn input_output_status_and_signals_pass_through() {
    let bugs = Cases::bugs();
    fs::write(bugs.path("input"), "typed\n").unwrap();
    let mut command = bugs.command(&["--no-leaks"]);
    command.stdin(fs::File::open(bugs.path("input")).unwrap());
    let outcome = bugs.outcome(command.args(["sh", "-c", "cat; exit 7"]));
    outcome.has(7, &[]);
    assert_eq!(outcome.ended.stdout, "typed\n");
    for (name, signal, said) in [
        ("TERM", libc::SIGTERM, "no errors"),
        ("SEGV", libc::SIGSEGV, "dying of SIGSEGV"),
        ("KILL", libc::SIGKILL, "its leaks are unknown"),
    ] {
        let outcome = bugs.shell(&[], &format!("ulimit -c 0; kill -{name} $$"));
        assert_eq!(outcome.says(said).ended.status.signal(), Some(signal));
    }
}

#[test]
fn what_cannot_be_checked_is_never_clean() {
    let cases = Cases::of("leaks.c", &["-static"]);
    let program = Path::new("./leaks");
    refused(cases.command(&[]).arg(program), 125, "statically linked");
    let script = "./leaks cycle; true";
    cases
        .shell(&["--no-leaks"], script)
        .says("leaks is statically linked")
        .has(125, &[]);
    cases
        .shell(&["--no-leaks", "--skip", "*/leaks"], script)
        .has(0, &[]);
    let outcome = cases.shell(&["--no-leaks"], "echo damage 1<> \"$KERF_RECORDS\"");
    outcome.says("records has been overwritten").has(125, &[]);
    let outcome = cases.shell(&["--no-leaks"], "stat -c %a \"${KERF_RECORDS%/*}\"");
    assert_eq!(outcome.ended.stdout, "711\n");
}
