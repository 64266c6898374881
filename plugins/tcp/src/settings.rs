//! What an operator can set.

use std::ops::RangeInclusive;
use std::time::Duration;

use laneway_plugin_api::{Code, Level, Result, Setting, SettingKind, Values, log};

use crate::link::Keepalive;

pub const DECLARED: &[Setting] = &[
    Setting::new("port_range", SettingKind::Ports, "0", "The TCP ports on which workers accept links; 0 means any."),
    Setting::new("connect_timeout", SettingKind::Duration, "10s", "How long to wait for a peer's host to answer."),
    Setting::new("keepalive", SettingKind::Duration, "30s", "The time within which a cut link is noticed."),
];

/// Keeps deadlines far from overflow. The kernel gives up a connection attempt long before.
const LONGEST_CONNECT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Settings {
    pub port_range: RangeInclusive<u16>,
    pub connect_timeout: Duration,
    pub keepalive: Keepalive,
}

impl Settings {
    pub fn read(values: &Values) -> Result<Settings> {
        let positive = |name| match values.duration(name) {
            Duration::ZERO => Err(Code::Invalid.because(format!("tcp.{name} is zero; set a time such as 30s"))),
            time => Ok(time),
        };
        let asked = positive("keepalive")?;
        let bound = asked.clamp(Keepalive::SHORTEST, Keepalive::LONGEST);
        if bound != asked {
            log(Level::WARN, &format!("tcp.keepalive of {asked:?} is beyond the kernel's timers; using {bound:?}"));
        }
        Ok(Settings {
            port_range: values.ports("port_range"),
            connect_timeout: positive("connect_timeout")?.min(LONGEST_CONNECT),
            keepalive: Keepalive::within(bound),
        })
    }
}
