//! The two sides: their workers, their memory, and how they meet and part.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use laneway_config::Settings;
use laneway_core::{Access, Context, EndpointId, Listener, Region, RemoteRegion, Worker};
use laneway_plugin_api::Operation;
use laneway_sim::{DeviceSpec, Process, World};

use crate::memory::{BLANK, Memory, Place, Shape, noise};
use crate::requests::Kind;
use crate::run::Run;
use crate::setup::{Meeting, Setup};

const DOOR: &str = "127.0.0.1:7";

pub fn context(world: &World, changes: &[(&str, String)]) -> Context {
    let (id, mut settings) = (world.id().to_string(), Settings::default());
    // What the cache keeps depends on the allocator and on a thread. Nobody polls the peers of a worker that is closing.
    let ours = [("registration_cache", "0"), ("close_timeout", "100us"), ("sim.world", &id), ("simdev.world", &id)];
    for (name, value) in ours.into_iter().chain(changes.iter().map(|(name, value)| (*name, value.as_str()))) {
        settings.set(name, value).unwrap();
    }
    // SAFETY: the plugins are built with this very ABI.
    unsafe { Context::with_plugins(settings, &[laneway_sim::transport_entry, laneway_sim::engine_entry]) }.unwrap()
}

/// Memory that one side has opened to the other.
pub struct Window {
    pub remote: RemoteRegion,
    pub region: Region,
    /// Absent if the region has its own.
    memory: Option<Memory>,
    /// How much of it puts have been given.
    pub used: u64,
}

impl Window {
    pub fn read(&self, ranges: &[Range<u64>]) -> Vec<u8> {
        let read = |range: &Range<u64>| match &self.memory {
            Some(memory) => memory.peek(range.start as usize..range.end as usize),
            None => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                self.region.read(range.start as usize, &mut bytes).map(|()| bytes).unwrap()
            }
        };
        ranges.iter().map(read).collect::<Vec<_>>().concat()
    }
}

/// A listener, and the worker that it borrows.
struct Door {
    listener: Listener<'static>,
    worker: Rc<Worker>,
}

impl Door {
    fn open(worker: Rc<Worker>) -> Door {
        // SAFETY: the door holds the worker in place until its listener has dropped, and lends the listener to nobody.
        let listener = unsafe { &*Rc::as_ptr(&worker) }.listen(DOOR).unwrap();
        Door { listener, worker }
    }
}

pub struct Side {
    door: Option<Door>,
    pub worker: Rc<Worker>,
    process: Process,
    /// How many workers it has had before this one.
    pub generation: usize,
    /// With the generation of the worker that it leads to.
    pub endpoint: Option<(EndpointId, usize)>,
    /// How often it has started afresh, after which its messages may overtake earlier ones.
    pub life: usize,
    /// Steps for which it does not poll.
    pub nap: usize,
    /// Host memory and device memory, where there is any. Gets read the first part, and puts fill the rest.
    pub windows: Vec<Window>,
    pub counter: Window,
    /// Its key was opened, and then revoked.
    pub revoked: Window,
    /// The close of its last endpoint, if that was graceful.
    pub last_close: Option<usize>,
    /// The last active message from the other side.
    pub last_active: Option<usize>,
}

impl Side {
    /// Makes side `at`, given both contexts.
    pub fn new(world: &World, setup: &Setup, rng: &mut Rng, contexts: &[Context; 2], at: usize) -> Side {
        let context = &contexts[at];
        let mut window = |place, bytes: &[u8], access| {
            let memory =
                (place != Place::Host || rng.bool()).then(|| Memory::holding(world, place, Shape::Flat(0), bytes));
            let region = match &memory {
                // SAFETY: the window keeps the memory for longer than the workers, and only ever copies out of it.
                Some(memory) => unsafe { context.register_raw(memory.address(), bytes.len(), access) }.unwrap(),
                None => context.allocate(bytes.len(), access).inspect(|it| it.write(0, bytes).unwrap()).unwrap(),
            };
            Window {
                remote: contexts[1 - at].open_remote(&region.key()).unwrap(),
                region,
                memory,
                used: setup.fixed() as u64,
            }
        };
        let bytes = [noise(0, setup.fixed()), &vec![BLANK; 2 * setup.channels[2]]].concat();
        let places = &[Place::Host, Place::Device(0)][..1 + setup.spec.engine.len().min(1)];
        let windows = places.iter().map(|&place| window(place, &bytes, Access::ALL)).collect();
        let counter =
            window(Place::Host, &[0; 8], if setup.adapter_counts { Access::ADAPTER_ATOMIC } else { Access::ALL });

        let revoked = window(Place::Host, &[0; 128], Access::ALL);
        revoked.region.revoke();
        let (worker, process) = world.spawn(|| setup.worker(context));
        let door = match setup.meeting {
            Meeting::Listener if at == 1 => Some(Door::open(worker.clone())),
            Meeting::Referral if at == 1 => Some(Door::open(Rc::new(context.worker().unwrap()))),
            _ => None,
        };
        let (generation, endpoint, life, nap, last_active) = Default::default();
        Side {
            door,
            worker,
            process,
            generation,
            endpoint,
            life,
            nap,
            windows,
            counter,
            revoked,
            last_close: None,
            last_active,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.endpoint.is_some_and(|(id, _)| self.worker.endpoint(id).route(0).is_ok())
    }

    /// Drops its workers, and returns its memory.
    pub fn end(mut self) -> Vec<Window> {
        self.windows.extend([self.counter, self.revoked]);
        self.windows
    }
}

impl Setup {
    fn worker(&self, context: &Context) -> Rc<Worker> {
        let worker = context.worker().unwrap();
        if self.is_like_ucx {
            worker.prefetch_streams();
            worker.send_early();
            worker.flush_messages_locally();
        }
        Rc::new(worker)
    }

    /// The length of a window's first part.
    pub fn fixed(&self) -> usize {
        self.channels[2] + 1100
    }
}

impl Run<'_> {
    /// A side's endpoint: a new one if the last has failed. A listener's side has none until it is dialled.
    pub fn endpoint(&mut self, side: usize) -> Option<EndpointId> {
        let worker = self.sides[side].worker.clone();
        if let Some(error) = self.sides[side].endpoint.and_then(|(id, _)| worker.endpoint(id).error()) {
            tell!(self, "side {side} finds that its endpoint has failed: {error}");
            let may_close = self.done.departures || self.done.losses || self.setup.meeting != Meeting::ByAddress;
            assert!(may_close && self.done.explain(&error, false), "an endpoint failed for no reason: {error:?}");
            self.close(side);
            self.sides[side].life += 1;
        }
        if self.sides[side].endpoint.is_none() {
            self.sides[side].last_close = None;
            self.tamper_with_accepts();
            let made = match self.setup.meeting {
                Meeting::ByAddress => worker.connect(&self.sides[1 - side].worker.address()),
                _ if side == 0 => worker.dial(DOOR, &self.sides[0].generation.to_le_bytes()),
                _ => return None,
            };
            tell!(self, "side {side} connects: {:?}", made.as_ref().err());
            assert!(made.is_ok() || self.done.losses, "connecting failed for no reason: {made:?}");
            self.sides[side].endpoint = Some((made.ok()?.id(), self.sides[1 - side].generation));
        }
        self.sides[side].endpoint.map(|(id, _)| id)
    }

    /// Lets side 1 answer a connection request, and says whether anything happened.
    pub fn answer_door(&mut self) -> bool {
        let Some(door) = &self.sides[1].door else { return false };
        let has_moved = self.setup.meeting == Meeting::Referral && door.worker.progress();
        let Some(incoming) = door.listener.try_next() else { return has_moved };
        let generation = usize::from_le_bytes(incoming.private_data().try_into().unwrap());
        if self.hazards.closes && self.rng.u8(..8) == 0 {
            tell!(self, "side 1 rejects");
            (self.done.closes, self.has_any_ended) = (true, true);
            return true;
        }
        let accepted = incoming.accept_on(&self.sides[1].worker).map(|endpoint| endpoint.id());
        tell!(self, "side 1 accepts: {:?}", accepted.as_ref().err());
        match accepted {
            Ok(id) => {
                self.close(1);
                (self.sides[1].endpoint, self.sides[1].last_close) = (Some((id, generation)), None);
            }
            Err(error) => assert!(self.done.explain(&error, false), "accepting failed for no reason: {error:?}"),
        }
        true
    }

    pub fn close(&mut self, side: usize) {
        let Some((id, _)) = self.sides[side].endpoint else { return };
        (self.done.closes, self.has_any_ended) = (true, true);
        self.forget_puts(side);
        let (worker, number) = (self.sides[side].worker.clone(), self.enter(side, Kind::Close, None));
        let endpoint = worker.endpoint(id);
        self.sides[side].last_close = Some(number);
        match self.setup.is_like_ucx.then(|| self.rng.u8(..3)) {
            Some(0) if self.setup.meeting == Meeting::ByAddress => {
                tell!(self, "  by force");
                endpoint.abandon();
                self.sides[side].last_close = None;
                self.watch_plain(number, worker.copy((), ()));
            }
            Some(_) => {
                let patience = Duration::from_micros(self.rng.u64(..2000));
                self.watch_plain(number, endpoint.close_within(patience));
            }
            None => self.watch_plain(number, endpoint.close()),
        }
        self.sides[side].endpoint = None;
        self.sides[side].life += usize::from(self.setup.meeting != Meeting::ByAddress);
    }

    /// Drops a side's worker, which may first be killed, and gives it a new one.
    pub fn replace(&mut self, side: usize, is_killed: bool) {
        tell!(self, "side {side} {}", if is_killed { "is killed" } else { "leaves" });
        // A worker whose device never finishes a copy is leaked on purpose, with its buffers.
        let copies = |it: &&DeviceSpec| it.capabilities.iter().any(|it| it.operation == Operation::DIRECT);
        let devices = self.setup.spec.engine.iter().chain(self.setup.spec.transport.iter().filter(copies));
        devices.for_each(|device| self.world.resume(&device.name));
        let it = &mut self.sides[side];
        if is_killed {
            self.world.kill(&it.process);
        }
        let listens = it.door.take_if(|door| Rc::ptr_eq(&door.worker, &it.worker)).is_some();
        let (worker, process) = self.world.spawn(|| self.setup.worker(it.worker.context()));
        drop(std::mem::replace(&mut it.worker, worker));
        it.door = it.door.take().or_else(|| listens.then(|| Door::open(it.worker.clone())));
        (it.process, it.endpoint, it.last_active, it.last_close) = (process, None, None, None);
        (it.generation, it.life) = (it.generation + 1, it.life + 1);

        self.has_any_ended = true;
        self.forget_puts(side);
        self.collect_after_drop(side);
    }
}
