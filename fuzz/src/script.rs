//! Sequences of heap calls, checked against the model in `src/model`.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| kerf::model::run_script(script));
