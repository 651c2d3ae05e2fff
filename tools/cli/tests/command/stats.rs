//! `kerf stats`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::talk::Talk;
use crate::common::{build_folder, compile, kerf, refused, repository, run, succeed};
use serde_json::Value;
use tempfile::tempdir;

const TOTALS: [&str; 4] = ["live", "idle", "resident", "mapped"];

fn build(folder: &Path, flags: &[&str]) -> PathBuf {
    let include = format!("-I{}", repository().join("include").display());
    compile(folder, "watched.c", &[&[&*include], flags].concat())
}

fn library() -> PathBuf {
    build_folder().join("libkerf.so")
}

/// The program, and the ID that it printed.
fn start(program: &Path, preload: &Path, way: &str) -> (Talk, String) {
    let mut talk = Talk::start(Command::new(program).arg(way).env("LD_PRELOAD", preload));
    let id = talk.line();
    (talk, id)
}

fn stats(words: &str) -> Command {
    let mut kerf = kerf();
    kerf.arg("stats").args(words.split(' '));
    kerf
}

/// The processes of each reading.
fn read(words: &str) -> Vec<Vec<Value>> {
    let ended = succeed(&mut stats(&format!("--json {words}")));
    assert_eq!(ended.stderr, "");
    let parse = |line| serde_json::from_str::<Value>(line).unwrap()["processes"].take();
    (ended.stdout.lines().map(parse))
        .map(|all| serde_json::from_value(all).unwrap())
        .collect()
}

fn own_totals(program: &mut Talk) -> Vec<u64> {
    program.go_on();
    program
        .line()
        .split(' ')
        .map(|word| word.parse().unwrap())
        .collect()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn an_idle_process_reads_as_it_counts_itself_however_it_has_kerf() {
    let folder = tempdir().unwrap();
    let archive = build_folder().join("libkerf.a");
    let archive = archive.to_str().unwrap();
    let deleted = folder.path().join("renamed.so");
    for (flags, preload) in [
        (&[][..], &*deleted),
        (&[archive, "-s", "-Wl,--gc-sections"], Path::new("")),
        (&[archive, "-static"], Path::new("")),
    ] {
        fs::copy(library(), &deleted).unwrap();
        let (mut program, id) = start(&build(folder.path(), flags), preload, "idle");
        fs::remove_file(&deleted).unwrap();
        // The call empties the cache of the thread that has ended, which must make no difference.
        let before = read(&id).remove(0).remove(0);
        let own = own_totals(&mut program);
        let after = read(&id).remove(0).remove(0);
        let [live, idle, resident, mapped] = TOTALS.map(|name| number(&after[name]));
        let cached = number(&after["cached"]);
        assert_eq!(
            own,
            [live - cached, idle + cached, resident, mapped],
            "{after}"
        );
        assert_eq!([&before["live"], &before["cached"]], [live, cached]);

        let classes = after["classes"].as_array().unwrap();
        assert_eq!(
            classes
                .iter()
                .map(|class| number(&class["live"]))
                .sum::<u64>(),
            live
        );
        let class = classes.iter().find(|class| class["class"] == 2112).unwrap();
        // The first few blocks of a class are chunks.
        let slots = (number(&class["live"]) - number(&class["cached"])) / 2112;
        assert!((4990..=5000).contains(&slots), "{slots}");
        assert!(cached > 0 && number(&after["counters"]["caches_granted"]) >= 1);
        assert_eq!([&after["threads"], &after["caches"]], [1, 1]);
    }
}

#[test]
fn readings_of_64_busy_threads_agree_with_their_own_count() {
    let folder = tempdir().unwrap();
    let (mut program, id) = start(&build(folder.path(), &[]), &library(), "busy");
    let own = own_totals(&mut program)[0];
    let readings = read(&format!("--watch --interval 0 --count 100 {id}"));
    assert_eq!(readings.len(), 100);
    let own = [own, own_totals(&mut program)[0]];
    let (least, most) = (own[0].min(own[1]), own[0].max(own[1]));
    for reading in readings {
        let live = number(&reading[0]["live"]);
        assert!(
            (least - least / 20..most + most / 20).contains(&live),
            "{live}: {own:?}"
        );
        assert_eq!(reading[0]["threads"], 65);
    }
    assert!(program.finish().success());
}

#[test]
fn children_are_found_under_a_parent_that_is_not_on_kerf_and_watched_to_their_end() {
    let folder = tempdir().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"LD_PRELOAD="$0" "$1" parent; exit"#]);
    let mut family = Talk::start(shell.arg(library()).arg(build(folder.path(), &[])));
    let (grandchild, shell) = (family.number(), family.child.id());
    let all = read(&format!("--children {shell} {grandchild}")).remove(0);
    assert!(all.len() == 2 && all[1]["pid"] == grandchild, "{all:?}");

    let mut watch = Talk::start(&mut stats(&format!("--watch --interval 0.01 {grandchild}")));
    assert!(watch.line().starts_with("    pid       live"));
    for _ in 0..2 {
        assert!(watch.line().ends_with("  a\"b\\\\n\u{fffd}"));
    }
    family.finish();
    std::io::copy(&mut watch.output, &mut std::io::sink()).unwrap();
    assert!(watch.finish().success());
}

#[test]
fn a_prometheus_client_reads_the_metrics() {
    let folder = tempdir().unwrap();
    let (_program, id) = start(&build(folder.path(), &[]), &library(), "idle");
    let metrics = succeed(&mut stats(&format!("--prometheus {id}"))).stdout;
    let script = "import json, sys
from prometheus_client.parser import text_string_to_metric_families as parse
print(json.dumps({each.samples[0].name: [each.type, *each.samples[0][1:3]] for each in parse(sys.argv[1])}))";
    let parsed = succeed(Command::new("/usr/bin/python3").args(["-c", script, &metrics])).stdout;
    let parsed: Value = serde_json::from_str(&parsed).unwrap();
    let reading = read(&id).remove(0).remove(0);
    for name in TOTALS {
        let metric = &parsed[format!("kerf_{name}_bytes")];
        assert_eq!(metric[0], "gauge");
        assert_eq!(metric[1]["program"], "a\"b\\\n\u{fffd}");
        assert_eq!(metric[2].as_f64(), reading[name].as_f64());
    }
    assert_eq!(parsed["kerf_policy_events_total"][0], "counter");
    let text = succeed(&mut stats(&id)).stdout;
    assert!(
        text.contains("2112   10.1 MiB") && text.contains("caches_granted"),
        "{text}"
    );
}

#[test]
fn each_reason_for_no_figures_has_its_own_message() {
    let folder = tempdir().unwrap();
    let program = build(folder.path(), &[]);
    refused(&mut stats("99999999"), 125, "there is no process 99999999");
    refused(&mut stats("1 --watch --interval nan"), 2, "--interval");
    let (_plain, plain) = start(&program, Path::new(""), "");
    refused(&mut stats(&plain), 125, "is not on kerf: start it with");

    let bytes = fs::read(library()).unwrap();
    let note = b"\x08\0\0\0\x01\0\0\0kerf\0";
    let at = bytes
        .windows(note.len())
        .position(|found| found == note)
        .unwrap();
    let other = folder.path().join("libkerf.so.0");
    for (byte, reason) in [(4, "has layout version 99"), (8, "has an older kerf")] {
        let mut changed = bytes.clone();
        changed[at + byte] = 99;
        fs::write(&other, changed).unwrap();
        let (_program, id) = start(&program, &other, "");
        refused(&mut stats(&id), 125, reason);
    }

    let (_readable, readable) = start(&program, &library(), "idle");
    let ended = run(&mut stats(&format!("{plain} {readable}")));
    assert!(
        ended.status.code() == Some(125) && ended.stdout.contains(&readable),
        "{ended:#?}"
    );

    // Root asks as somebody else, and anybody else asks about init, which is root's.
    let copy = folder.path().join("kerf");
    succeed(
        Command::new("install")
            .arg(env!("CARGO_BIN_EXE_kerf"))
            .arg(&copy),
    );
    let mut stranger = Command::new(copy);
    match nix::unistd::geteuid().is_root() {
        true => stranger.uid(65534).args(["stats", &readable]),
        false => stranger.args(["stats", "1"]),
    };
    refused(&mut stranger, 125, "may not be read");
}
