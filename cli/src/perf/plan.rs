//! What the command line asks to be measured, in order.

use anyhow::{Context, Result, bail};
use laneway::Settings;

use super::Options;
use super::job::{Job, Test};
use super::leader::{Leader, Length};
use super::report::Report;
use super::session::Setup;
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
        sizes.iter().try_for_each(|&size| job(options, tests[0], size).validate()).map_err(Usage)?;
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

    pub fn lead(&self, leader: &Leader) -> Result<()> {
        let Options { threads, sleep, iterations, time, .. } = *self.options;
        let length = iterations.map_or(Length::About(time), Length::Iterations);
        let report = Report::new(self.options, &self.tests);
        let (mut step, steps) = (0, self.transports.len() * self.sizes.len() * self.tests.len());
        for transports in &self.transports {
            let setup = Setup { transports: transports.clone(), threads: threads as usize, sleep, forced: None };
            leader.session(self.settings, &setup, |session| {
                if step == 0 {
                    report.introduce(&leader.placement)?;
                }
                report.head(&session.context, transports.as_deref())?;
                for &size in &self.sizes {
                    let mut row = Vec::new();
                    for &test in &self.tests {
                        step += 1;
                        let name = format!("{test} at {}", size::display(size as u64));
                        output::progress(format_args!("[{step}/{steps}] {name}"));
                        row.push(leader.measure(session, job(self.options, test, size), length).context(name)?);
                    }
                    report.row(&session.context, &row)?;
                }
                Ok(())
            })?;
        }
        report.conclude()
    }
}

fn job(options: &Options, test: Test, size: usize) -> Job {
    let Options { window, pieces, check, read, rotate, memory, .. } = *options;
    let window = window.filter(|_| !test.is_ping_pong()).map_or(test.default_window(), |it| it as usize);
    Job { test, size, window, pieces: pieces as usize, check, read, rotate: rotate.unwrap_or(0) as usize, memory }
}
