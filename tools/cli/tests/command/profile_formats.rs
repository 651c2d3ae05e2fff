//! The files that `kerf profile` writes.

use std::process::Command;

use crate::common::profiles::Bench;
use crate::common::succeed;

#[test]
fn folded_stacks_have_the_chosen_measure() {
    let bench = Bench::new();
    bench.profile("--exact --folded peak ./sites known");
    assert_eq!(bench.read("peak"), "main;buffers 4000000\n");
    succeed(&mut bench.kerf("snapshot p.json --folded live --measure live"));
    assert_eq!(bench.read("live"), "main;growing 10000\nmain;kept 6400\n");
}

#[test]
fn names_stay_text() {
    let bench = Bench::new();
    // Without debugging information, the function is known by its symbol.
    succeed(Command::new("strip").arg("-g").arg(bench.path("sites")));
    let (_, report) =
        bench.profile("--html page --folded folded ./sites hostile <!--/*data*/\x1b[2J\n");
    assert!(
        !report.contains('\x1b') && report.contains(r"7\u{1b}[2J"),
        "{report}"
    );
    let folded = r"main;</script><img src=x onerror=alert(1)>: 7\u{1b}[2J 1234";
    assert_eq!(bench.read("folded").trim_end(), folded);

    let page = bench.read("page");
    let (_, data) = page.split_once(r#"type="application/json">"#).unwrap();
    let data = &data[..data.find('<').unwrap()];
    let data: serde_json::Value = serde_json::from_str(data).unwrap();
    assert!(
        data["frames"][1]["name"]
            .as_str()
            .unwrap()
            .starts_with("</script><img")
    );
}

#[test]
#[ignore = "needs Go; `make test-readers` runs it"]
fn pprof_reads_the_profile() {
    let bench = Bench::new();
    bench.profile("--exact --pprof heap.pb.gz ./sites known");
    for (index, expected) in [
        ("-nodecount=1", ["4000000B", "buffers"]),
        ("-sample_index=alloc_objects", ["5000", "temporaries"]),
        ("-inuse_space", ["10000B", "growing"]),
    ] {
        let mut pprof = Command::new("go");
        pprof.args(["tool", "pprof", "-top", "-lines", "-unit=B", index]);
        let top = succeed(pprof.arg(bench.path("heap.pb.gz"))).stdout;
        let first = top
            .lines()
            .skip_while(|line| !line.contains("flat%"))
            .nth(1)
            .expect(&top);
        assert!(expected.iter().all(|part| first.contains(part)), "{top}");
        assert!(first.contains("sites.c:"), "{top}");
    }
}
