//! What a test can do to the fabric, and learn from it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::adapter::{Backing, Kind};
use crate::devices::{Device, RAILS};
use crate::fabric::Fabric;
use crate::kernel::event;
use crate::usage::{Registration, Usage};

/// A request that is about to be executed.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    /// The device that sends it.
    pub from: Device,
    /// The device that it is for, which is the sender's if its address leads nowhere.
    pub to: Device,
    /// The number of its queue pair or initiator.
    pub sender: u32,
    /// The number of the queue pair or target that it is for.
    pub receiver: u32,
    /// Its `MLX5_OPCODE_`.
    pub opcode: u8,
    /// The bytes that it moves.
    pub length: usize,
}

/// What exists on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// Reliably connected queue pairs.
    pub connected: usize,
    /// DC initiators.
    pub initiators: usize,
    /// DC targets.
    pub targets: usize,
    /// Regions that are paged on demand.
    pub paged: usize,
    /// The bytes of all rings and of the other regions, which a kernel would pin.
    pub pinned: usize,
}

type Watcher = Box<dyn FnMut(&Packet) -> Option<u8> + Send>;

/// Outside the fabric's lock, so that reading the clock costs a benchmark next to nothing.
pub static IS_HELD: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Interference {
    pub is_unplugged: [bool; RAILS.len() + 1],
    pub is_renumbered: [bool; RAILS.len() + 1],
    pub lacks_doorbell_pages: bool,
    pub lacks_dc: bool,
    pub offers_paging: bool,
    pub watcher: Option<Watcher>,
}

/// The sole right to interfere with the fabric. Dropping it ends all interference.
pub struct Control {
    _turn: MutexGuard<'static, ()>,
}

impl Control {
    /// Waits for any other holder to finish. Every test of a program in which one interferes starts with this.
    pub fn take() -> Control {
        static TURN: Mutex<()> = Mutex::new(());
        let control = Control { _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) };
        control.forget_usage();
        control
    }

    fn with<T>(&self, work: impl FnOnce(&mut Fabric) -> T) -> T {
        Fabric::enter(work).expect("a watcher may not use the control")
    }

    /// Stops the adapters from working by themselves, or lets them again.
    pub fn hold(&self, is_held: bool) {
        self.with(|_| IS_HELD.store(is_held, SeqCst));
    }

    /// Executes all that can be executed now, even if the adapters are held.
    pub fn run(&self) {
        self.with(Fabric::run);
    }

    /// Shows `watcher` each request, once, before it is executed. One for which it gives a
    /// [syndrome](crate::syndrome) fails with that.
    pub fn watch(&self, watcher: impl FnMut(&Packet) -> Option<u8> + Send + 'static) {
        self.with(|fabric| fabric.interference.watcher = Some(Box::new(watcher)));
    }

    /// Pulls a device's cable, or puts it back.
    pub fn unplug(&self, device: Device, is_unplugged: bool) {
        self.with(|fabric| {
            fabric.interference.is_unplugged[usize::from(device.0)] = is_unplugged;
            fabric.announce(device, if is_unplugged { event::PORT_ERROR } else { event::PORT_ACTIVE });
        });
    }

    /// Has an InfiniBand device report another local identifier, or its own again, as after a new subnet manager's sweep.
    pub fn renumber(&self, device: Device, is_renumbered: bool) {
        self.with(|fabric| {
            fabric.interference.is_renumbered[usize::from(device.0)] = is_renumbered;
            fabric.announce(device, event::LID_CHANGE);
        });
    }

    /// Has a device report a fatal error.
    pub fn report_fatal_error(&self, device: Device) {
        self.with(|fabric| fabric.announce(device, event::DEVICE_FATAL));
    }

    /// Hangs up every file of events, as unloading the driver does.
    pub fn unload_driver(&self) {
        self.with(|fabric| fabric.event_files.values_mut().for_each(|file| file.writer = None));
    }

    /// Refuses the doorbell pages that thread domains need, as an adapter does that has run out.
    pub fn exhaust_doorbell_pages(&self) {
        self.with(|fabric| fabric.interference.lacks_doorbell_pages = true);
    }

    /// Refuses DC initiators and targets, as some firmware does.
    pub fn withhold_dc(&self) {
        self.with(|fabric| fabric.interference.lacks_dc = true);
    }

    /// Has devices that are opened from now on offer paging on demand.
    pub fn offer_paging(&self) {
        self.with(|fabric| fabric.interference.offers_paging = true);
    }

    /// What a device has done since this was taken, or since [`Control::forget_usage`].
    pub fn usage(&self, device: Device) -> Usage {
        self.with(|fabric| *fabric.usage(device))
    }

    /// Starts every device's [`Usage`] from zero.
    pub fn forget_usage(&self) {
        self.with(|fabric| {
            fabric.usage.clear();
            fabric.queue_pairs.values_mut().for_each(|pair| pair.carried = 0);
        });
    }

    /// The live registrations on a device, the oldest first.
    pub fn registrations(&self, device: Device) -> Vec<Registration> {
        self.with(|fabric| {
            let here = fabric.regions.iter().filter(|(_, region)| fabric.contexts[&region.context].device == device);
            here.map(|(&key, region)| Registration::of(key, region)).collect()
        })
    }

    /// Counts what exists on a device.
    pub fn census(&self, device: Device) -> Census {
        self.with(|fabric| {
            let is_here = |context| fabric.contexts[context].device == device;
            let pairs = || fabric.queue_pairs.values().filter(|pair| is_here(&pair.context));
            let count = |is_kind: fn(&Kind) -> bool| pairs().filter(|pair| is_kind(&pair.kind)).count();
            let regions = |is_kind: fn(&Backing) -> bool| {
                fabric.regions.values().filter(move |region| is_here(&region.context) && is_kind(&region.backing))
            };
            let pinned = (pairs().map(|pair| (&pair.context, pair.ring.length)))
                .chain(regions(|it| matches!(it, Backing::Pinned)).map(|region| (&region.context, region.length)))
                .chain(fabric.completion_queues.values().map(|queue| (&queue.context, queue.ring.length)))
                .chain(fabric.receive_queues.values().map(|queue| (&queue.context, queue.ring.length)));
            Census {
                connected: count(|kind| matches!(kind, Kind::Connected)),
                initiators: count(|kind| matches!(kind, Kind::Initiator)),
                targets: count(|kind| matches!(kind, Kind::Target { .. })),
                paged: regions(|it| matches!(it, Backing::Paged)).count(),
                pinned: pinned.filter(|(context, _)| is_here(context)).map(|(_, bytes)| bytes).sum(),
            }
        })
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.with(|fabric| fabric.interference = Interference::default());
        self.hold(false);
    }
}
