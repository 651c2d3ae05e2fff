//! `kerf run --collect` on programs that leak.

use std::os::unix::process::ExitStatusExt;

use crate::common::{compile, examples, kerf, run, succeed};
use tempfile::TempDir;

#[test]
fn garbage_goes_and_everything_else_stays() {
    let folder = TempDir::new().unwrap();
    let program = compile(folder.path(), "garbage.c", &["-O1"]);
    let collecting = |case| {
        let mut command = kerf();
        command
            .args(["run", "--collect", "--"])
            .arg(&program)
            .arg(case);
        command
    };
    for (case, growth) in [
        ("every_root", None),
        ("other_threads", None),
        ("hidden_beside_a_leak", None),
        ("hidden_and_growing", None),
        ("held_by_epoll", None),
        ("small_leaks_that_hold_large_ones", None),
        ("protected_garbage", None),
        ("under_a_limit", Some("1000000000000")),
        ("threads_come_and_go_and_fork", Some("1000000")),
        ("waits_are_not_cut_short", Some("1000000")),
        ("handlers_change_meanwhile", Some("1000000")),
    ] {
        let growth = growth.map(|bytes| ("KERF_COLLECT_GROWTH", bytes));
        let stats = succeed(collecting(case).env("KERF_STATS", "1").envs(growth)).stderr;
        assert!(stats.contains(" collections freed "), "{case}: {stats}");
        assert!(
            !stats.contains("kerf: 0 collections") && !stats.contains("cannot"),
            "{case}: {stats}"
        );
    }

    let ended = run(&mut collecting("double_free"));
    assert_eq!(ended.status.signal(), Some(libc::SIGABRT));
    assert!(ended.stderr.contains("double free"), "{ended:#?}");

    let without = run(kerf().arg("run").arg(&program).arg("every_root"));
    assert!(without.stderr.contains("ru_maxrss"), "{without:#?}");
}

#[test]
fn the_example_prints_what_the_page_says() {
    let folder = TempDir::new().unwrap();
    let (source, expected) = examples(folder.path(), "collector.md").remove(0);
    let program = compile(folder.path(), source.to_str().unwrap(), &[]);
    let ended = succeed(kerf().args(["run", "--collect"]).arg(program));
    assert_eq!(ended.stdout, expected);
}
