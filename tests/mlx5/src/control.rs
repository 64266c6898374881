//! What a test can do to the fabric, and learn from it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::adapter::{Backing, Fate, Kind};
use crate::devices::{Device, RAILS};
use crate::fabric::Fabric;
use crate::kernel::event;
use crate::usage::{Registration, Route, Usage};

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
    /// Whether they are in the request itself.
    pub is_inline: bool,
}

/// What exists on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// Reliably connected queue pairs.
    pub connected: usize,
    /// Datagram queue pairs.
    pub datagram: usize,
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
type Network = Box<dyn FnMut(&Packet) -> Fate + Send>;

/// Outside the fabric's lock, so that reading the clock costs a benchmark next to nothing.
pub static IS_HELD: AtomicBool = AtomicBool::new(false);
pub static IS_OLD_KERNEL: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Interference {
    pub is_unplugged: [bool; RAILS.len() + 1],
    pub is_renumbered: [bool; RAILS.len() + 1],
    pub lacks_doorbell_pages: bool,
    pub lacks_dc: bool,
    pub offers_paging: bool,
    pub refuses_paging: bool,
    pub keeps_hardware_time: bool,
    pub delays_gpu_writes: bool,
    pub flush_delay: Option<Duration>,
    pub is_broadcom: bool,
    pub most_dc_reads: Option<u8>,
    pub watcher: Option<Watcher>,
    pub network: Option<Network>,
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

    /// Has `network` decide what becomes of each datagram that has a route.
    pub fn mistreat_datagrams(&self, network: impl FnMut(&Packet) -> Fate + Send + 'static) {
        self.with(|fabric| fabric.interference.network = Some(Box::new(network)));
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

    /// Has registrations that are to be paged on demand fail, whatever the devices offer.
    pub fn refuse_paging(&self) {
        self.with(|fabric| fabric.interference.refuses_paging = true);
    }

    /// Has queue pairs that are connected from now on retry for as long as hardware does, and not 100 ms at most.
    pub fn keep_hardware_time(&self) {
        self.with(|fabric| fabric.interference.keeps_hardware_time = true);
    }

    /// Keeps what an adapter writes to a dma-buf on its way, until that adapter reads from one or deregisters one.
    pub fn delay_gpu_writes(&self) {
        self.with(|fabric| fabric.interference.delays_gpu_writes = true);
    }

    /// Has each connected queue pair fail amid a message, whose receive it flushes only after `delay`.
    pub fn delay_flushes(&self, delay: Duration) {
        self.with(|fabric| fabric.interference.flush_delay = Some(delay));
    }

    /// Has devices that are opened from now on give Broadcom as their vendor, and take 128 bytes inline at most. Each
    /// connected queue pair fails amid a message, whose receive is dropped with no completion.
    pub fn pose_as_broadcom(&self) {
        self.with(|fabric| fabric.interference.is_broadcom = true);
    }

    /// Allows DC initiators fewer reads in flight than connected queue pairs.
    pub fn limit_dc_reads(&self, most: u8) {
        self.with(|fabric| fabric.interference.most_dc_reads = Some(most));
    }

    /// Has the kernel give its release as one that does not copy pinned pages at a fork.
    pub fn age_kernel(&self) {
        IS_OLD_KERNEL.store(true, SeqCst);
    }

    /// Where the rings of all queues start.
    pub fn rings(&self) -> Vec<usize> {
        self.with(|fabric| {
            (fabric.queue_pairs.values().map(|pair| pair.ring))
                .chain(fabric.completion_queues.values().map(|queue| queue.ring))
                .chain(fabric.receive_queues.values().map(|queue| queue.ring))
                .filter_map(|ring| (ring.length > 0).then_some(ring.start))
                .collect()
        })
    }

    /// The global headers that were set since this was taken, or since [`Control::forget_usage`].
    pub fn routes(&self) -> Vec<Route> {
        self.with(|fabric| fabric.routes.clone())
    }

    /// What a device has done since this was taken, or since [`Control::forget_usage`].
    pub fn usage(&self, device: Device) -> Usage {
        self.with(|fabric| *fabric.usage(device))
    }

    /// Starts every device's [`Usage`] from zero.
    pub fn forget_usage(&self) {
        self.with(|fabric| {
            fabric.usage.clear();
            fabric.routes.clear();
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
                .chain(pairs().filter_map(|pair| Some((&pair.context, pair.own_receives?.ring.length))))
                .chain(regions(|it| matches!(it, Backing::Pinned)).map(|region| (&region.context, region.length)))
                .chain(fabric.completion_queues.values().map(|queue| (&queue.context, queue.ring.length)))
                .chain(fabric.receive_queues.values().map(|queue| (&queue.context, queue.ring.length)));
            Census {
                connected: count(|kind| matches!(kind, Kind::Connected)),
                datagram: count(|kind| matches!(kind, Kind::Datagram)),
                initiators: count(|kind| matches!(kind, Kind::Initiator)),
                targets: count(|kind| matches!(kind, Kind::Target { .. })),
                paged: regions(|it| matches!(it, Backing::Paged(_))).count(),
                pinned: pinned.filter(|(context, _)| is_here(context)).map(|(_, bytes)| bytes).sum(),
            }
        })
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.with(|fabric| fabric.interference = Interference::default());
        self.hold(false);
        IS_OLD_KERNEL.store(false, SeqCst);
    }
}
