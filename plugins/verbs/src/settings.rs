//! What an operator can set.

use std::time::Duration;

use laneway_plugin_api::{Code, Result, Values};

use crate::device::{PROBES, Retries, Timer, platform};

/// Declares the settings of every RDMA transport, followed by any that are given.
#[macro_export]
macro_rules! settings {
    ($($own:expr),* $(,)?) => {{
        use ::laneway_plugin_api::Setting;
        use ::laneway_plugin_api::SettingKind::{Count, Duration, Switch, Text};
        &[
            Setting::new("gid_index", Text, "auto", "The port's GID to send from; auto prefers RoCE v2, then IPv4."),
            Setting::new("pkey", Count, "0", "The partition to join; 0 means the first of which the port is a full member."),
            Setting::new("service_level", Count, "0", "The service level of all traffic, up to 15."),
            Setting::new("traffic_class", Count, "auto", "The traffic class, up to 255; on RoCE v2, auto is the port's or else 106."),
            Setting::new("keepalive", Duration, "10s", "The longest outage that a link survives. A dead peer is noticed within twice this."),
            Setting::new("on_demand_paging", Switch, "auto", "Registers memory without pinning it, if the adapter can; auto is on for Grace."),
            Setting::new("gpu_direct", Switch, "on", "Lets the adapter reach GPU memory, if the drivers offer that."),
            Setting::new("relaxed_ordering", Switch, "auto", "Lets PCIe reorder the adapter's writes to user memory; auto is on for AMD."),
            $($own,)*
        ]
    }};
}

/// The settings that every RDMA transport has.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) gid_index: Option<u8>,
    pub(crate) pkey: Option<u16>,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) keepalive: Duration,
    pub(crate) retries: Retries,
    pub(crate) on_demand_paging: bool,
    pub(crate) gpu_direct: bool,
    pub(crate) relaxed_ordering: bool,
}

impl Settings {
    /// The most retries after a first try. Adapters allow 7, but soft-RoCE takes that to mean for ever.
    pub const RETRIES: u8 = 6;
    /// A queue pair's `rnr_retry`: for ever, since a peer that says "not ready" is alive.
    pub const NOT_READY_RETRIES: u8 = 7;
    /// A queue pair's `min_rnr_timer`: 0.64 ms.
    pub const NOT_READY_TIMER: u8 = 12;

    pub(crate) fn read(values: &Values) -> Result<Settings> {
        let refuse = |name: &str, value: &dyn std::fmt::Debug, expected: &str| {
            Code::Invalid.because(format!("the setting {name} cannot be {value:?}; expected {expected}"))
        };
        let up_to = |name, most: u64| match values.number(name) {
            number if number <= most => Ok(number),
            number => Err(refuse(name, &number, &format!("at most {most}"))),
        };
        let is_auto = |name| values.text(name).trim().eq_ignore_ascii_case("auto");
        let switch = |name, by_platform: fn() -> bool| if is_auto(name) { by_platform() } else { values.switch(name) };
        let gid_index = match values.text("gid_index").trim() {
            _ if is_auto("gid_index") => None,
            text => Some(text.parse().map_err(|_| refuse("gid_index", &text, "auto or a number up to 255"))?),
        };
        let keepalive = values.duration("keepalive");
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&keepalive) {
            return Err(refuse("keepalive", &keepalive, "a time from 100ms to 1h"));
        }
        Ok(Settings {
            gid_index,
            pkey: Some(up_to("pkey", u16::MAX.into())? as u16).filter(|&pkey| pkey != 0),
            service_level: up_to("service_level", 15)? as u8,
            traffic_class: (!is_auto("traffic_class"))
                .then(|| up_to("traffic_class", u8::MAX.into()))
                .transpose()?
                .map(|it| it as u8),
            keepalive,
            retries: Retries::outlasting(keepalive, Timer::Standard),
            on_demand_paging: switch("on_demand_paging", platform::wants_paging),
            gpu_direct: values.switch("gpu_direct"),
            relaxed_ordering: switch("relaxed_ordering", platform::wants_relaxed_ordering),
        })
    }

    /// A queue pair's `timeout`.
    pub fn timeout(&self) -> u8 {
        self.retries.timeout
    }

    /// A queue pair's `retry_cnt`.
    pub fn retry_count(&self) -> u8 {
        self.retries.count
    }

    /// How often idle links are probed.
    pub(crate) fn probe_interval(&self) -> Duration {
        self.keepalive / PROBES
    }
}
