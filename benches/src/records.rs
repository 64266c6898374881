//! Figures as they are kept: a CSV file for each machine, with a record for each row and rival.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use laneway_measure::numbers::{median, rounded};
use serde::{Deserialize, Serialize};

use crate::contenders::Figures;
use crate::pairs::{self, Comparison, Pair};
use crate::rows::{Contender, KIB, Row};
use crate::sets::Set;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub set: String,
    pub transport: String,
    pub test: String,
    pub size: u64,
    pub variant: String,
    pub rival: String,
    pub unit: String,
    /// Each side's median.
    pub ours: f64,
    pub theirs: f64,
    /// The median, least and greatest over the pairs of how many times faster Laneway was.
    pub speed_up: f64,
    pub least: f64,
    pub most: f64,
    pub target: Option<f64>,
    pub line_ns: f64,
    pub pairs: usize,
    pub settings: String,
}

impl Record {
    pub fn new(set: Set, row: &Row, (rival, target): (Contender, Option<f64>), comparison: &Comparison) -> Record {
        let (unit, figure): (_, &dyn Fn(Figures) -> f64) = match row.size {
            _ if row.is_latency() => ("µs", &|it| it.latency_us),
            ..KIB => ("M/s", &|it| it.rate / 1e6),
            _ => ("GB/s", &|it| it.rate * row.size as f64 / 1e9),
        };
        let each = |of: &dyn Fn(&Pair) -> f64| comparison.kept.iter().map(of).collect::<Vec<_>>();
        let speed_ups = each(&|pair| pairs::speed(row, pair.laneway) / pairs::speed(row, pair.rival));
        let [least, most] = pairs::extremes(&speed_ups).map(rounded);
        Record {
            set: set.word(),
            transport: row.transport.into(),
            test: row.test.into(),
            size: row.size,
            variant: row.variant_word(),
            rival: rival.word().into(),
            unit: unit.into(),
            ours: rounded(median(each(&|pair| figure(pair.laneway)))),
            theirs: rounded(median(each(&|pair| figure(pair.rival)))),
            speed_up: rounded(median(speed_ups)),
            least,
            most,
            target: target.map(rounded),
            line_ns: median(each(&|pair| pair.line_ns)).round(),
            pairs: comparison.kept.len(),
            settings: comparison.settings.into(),
        }
    }

    pub fn is_same_row(&self, other: &Record) -> bool {
        (&self.set, &self.transport, &self.test, self.size, &self.variant)
            == (&other.set, &other.transport, &other.test, other.size, &other.variant)
    }

    pub fn misses_target(&self) -> bool {
        self.target.is_some_and(|target| self.speed_up < target)
    }

    /// Whether another library is faster.
    pub fn is_lost(&self) -> bool {
        self.speed_up < 1.0 && self.is_of_a_peer()
    }

    pub fn is_of_a_peer(&self) -> bool {
        let is_peer = |rival| ![Contender::Bare, Contender::Processes].contains(rival);
        Contender::NAMES.iter().any(|(rival, word, _)| *word == self.rival && is_peer(rival))
    }

    pub fn rival_name(&self) -> &str {
        Contender::NAMES.iter().find(|it| it.1 == self.rival).map_or(&self.rival, |it| it.2)
    }
}

/// One machine's figures. The file's first line is a comment that names the hardware.
#[derive(Debug, Default, PartialEq)]
pub struct Sheet {
    pub hardware: String,
    pub records: Vec<Record>,
}

impl Sheet {
    /// A file that does not exist has no records.
    pub fn load(file: &Path) -> Result<Sheet> {
        let failure = || format!("cannot read the figures in {}", file.display());
        let text = match std::fs::read_to_string(file) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => String::new(),
            text => text.with_context(failure)?,
        };
        let mut reader = csv::ReaderBuilder::new().comment(Some(b'#')).from_reader(text.as_bytes());
        let hardware = text.lines().next().and_then(|line| line.strip_prefix("# ")).unwrap_or_default().into();
        Ok(Sheet { hardware, records: reader.deserialize().collect::<Result<_, _>>().with_context(failure)? })
    }

    /// Adds a record, in the place of any for the same row and rival.
    fn put(&mut self, record: Record) {
        match self.records.iter_mut().find(|it| it.is_same_row(&record) && it.rival == record.rival) {
            Some(old) => *old = record,
            None => self.records.push(record),
        }
    }

    fn save(&self, file: &Path) -> Result<()> {
        let mut text = Vec::new();
        writeln!(text, "# {}", self.hardware)?;
        let mut writer = csv::Writer::from_writer(text);
        self.records.iter().try_for_each(|record| writer.serialize(record))?;
        let text = writer.into_inner()?;
        let folder = file.parent().map_or(Ok(()), std::fs::create_dir_all);
        folder.and_then(|()| std::fs::write(file, text)).with_context(|| format!("cannot write {}", file.display()))
    }
}

/// Puts a record in a file at once, if there is a file, so that a run which is cut short loses nothing.
pub fn keep(file: Option<&Path>, record: Record) -> Result<()> {
    let Some(file) = file else { return Ok(()) };
    let mut sheet = Sheet { hardware: hardware()?, ..Sheet::load(file)? };
    sheet.put(record);
    sheet.save(file)
}

/// This machine's processor and kernel.
fn hardware() -> Result<String> {
    let (about, kernel) = (std::fs::read_to_string("/proc/cpuinfo")?, rustix::system::uname());
    let value = |key| about.lines().filter_map(move |line| Some(line.strip_prefix(key)?.split_once(": ")?.1));
    let model = value("model name").next().unwrap_or(std::env::consts::ARCH);
    let kernel = kernel.release().to_string_lossy().split(['.', '-']).take(2).collect::<Vec<_>>().join(".");
    Ok(format!("{model}, {} CPUs, Linux {kernel}", value("processor").count()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(row: &Row, rival: Contender, pairs: &[[f64; 2]]) -> Record {
        let figures = |figure| Figures { latency_us: figure, rate: figure * 1e6 };
        let pair = |&[ours, theirs]: &[f64; 2]| Pair { laneway: figures(ours), rival: figures(theirs), line_ns: 50.0 };
        let comparison = Comparison { settings: "A=1,2 B=\"", kept: pairs.iter().map(pair).collect() };
        Record::new(Set::Sweep, row, (rival, Some(1.0)), &comparison)
    }

    #[test]
    fn a_speed_up_is_the_median_of_the_pairs_and_above_one_where_laneway_is_faster() {
        let pairs = [[1.0, 2.0], [10.0, 40.0], [4.0, 5.0]];
        let latency = record(&Row::new("mm", "tag_lat", 8), Contender::Ucx, &pairs);
        assert_eq!([latency.least, latency.speed_up, latency.most, latency.ours], [1.25, 2.0, 4.0, 4.0]);
        let [rate, bare] = [Contender::Ucx, Contender::Bare].map(|it| record(&Row::new("mm", "tag_bw", 8), it, &pairs));
        assert_eq!((rate.speed_up, latency.is_lost(), rate.is_lost(), bare.is_lost()), (0.5, false, true, false));
    }

    #[test]
    fn saving_again_replaces_only_the_rows_that_ran() {
        let folder = tempfile::tempdir().unwrap();
        let (file, row) = (folder.path().join("new/figures.csv"), Row::new("mm", "tag_lat", 8));
        let runs = [(Contender::Ucx, 2.0), (Contender::Bare, 3.0), (Contender::Ucx, 4.0)];
        let [old, other, new] = runs.map(|(rival, theirs)| record(&row, rival, &[[1.0, theirs]]));
        for record in [&old, &other, &new] {
            keep(Some(&file), record.clone()).unwrap();
        }
        assert_eq!(Sheet::load(&file).unwrap(), Sheet { hardware: hardware().unwrap(), records: vec![new, other] });
    }
}
