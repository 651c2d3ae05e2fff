//! Folded stacks: a line for each stack, outermost frame first, and then its bytes.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;

use super::model::{self, Measure, Profile};
use crate::text;

/// The format has no negative counts, so a difference keeps what grew.
pub fn write(profile: &Profile, measure: Measure, out: &mut dyn Write) -> Result<()> {
    let names: Vec<_> = (profile.frames.iter())
        .map(|frame| text::printable(&frame.name).replace(';', ":"))
        .collect();
    let mut lines = BTreeMap::<Vec<&str>, i64>::new();
    for site in model::merged(profile.sites().copied()) {
        let bytes = site.amount(measure).bytes;
        if bytes != 0 {
            let frames = profile.stack(site.stack).iter().rev();
            let sum = lines
                .entry(frames.map(|&frame| &*names[frame as usize]).collect())
                .or_default();
            *sum = sum.saturating_add(bytes);
        }
    }
    for (frames, bytes) in lines.into_iter().filter(|(_, bytes)| *bytes > 0) {
        match frames.is_empty() {
            true => writeln!(out, "(no stack) {bytes}")?,
            false => writeln!(out, "{} {bytes}", frames.join(";"))?,
        }
    }
    Ok(())
}
