//! Putting the costs that were measured here in place of those that a plugin claims.

use laneway_config::Settings;
use laneway_plugin_api::{Capability, Class};

pub(super) fn apply(settings: &Settings, plugin: &str, device: &str, capabilities: &mut [Capability]) {
    let is_named = |class: Class, name: &str| class.to_string().eq_ignore_ascii_case(name);
    for cost in settings.costs() {
        for it in capabilities.iter_mut().filter(|it| cost.is_for(plugin, device, it.operation.name())) {
            if is_named(it.source, &cost.source) && is_named(it.destination, &cost.destination) {
                it.latency_ns = cost.latency_ns.unwrap_or(it.latency_ns);
                it.overhead_ns = cost.overhead_ns.unwrap_or(it.overhead_ns);
                it.bandwidth_gbs = cost.bandwidth_gbs.unwrap_or(it.bandwidth_gbs);
            }
        }
    }
}
