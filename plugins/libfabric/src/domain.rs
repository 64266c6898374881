//! The settings, and one device of a context.

use std::process;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use laneway_plugin_api::system::with_signals_blocked;
use laneway_plugin_api::{
    self as plugin, Code, Device, Pointer, Registration, Result, Setting, SettingKind, Span, Values,
};

use crate::engine::Engine;
use crate::port::Port;
use crate::providers::{self, Offer};
use crate::startup;
use crate::sys::*;
use crate::thread::{Served, Shared};
use crate::wire::Window;

pub struct Domain {
    offer: Arc<Offer>,
    keepalive: Duration,
    /// The endpoint is opened on first use.
    served: Mutex<Option<Arc<Served>>>,
    /// A forked child must leave all this to its parent.
    process: u32,
}

impl Domain {
    fn device(offer: Offer, keepalive: Duration) -> Device<Domain> {
        let offer = Arc::new(offer);
        let domain = Domain { offer: offer.clone(), keepalive, served: Mutex::default(), process: process::id() };
        let mut device = Device::usable(offer.name(), domain, offer.capabilities());
        (device.flags, device.poll_ns) = (offer.flags(), offer.poll_ns());
        device
    }

    fn shared(&self) -> Result<Arc<Shared>> {
        if self.process != process::id() {
            return Err(Code::Invalid.because("a forked child must open a context of its own to use libfabric"));
        }
        let mut served = self.served.lock().unwrap_or_else(PoisonError::into_inner);
        match &*served {
            Some(served) => Ok(served.shared.clone()),
            None => Ok(served.insert(if self.offer.is_shm() { self.join_shm() } else { self.open() }?).shared.clone()),
        }
    }

    fn open(&self) -> Result<Arc<Served>> {
        // A provider may start threads of its own.
        let open = || with_signals_blocked(|| Engine::open(&self.offer, self.keepalive));
        // shm needs its handlers, which remove its file.
        Served::start(if self.offer.is_shm() { open() } else { startup::keeping_signals(open) }?).map(Arc::new)
    }

    /// shm crashes if it sends to an endpoint of the same process that has closed, so a process has only one.
    fn join_shm(&self) -> Result<Arc<Served>> {
        static ONLY: Mutex<(u32, Weak<Served>)> = Mutex::new((0, Weak::new()));
        let mut only = ONLY.lock().unwrap_or_else(PoisonError::into_inner);
        let served = (only.0 == self.process).then(|| only.1.upgrade()).flatten().map_or_else(|| self.open(), Ok)?;
        *only = (self.process, Arc::downgrade(&served));
        Ok(served)
    }
}

impl plugin::Domain for Domain {
    type Port = Port;

    const SETTINGS: &'static [Setting] = &[
        Setting::new(
            "providers",
            SettingKind::Text,
            "auto",
            "The providers to use, such as efa or verbs;ofi_rxm; auto is efa, cxi and opx, or all if `transports` names this.",
        ),
        Setting::new(
            "keepalive",
            SettingKind::Duration,
            "10s",
            "The time within which a dead peer or a cut link is noticed.",
        ),
        Setting::new("gpu_direct", SettingKind::Switch, "on", "Lets the provider reach GPU memory, if it offers that."),
    ];

    fn discover(values: &Values) -> Result<Vec<Device<Domain>>> {
        let keepalive = values.duration("keepalive");
        if !(Duration::from_millis(500)..=Duration::from_secs(3600)).contains(&keepalive) {
            let text = format!("the setting keepalive cannot be {keepalive:?}; expected a time from 500ms to 1h");
            return Err(Code::Invalid.because(text));
        }
        let chosen = values.text("providers").trim().to_ascii_lowercase();
        let native = providers::native();
        let wanted: Vec<_> = match &*chosen {
            "auto" if values.is_named() => vec![None],
            "auto" => native.iter().copied().map(Some).collect(),
            list => list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Some).collect(),
        };
        let mut devices: Vec<Device<Domain>> = Vec::new();
        for provider in wanted {
            let name = provider.unwrap_or("any");
            if providers::is_native(name) && !native.contains(&name) {
                devices.push(Device::unusable(name, "sysfs shows no such adapter on this host"));
                continue;
            }
            match startup::start().map(|started| providers::offers(started, provider, values.switch("gpu_direct"))) {
                Err(why) => devices.push(Device::unusable(name, format!("libfabric cannot be loaded: {why}"))),
                Ok(offers) if offers.is_empty() => devices.push(Device::unusable(
                    name,
                    "libfabric has no such provider with ordered sends and RMA here; see `fi_info`, and FI_PROVIDER",
                )),
                Ok(offers) => {
                    for offer in offers {
                        if devices.iter().all(|device| device.name != offer.name()) {
                            devices.push(Domain::device(offer, keepalive));
                        }
                    }
                }
            }
        }
        Ok(devices)
    }

    fn open_port(&self) -> Result<Port> {
        Port::open(self.shared()?, self.keepalive, self.process)
    }

    unsafe fn register(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        let granted = [
            (Registration::READ, FI_REMOTE_READ),
            (Registration::WRITE, FI_READ | FI_REMOTE_WRITE),
            (Registration::LOCAL_WRITE, FI_READ),
        ];
        let asked = granted.into_iter().filter(|(right, _)| access & right != 0);
        let rights = asked.fold(FI_WRITE, |all, (_, rights)| all | rights);
        let shared = self.shared()?;
        let engine = shared.lock();
        let registrar = engine.endpoint.registrar.clone();
        // Pinning may take seconds, in which workers must go on and probes be answered.
        let engine = (!self.offer.is_thread_safe).then_some(engine);
        // SAFETY: the host vouches for the memory, and the lock is held if the provider needs that.
        let region = unsafe { registrar.register(memory, about, rights) }?;
        let (region, key) = engine.unwrap_or_else(|| shared.lock()).endpoint.adopt(region)?;
        let start = memory.address.addr() as u64;
        let base = if self.offer.mr_mode & FI_MR_VIRT_ADDR != 0 { start } else { 0 };
        let window = Window { start, length: memory.length as u64, access: access.into(), base, key };
        Ok(Registration { handle: region as u64 + 1, key: window.to_key() })
    }

    fn deregister(&self, registration: u64) {
        if let Ok(shared) = self.shared() {
            let mut engine = shared.lock();
            let region = engine.endpoint.release((registration as usize).wrapping_sub(1));
            if self.offer.is_thread_safe {
                drop(engine);
            }
            drop(region);
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.process != process::id() {
            std::mem::forget(std::mem::take(&mut self.served));
        }
    }
}
