//! Rust's collections through `GlobalAlloc`, under the protocol of workload.h.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::mpsc;

#[cfg(kerf)]
#[global_allocator]
static ALLOCATOR: kerf::Kerf = kerf::Kerf;

struct Rng(u64);

impl Rng {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005);
        self.0 = self.0.wrapping_add(1442695040888963407);
        ((self.0 >> 32) as usize * bound) >> 32
    }
}

fn boxes(mut rng: Rng, steps: usize) -> usize {
    let mut boxes = vec![Box::new([0; 5]); 256];
    for step in 0..steps {
        boxes[rng.below(256)] = black_box(Box::new([step; 5]));
    }
    boxes.iter().map(|fields| fields[0]).sum()
}

fn vectors(mut rng: Rng, steps: usize) -> usize {
    let mut vectors = vec![Vec::new(); 1000];
    for step in 0..steps {
        let vector = &mut vectors[rng.below(1000)];
        match rng.below(16) {
            0 => *vector = Vec::new(),
            _ => vector.extend([step; 4]),
        }
    }
    vectors.iter().map(Vec::len).sum()
}

fn string_map(mut rng: Rng, steps: usize) -> usize {
    let mut map = BTreeMap::new();
    for _ in 0..steps {
        let words = (0..rng.below(8)).map(|_| "word".repeat(1 + rng.below(16)));
        let words: Vec<_> = words.collect();
        map.insert(rng.below(20_000), words);
    }
    map.values().flatten().map(String::len).sum()
}

fn channel(mut rng: Rng, steps: usize) -> usize {
    let (sender, receiver) = mpsc::sync_channel::<Vec<Vec<u8>>>(64);
    let consumer = std::thread::spawn(move || receiver.iter().flatten().map(|m| m.len()).sum());
    for _ in 0..steps {
        let parcel = (0..256).map(|_| vec![1; 16 + rng.below(240)]).collect();
        sender.send(parcel).expect("the consumer is running");
    }
    drop(sender);
    consumer.join().expect("the consumer does not panic")
}

type Workload = fn(Rng, usize) -> usize;

const WORKLOADS: [(&str, Workload, f64); 4] = [
    ("boxes", boxes, 15e6),
    ("vectors", vectors, 10e6),
    ("string-map", string_map, 5e5),
    ("channel", channel, 8e3),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [] => WORKLOADS.iter().for_each(|(name, ..)| println!("{name}")),
        [name, seed, length] => {
            let found = WORKLOADS.iter().find(|workload| workload.0 == name);
            let (_, run, steps) = found.ok_or("no such workload")?;
            let steps = steps * length.parse::<f64>()?;
            println!("{}", run(Rng(seed.parse()?), steps as usize));
        }
        _ => return Err("usage: collections [NAME SEED LENGTH]".into()),
    }
    Ok(())
}
