//! Finding libfabric's devices, and saying what each costs.

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::{env, fs, process, ptr};

use laneway_local::system::mix;
use laneway_plugin_api::{Capability, Class, DeviceFlags, Operation, seats};
use laneway_verbs::Adapter;

use crate::startup::{Started, vendors};
use crate::sys::*;
use crate::wire::{Header, MAX_FRAME};

/// The providers that no other plugin serves, each with the folder of sysfs that lists its devices, and a text that is
/// in their names there.
const NATIVE: [(&str, &str, &str); 3] =
    [("efa", "bus/pci/drivers/efa", ":"), ("cxi", "class/cxi", "cxi"), ("opx", "bus/pci/drivers/hfi1", ":")];

/// How many of efa's devices are used unless `devices` names others. A host has up to 32, and each takes much memory.
const NEAREST: usize = 4;

pub fn is_native(provider: &str) -> bool {
    NATIVE.iter().any(|(name, ..)| *name == provider)
}

/// The providers that this host has hardware for. It does not load the library.
pub fn native() -> Vec<&'static str> {
    let sysfs = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or_else(|| "/sys".into()));
    let has_device = |(_, folder, mark): &(_, &str, &str)| {
        let mut entries = fs::read_dir(sysfs.join(folder)).into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().to_string_lossy().contains(mark))
    };
    NATIVE.into_iter().filter(has_device).map(|(provider, ..)| provider).collect()
}

/// A list of `fi_info`, which is freed when this is dropped.
struct List(&'static Library, *mut fi_info);

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the library made the list, or it is null.
        unsafe { (self.0.fi_freeinfo)(self.1) }
    }
}

/// One provider's offer of one device.
pub struct Offer {
    info: List,
    /// All its layers, as in `verbs;ofi_rxm`.
    pub provider: String,
    pub domain: String,
    pub address_format: u32,
    pub mr_mode: i32,
    pub key_size: usize,
    pub inject_size: usize,
    /// The device memory that it reaches, with libfabric's numbers.
    pub gpus: &'static [(Class, i32)],
    pub is_thread_safe: bool,
    is_spare: bool,
    max_size: usize,
    speed: usize,
}

// SAFETY: the description belongs to no thread, and is only read.
unsafe impl Send for Offer {}
// SAFETY: as above.
unsafe impl Sync for Offer {}

/// The best offer for each device of a provider, or of any.
pub fn offers(started: &'static Started, provider: Option<&str>, gpu_direct: bool) -> Vec<Offer> {
    let ask = |gpus, threading| ask(started.library, provider, gpus, threading);
    // An adapter pins what it registers, which must go on beside the other calls.
    let mut for_adapters = ask(&[], FI_THREAD_SAFE);
    if gpu_direct && !started.gpus.is_empty() {
        for_adapters.splice(..0, ask(&started.gpus, FI_THREAD_SAFE));
    }
    for_adapters.retain(|it| !it.is_shm() && !it.uses_sockets() && it.has_accesses());
    let mut best: Vec<Offer> = Vec::new();
    for offer in ask(&[], FI_THREAD_DOMAIN) {
        let is_twin = |it: &Offer| (&it.provider, &it.domain) == (&offer.provider, &offer.domain);
        if best.iter().all(|other| other.domain != offer.domain) {
            best.push(for_adapters.iter().position(is_twin).map_or(offer, |at| for_adapters.remove(at)));
        }
    }
    keep_nearest(best.iter_mut().filter(|offer| offer.is_efa()).collect());
    best
}

/// Makes spares of all but the adapters nearest to this thread's GPU and CPUs. Processes spread over equals.
fn keep_nearest(mut adapters: Vec<&mut Offer>) {
    if adapters.len() > NEAREST {
        let gpu = vendors().iter().find_map(|(driver, ..)| seats().into_iter().nth(driver.current_seat()?));
        let lot = |name: &str| name.bytes().fold(process::id().into(), |sum, byte| mix(sum, [byte.into()]));
        adapters.sort_by_cached_key(|it| (Adapter::remoteness(it.adapter(), gpu.as_deref()), lot(&it.domain)));
        adapters[NEAREST..].iter_mut().for_each(|offer| offer.is_spare = true);
    }
}

/// Every offer that reaches such GPUs too, in libfabric's order of preference.
fn ask(library: &'static Library, provider: Option<&str>, gpus: &'static [(Class, i32)], threading: i32) -> Vec<Offer> {
    let caps = if gpus.is_empty() { 0 } else { FI_HMEM };
    // SAFETY: the library makes each structure with all its attributes, and frees a provider's name with `free`.
    unsafe {
        let (hints, mut found) = (List(library, (library.fi_dupinfo)(ptr::null())), List(library, ptr::null_mut()));
        let (Some(wanted), Ok(provider)) = (hints.1.as_mut(), provider.map(CString::new).transpose()) else {
            return Vec::new();
        };
        (wanted.caps, wanted.mode) = (FI_MSG | FI_RMA | caps, FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV);
        (*wanted.ep_attr)._type = FI_EP_RDM;
        ((*wanted.tx_attr).msg_order, (*wanted.rx_attr).msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
        (*wanted.fabric_attr).prov_name = provider.map_or(ptr::null_mut(), |name| libc::strdup(name.as_ptr()));
        let domain = &mut *wanted.domain_attr;
        (domain.threading, domain.data_progress) = (threading, FI_PROGRESS_MANUAL);
        domain.resource_mgmt = FI_RM_ENABLED;
        domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
        // If it finds nothing, the list stays empty.
        (library.fi_getinfo)(library.version(), ptr::null(), ptr::null(), 0, hints.1, &mut found.1);
        let all = std::iter::successors(found.1.as_ref(), |info| info.next.as_ref());
        all.filter_map(|info| Offer::new(List(library, (library.fi_dupinfo)(ptr::from_ref(info))), gpus)).collect()
    }
}

impl Offer {
    /// # Safety
    /// `info` is null, or a copy of what `fi_getinfo` gave.
    unsafe fn new(info: List, gpus: &'static [(Class, i32)]) -> Option<Offer> {
        // SAFETY: such a structure has every attribute but perhaps the adapter's, and its names are strings.
        unsafe {
            let text = |name: *mut c_char| (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into());
            let (it, domain) = info.1.as_ref().map(|it| (it, &*it.domain_attr))?;
            Some(Offer {
                provider: text((*it.fabric_attr).prov_name)?,
                domain: text(domain.name)?,
                address_format: it.addr_format,
                mr_mode: domain.mr_mode,
                key_size: domain.mr_key_size,
                inject_size: (*it.tx_attr).inject_size,
                gpus,
                is_thread_safe: domain.threading == FI_THREAD_SAFE,
                is_spare: false,
                max_size: (*it.ep_attr).max_msg_size,
                speed: it.nic.as_ref().and_then(|nic| nic.link_attr.as_ref()).map_or(0, |link| link.speed),
                info,
            })
        }
    }

    pub fn library(&self) -> &'static Library {
        self.info.0
    }

    pub fn info(&self) -> *mut fi_info {
        self.info.1
    }

    /// The lowest layer.
    fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    fn adapter(&self) -> &str {
        self.domain.strip_suffix("-rdm").unwrap_or(&self.domain)
    }

    /// The device's name, such as `cxi0:cxi`. One of efa's is named by its port, as in UCX and the verbs plugins.
    pub fn name(&self) -> String {
        if self.is_efa() { format!("{}:1", self.adapter()) } else { format!("{}:{}", self.domain, self.core()) }
    }

    pub fn is_efa(&self) -> bool {
        self.core() == "efa"
    }

    pub fn is_shm(&self) -> bool {
        self.core() == "shm"
    }

    /// Whether the CPUs move the bytes through the kernel's sockets.
    pub fn uses_sockets(&self) -> bool {
        ["tcp", "net", "udp", "sockets"].contains(&self.core())
    }

    fn is_rxd(&self) -> bool {
        self.provider.ends_with("ofi_rxd")
    }

    /// Whether to put and get. opx does so in software that never gives up a get, and that crashes on a stale key.
    fn has_accesses(&self) -> bool {
        self.core() != "opx"
    }

    pub fn is_local(&self) -> bool {
        self.is_shm() || self.domain == "lo"
    }

    pub fn flags(&self) -> DeviceFlags {
        let optional = [
            (!is_native(self.core()), DeviceFlags::OPT_IN),
            (self.is_spare, DeviceFlags::SPARE),
            // Given a stale key, shm reports success and ofi_rxd tries for minutes.
            (self.is_shm() || self.is_rxd(), DeviceFlags::NO_REGIONS),
            (!self.is_shm(), DeviceFlags::NETWORK),
            (self.is_local(), DeviceFlags::SAME_HOST),
        ];
        let chosen = optional.into_iter().filter(|(holds, _)| *holds);
        chosen.fold(DeviceFlags::CONNECTIONLESS | DeviceFlags::LOCAL_WRITE, |all, (_, flag)| all | flag)
    }

    /// What an empty poll costs, in nanoseconds.
    pub fn poll_ns(&self) -> u32 {
        if self.uses_sockets() { 400 } else { 50 }
    }

    /// How many receives to keep posted. Where CPUs copy, messages wait in the provider's own queue, and few buffers
    /// stay in the cache.
    pub fn receives(&self) -> usize {
        if self.is_shm() || self.uses_sockets() { 16 } else { 64 }
    }

    /// Whether to ask for a descriptor to sleep on. That of ofi_rxd slows every message, and misses its resends.
    pub fn sleeps(&self) -> bool {
        !self.is_rxd()
    }

    pub fn max_frame(&self) -> usize {
        MAX_FRAME.min(self.max_size.saturating_sub(size_of::<Header>()))
    }

    /// Those of adapters are estimates, and none was measured on one. Each is dearer than Laneway's own plugin for the
    /// same wire.
    pub fn capabilities(&self) -> Vec<Capability> {
        /// What a core copies into or out of the plugin's buffers.
        const COPY_GBS: f64 = 6.0;
        let wire_gbs = if self.speed == 0 { 12.0 } else { self.speed as f64 / 8e9 * 0.9 };
        let (latency_ns, overhead_ns, gbs, frame_gbs) = match self.core() {
            _ if self.uses_sockets() => (12_000.0, 4_000.0, wire_gbs.min(3.0), wire_gbs.min(1.5)),
            "shm" => (600.0, 150.0, 10.0, COPY_GBS / 2.0),
            "efa" => (14_000.0, 400.0, wire_gbs, wire_gbs.min(COPY_GBS)),
            _ => (2_000.0, 250.0, wire_gbs, wire_gbs.min(COPY_GBS)),
        };
        let pins = self.mr_mode & FI_MR_ALLOCATED != 0;
        let (registration_ns, registration_ns_per_byte) = if pins { (20_000.0, 0.06) } else { (500.0, 0.0) };
        let frames = Capability::new(Operation::FRAMES, latency_ns, overhead_ns, frame_gbs);
        let mut all = vec![Capability { max_size: self.max_frame() as u64, ..frames }];
        let classes = [Class::HOST].into_iter().chain(self.gpus.iter().map(|&(gpu, _)| gpu));
        let classes: Vec<_> = classes.filter(|_| self.has_accesses()).collect();
        for (&source, &destination) in classes.iter().flat_map(|source| classes.iter().map(move |to| (source, to))) {
            all.extend([Operation::GET, Operation::PUT].map(|operation| Capability {
                flags: Capability::REGISTERED,
                source,
                destination,
                max_size: self.max_size.min(64 << 20) as u64,
                piece_size: 1 << 20,
                registration_ns,
                registration_ns_per_byte,
                ..Capability::new(operation, 2.0 * latency_ns, overhead_ns, gbs)
            }));
        }
        all
    }
}
