//! Memcheck's client requests under `kerf check`.

#![cfg(target_arch = "x86_64")]

use crate::common::cases::Cases;

#[test]
fn an_annotated_pool_is_checked() {
    for optimisation in ["-O0", "-O2"] {
        let cases = Cases::of("annotated.c", &[optimisation]);
        for (case, kind) in [
            ("overflow", "overflow-write"),
            ("read_after_destroy", "use-after-free-read"),
            ("write_after_free", "use-after-free-write"),
            ("double_free", "double-free"),
        ] {
            println!("{case} {optimisation}");
            assert_eq!(
                cases.check(&[], case).has(23, &[kind])[0]["block"]["size"],
                21
            );
        }
        assert_eq!(cases.check(&[], "leak").lost(), [21, 0, 0]);
        cases
            .check(&["--guard=none", "--quarantine=0"], "correct")
            .has(0, &[]);
    }
}
