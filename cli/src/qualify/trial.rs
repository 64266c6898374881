//! One pair of children, as the leading side's parent sees them.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::child::{Seat, Task};
use super::link::{Event, Link, Message};
use super::report::Check;
use super::steps::{Step, Told};
use crate::output;
use crate::perf::lines::Line;

pub struct Trial<'a> {
    link: &'a mut Link,
    timeout: Duration,
    /// How many of the two children have ended in order.
    ended: usize,
    /// Whether the other side has yet to answer a [`Message::Stop`].
    is_stopping: bool,
}

impl Trial<'_> {
    /// Hands over the check of each step in turn, up to the first that fails. An error means that the link is lost.
    pub fn hold(
        link: &mut Link,
        seat: &Seat,
        steps: &[Step],
        options: &super::Options,
        mut judged: impl FnMut(Step, Check),
    ) -> Result<()> {
        link.say(&Message::Start(seat.plugin.clone()))?;
        link.start(&Task::Lead { seat: seat.clone(), steps: steps.to_vec(), is_quick: options.quick })?;
        let mut trial = Trial { link, timeout: options.timeout, ended: 0, is_stopping: false };
        for &step in steps {
            output::progress(format_args!("{}: {}", seat.plugin, step.name()));
            let check = trial.watch(step)?;
            let has_failed = check.has_failed();
            judged(step, check);
            if has_failed {
                break;
            }
        }
        trial.end()
    }

    /// Passes on what the children say to each other, until the step has a verdict.
    fn watch(&mut self, step: Step) -> Result<Check> {
        let (name, mut deadline) = (step.name(), Instant::now() + self.timeout);
        let failure = loop {
            let Some(event) = self.link.next(Some(deadline))? else {
                break format!("it hung: there was no result within {:?}", self.timeout);
            };
            match event {
                Event::Child(Line::Failed(why)) => break why,
                Event::Peer(Message::Relay(Line::Failed(why))) => break format!("the other side failed: {why}"),
                Event::ChildEnded(Some(how)) => break format!("this side's process {how}"),
                Event::Peer(Message::Ended(Some(how))) => break format!("the other side's process {how}"),
                Event::ChildEnded(None) | Event::Peer(Message::Ended(None)) => match self.ended {
                    _ if step != Step::Close => break "a process exited in the middle of it".into(),
                    0 => self.ended += 1,
                    _ => return Ok(Check::passed(&name, "both processes closed their workers and exited")),
                },
                Event::Child(line) => match told(&line) {
                    Some(Told::Passed(reason, figures)) => {
                        return Ok(Check { figures, ..Check::passed(&name, reason) });
                    }
                    Some(Told::KillFollower(allowance)) => {
                        deadline += allowance;
                        self.stop()?;
                    }
                    None => self.link.say(&Message::Relay(line))?,
                },
                Event::Peer(Message::Relay(line)) => self.link.tell_child(&line),
                Event::Peer(Message::Stopped) if self.is_stopping => {
                    self.is_stopping = false;
                    self.link.tell_child(&Line::Say(Value::Null));
                }
                Event::Peer(_) => bail!("the other side is out of step"),
            }
        };
        Ok(Check::failed(&name, failure))
    }

    fn stop(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_stopping, true) { Ok(()) } else { self.link.say(&Message::Stop) }
    }

    /// Ends both children, and passes over what is left of their talk.
    fn end(mut self) -> Result<()> {
        /// More than it takes the other side to give up on a child that cannot die.
        const LEAST_WAIT: Duration = Duration::from_secs(10);
        self.link.kill();
        self.stop()?;
        let wait = self.timeout.max(LEAST_WAIT);
        let deadline = Instant::now() + wait;
        loop {
            match self.link.next(Some(deadline))? {
                Some(Event::Peer(Message::Stopped)) => return Ok(()),
                Some(_) => {}
                None => bail!("the other side did not answer within {wait:?}"),
            }
        }
    }
}

fn told(line: &Line) -> Option<Told> {
    if let Line::Say(what) = line { Told::deserialize(what).ok() } else { None }
}
