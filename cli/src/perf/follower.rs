//! The side that does as it is told.

use anyhow::{Result, bail};
use laneway::Settings;

use super::channel::Channel;
use super::cpus::Placement;
use super::job::Side;
use super::session::{Order, Session};

/// Carries out orders until told to leave. Its own `transports`, if it has any, win over the leader's.
pub fn follow(channel: &Channel, settings: &Settings, transports: Option<&str>, placement: &Placement) -> Result<()> {
    channel.conduct(|| obey(channel, settings, transports, placement))
}

fn obey(channel: &Channel, settings: &Settings, transports: Option<&str>, placement: &Placement) -> Result<()> {
    loop {
        let mut setup = match channel.hear()? {
            Order::Open(setup) => setup,
            Order::Leave => return Ok(()),
            _ => bail!("the other side is out of step"),
        };
        setup.transports = transports.map(String::from).or(setup.transports);
        let mut session = Session::open(channel, Side::Follower, setup.open(settings)?, &setup, placement)?;
        channel.or_fail(serve(channel, &mut session));
        session.close()?;
    }
}

fn serve(channel: &Channel, session: &mut Session) -> Result<()> {
    loop {
        match channel.hear()? {
            Order::Prepare(job) => session.prepare(job)?,
            Order::Play(count) => drop(session.play(count)?),
            Order::Count => channel.say(&session.carried()?)?,
            Order::Close => return Ok(()),
            _ => bail!("the other side is out of step"),
        }
    }
}
