//! What `kerf profile` counts.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::common::profiles::Bench;
use crate::common::{compile, refused, run, succeed};

#[test]
fn exact_figures_are_those_of_the_source() {
    let (saved, report) = Bench::new().profile("--exact ./sites known");
    for (function, allocated, peak, live) in [
        ("temporaries", (500_000, 5000), (0, 0), (0, 0)),
        ("buffers", (4_000_000, 1000), (4_000_000, 1000), (0, 0)),
        ("growing", (55_000, 10), (0, 0), (10_000, 1)),
        ("kept", (6400, 10), (0, 0), (6400, 10)),
        ("", (4_561_400, 6020), (4_000_000, 1000), (16_400, 11)),
    ] {
        let found = ["allocated", "peak", "live"].map(|measure| saved.amount(0, function, measure));
        assert_eq!(found, [allocated, peak, live], "{function}");
    }
    assert_eq!(saved.processes()[0]["sizes"][7]["blocks"], 5000);
    assert!(
        report.contains("Allocated: 4.4 MiB in 6,020 blocks"),
        "{report}"
    );
    assert!(
        report.contains("; exact)") && report.contains("buffers  sites.c:"),
        "{report}"
    );
}

#[test]
fn exact_totals_are_valgrinds() {
    let bench = Bench::new();
    let containers = compile(&bench.path(""), "containers.cc", &[]);
    let (saved, _) = bench.profile("--exact ./containers");
    let (bytes, blocks) = saved.amount(0, "", "allocated");
    let valgrind = succeed(Command::new("valgrind").arg(containers));
    let summary = format!("usage: {blocks} allocs {blocks} frees {bytes} bytes allocated");
    assert!(
        valgrind.stderr.replace(',', "").contains(&summary),
        "{summary}: {valgrind:#?}"
    );
}

#[test]
fn samples_are_within_a_tenth_for_the_top_sites() {
    let (saved, report) = Bench::new().profile("./sites periodic");
    assert!(report.contains("; sampled)"), "{report}");
    for (function, size, count) in [("small", 24, 32), ("medium", 232, 8), ("large", 3840, 1)] {
        let (bytes, blocks) = saved.amount(0, function, "live");
        for (found, truth) in [(bytes, 16_000 * count * size), (blocks, 16_000 * count)] {
            assert!(
                (found - truth).abs() < truth / 10,
                "{function}: {found} for {truth}"
            );
        }
    }
}

#[test]
fn samples_follow_what_is_live_and_not_what_is_allocated() {
    let (saved, report) = Bench::new().profile("./sites among-temporaries");
    assert!(report.contains("; sampled)"), "{report}");
    for function in ["keep_a", "keep_b", "keep_c", "keep_d", "keep_e"] {
        let (bytes, _) = saved.amount(0, function, "peak");
        assert!((bytes - 100_000).abs() < 15_000, "{function}: {report}");
    }
}

#[test]
fn the_peak_is_the_highest_of_similar_highs() {
    for mode in ["--exact ", ""] {
        let (saved, report) = Bench::new().profile(&format!("{mode}./sites highs"));
        assert_eq!(saved.amount(0, "highs", "peak"), (8_004_000, 4), "{report}");
        let process = &saved.processes()[0];
        let [peak, end] = [
            &process["peak_microseconds"],
            &process["surveys"].as_array().unwrap().last().unwrap()["microseconds"],
        ]
        .map(|time| time.as_u64().unwrap());
        assert!((150_000..=end - 150_000).contains(&peak), "{peak} of {end}");
    }
}

#[test]
fn constructors_are_counted_though_the_allocator_is_loaded_as_well() {
    let bench = Bench::new();
    let plugin = compile(&bench.path(""), "growing_plugin.c", &["-shared", "-fPIC"]);
    let allocator = crate::common::build_folder().join("libkerf.so.0");
    let [plugin, allocator] = [&plugin, &allocator].map(|path| path.to_str().unwrap());
    for (linked, preloaded) in [(&[allocator, plugin][..], ""), (&[plugin], allocator)] {
        let search = format!(
            "-Wl,--no-as-needed,-rpath,{}",
            crate::common::build_folder().display()
        );
        compile(&bench.path(""), "sites.c", &[&[&*search], linked].concat());
        let mut kerf = bench.kerf("profile --exact --json p.json ./sites known");
        succeed(kerf.env("LD_PRELOAD", preloaded));
        let saved = bench.saved("p.json");
        assert_eq!(saved.amount(0, "plugin_start", "peak"), (3_000_000, 1));
        assert_eq!(saved.amount(0, "", "peak"), (7_000_000, 1001));
    }
}

#[test]
fn threads_lose_no_count() {
    let (saved, _) = Bench::new().profile("--exact ./sites threads");
    assert_eq!(
        saved.amount(0, "temporaries", "allocated"),
        (20_000_000, 200_000)
    );
    assert_eq!(saved.amount(0, "temporaries", "live"), (0, 0));
}

#[test]
fn each_child_counts_its_own_blocks() {
    let (saved, report) = Bench::new().profile("--exact ./sites family");
    let states: Vec<_> = saved
        .processes()
        .iter()
        .map(|process| &process["state"])
        .collect();
    assert_eq!(states, ["exited", "exited", "replaced", "exited"]);
    let blocks = [0, 1, 2, 3].map(|process| saved.amount(process, "", "allocated").1);
    assert_eq!(blocks, [10, 7, 7, 6020]);
    assert!(
        report.contains("in 6,044 blocks") && report.contains("./sites known"),
        "{report}"
    );
}

#[test]
fn a_server_that_overwrites_its_environment_still_has_its_workers_followed() {
    let (saved, _) = Bench::new().profile("./sites retitled");
    assert_eq!(saved.amount(1, "temporaries", "allocated"), (700, 7));
}

#[test]
fn the_profilers_thread_does_not_outlive_the_programs() {
    refused(
        &mut Bench::new().kerf("profile ./sites raw-exit"),
        3,
        "ended abruptly",
    );
}

#[test]
fn a_program_that_is_started_through_kerf_run_is_still_profiled() {
    let words = format!("--exact {} run ./sites known", env!("CARGO_BIN_EXE_kerf"));
    let (saved, _) = Bench::new().profile(&words);
    assert_eq!(saved.amount(1, "kept", "live"), (6400, 10));
}

#[test]
fn a_killed_program_leaves_its_profile() {
    let bench = Bench::new();
    let ended = run(&mut bench.kerf("profile --json p.json ./sites killed"));
    assert_eq!(ended.status.signal(), Some(libc::SIGKILL));
    assert_eq!(bench.saved("p.json").amount(0, "kept", "live"), (6400, 10));
    assert!(ended.stderr.contains("ended abruptly"), "{ended:#?}");
}

#[test]
fn pinned_memory_is_measured_and_charged_to_the_survivors() {
    let bench = Bench::new();
    for mode in ["--exact ", ""] {
        let (saved, report) = bench.profile(&format!("{mode}./sites fragment"));
        let surveys = saved.processes()[0]["surveys"].as_array().unwrap();
        let [peak, exit] = &surveys[..] else {
            panic!("{report}")
        };
        // Blocks of 200 bytes take 208. Of 160,000, a sixteenth survive.
        for (survey, part, truth) in [
            (peak, "live", 32e6),
            (peak, "internal", 1.28e6),
            (exit, "live", 2e6),
            (exit, "external", 31.2e6),
        ] {
            let found = survey["split"][part].as_f64().unwrap();
            assert!(
                (found / truth - 1.0).abs() < 0.05,
                "{part}: {found}\n{report}"
            );
        }
        let (_, pinners) = report.split_once("Pinned at exit").expect(&report);
        assert!(
            pinners.lines().nth(1).unwrap().contains("survivor"),
            "{report}"
        );
    }
}

#[test]
fn memory_that_was_only_read_is_not_resident() {
    let (saved, report) = Bench::new().profile("./sites zeros");
    assert_eq!(saved.amount(0, "read_zeros", "live"), (256 << 20, 1));
    let resident = saved.processes()[0]["surveys"][0]["split"]["live"].as_u64();
    assert!(resident.unwrap() < 8 << 20, "{report}");
}

#[test]
fn the_program_sees_nothing_of_the_profiler() {
    let (saved, _) = Bench::new().profile("--exact ./sites discreet");
    assert_eq!(saved.amount(0, "kept", "live"), (6400, 10));
}

#[test]
fn the_profilers_thread_drops_privileges_with_the_program() {
    let bench = Bench::new();
    let threads = succeed(&mut bench.kerf("profile --json p.json ./sites identities")).stdout;
    let users: Vec<_> = threads
        .lines()
        .filter(|line| line.starts_with("Uid:"))
        .collect();
    assert!(users.len() == 2 && users[0] == users[1], "{threads}");
    assert_eq!(bench.saved("p.json").amount(0, "kept", "live"), (6400, 10));
}

#[test]
fn a_site_is_the_programs_function_and_not_the_standard_librarys() {
    let bench = Bench::new();
    for level in ["-O0", "-O2"] {
        compile(&bench.path(""), "containers.cc", &[level]);
        let report = succeed(&mut bench.kerf("profile --exact --top 1 ./containers")).stderr;
        let site = report.lines().nth(3).unwrap();
        assert!(
            site.contains("2,000 blocks") && site.contains("add  containers.cc:8"),
            "{report}"
        );
    }
}

#[test]
fn mistakes_are_refused_before_the_program_runs() {
    let bench = Bench::new();
    for (options, code, reason) in [
        ("--html /no/where", 125, "cannot write /no/where"),
        ("--html a --pprof a", 125, "two outputs"),
        ("--interval 0", 2, "from 1 byte"),
        ("--interval 1G", 2, "to 256"),
        ("--exact --interval 1k", 2, "cannot be used with"),
    ] {
        refused(
            &mut bench.kerf(&format!("profile {options} touch ran")),
            code,
            reason,
        );
    }
    assert!(!bench.path("ran").exists());
    compile(&bench.path(""), "owner.c", &["-DSTATIC", "-static"]);
    refused(&mut bench.kerf("profile ./owner"), 125, "statically linked");
}
