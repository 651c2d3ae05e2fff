//! The page that `--html` writes, used in a browser.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::common::browser::Browser;
use crate::common::profiles::Bench;
use crate::common::{read_json, succeed};
use indexmap::IndexSet;
use serde_json::{Value, json};

const MIB: i64 = 1 << 20;
const DESKTOP: u32 = 1280;
const PHONE: u32 = 390;
const ROW: f64 = 19.0;

/// A profile of processes whose stacks, outermost first, hold so many bytes. Each ran for 3 s.
fn invent(started: u64, processes: &[&[(&str, i64)]]) -> Value {
    let (mut names, mut stacks) = (IndexSet::new(), IndexSet::<Vec<usize>>::new());
    let mut process = |(index, sites): (usize, &&[(&str, i64)])| {
        let site = |&(stack, bytes): &(&str, i64)| {
            let frames = stack
                .rsplit(';')
                .map(|name| names.insert_full(name.to_owned()).0);
            let stack = stacks.insert_full(frames.collect()).0;
            let amount = json!({ "bytes": bytes, "blocks": 1 });
            json!({ "stack": stack, "allocated": amount, "peak": amount, "live": amount })
        };
        let moment = |at| json!({ "microseconds": at, "live": MIB, "resident": 2 * MIB });
        json!({
            "pid": 100 + index, "command": [format!("worker{index}")], "started": started,
            "state": "exited", "estimated": false, "incomplete": false,
            "sites": Vec::from_iter(sites.iter().map(site)),
            "sizes": [], "timeline": [moment(0), moment(3_000_000)],
            "surveys": [{
                "occasion": "now", "microseconds": 1_000_000, "pins": [],
                "split": { "live": MIB, "internal": 0, "external": 0, "returnable": 0, "bookkeeping": 0, "files": MIB, "other": 0 },
                "map": { "spans": [], "cell": 4096, "used": [], "resident": [], "blocks": null },
            }],
        })
    };
    let processes: Vec<_> = processes.iter().enumerate().map(&mut process).collect();
    let frames = names.iter().map(|name| {
        let runtime = name.starts_with("std::") || name == "strdup";
        json!({ "name": name, "file": null, "line": null, "module": "app", "runtime": runtime })
    });
    json!({
        "kerf_profile": 1, "is_difference": false, "processes": processes,
        "frames": Vec::from_iter(frames), "stacks": stacks,
    })
}

struct Page {
    bench: Bench,
    browser: Browser,
    /// What the command printed for the same profile.
    report: String,
}

impl Page {
    fn new(width: u32) -> Self {
        Self {
            bench: Bench::new(),
            browser: Browser::start(width),
            report: String::new(),
        }
    }

    /// Opens the page that `kerf SUBCOMMAND --html FILE WORDS` writes.
    fn open(&mut self, subcommand: &str, words: &str) -> &mut Browser {
        let words = format!("{subcommand} --html page.html -o report {words}");
        succeed(&mut self.bench.kerf(&words));
        self.report = self.bench.read("report");
        self.browser.open(&self.bench.path("page.html"));
        &mut self.browser
    }

    fn show(&mut self, profile: &Value) -> &mut Browser {
        fs::write(self.bench.path("later"), profile.to_string()).unwrap();
        self.open("snapshot", "later")
    }

    fn compare(&mut self, earlier: &Value, later: &Value) -> &mut Browser {
        fs::write(self.bench.path("earlier"), earlier.to_string()).unwrap();
        fs::write(self.bench.path("later"), later.to_string()).unwrap();
        self.open("snapshot", "later --diff earlier")
    }
}

fn search(browser: &mut Browser, text: &str) -> String {
    browser.fill("[type=search]", text);
    browser.text(".status")
}

/// Whether the flame graph has the style sheet's colour `name`, at this share of the width of a row.
fn is_painted(browser: &mut Browser, row: u32, share: f64, name: &str) -> bool {
    let y = f64::from(row) * ROW + 1.0;
    let pixel = browser.value(&format!(
        "all('.flame canvas').flatMap((graph) => [...graph.getContext('2d').getImageData({share} * graph.width, {y}, 1, 1).data])"
    ));
    let [red, green, blue] = [0, 1, 2].map(|part| pixel[part].as_u64().unwrap());
    browser.value(&format!("colour({name:?})")) == format!("#{red:02x}{green:02x}{blue:02x}")
}

#[test]
fn the_peak_is_marked_and_stated_at_its_own_time_among_similar_highs() {
    let mut profile = invent(1, &[&[("main;fill", 101 * MIB)]]);
    let process = &mut profile["processes"][0];
    let highs = [
        (0, 0),
        (567, 100),
        (1000, 1),
        (2500, 99),
        (2800, 1),
        (3000, 1),
    ];
    let moment = |(at, size): (i64, i64)| json!({ "microseconds": at * 1000, "live": size * MIB, "resident": 110 * MIB });
    process["timeline"] = highs.map(moment).into();
    process["peak_microseconds"] = 2_580_000.into();
    process["surveys"][0]["occasion"] = "peak".into();
    process["surveys"][0]["microseconds"] = 567_000.into();

    let mut page = Page::new(DESKTOP);
    let browser = page.show(&profile);
    assert_eq!(browser.texts("text.event"), ["peak, 2.58 s"]);
    let place = "all('line.event')[0].x1.baseVal.value";
    let line = "[...all('polyline')[1].points]";
    let highest = format!("{line}.reduce((a, b) => (b.y < a.y ? b : a)).x");
    assert_eq!(browser.value(place), browser.value(&highest));
    assert!(browser.texts(".tile")[0].contains("2.58 s in"));
    assert!(
        browser
            .text("main")
            .contains("567 ms in, at a high of about the same size")
    );
    assert!(
        page.report.contains("Live at the peak, 2.58 s in:"),
        "{}",
        page.report
    );
}

#[test]
fn the_exact_timeline_and_the_breakdown_agree() {
    let mut page = Page::new(DESKTOP);
    let browser = page.open("profile", "--exact ./sites known");
    let width = browser.value("all('svg')[0].clientWidth").as_f64().unwrap();
    browser.click_at("all('svg')[0]", (width - 2.0, 100.0));
    let at_the_end = browser.texts("#tip div").remove(1);
    let size = at_the_end.strip_prefix("resident: ").unwrap();
    let text = browser.text("main");
    assert!(
        text.contains(&format!("{size} resident at exit")),
        "{size}: {text}"
    );
}

#[test]
fn several_processes_open_on_their_sum_and_the_selector_keeps_the_focus() {
    let largest: &[_] = &[("main;alone", 5 * MIB)];
    let worker: &[_] = &[("main;shared", 3 * MIB)];
    let mut page = Page::new(DESKTOP);
    let browser = page.show(&invent(1, &[worker, largest, worker]));
    assert_eq!(browser.text("h1"), "All 3 processes, added up");
    assert_eq!(browser.texts(".sites .site"), ["shared", "alone"]);

    browser.tab_to("select");
    for name in ["worker1", "worker0", "worker2"] {
        browser.press("ArrowDown");
        assert_eq!(browser.text("h1"), name);
        assert!(browser.has_focus("select"));
    }
    let (_, sites) = page.report.split_once("at its own").unwrap();
    assert!(sites.lines().nth(1).unwrap().contains("shared"), "{sites}");

    let grown: &[_] = &[("main;shared", 7 * MIB)];
    let before = invent(1, &[largest, worker, worker]);
    let browser = page.compare(&before, &invent(1, &[&[], grown, grown]));
    assert!(browser.texts(".tile")[0].contains("+3 MiB"));
    browser.click("101 worker1");
    assert!(browser.texts(".tile")[0].contains("+4 MiB"));
}

#[test]
fn search_finds_every_function_that_the_table_shows() {
    let tiny = (0..4100).map(|index| format!("main;path{index};a;b;c;scattered"));
    let tiny: Vec<_> = tiny.collect();
    let mut stacks = vec![
        ("main;put;std::make_unique<Row>(int)", 4 * MIB),
        ("main;name;strdup", 2 * MIB),
    ];
    stacks.extend(tiny.iter().map(|stack| (&**stack, 256)));
    let mut page = Page::new(DESKTOP);
    let browser = page.show(&invent(1, &[&stacks]));
    for (text, found) in [
        ("std::make_unique", "match: 4 MiB (57.1%)"),
        ("strdup", "match: 2 MiB (28.6%)"),
        (" PUT ", "match: 4 MiB (57.1%)"),
        ("scattered", "match: 1 MiB (14.3%)"),
        ("absent", "No function here matches"),
    ] {
        let status = search(browser, text);
        assert!(status.contains(found), "{text}: {status}");
    }
    // The hidden frame's caller stands for it.
    search(browser, "strdup");
    assert!(is_painted(browser, 2, 0.8, "marked") && !is_painted(browser, 2, 0.5, "marked"));
    browser.click("Allocators first");
    assert!(is_painted(browser, 1, 0.8, "marked") && !is_painted(browser, 2, 0.8, "marked"));
}

#[test]
fn a_row_selects_its_own_site_and_no_other() {
    let stacks = [
        ("main;put_all", 8 * MIB),
        ("main;serve;put", 4 * MIB),
        ("main;load;put", 3 * MIB),
        ("main;serve;put;hash", MIB),
    ];
    let mut page = Page::new(DESKTOP);
    let browser = page.show(&invent(1, &[&stacks]));
    browser.click("put");
    assert_eq!(browser.text(".status"), "This site of put: 4 MiB (25.0%).");
    assert!(is_painted(browser, 3, 0.7, "marked"));
    assert!(!is_painted(browser, 2, 0.4, "marked") && !is_painted(browser, 3, 0.95, "marked"));

    browser.press("Tab");
    browser.press("Enter");
    assert_eq!(browser.text(".status"), "This site of put: 3 MiB (18.8%).");
    browser.press("Enter");
    assert_eq!(browser.text(".status"), "");
}

#[test]
fn a_difference_tells_growth_from_shrinkage_and_one_run_from_another() {
    let sized = |mut profile: Value, counts: [i64; 2]| {
        let bucket = |blocks| json!({ "bytes": blocks, "blocks": blocks });
        profile["processes"][0]["sizes"] = counts.map(bucket).into();
        profile
    };
    let earlier = |started| {
        sized(
            invent(started, &[&[("main;cache", MIB), ("main;queue", 3 * MIB)]]),
            [9, 1],
        )
    };
    let later = sized(
        invent(1, &[&[("main;cache", 7 * MIB), ("main;queue", MIB)]]),
        [1, 9],
    );
    let mut page = Page::new(DESKTOP);
    let browser = page.compare(&earlier(1), &later);
    assert!(is_painted(browser, 2, 0.5, "grown") && is_painted(browser, 2, 0.95, "shrunk"));
    let meters = browser.value("all('.meter i').map((bar) => bar.style.background)");
    assert_eq!(meters, json!(["var(--grown)", "var(--shrunk)"]));
    let bars = browser.value("all('rect').map((bar) => bar.getAttribute('fill'))");
    assert_eq!(bars, json!(["var(--shrunk)", "var(--grown)"]));
    assert_eq!(search(browser, "queue"), "Stacks with a match: -2 MiB.");
    assert_eq!(
        search(browser, "main"),
        "Stacks with a match: +4 MiB (6 MiB more, 2 MiB less)."
    );
    assert_eq!(browser.texts("text.event"), ["before"]);

    let browser = page.compare(&earlier(2), &later);
    assert_eq!(browser.texts(".event"), [""; 0]);
    assert!(
        browser
            .text("main")
            .contains("before, 1 s into another run")
    );
}

#[test]
fn the_keyboard_works_the_flame_graph_and_a_deep_zoom_has_ways_out() {
    let chain = Vec::from_iter((1..=60).map(|depth| format!("f{depth}"))).join(";");
    let mut page = Page::new(DESKTOP);
    let browser = page.show(&invent(1, &[&[(&chain, 3 * MIB), ("other", MIB)]]));
    let rows = |browser: &mut Browser| {
        browser
            .value("all('.flame canvas')[0].height")
            .as_f64()
            .unwrap()
            / ROW
    };
    let is_at = |browser: &mut Browser, start| browser.text(".readout").starts_with(start);
    browser.tab_to(".flame");
    for (key, start) in [
        ("ArrowDown", "f1 · 3 MiB (75.0%)"),
        ("ArrowRight", "other · 1 MiB"),
        ("ArrowLeft", "f1 "),
        ("ArrowUp", "all "),
    ] {
        browser.press(key);
        assert!(is_at(browser, start), "{key}");
    }
    let dive = |browser: &mut Browser| {
        (0..59).for_each(|_| browser.press("ArrowDown"));
        assert_ne!(browser.value("all('.flame')[0].scrollTop"), 0);
        browser.press("Enter");
        assert!(is_at(browser, "f59 ") && browser.has_focus(".flame"));
        // The root, the frames that are left out, two callers, the frame and its callee.
        assert_eq!(rows(browser), 6.0);
    };
    dive(browser);
    browser.press("Backspace");
    assert!(is_at(browser, "f58 "));
    browser.press("Escape");
    assert_eq!(rows(browser), 61.0);

    dive(browser);
    browser.click("Zoom out");
    assert!(is_at(browser, "f58 "));
    browser.click("Show all");
    assert_eq!(rows(browser), 61.0);
    browser.click_at("all('.flame canvas')[0]", (50.0, 20.5 * ROW));
    assert!(is_at(browser, "f20 "));
    browser.click_at("all('.flame canvas')[0]", (50.0, 0.5 * ROW));
    assert_eq!(rows(browser), 61.0);
}

#[test]
fn a_phone_shows_everything_within_its_width() {
    let long = format!("main;{};{}", "caller".repeat(20), "Unbroken".repeat(20));
    let processes = |size| invent(1, &[&[(&long, size)], &[("main;f", 1023 * size)]]);
    let fits = |browser: &mut Browser| {
        let outside = "all('section :is(td, th, button, h3, svg), header *:not(option)').filter((node) =>
            node.getBoundingClientRect().right > node.closest('section, header').getBoundingClientRect().right
            || (node.matches('td, th') && node.scrollWidth > node.clientWidth)).map((node) => node.outerHTML)";
        assert_eq!(browser.value(outside), json!([]));
        assert_eq!(
            browser.value("document.documentElement.scrollWidth <= innerWidth"),
            true
        );
        assert!(
            browser
                .text(".parts")
                .contains("free, in pages shared with live blocks")
        );
    };
    let mut page = Page::new(PHONE);
    fits(page.show(&processes(999 * MIB)));
    fits(page.compare(&processes(MIB), &processes(999 * MIB)));
    fits(page.open("profile", "./sites fragment"));
}

#[test]
fn real_profiles_are_drawn_and_names_stay_text() {
    let mut page = Page::new(DESKTOP);
    succeed(
        Command::new("strip")
            .arg("-g")
            .arg(page.bench.path("sites")),
    );
    for (way, text) in [
        ("nothing", "No blocks."),
        ("family", "All 4 processes"),
        ("hostile", "<img src=x"),
        ("fragment", "survivor"),
    ] {
        let browser = page.open("profile", &format!("./sites {way}"));
        assert!(browser.text("body").contains(text), "{way}");
        assert_eq!(browser.value("all('img').length"), 0);
    }
    page.browser.tab_to("[aria-label='Map of the heap']");
    page.browser.press("ArrowRight");
    assert!(page.browser.text("main").contains("Up close: "));
}

/// Whether `whole` has everything that `part` has.
fn includes(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => (part.iter())
            .all(|(key, part)| whole.get(key).is_some_and(|whole| includes(whole, part))),
        (Value::Array(whole), Value::Array(part)) => {
            whole.len() == part.len() && whole.iter().zip(part).all(|(a, b)| includes(a, b))
        }
        _ => whole == part,
    }
}

#[test]
fn profiles_that_release_0_1_0_saved_open_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/saved/0.1.0");
    let mut page = Page::new(DESKTOP);
    for (name, shown) in [
        (
            "family",
            [
                "All 4 processes",
                "buffers",
                "peak, about ",
                "near the peak",
            ],
        ),
        ("growth", ["+6.2 KiB", "kept", "before", "after"]),
    ] {
        let saved = folder.join(format!("{name}.json"));
        fs::copy(&saved, page.bench.path("old")).unwrap();
        let text = page.open("snapshot", "old --json new").text("body");
        let sections = [
            "Memory over time",
            "Allocation sizes",
            "Why it is this large",
            "Map of the heap",
        ];
        for part in shown.iter().chain(&sections) {
            assert!(text.contains(part), "{part}: {text}");
        }
        assert!(includes(&page.bench.saved("new").0, &read_json(&saved)));
        assert_eq!(
            page.report,
            fs::read_to_string(saved.with_extension("txt")).unwrap()
        );
    }
}
