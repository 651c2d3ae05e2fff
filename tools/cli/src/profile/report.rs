//! The report for a terminal.

use std::fmt::{self, Display, Formatter};

use super::model::{self, Amount, Measure, Process, Profile, StackId, State};
use super::remarks;
use super::sites::{self, Ranked};
use crate::text::{self, printable, shortened};

const NAME_WIDTH: usize = 60;

pub struct Report<'a> {
    pub profile: &'a Profile,
    pub top: usize,
    pub callers: usize,
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let processes = self.profile.largest_first();
        self.heading(f)?;
        if processes.len() > 1 {
            self.processes(f, &processes)?;
        }
        for &measure in self.profile.measures() {
            let amounts = || {
                self.profile
                    .sites()
                    .map(|site| (site.stack, site.amount(measure)))
            };
            let total: Amount = amounts().map(|(_, amount)| amount).sum();
            let when = match (measure, &processes[..]) {
                (Measure::Peak, [only]) => (only.peak_microseconds)
                    .map(|time| format!(", {} in", text::duration(time as f64 / 1e6))),
                (Measure::Peak, _) => Some(", each process at its own".into()),
                _ => None,
            };
            let when = when.unwrap_or_default();
            let (bytes, blocks) = (self.bytes(total.bytes), self.blocks(total.blocks));
            writeln!(
                f,
                "\n{}{when}: {bytes} in {blocks}",
                self.profile.title(measure)
            )?;
            self.sites(f, amounts(), total.bytes)?;
        }
        match processes.iter().find(|process| !process.surveys.is_empty()) {
            Some(process) => self.resident(f, process),
            None => Ok(()),
        }
    }
}

impl Report<'_> {
    fn heading(&self, f: &mut Formatter) -> fmt::Result {
        let processes = &self.profile.processes;
        let any = |test: fn(&Process) -> bool| processes.iter().any(test);
        let what = if self.profile.is_difference {
            "changes in the heap"
        } else {
            "heap profile"
        };
        let method = if any(|process| process.estimated) {
            "sampled"
        } else {
            "exact"
        };
        let first = &processes[0];
        let who = match processes.len() {
            1 if first.state == State::Exited => format!("process {}", first.pid),
            1 => format!("process {}, {}", first.pid, first.state.describe()),
            _ => format!("{} processes", model::head_count(processes)),
        };
        writeln!(
            f,
            "kerf: {what} of {} ({who}; {method})",
            first.name(NAME_WIDTH)
        )?;
        for remark in remarks::about(self.profile) {
            writeln!(f, "kerf: {}", printable(&remark))?;
        }
        Ok(())
    }

    fn processes(&self, f: &mut Formatter, processes: &[&Process]) -> fmt::Result {
        let measures = self.profile.measures();
        let titles = measures
            .iter()
            .map(|&measure| self.profile.title(measure).to_lowercase());
        let head = ["pid".into()]
            .into_iter()
            .chain(titles)
            .chain(["".into(), "command".into()]);
        let rows = processes.iter().take(self.top).map(|process| {
            let totals = measures
                .iter()
                .map(|&measure| self.bytes(process.total(measure).bytes));
            let rest = [process.state.describe().into(), process.name(NAME_WIDTH)];
            [process
                .stands_for
                .map_or(process.pid.to_string(), |_| String::new())]
            .into_iter()
            .chain(totals)
            .chain(rest)
            .collect()
        });
        let alignment = ">".repeat(measures.len() + 1) + "<<";
        let table = text::table(&alignment, [head.collect()].into_iter().chain(rows));
        writeln!(f, "\nLargest processes\n{table}")
    }

    fn sites(
        &self,
        f: &mut Formatter,
        amounts: impl Iterator<Item = (StackId, Amount)>,
        total: i64,
    ) -> fmt::Result {
        let mut rows = Vec::new();
        for site in sites::rank(self.profile, amounts, self.callers, self.top) {
            let Amount { bytes, blocks } = site.amount;
            let share = match self.profile.is_difference {
                true => String::new(),
                false => text::percent(bytes as u64, total as u64),
            };
            rows.push(vec![
                self.bytes(bytes),
                share,
                self.blocks(blocks),
                site_lines(&site),
            ]);
        }
        match rows.is_empty() {
            true => Ok(()),
            false => writeln!(f, "{}", text::table(">>><", rows)),
        }
    }

    fn resident(&self, f: &mut Formatter, process: &Process) -> fmt::Result {
        let surveys = &process.surveys;
        let row = |name: &str, meaning: &str, sizes: Vec<u64>| {
            let change = match sizes[..] {
                [before, after] if self.profile.is_difference => {
                    self.bytes(after as i64 - before as i64)
                }
                _ => String::new(),
            };
            let sizes = sizes.into_iter().map(text::bytes);
            [name.into()]
                .into_iter()
                .chain(sizes)
                .chain([change, meaning.into()])
                .collect()
        };
        let occasions = surveys
            .iter()
            .map(|survey| survey.occasion.describe().into());
        let mut rows: Vec<Vec<_>> = vec![["".into()].into_iter().chain(occasions).collect()];
        for (part, (name, meaning, _)) in surveys[0].parts().into_iter().enumerate() {
            rows.push(row(
                name,
                meaning,
                surveys.iter().map(|each| each.parts()[part].2).collect(),
            ));
        }
        rows.push(row(
            "resident",
            "",
            surveys.iter().map(|each| each.resident()).collect(),
        ));
        let table = text::table(&format!("<{}><", ">".repeat(surveys.len())), rows);
        match self.profile.processes.len() {
            1 => writeln!(f, "\nResident memory\n{table}")?,
            _ => writeln!(f, "\nResident memory of process {}\n{table}", process.pid)?,
        }

        let Some((title, pins)) = process.pinned().filter(|(_, pins)| !pins.is_empty()) else {
            return Ok(());
        };
        let total = pins.iter().map(|(_, amount)| *amount).sum::<Amount>().bytes;
        writeln!(
            f,
            "\n{title}: {} of free space, held by these live blocks",
            self.bytes(total)
        )?;
        self.sites(f, pins.into_iter(), total)
    }

    fn sign(&self, number: i64) -> &'static str {
        match number.signum() {
            -1 => "-",
            1 if self.profile.is_difference => "+",
            _ => "",
        }
    }

    fn bytes(&self, bytes: i64) -> String {
        format!("{}{}", self.sign(bytes), text::bytes(bytes.unsigned_abs()))
    }

    fn blocks(&self, blocks: i64) -> String {
        let noun = if blocks.unsigned_abs() == 1 {
            "block"
        } else {
            "blocks"
        };
        format!(
            "{}{} {noun}",
            self.sign(blocks),
            text::count(blocks.unsigned_abs())
        )
    }
}

fn site_lines(site: &Ranked) -> String {
    let name = |name: &str| shortened(&printable(name), NAME_WIDTH);
    let mut lines = format!("{}  {}", name(&site.function), name(&site.place));
    if let Some(through) = &site.through {
        lines = format!("{}  ({})", lines.trim_end(), name(through));
    }
    if !site.callers.is_empty() {
        let callers: Vec<_> = site.callers.iter().map(|caller| name(caller)).collect();
        lines += &format!("\n  from {}", callers.join(" < "));
    }
    lines
}
