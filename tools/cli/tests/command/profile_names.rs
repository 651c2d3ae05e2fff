//! How `kerf profile` names frames that have no ordinary file behind them, and what it suggests.

use std::fs;

use crate::common::profiles::Bench;
use crate::common::talk::Talk;
use crate::common::{compile, succeed};

#[test]
fn generated_code_is_named_from_its_perf_map_in_a_forked_child_too() {
    let bench = Bench::new();
    compile(&bench.path(""), "service.c", &[]);
    let profile = |words| {
        let (saved, report) = bench.profile(words);
        fs::remove_file(format!("/tmp/perf-{}.map", saved.processes()[0]["pid"])).unwrap();
        report
    };
    let report = profile("--folded stacks ./service generated named");
    let stack = "main;run_generated;serve;call_inner;grow 1800000";
    assert!(
        bench.read("stacks").contains(stack),
        "{}",
        bench.read("stacks")
    );
    assert!(
        report.contains("grow  app.py") && !report.contains("no names"),
        "{report}"
    );
    assert!(profile("./service generated").contains("for want of /tmp/perf-PID.map"));
}

#[test]
fn a_deleted_file_is_read_through_its_process_or_else_explained() {
    let bench = Bench::new();
    let plugin = bench.path("growing_plugin");
    for build_id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let program = compile(&bench.path(""), "service.c", &[build_id]);
        compile(
            &bench.path(""),
            "growing_plugin.c",
            &["-shared", "-fPIC", build_id],
        );
        let words = format!("profile -o /dev/null ./service plugin {}", plugin.display());
        let mut server = Talk::start(&mut bench.kerf(&words));
        let id = server.number();
        // An upgrade puts another program in its place.
        fs::rename(compile(&bench.path(""), "sites.c", &[build_id]), program).unwrap();
        let report = succeed(&mut bench.kerf(&format!("snapshot {id}"))).stdout;
        assert!(report.contains("from load_plugin < main"), "{report}");
        let expected = match nix::unistd::geteuid().is_root() {
            true => "plugin_grow  growing_plugin.c:9",
            false => "growing_plugin have no names: it was deleted",
        };
        assert!(report.contains(expected), "{report}");
        server.finish();
    }
    let script = "cp sites gone; ./gone known; rm gone";
    compile(&bench.path(""), "sites.c", &[]);
    let report = succeed(bench.kerf("profile sh -c").arg(script)).stderr;
    // The command may have opened the file in time.
    let explained = report.contains("/gone have no names: it was deleted after it was loaded");
    assert_ne!(explained, report.contains("buffers  sites.c"), "{report}");
}

#[test]
fn pythonmalloc_is_suggested_only_where_it_would_help() {
    let bench = Bench::new();
    let objects =
        "import time\nchain = None\nfor n in range(600000): chain = (chain, n)\ntime.sleep(0.2)";
    let mapping = "import mmap, time\nown = mmap.mmap(-1, 40 << 20, mmap.MAP_PRIVATE)\nown[::4096] = bytes(10240)\ntime.sleep(0.2)";
    for (setting, script, is_suggested) in [
        ("", objects, true),
        ("", "pass", false),
        ("malloc", mapping, false),
    ] {
        let mut kerf = bench.kerf("profile /usr/bin/python3 -c");
        let report = succeed(kerf.arg(script).env("PYTHONMALLOC", setting)).stderr;
        assert_eq!(
            report.contains("Set PYTHONMALLOC=malloc"),
            is_suggested,
            "{report}"
        );
    }
}
