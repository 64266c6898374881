//! The library's version, and the context.

use laneway::{Capability, Class};
use laneway_config::ucx::Config;

use crate::abi::*;
use crate::atomics::Atomics;
use crate::log;
use crate::request::{ClientArea, Request};
use crate::status::{Failure, given, status};

/// The version of UCX that clients are told.
const VERSION: [u32; 3] = [1, 22, 0];

/// UCX's types of device memory, and the kinds that memory engines call them.
const DEVICE_KINDS: [(u32, &str); 5] = [
    (UCS_MEMORY_TYPE_CUDA, "cuda"),
    (UCS_MEMORY_TYPE_CUDA_MANAGED, "cuda"),
    (UCS_MEMORY_TYPE_ROCM, "rocm"),
    (UCS_MEMORY_TYPE_ROCM_MANAGED, "rocm"),
    (UCS_MEMORY_TYPE_ZE_DEVICE, "ze"),
];

#[derive(Clone)]
pub struct Context {
    pub inner: laneway::Context,
    pub area: ClientArea,
    pub prints_tables: bool,
    /// The operator has set `unexpected_limit`. UCX has none, and its clients count on that.
    pub has_limit: bool,
    pub atomics: Atomics,
    name: Name,
}

impl Context {
    /// Each device in use, with its plugin's name.
    pub fn devices(&self) -> impl Iterator<Item = (&str, &laneway::DeviceInfo)> {
        let plugins = self.inner.plugins().iter().filter(|plugin| plugin.problem.is_none());
        let devices = plugins.flat_map(|plugin| plugin.devices.iter().map(|device| (plugin.name.as_str(), device)));
        devices.filter(|(_, device)| device.problem.is_none())
    }

    pub fn capabilities(&self) -> impl Iterator<Item = &Capability> {
        self.devices().flat_map(|(_, device)| &device.capabilities)
    }

    /// The classes of device memory that can be copied to and from.
    pub fn device_classes(&self) -> impl Iterator<Item = Class> {
        let copies = self.capabilities().filter(|it| it.operation == laneway::Operation::COPY);
        copies.map(|it| it.source).filter(|class| !class.is_host())
    }
}

pub fn memory_type(class: Class) -> u32 {
    let known = DEVICE_KINDS.iter().find(|(_, kind)| Class::named(kind).kind == class.kind);
    known.map_or(UCS_MEMORY_TYPE_HOST, |&(memory_type, _)| memory_type)
}

/// The class in which to allocate a type of memory, on whichever device the caller is using.
pub fn class_to_allocate(memory_type: u32) -> Option<Class> {
    match DEVICE_KINDS.iter().find(|(known, _)| *known == memory_type) {
        _ if memory_type == UCS_MEMORY_TYPE_HOST => Some(Class::HOST),
        _ if matches!(memory_type, UCS_MEMORY_TYPE_CUDA_MANAGED | UCS_MEMORY_TYPE_ROCM_MANAGED) => None,
        known => known.map(|(_, kind)| Class::named(kind).on(Class::ANY_DEVICE)),
    }
}

/// The name that a client has given something, cut to fit, or else `default`.
pub fn name(text: Place<Text>, default: &str) -> Name {
    let text = text.get();
    let given = text.as_ref().and_then(Text::get);
    let mut name = Name::default();
    let room = name.len() - 1;
    name[..room].iter_mut().zip(given.as_deref().unwrap_or(default).bytes()).for_each(|(slot, byte)| *slot = byte);
    name
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Place<u32>, minor: Place<u32>, release: Place<u32>) {
    [major, minor, release].into_iter().zip(VERSION).for_each(|(place, number)| place.set(number));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> Text {
    Text::new(c"1.22.0")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attributes: Masked<LibraryAttributes>) -> Status {
    attributes.max_thread_level().set(UCS_THREAD_MODE_MULTI);
    UCS_OK
}

/// No version is refused, and every feature is always on.
#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    _major: u32,
    _minor: u32,
    params: Masked<ContextParams>,
    config: Option<&Config>,
    context: Place<*mut Context>,
) -> Status {
    status(|| {
        given(params.features().get(), "features")?;
        let config = config.map_or_else(|| Config::read(None, None), |config| Ok(config.clone()))?;
        let settings = config.settings()?;
        log::start(settings.log(), config.log_file());
        let has_limit = settings.describe().iter().any(|it| it.name == "unexpected_limit" && it.origin.is_some());
        let mut made = Context {
            has_limit,
            atomics: Atomics::Cpu,
            inner: laneway::open_with(settings)?,
            area: ClientArea::new(params)?,
            prints_tables: config.prints_tables(),
            name: name(params.name(), "laneway"),
        };
        if !made.capabilities().any(|it| it.operation == laneway::Operation::FRAMES) {
            let cause = "no transport can be used; `laneway config --from-ucx` and `laneway info` show why";
            return Err(Failure::new(UCS_ERR_NO_DEVICE, cause));
        }
        if made.capabilities().any(|it| it.operation == laneway::Operation::ATOMIC) {
            made.atomics = Atomics::choose(config.wants_adapter_atomics(), params);
        }
        laneway::log!(info, "libucp is Laneway {}", env!("CARGO_PKG_VERSION"));
        context.set(Box::into_raw(Box::new(made)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: Option<Box<Context>>) {
    drop(context);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: Option<&Context>, attributes: Masked<ContextAttributes>) -> Status {
    status(|| {
        let context = given(context, "context")?;
        let is_known = |kind| context.device_classes().any(|class| class.kind == Class::named(kind).kind);
        let known = DEVICE_KINDS.iter().filter(|(_, kind)| is_known(kind));
        attributes.memory_types().set(known.fold(1 << UCS_MEMORY_TYPE_HOST, |all, (one, _)| all | 1 << one));
        attributes.request_size().set(Request::OWN_SIZE);
        attributes.thread_mode().set(UCS_THREAD_MODE_MULTI);
        attributes.name().set(context.name);
        attributes.device_counter_size().set(0);
        Ok(())
    })
}
