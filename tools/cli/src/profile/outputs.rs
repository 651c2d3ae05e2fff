//! The outputs that `kerf profile` and `kerf snapshot` share.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};

use super::model::{Measure, Profile};
use super::naming::Detail;
use super::report::Report;
use super::{folded, page, pprof};
use crate::text;

type Fill<'a> = &'a dyn Fn(&mut dyn Write) -> Result<()>;
pub type Stamps = HashMap<PathBuf, (SystemTime, u64)>;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Outputs {
    /// How many sites to print in each ranking
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
    /// How many callers to print for a site; stacks that agree that far are added up
    #[arg(long, value_name = "N", default_value_t = 3)]
    callers: u8,
    /// Write the report to FILE instead of printing it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write a self-contained page: flame graph, timeline, sizes and a map of the heap
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a gzipped pprof profile
    #[arg(long, value_name = "FILE")]
    pprof: Option<PathBuf>,
    /// Write folded stacks, for flame graph tools
    #[arg(long, value_name = "FILE")]
    folded: Option<PathBuf>,
    /// What the folded stacks count and pprof shows first [default: peak, or live for a snapshot]
    #[arg(long, value_name = "WHAT")]
    measure: Option<Measure>,
    /// Save the whole profile, which `kerf snapshot` can show again or compare with another
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

impl Outputs {
    fn whole_profiles(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.html, &self.pprof, &self.folded, &self.json]
            .into_iter()
            .flatten()
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        (self.whole_profiles().chain(&self.output)).map(PathBuf::as_path)
    }

    pub fn ensure_writable(&self) -> Result<()> {
        let paths: Vec<_> = self.files().collect();
        for (index, path) in paths.iter().enumerate() {
            ensure!(
                !paths[..index].contains(path),
                "{} is named for two outputs",
                path.display()
            );
            text::ensure_writable(path)?;
        }
        Ok(())
    }

    pub fn detail(&self) -> Detail {
        match self.whole_profiles().next() {
            Some(_) => Detail::Whole,
            None => Detail::Callers(self.callers.into()),
        }
    }

    pub fn write(&self, profile: &Profile, terminal: &mut dyn Write) -> Result<()> {
        self.save(profile, terminal, |path, fill| text::write_file(path, fill))
    }

    /// When each ordinary file was last written, and its length.
    pub fn stamps(&self) -> Stamps {
        let stamp = |path: &Path| {
            let file = path.metadata().ok().filter(|file| file.is_file())?;
            Some((path.to_owned(), (file.modified().ok()?, file.len())))
        };
        self.files().filter_map(stamp).collect()
    }

    /// Replaces the files that nobody has touched since `stamps`, each in one step.
    pub fn rewrite(&self, profile: &Profile, stamps: &Stamps) -> Result<()> {
        let now = self.stamps();
        self.save(profile, &mut io::sink(), |path, fill| {
            if stamps
                .get(path)
                .is_none_or(|then| now.get(path) != Some(then))
            {
                return Ok(());
            }
            let path = path.canonicalize()?;
            let Ok(draft) = tempfile::NamedTempFile::new_in(path.with_file_name("")) else {
                return text::write_file(&path, fill);
            };
            (draft.as_file()).set_permissions(path.metadata()?.permissions())?;
            text::write_file(draft.path(), fill)?;
            Ok(draft.persist(path).map(drop)?)
        })
    }

    /// One output that fails does not cost the others.
    fn save(
        &self,
        profile: &Profile,
        terminal: &mut dyn Write,
        write_file: impl Fn(&Path, Fill) -> Result<()>,
    ) -> Result<()> {
        let (top, callers) = (self.top, self.callers.into());
        let measure = self.measure.unwrap_or(profile.main_measure());
        let report = Report {
            profile,
            top,
            callers,
        }
        .to_string();
        let file = |path: &Option<PathBuf>, fill: Fill| {
            (path.as_ref()).map_or(Ok(()), |path| write_file(path, fill))
        };
        let outcomes = [
            file(&self.json, &|out| {
                Ok(out.write_all(&serde_json::to_vec(profile)?)?)
            }),
            file(&self.html, &|out| page::write(profile, callers, out)),
            file(&self.pprof, &|out| pprof::write(profile, measure, out)),
            file(&self.folded, &|out| folded::write(profile, measure, out)),
            match self.output {
                Some(_) => file(&self.output, &|out| Ok(out.write_all(report.as_bytes())?)),
                None => terminal.write_all(report.as_bytes()).map_err(Into::into),
            },
        ];
        outcomes.into_iter().collect()
    }
}
