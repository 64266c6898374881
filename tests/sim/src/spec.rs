//! What a world consists of.

use laneway_plugin_api::{Capability, Class, DeviceFlags, Operation};

/// The pretend device memory, on device 0. The CPU faults if it touches it.
pub const DEVICE_MEMORY: Class = Class::named("simdev");
/// Host memory that the engine has allocated or registered.
pub const PINNED_HOST: Class = Class::HOST.with(Class::PINNED);

/// One device of the transport or of the engine.
#[derive(Clone, Debug)]
pub struct DeviceSpec {
    /// Its name, unique within the world.
    pub name: String,
    /// Its flags. A relayed device does not listen, and its links come up only through set-up messages.
    pub flags: DeviceFlags,
    /// What it claims. Any other call is a violation.
    pub capabilities: Vec<Capability>,
    /// The classes that it allocates.
    pub staging: Vec<Class>,
    /// Its delays may be this many polls longer than [`Spec::max_delay`].
    pub lag: u32,
    /// What comes of connecting by it.
    pub reach: Reach,
}

/// What comes of connecting by a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// A link.
    Works,
    /// The plugin knows beforehand that it cannot work.
    RuledOut,
    /// The link goes down before it is up.
    Refused,
    /// The link goes down after a hundred polls in which nothing seems to be on its way.
    Silent,
}

impl DeviceSpec {
    /// A network device with frames of up to 8 KiB, and these capabilities besides.
    pub fn network(name: &str, others: impl IntoIterator<Item = Capability>) -> DeviceSpec {
        let frames = Capability { max_size: 8192, ..Capability::new(Operation::FRAMES, 1000.0, 100.0, 2.0) };
        let capabilities = [frames].into_iter().chain(others).collect();
        DeviceSpec {
            name: name.into(),
            flags: DeviceFlags::NETWORK,
            capabilities,
            staging: Vec::new(),
            lag: 0,
            reach: Reach::Works,
        }
    }

    /// The engine's device `simdevN`. It copies within its memory, to and from pinned host memory, and slowly to and
    /// from any other.
    pub fn accelerator(number: u32) -> DeviceSpec {
        let own = DEVICE_MEMORY.on(number);
        let paths = [
            (own, own, 500.0),
            (own, PINNED_HOST, 25.0),
            (PINNED_HOST, own, 25.0),
            (own, Class::HOST, 1.0),
            (Class::HOST, own, 1.0),
        ];
        let copy = |(source, destination, bandwidth)| Capability {
            source,
            destination,
            max_list: 16,
            ..Capability::new(Operation::COPY, 2000.0, 500.0, bandwidth)
        };
        DeviceSpec {
            name: format!("simdev{number}"),
            flags: DeviceFlags::default(),
            capabilities: paths.map(copy).into(),
            staging: vec![PINNED_HOST, own],
            lag: 0,
            reach: Reach::Works,
        }
    }

    /// The first capability for `operation`, to change its limits.
    ///
    /// # Panics
    /// If there is none.
    pub fn capability(&mut self, operation: Operation) -> &mut Capability {
        self.capabilities
            .iter_mut()
            .find(|claim| claim.operation == operation)
            .expect("the device claims the operation")
    }
}

/// A world's devices and their manners. Start from a ready one, such as [`Spec::bulk`].
#[derive(Clone, Debug)]
pub struct Spec {
    /// Draws every delay and every other liberty.
    pub seed: u64,
    /// The transport's devices. Each reaches only ports of the same device.
    pub transport: Vec<DeviceSpec>,
    /// The engine's devices.
    pub engine: Vec<DeviceSpec>,
    /// How much a queue holds before it answers busy. A link has one of frames on the wire, one of frames pending
    /// behind those, and one of remote accesses; an engine's port has one of copies.
    pub queue: usize,
    /// The most polls by which anything is late.
    pub max_delay: u32,
    /// Whether a reserve sometimes lends less than it could.
    pub short_reserves: bool,
}

impl Spec {
    /// These devices of the transport, and no engine.
    pub fn new(transport: impl Into<Vec<DeviceSpec>>) -> Spec {
        Spec { seed: 0, transport: transport.into(), engine: Vec::new(), queue: 16, max_delay: 3, short_reserves: true }
    }

    /// One device, `sim0`, with frames alone.
    pub fn frames() -> Spec {
        Spec::new([DeviceSpec::network("sim0", [])])
    }

    /// Like a socket: `sim0` has frames and bulk.
    pub fn bulk() -> Spec {
        let bulk = Capability { max_list: 16, ..Capability::new(Operation::BULK, 1000.0, 1500.0, 10.0) };
        Spec::new([DeviceSpec::network("sim0", [bulk])])
    }

    /// Like shared memory: `sim0` stays on the host, and has frames and offers.
    pub fn offer() -> Spec {
        let offer = Capability { max_list: 16, ..Capability::new(Operation::OFFER, 1000.0, 1500.0, 15.0) };
        Spec::new([DeviceSpec { flags: DeviceFlags::SAME_HOST, ..DeviceSpec::network("sim0", [offer]) }])
    }

    /// [`Spec::offer`], with direct accesses to host memory in lists of up to 64 pieces.
    pub fn direct() -> Spec {
        let mut spec = Spec::offer();
        let direct = Capability { max_list: 64, ..Capability::new(Operation::DIRECT, 1000.0, 1500.0, 15.0) };
        spec.transport[0].capabilities.push(direct);
        spec
    }

    /// Like an adapter: `sim0` has frames, and on registered memory puts, gets of at least 65 bytes, and atomics.
    pub fn rdma() -> Spec {
        let access = |operation, min_size, max_size| Capability {
            flags: Capability::REGISTERED,
            min_size,
            max_size,
            max_list: 4,
            registration_ns: 1000.0,
            registration_ns_per_byte: 0.01,
            ..Capability::new(operation, 1000.0, 100.0, 25.0)
        };
        let claims =
            [access(Operation::PUT, 0, 1 << 20), access(Operation::GET, 65, 1 << 20), access(Operation::ATOMIC, 4, 8)];
        Spec::new([DeviceSpec::network("sim0", claims)])
    }

    /// [`Spec::bulk`] and one accelerator that copies only to and from pinned memory, so that a transfer between
    /// device buffers takes three hops.
    pub fn staged() -> Spec {
        let mut spec = Spec::bulk().with_engine(1);
        spec.engine[0].capabilities.retain(|copy| ![copy.source, copy.destination].contains(&Class::HOST));
        spec
    }

    /// The same with `count` copies of the first device, named `sim0`, `sim1` and so on.
    pub fn with_rails(self, count: usize) -> Spec {
        let rail = |number| DeviceSpec { name: format!("sim{number}"), ..self.transport[0].clone() };
        Spec { transport: (0..count).map(rail).collect(), ..self }
    }

    /// The same with `count` [accelerators](DeviceSpec::accelerator), none of which copies to another.
    pub fn with_engine(self, count: u32) -> Spec {
        Spec { engine: (0..count).map(DeviceSpec::accelerator).collect(), ..self }
    }

    /// The same with every device relayed, and a slow one named `setup`, with frames alone, to relay over.
    pub fn relayed(mut self) -> Spec {
        self.transport.iter_mut().for_each(|device| device.flags = device.flags | DeviceFlags::RELAYED);
        let mut setup = DeviceSpec::network("setup", []);
        *setup.capability(Operation::FRAMES) =
            Capability { max_size: 8192, ..Capability::new(Operation::FRAMES, 20_000.0, 2000.0, 0.5) };
        self.transport.push(setup);
        self
    }
}
