//! The placement policies, through `kerf run`, `kerf compare` and `kerf profile`.

use std::process::Command;

use crate::common::*;
use tempfile::tempdir;

/// For holes.c: the holes chosen, and how many are examined in all. There are six holes, of 100,
/// 1500, 5000, 450, 320 and 700 bytes, and the requests are for 300, 600 and 1000.
const DEFINITIONS: [(&str, &str, u64); 5] = [
    ("first", "1 1 2\n", 1 + 2 + 2 + 3),
    ("next", "6 1 2\n", 1 + 1 + 3 + 2),
    ("best", "4 6 1\n", 1 + 6 + 5 + 5),
    ("worst", "2 2 2\n", 1 + 6 + 6 + 6),
    ("segregated", "3 6 1\n", 1 + 1 + 1 + 1),
];

#[test]
fn each_policy_picks_the_holes_that_its_definition_says() {
    let folder = tempdir().unwrap();
    let holes = compile(folder.path(), "holes.c", &[]);
    for (policy, chosen, _) in DEFINITIONS {
        let ended = succeed(kerf().args(["run", "--fit", policy, "--"]).arg(&holes));
        assert_eq!(ended.stderr, chosen, "{policy}");
        let profiled = succeed(kerf().args(["profile", "--fit", policy, "--"]).arg(&holes));
        assert!(profiled.stderr.starts_with(chosen), "{profiled:#?}");
    }
}

#[test]
fn compare_measures_each_policy() {
    let folder = tempdir().unwrap();
    let (holes, json) = (
        compile(folder.path(), "holes.c", &[]),
        folder.path().join("out.json"),
    );
    let options = [
        "compare",
        "--fit",
        "all",
        "-n",
        "1",
        "--allow-failure",
        "--json",
    ];
    let ended = run(kerf().args(options).arg(&json).arg("--").arg(&holes));
    let report = read_json(&json);
    for (index, (policy, _, examined)) in DEFINITIONS.into_iter().enumerate() {
        assert_eq!(
            report["allocators"][2 + index]["name"],
            format!("{policy} fit")
        );
        assert_eq!(report["policies"][index]["policy"], policy);
        // The seven blocks and the seven between them, each rounded up and with 24 bytes beside it.
        let expected = serde_json::json!({
            "peak_requested": 8270 + 7,
            "room_at_peak": 8480 + 7 * 48,
            "peak_heap": 8480 + 7 * 48,
            "searches": 18,
            "chunks_examined": examined,
        });
        assert_eq!(report["policies"][index]["outcome"], expected, "{policy}");
    }
    let words: Vec<_> = ended.stdout.split_whitespace().collect();
    assert!(
        words
            .join(" ")
            .contains("worst 8.6 KiB 93.9% 6.1% 0.0% 1.1"),
        "{ended:#?}"
    );
}

#[test]
fn a_program_that_is_killed_has_no_figures() {
    let options = [
        "compare",
        "--fit",
        "best,first",
        "-n",
        "1",
        "--allow-failure",
        "--",
    ];
    let ended = succeed(kerf().args(options).args(["sh", "-c", "kill -9 $$"]));
    assert!(ended.stdout.contains("A dash: no process"), "{ended:#?}");
    assert!(!ended.stdout.contains("worst"), "{ended:#?}");
}

#[test]
fn an_unknown_policy_is_refused() {
    refused(
        kerf().args(["run", "--fit", "all", "true"]),
        2,
        "segregated",
    );
    let library = build_folder().join("libkerf_inspect.so");
    let ended = run(Command::new("true")
        .env("LD_PRELOAD", library)
        .env("KERF_FIT", "snug"));
    assert_eq!(ended.stderr, "kerf: KERF_FIT=snug names no policy\n");
}
