//! `ud_verbs`, with a device `rxe0:1` that is rxe0 and rxe1 in turn.
//!
//! The conformance suite opens both ends on one device, and a device's packets to itself never reach the switch.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use laneway_plugin_api::{Device, Domain, Result, Setting, Values, export_plugin};
use laneway_verbs::datagram::{self, Port, Verbs};

type Real = datagram::Domain<Verbs>;

pub struct Across(Real);

impl Domain for Across {
    type Port = Port<Verbs>;

    const SETTINGS: &'static [Setting] = Real::SETTINGS;

    fn discover(settings: &Values) -> Result<Vec<Device<Across>>> {
        static TURN: AtomicUsize = AtomicUsize::new(0);
        let real = Real::discover(settings)?.swap_remove(TURN.fetch_add(1, Relaxed) % 2);
        let mut device = Device::usable("rxe0:1", Across(real.domain.unwrap()), real.capabilities);
        device.flags = real.flags;
        Ok(vec![device])
    }

    fn open_port(&self) -> Result<Port<Verbs>> {
        self.0.open_port()
    }
}

export_plugin!(transport "across": Across);
