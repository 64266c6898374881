//! A device for each port of each adapter.

use laneway_plugin_api::{Device, Result, Values};

use super::{Adapter, Site};
use crate::Settings;

/// Has `make` turn each port that works into a device, or leave it out. The others are listed with their problems.
pub(crate) fn discover<D>(
    values: &Values,
    make: impl Fn(&str, Site) -> Result<Option<Device<D>>>,
) -> Result<Vec<Device<D>>> {
    let settings = Settings::read(values)?;
    let mut devices = Vec::new();
    for (name, adapter) in Adapter::all()? {
        match adapter {
            Err(cause) => devices.push(Device::unusable(name, cause.text())),
            Ok(adapter) => devices.extend((1..=adapter.attributes.orig_attr.phys_port_cnt).filter_map(|port| {
                let name = format!("{name}:{port}");
                let device = Site::new(&adapter, port, &settings).and_then(|site| make(&name, site));
                device.unwrap_or_else(|cause| Some(Device::unusable(name, cause.text())))
            })),
        }
    }
    Ok(devices)
}
