//! What a child is started for. Only a child runs a plugin's code.

use anyhow::Result;
use laneway::Settings;
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::steps::{self, Step};
use crate::perf::channel::Channel;
use crate::perf::cpus::Placement;
use crate::perf::follower;
use crate::setup;

/// It comes from the child's own parent, never from the other side.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Describe the host, and try the memory of these engines.
    Describe(Vec<String>),
    Lead {
        seat: Seat,
        steps: Vec<Step>,
        is_quick: bool,
    },
    Follow(Seat),
}

/// What one side of a trial may use.
#[derive(Clone, Serialize, Deserialize)]
pub struct Seat {
    pub plugin: String,
    pub engines: Vec<String>,
    /// In place of the setting `devices`, if both sides are on this host.
    pub devices: Option<String>,
}

impl Seat {
    pub fn transports(&self) -> String {
        [&self.plugin].into_iter().chain(&self.engines).cloned().collect::<Vec<_>>().join(",")
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut settings = setup::settings()?;
        if let Some(devices) = &self.devices {
            settings.set("devices", devices)?;
        }
        Ok(settings)
    }

    pub fn placement(&self) -> Result<Placement> {
        Placement::new(&[], self.devices.is_some())
    }
}

pub fn run(task: Task) -> Result<()> {
    let channel = Channel::to_parent()?;
    match task {
        Task::Describe(engines) => channel.say(&channel.or_fail(Host::describe(&engines))),
        Task::Lead { seat, steps, is_quick } => steps::lead(channel, &seat, &steps, is_quick),
        Task::Follow(seat) => {
            follower::follow(&channel, &seat.settings()?, Some(&seat.transports()), &seat.placement()?)
        }
    }
}
