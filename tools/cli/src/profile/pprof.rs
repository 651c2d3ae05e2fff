//! The pprof format: the part of its `profile.proto` that a heap profile needs.

use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::model::{self, Measure};

/// The names that Go's heap profiles use, so that `-inuse_space` and its like work.
const MEASURES: [(Measure, &str, &str); 3] = [
    (Measure::Allocated, "alloc_objects", "alloc_space"),
    (Measure::Peak, "peak_objects", "peak_space"),
    (Measure::Live, "inuse_objects", "inuse_space"),
];

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(int64, tag = "14")]
    default_sample_type: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "5")]
    filename: i64,
    /// Keeps the reader from looking for the file to name the frames again.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    filename: i64,
}

pub fn write(profile: &model::Profile, first: Measure, out: &mut dyn Write) -> Result<()> {
    let mut strings = IndexSet::from([String::new()]);
    let mut string = |text: &str| strings.insert_full(text.to_owned()).0 as i64;
    let mut message = Profile::default();
    for (measure, blocks, bytes) in MEASURES {
        let types = [(blocks, "count"), (bytes, "bytes")];
        message
            .sample_type
            .extend(types.map(|(kind, unit)| ValueType {
                kind: string(kind),
                unit: string(unit),
            }));
        if measure == first {
            message.default_sample_type = string(bytes);
        }
    }

    // Readers take the first mapping for the program, and it holds the outermost frames.
    let outermost = profile.stacks.iter().filter_map(|stack| stack.last());
    let program = outermost
        .map(|&frame| profile.frame(frame))
        .find(|frame| !frame.runtime);
    let mut modules: IndexSet<_> = program
        .map(|frame| string(&frame.module))
        .into_iter()
        .collect();
    let mut functions = IndexSet::new();
    for (id, frame) in (1..).zip(&profile.frames) {
        let function = (
            string(&frame.name),
            string(frame.file.as_deref().unwrap_or_default()),
        );
        message.location.push(Location {
            id,
            mapping_id: modules.insert_full(string(&frame.module)).0 as u64 + 1,
            line: vec![Line {
                function_id: functions.insert_full(function).0 as u64 + 1,
                line: frame.line.unwrap_or_default().into(),
            }],
        });
    }
    let mapping = |(id, filename)| Mapping {
        id,
        filename,
        has_functions: true,
    };
    message.mapping = (1..).zip(modules).map(mapping).collect();
    let function = |(id, (name, filename))| Function { id, name, filename };
    message.function = (1..).zip(functions).map(function).collect();

    for process in &profile.processes {
        let program = process.command.first().map_or("", String::as_str);
        let labels = [("pid", &*process.pid.to_string()), ("program", program)]
            .map(|(key, text)| (string(key), string(text)));
        message.sample.extend(process.sites.iter().map(|site| {
            let amounts = MEASURES.iter().map(|(measure, ..)| site.amount(*measure));
            Sample {
                location_id: profile
                    .stack(site.stack)
                    .iter()
                    .map(|&id| u64::from(id) + 1)
                    .collect(),
                value: amounts
                    .flat_map(|amount| [amount.blocks, amount.bytes])
                    .collect(),
                label: labels.map(|(key, text)| Label { key, text }).into(),
            }
        }));
    }
    message.time_nanos = (profile.processes[0].started as i64).saturating_mul(1_000_000);
    message.string_table = strings.into_iter().collect();

    let mut zipped = GzEncoder::new(out, Compression::fast());
    zipped.write_all(&message.encode_to_vec())?;
    Ok(zipped.try_finish()?)
}
