//! The side that decides what to run, and for how long.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use laneway::Settings;

use super::Options;
use super::channel::Channel;
use super::cpus::Placement;
use super::job::{Job, Side, Test};
use super::report::{Figures, Report};
use super::round::Timing;
use super::session::{Order, Session, Setup};
use crate::output::{self, Usage};
use crate::{setup, size};

/// The command line, checked and with its defaults filled in.
pub struct Plan<'a> {
    options: &'a Options,
    settings: &'a Settings,
    /// The `transports` of each session in turn.
    transports: Vec<Option<String>>,
    tests: Vec<Test>,
    sizes: Vec<usize>,
}

impl<'a> Plan<'a> {
    pub fn new(options: &'a Options, settings: &'a Settings) -> Result<Plan<'a>> {
        let tests = options.test.map_or(vec![Test::TagLat, Test::TagBw], |test| vec![test]);
        let sizes = options.size.clone().unwrap_or_else(|| tests[0].default_sizes());
        sizes.iter().try_for_each(|&size| tests[0].accepts(size, options.memory)).map_err(Usage)?;
        if let Some(test) = options.test.filter(|test| test.is_ping_pong() && options.window.is_some_and(|it| it > 1)) {
            bail!(Usage(format!("{test} has one message under way at a time; --window is for the one-way tests")));
        }
        setup::with_transports(settings, options.transport.as_deref())?;
        let tours = options.test.is_none()
            && options.transport.is_none()
            && options.connect.is_none()
            && options.memory.are_host();
        let each = ["mm", "tcp"].into_iter().filter(|name| tours && settings.transports().allows(name));
        let mut transports: Vec<_> = each.map(|name| Some(name.into())).collect();
        if transports.is_empty() {
            transports.push(options.transport.clone());
        }
        Ok(Plan { options, settings, transports, tests, sizes })
    }

    pub fn lead(&self, channel: &Channel, placement: &Placement) -> Result<()> {
        let options = self.options;
        let report = Report::new(options, &self.tests);
        let mut step = 0;
        for (index, transports) in self.transports.iter().enumerate() {
            let setup = Setup {
                transports: transports.clone(),
                threads: options.threads as usize,
                sleep: options.sleep,
                forced: None,
            };
            // A mistake in the settings is then this side's error, and not the follower's.
            let settings = setup::with_transports(self.settings, transports.as_deref())?;
            let context = laneway::open_with(settings)?;
            channel.say(&Order::Open(setup.clone()))?;
            let mut session = Session::open(channel, Side::Leader, context, &setup, placement)?;
            if index == 0 {
                channel.or_fail(report.introduce(placement));
            }
            channel.or_fail(report.head(&session.context, transports.as_deref()));
            for &size in &self.sizes {
                let mut row = Vec::new();
                for &test in &self.tests {
                    step += 1;
                    let steps = self.transports.len() * self.sizes.len() * self.tests.len();
                    let name = format!("{test} at {}", size::display(size as u64));
                    output::progress(format_args!("[{step}/{steps}] {name}"));
                    row.push(channel.or_fail(self.measure(channel, &mut session, test, size).context(name)));
                }
                channel.or_fail(report.row(&session.context, &row));
            }
            channel.or_fail(channel.say(&Order::Close));
            session.close()?;
        }
        channel.say(&Order::Leave)?;
        report.conclude()
    }

    fn measure(&self, channel: &Channel, session: &mut Session, test: Test, size: usize) -> Result<Figures> {
        let Options { window, pieces, check, iterations, time, memory, .. } = *self.options;
        let window = window.filter(|_| !test.is_ping_pong()).map_or(test.default_window(), |it| it as usize);
        let job = Job { test, size, window, pieces: pieces as usize, check, memory };
        channel.say(&Order::Prepare(job))?;
        session.prepare(job)?;
        let mut play = |count| channel.say(&Order::Play(count)).and_then(|()| session.play(count));
        let (count, timings) = match iterations {
            Some(count) => (count, play(count)?),
            None => play_for(time, check, play)?,
        };
        Ok(Figures::new(job, count, timings, session.route()?))
    }
}

/// Plays ever more iterations, until they show how many fill `time` or have all but filled it.
pub fn play_for(
    time: Duration,
    check: bool,
    mut play: impl FnMut(u64) -> Result<Vec<Timing>>,
) -> Result<(u64, Vec<Timing>)> {
    const MOST_GROWTH: f64 = 10.0;
    let mut count = 1;
    loop {
        let start = Instant::now();
        let timings = play(count)?;
        // Checking every byte can take far longer than moving it, and it too must fit in the time.
        let took = if check { start.elapsed() } else { timings.iter().map(|it| it.elapsed).max().unwrap_or_default() };
        let growth = time.div_duration_f64(took);
        // The very first message pays for setting things up, so alone it counts only if it is slow by any measure.
        if growth <= 1.5 && (count > 1 || took > Duration::from_secs(1)) {
            return Ok((count, timings));
        }
        // A run that cannot be the last aims at a fifth of the time.
        let growth = if growth > MOST_GROWTH { (growth / 5.0).min(MOST_GROWTH) } else { growth };
        count = ((count as f64 * growth) as u64).max(count + 1);
    }
}
