//! `kerf check` where Valgrind is used: its flags, its text and XML, CTest, and SARIF.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::common::cases::Cases;
use crate::common::{build_folder, kerf, read_json, refused, run, succeed};
use serde_json::json;

const KERF: &str = env!("CARGO_BIN_EXE_kerf");

#[test]
fn ctest_counts_each_defect_against_its_test() {
    let bugs = Cases::bugs();
    let tests = [
        "careless_realloc",
        "double_free",
        "read_freed",
        "write_freed",
    ]
    .map(|case| {
        format!(
            "add_test(NAME {case} COMMAND {} {case})\n",
            bugs.program.display()
        )
    });
    let project = "cmake_minimum_required(VERSION 3.16)\nproject(t NONE)\ninclude(CTest)\n";
    fs::write(
        bugs.path("CMakeLists.txt"),
        project.to_owned() + &tests.concat(),
    )
    .unwrap();
    symlink(KERF, bugs.path("valgrind")).unwrap();
    let renamed = bugs.path("valgrind").display().to_string();
    for (command, kind, options) in [
        (KERF, "Valgrind", ""),
        (KERF, "Valgrind", "check --guard all"),
        (&renamed, "", ""),
    ] {
        let settings = [
            ("COMMAND", command),
            ("TYPE", kind),
            ("COMMAND_OPTIONS", options),
        ]
        .map(|(name, value)| format!("-DMEMORYCHECK_{name}={value}"));
        succeed(
            Command::new("cmake")
                .arg(".")
                .args(settings)
                .current_dir(&bugs.folder),
        );
        let mut ctest = Command::new("ctest");
        ctest
            .args(["-T", "memcheck"])
            .env("KERF_LIBRARY_DIR", build_folder());
        let said = run(ctest.current_dir(&bugs.folder)).stdout;
        let defective = said.lines().filter(|line| line.ends_with("Defects: 1"));
        assert_eq!(
            defective.filter(|line| line.contains("free")).count(),
            3,
            "{said}"
        );
        assert_eq!(said.matches("Defects:").count(), 3, "{said}");
        assert!(said.contains("3 tests failed out of 4"), "{said}");
    }
}

#[test]
fn valgrinds_flags_choose_what_is_listed_and_what_fails() {
    let leaks = Cases::of("leaks.c", &[]);
    for (flags, status, listed) in [
        (
            "--tool=memcheck --leak-check=yes --track-origins=yes -s -v",
            23,
            [3, 1, 1, 0],
        ),
        (
            "--error-exitcode=1 --error-exitcode=9 --num-callers=500",
            9,
            [3, 1, 1, 0],
        ),
        ("--error-exitcode=0 --show-reachable=yes", 0, [3, 1, 1, 1]),
        ("--leak-check=summary", 0, [0; 4]),
        ("--leak-check=no", 0, [0; 4]),
        (
            "--errors-for-leak-kinds=none --show-leak-kinds=definite",
            0,
            [3, 0, 0, 0],
        ),
        (
            "--errors-for-leak-kinds=possible --show-leak-kinds=none",
            23,
            [0, 0, 1, 0],
        ),
    ] {
        let outcome = leaks.check(&Vec::from_iter(flags.split(' ')), "every_class");
        let count = |class| {
            let kind = json!(format!("leak-{class}"));
            outcome
                .findings()
                .iter()
                .filter(|found| found["kind"] == kind)
                .count()
        };
        assert_eq!(
            ["definite", "indirect", "possible", "reachable"].map(count),
            listed,
            "{flags}"
        );
        assert_eq!(outcome.ended.status.code(), Some(status), "{flags}");
    }
    assert_eq!(
        leaks.check(&["--leak-check=summary"], "every_class").lost(),
        [5332, 96, 64]
    );
    for (flag, status, error) in [
        ("--tool=helgrind", 2, "memcheck"),
        ("--show-leak-kinds=some", 2, "\"some\" is not"),
        ("--xml=yes", 125, "needs --xml-file"),
        ("--log-file=no/such/log", 125, "cannot write no/such/log"),
        ("--log-file=%x", 125, "has a % that is not"),
        ("--log-fd=77", 125, "descriptor 77"),
    ] {
        refused(leaks.command(&[flag]).arg("true"), status, error);
    }
}

#[test]
fn the_libraries_own_blocks_are_not_the_programs_to_free() {
    let known = Cases::of("known.c", &["-Wl,--no-as-needed", "-lstdc++"]);
    let strict = ["--errors-for-leak-kinds=all", "--log-fd=2"];
    let outcome = known.check(&strict, "tidy");
    outcome
        .says("All heap blocks were freed")
        .says("ERROR SUMMARY: 0 errors")
        .has(0, &[]);
    let outcome = known.check(&strict, "untidy");
    outcome
        .says("still reachable: 7 bytes in 1 blocks")
        .has(23, &["leak-reachable"]);
}

#[test]
fn children_are_left_alone_on_request() {
    let bugs = Cases::bugs();
    let alone = ["--trace-children=no", "--leak-check=no"];
    bugs.shell(&alone, "./bugs double_free; true").has(0, &[]);
    bugs.check(&alone, "in_a_forked_child")
        .has(23, &["double-free"]);
    let skipping = ["--trace-children-skip=*/other,*/bugs", "--leak-check=no"];
    bugs.shell(&skipping, "./bugs double_free; true")
        .has(0, &[]);
}

#[test]
fn a_log_is_named_for_the_process_and_takes_the_whole_report() {
    let bugs = Cases::bugs();
    let mut command = bugs.command(&["-q", "--log-file=%q{STEM}.%p.%%"]);
    let outcome = bugs.outcome(command.env("STEM", "log").args(["./bugs", "double_free"]));
    let pid = &outcome.has(23, &["double-free"])[0]["process"]["pid"];
    let log = fs::read_to_string(bugs.path(&format!("log.{pid}.%"))).unwrap();
    assert!(
        log.starts_with(&format!("=={pid}== Invalid free() / delete")),
        "{log}"
    );
    assert!(
        log.contains("is 0 bytes inside a block of size 24 free'd"),
        "{log}"
    );
    assert!(!log.contains("SUMMARY") && outcome.ended.stderr.is_empty());
    assert_eq!(bugs.check(&["-q"], "careless_realloc").ended.stderr, "");
    refused(
        kerf().args(["--log-file=/dev/full", "true"]),
        125,
        "cannot write the log",
    );
}

#[test]
fn the_xml_has_valgrinds_shape_and_keeps_text_as_text() {
    let known = Cases::of("known.c", &[]);
    let mut command = known.command(&["--xml=yes", "--xml-file=report.xml", "--gen-suppressions"]);
    let outcome = known.outcome(command.args(["./known", "</arg>&\u{1b}"]));
    let text = fs::read_to_string(known.path("report.xml")).unwrap();
    let xml = roxmltree::Document::parse(&text).unwrap();
    let texts = |name: &str| {
        let named = xml.descendants().filter(|node| node.has_tag_name(name));
        Vec::from_iter(named.map(|node| node.text().unwrap()))
    };
    assert!(xml.root_element().has_tag_name("valgrindoutput"));
    assert_eq!(texts("protocolversion"), ["4"]);
    assert_eq!(texts("state"), ["RUNNING", "FINISHED"]);
    assert_eq!(texts("arg").last(), Some(&"</arg>&\\u{1b}"));
    assert_eq!(texts("kind").len(), outcome.findings().len());
    assert_eq!(texts("sname").len(), outcome.findings().len());
    assert_eq!(texts("kind")[0], "InvalidFree");
    assert_eq!(texts("fn")[..3], ["free", "twice", "main"]);
    assert_eq!(texts("file")[0], "known.c");
    assert_eq!(texts("leakedbytes")[0], "309000");
}

#[test]
fn long_lists_are_cut_on_the_terminal_only() {
    let known = Cases::of("known.c", &[]);
    let outcome = known.check(&["--limit", "2"], "");
    let hidden = outcome.findings().len() - 5;
    outcome.says(&format!("--limit 0 or --json lists {hidden} more findings"));
    assert_eq!(outcome.ended.stderr.matches("  in ").count(), 5);
    let all = known.check(&["--limit", "0"], "");
    assert_eq!(
        all.ended.stderr.matches("  in ").count(),
        all.findings().len()
    );
}

#[test]
fn sarif_has_paths_from_the_top_of_the_work_tree() {
    let bugs = Cases::bugs();
    for folder in [".git", "my src", "out"] {
        fs::create_dir(bugs.path(folder)).unwrap();
    }
    let source = "#include <stdlib.h>\nint main(void) {\n  char *volatile p = malloc(1);\n  free(p);\n  return *p;\n}\n";
    fs::write(bugs.path("my src/a.c"), source).unwrap();
    let out = bugs.path("out");
    for (flag, uri, line) in [("-g", "my%20src/a.c", 5), ("-s", "out/a.out", 1)] {
        succeed(
            Command::new("cc")
                .args([flag, "../my src/a.c"])
                .current_dir(&out),
        );
        run(kerf()
            .args(["check", "--sarif=log", "./a.out"])
            .current_dir(&out));
        let log = read_json(&out.join("log"));
        let (run, result) = (&log["runs"][0], &log["runs"][0]["results"][0]);
        assert_eq!(
            [&log["version"], &result["ruleId"]],
            ["2.1.0", "use-after-free-read"]
        );
        assert_eq!(
            result["locations"][0]["physicalLocation"],
            json!({
                "artifactLocation": {"uri": uri, "uriBaseId": "%SRCROOT%"},
                "region": {"startLine": line},
            })
        );
        assert_eq!(result["stacks"].as_array().unwrap().len(), 3);
        let top = bugs.folder.path().canonicalize().unwrap();
        assert_eq!(
            run["originalUriBaseIds"]["%SRCROOT%"]["uri"],
            format!("file://{}/", top.display())
        );
        let rule = &run["tool"]["driver"]["rules"][0];
        assert!(rule["fullDescription"]["text"].is_string() && rule["help"]["text"].is_string());
    }
}
