//! `kerf sizes`.

use crate::common::{kerf, refused, succeed};
use serde_json::Value;

fn measure(requests: &[&str]) -> Vec<Value> {
    let json = succeed(kerf().args(["sizes", "--json"]).args(requests)).stdout;
    let report: Value = serde_json::from_str(&json).unwrap();
    report["sizes"].as_array().unwrap().clone()
}

#[test]
fn sizes_are_read_in_every_notation() {
    let rows = measure(&["4096", "0x1000", "4k", "4KiB", "1MiB"]);
    let requests: Vec<_> = rows.iter().map(|row| &row["request"]).collect();
    assert_eq!(requests, [4096, 4096, 4096, 4096, 1 << 20]);
}

#[test]
fn each_request_of_a_range_follows_the_formula() {
    let rows = measure(&["0..3000"]);
    assert_eq!(rows.len(), 3001);
    for (request, row) in rows.iter().enumerate() {
        let chunk = ((request + 23) & !15).max(32);
        assert_eq!(row["kerf_header"], chunk + 1, "{row}");
        assert_eq!(row["kerf_usable"], chunk - 8, "{row}");
        assert_eq!(row["kerf_overhead"], chunk - request, "{row}");
        let agree = row["glibc_header"] == row["kerf_header"];
        assert_eq!(row["difference"].is_null(), agree, "{row}");
    }
}

#[test]
fn one_large_request_does_not_move_the_threshold_for_the_next() {
    for row in measure(&["2MiB", "1048000..1049000"]).iter().step_by(100) {
        assert_eq!(row["glibc_header"].as_u64().unwrap() & 7, 2, "{row}");
        assert_eq!(row["glibc_usable"], row["kerf_usable"], "{row}");
    }
}

#[test]
fn a_difference_is_measured_marked_and_explained() {
    let mut sizes = kerf();
    // glibc maps nothing under this setting and pads its heap, so 1 MiB comes from its top.
    sizes.env("GLIBC_TUNABLES", "glibc.malloc.top_pad=8388608");
    let table = succeed(sizes.args(["sizes", "1..24", "1MiB"])).stdout;
    let lines: Vec<&str> = table.lines().collect();
    assert!(
        lines[1].contains("1..24") && !lines[1].ends_with('*'),
        "{table}"
    );
    assert!(
        lines[2].contains("1048593") && lines[2].ends_with('*'),
        "{table}"
    );
    assert!(table.contains("* glibc still had room"), "{table}");
}

#[test]
fn csv_has_a_row_for_each_request_even_one_that_fails() {
    let csv = succeed(kerf().args(["sizes", "--csv", "100", "0xffffffffffffffff"])).stdout;
    let rows: Vec<&str> = csv.lines().skip(1).collect();
    assert_eq!(
        rows,
        ["100,113,104,12,113,104,12,", "18446744073709551615,,,,,,,"]
    );
}

#[test]
fn bad_sizes_are_refused() {
    for (text, reason) in [
        ("4q", "not a size"),
        ("1..", "not a size"),
        ("99999999999999999999", "not a size"),
        ("9..1", "backwards"),
        ("0..1G", "at most"),
    ] {
        refused(kerf().args(["sizes", text]), 2, reason);
    }
}
