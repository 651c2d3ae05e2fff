//! What excuses a finding of `kerf check`: suppressions and baselines.

use std::fs;
use std::process::Command;

use crate::common::cases::{Cases, rule};
use crate::common::{refused, repository, run, succeed};

#[test]
fn valgrinds_suppressions_apply() {
    let (bugs, leaks) = (Cases::bugs(), Cases::of("leaks.c", &[]));
    let with = |cases: &Cases, rules: &str, case| {
        fs::write(cases.path("rules"), rules).unwrap();
        cases.check(&["--suppressions", "rules"], case)
    };
    for (case, kind, frames, is_covered) in [
        (
            "double_free",
            "Memcheck:Free",
            &["fun:free", "fun:double_free", "fun:main"][..],
            true,
        ),
        (
            "double_free",
            "Memcheck:Free",
            &["fun:free", "fun:main"],
            false,
        ),
        ("double_free", "Memcheck:Addr1", &["..."], false),
        ("double_free", "Helgrind:Race", &["..."], false),
        (
            "double_free",
            "Memcheck:Param",
            &["write(buf)", "..."],
            false,
        ),
        ("read_freed", "Memcheck:Addr1", &["fun:read_*"], true),
        (
            "read_freed",
            "Memcheck:Addr1",
            &["obj:*/bugs", "...", "src:cases.h"],
            true,
        ),
        ("read_freed", "Memcheck:Addr1", &["src:bugs.c:1"], false),
        (
            "by_memcpy",
            "Memcheck:Addr8",
            &["fun:memcpy@@GLIBC_2.14", "fun:by_memcpy"],
            true,
        ),
    ] {
        let outcome = with(&bugs, &rule(kind, frames), case);
        assert_eq!(
            outcome.ended.status.success(),
            is_covered,
            "{frames:?}: {outcome:#?}"
        );
    }
    let lists = rule(
        "Memcheck:Leak",
        &["match-leak-kinds: definite", "fun:calloc", "fun:list"],
    );
    let from_windows = format!("\u{feff}{}", lists.replace('\n', "\r\n"));
    assert_eq!(
        with(&leaks, &from_windows, "every_class").lost(),
        [5300, 0, 64]
    );
    let from_an_old_mac = from_windows.replace('\n', "");
    assert_eq!(
        with(&leaks, &from_an_old_mac, "every_class").lost(),
        [5300, 0, 64]
    );
    let singles = rule("Memcheck:Leak", &["fun:malloc", "...", "fun:main"]);
    with(&leaks, &(lists + &singles), "every_class").has(0, &["leak-possible"]);

    let mixed = rule("Memcheck:Leek", &["..."]) + &rule("Memcheck:Free", &["..."]);
    with(&bugs, &mixed, "double_free")
        .says("rules:4: ignoring a suppression: \"Memcheck:Leek\" is not")
        .has(0, &[]);

    for (rules, error) in [
        ("fun:main\n".to_owned(), "rules:1: expected `{`"),
        (
            "{\nname\nMemcheck:Leak\n...\n".to_owned(),
            "rules:4: the suppression from line 1 has no `}`",
        ),
        (
            rule("Memcheck:Leak", &["function:f"]),
            "rules:5: expected `fun:`",
        ),
        (
            rule("Memcheck:Leak", &["match-leak-kinds: some"]),
            "rules:5: \"some\" is not",
        ),
    ] {
        fs::write(bugs.path("rules"), rules).unwrap();
        refused(
            bugs.command(&["--suppressions", "rules"]).arg("true"),
            125,
            error,
        );
    }
}

#[test]
fn a_baseline_excuses_only_its_own_findings_even_after_a_rebuild() {
    let old = Cases::bugs();
    old.shell(&["--no-leaks"], "./bugs double_free");
    let baseline = old.path("report.json");
    let options = ["--no-leaks", "--baseline", baseline.to_str().unwrap()];
    let new = Cases::of("bugs.c", &["-fstack-protector-all"]);
    new.shell(&options, "./bugs double_free")
        .says("1 finding in the baseline")
        .has(0, &["double-free"]);
    let outcome = new.shell(&options, "./bugs realloc_freed; ./bugs double_free");
    let findings = outcome.has(23, &["double-free"; 2]);
    assert_eq!(
        [&findings[0]["known"], &findings[1]["known"]],
        [false, true]
    );

    for (text, error) in [
        ("{\n\"version\": 1,,", "line 2"),
        ("{\"version\": 9}", "version 9"),
    ] {
        fs::write(&baseline, text).unwrap();
        refused(new.command(&options).arg("true"), 125, error);
    }
}

/// What programs/known.c has.
const MISUSES: u64 = 11;
const LEAKS: usize = 8;

fn known() -> Cases {
    let known = Cases::of("known.c", &[]);
    let outcome = known.check(&[], "");
    let misuses = outcome
        .findings()
        .iter()
        .filter(|found| found["bytes"].is_null());
    assert!(
        misuses.count() as u64 >= MISUSES,
        "{}",
        outcome.ended.stderr
    );
    let leaks = outcome
        .findings()
        .iter()
        .filter(|found| !found["bytes"].is_null());
    assert_eq!(leaks.count(), LEAKS, "{}", outcome.ended.stderr);
    known
}

#[test]
fn what_valgrind_generates_covers_the_same_bugs_and_no_others() {
    let known = known();
    let flags = "-q --leak-check=full --num-callers=30 --gen-suppressions=all --log-file=rules";
    succeed(
        Command::new("valgrind")
            .args(flags.split(' '))
            .arg("./known")
            .current_dir(&known.folder),
    );
    known.check(&["--suppressions", "rules"], "").has(0, &[]);

    let rules = fs::read_to_string(known.path("rules")).unwrap();
    let renamed = rules
        .replace("fun:by_write", "fun:another")
        .replace("fun:in_a_thread", "fun:other");
    fs::write(known.path("rules"), renamed).unwrap();
    (known.check(&["--suppressions", "rules"], ""))
        .has(23, &["use-after-free-read", "leak-definite"]);
}

/// It takes exact checking to catch this write in the act.
#[cfg(target_arch = "x86_64")]
#[test]
fn a_short_overflow_is_covered_by_its_own_stack_or_by_its_blocks() {
    let known = Cases::of("known.c", &[]);
    known.check(&[], "past").has(23, &["overflow-write"]);
    for frames in [["fun:one_past", "fun:main"], ["fun:malloc", "fun:one_past"]] {
        fs::write(known.path("rules"), rule("Memcheck:Addr1", &frames)).unwrap();
        known.check(&["--suppressions=rules"], "past").has(0, &[]);
    }
}

#[test]
fn what_kerf_generates_covers_its_findings() {
    let known = known();
    for guard in ["all", "none"] {
        known.check(
            &["--guard", guard, "--gen-suppressions", "--log-file=rules"],
            "",
        );
        known
            .check(&["--guard", guard, "--suppressions=rules"], "")
            .has(0, &[]);
    }
    let log = fs::read_to_string(known.path("rules")).unwrap();
    let rules = log
        .split_inclusive('\n')
        .filter(|line| !line.starts_with("=="));
    fs::write(known.path("rules"), String::from_iter(rules)).unwrap();
    let flags = "-q --leak-check=full --show-leak-kinds=definite --suppressions=rules ./known";
    let valgrind = run(Command::new("valgrind")
        .args(flags.split(' '))
        .current_dir(&known.folder));
    assert!(valgrind.stderr.contains("Invalid read"), "{valgrind:#?}");
    assert!(!valgrind.stderr.contains("Invalid free"), "{valgrind:#?}");

    let bugs = Cases::bugs();
    let outcome = bugs.check(&["--gen-suppressions=all"], "double_free");
    outcome.says(
        "{\n   double-free in double_free\n   Memcheck:Free\n   fun:free\n   fun:double_free\n",
    );
}

#[test]
fn a_deep_stack_does_not_match_a_rule_about_some_other_caller() {
    let known = known();
    let rules = rule("Memcheck:Leak", &["fun:malloc", "...", "fun:elsewhere"]);
    fs::write(known.path("rules"), rules).unwrap();
    let outcome = known.check(&["--guard=none", "--suppressions=rules"], "");
    assert_eq!(outcome.report["summary"]["suppressed_leaks"]["blocks"], 0);
}

#[test]
fn leak_sanitizers_patterns_name_any_function_file_or_module() {
    let known = known();
    for (rules, bytes) in [
        ("# why\nleak:a_thread\nrace:main\n", 101),
        ("leak:^a_thread", 0),
        ("leak:^in_*_thread$", 101),
        ("leak:in_a$", 0),
        ("leak:far_below", 3000 * 103),
        ("leak:with_a_child", 16 + 104),
        ("leak:programs/known.c", 3000 * 103 + 639),
        ("leak:/known$", 3000 * 103 + 639),
    ] {
        fs::write(known.path("rules"), rules).unwrap();
        let outcome = known.check(&["--suppressions=rules"], "");
        let summary = &outcome.report["summary"];
        assert_eq!(summary["suppressed_leaks"]["bytes"], bytes, "{rules}");
        assert_eq!(summary["suppressed_misuses"], 0);
    }
    fs::write(known.path("rules"), "\nleak:\n").unwrap();
    refused(
        known.command(&["--suppressions=rules"]).arg("true"),
        125,
        "rules:2: `leak:` needs",
    );
}

#[test]
fn files_that_worked_with_the_first_release_still_do() {
    let known = known();
    let saved = repository().join("tools/cli/tests/saved");
    for (option, file) in [
        ("--baseline", "check-0.1.0.json"),
        ("--suppressions", "check-0.1.0.supp"),
    ] {
        let outcome = known.check(&[option, saved.join(file).to_str().unwrap()], "");
        assert!(outcome.ended.status.success(), "{}", outcome.ended.stderr);
    }
}
