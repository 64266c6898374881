//! An endpoint with its queue, addresses and registrations. Every call on a provider is here.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull, null_mut};
use std::sync::Arc;

use laneway_local::system::{mix, random};
use laneway_plugin_api::{Code, Error, Pointer, Result, Span};
use slab::Slab;

use crate::providers::Offer;
use crate::sys::*;
use crate::wire::MAX_NAME;

/// Calls a function in one of an object's tables, and gives its status.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $function:ident($($argument:expr),*)) => {{
        let object = $object.0.as_ptr();
        match (*(*object).$($table).+).$function {
            Some(function) => function(object.cast(), $($argument),*) as isize,
            None => -FI_ENOSYS as isize,
        }
    }};
}

/// What a call gives, or else its negative status.
type Status<T> = std::result::Result<T, isize>;

/// An object that starts with a `fid`, and is closed when this is dropped.
struct Object<T>(NonNull<T>);

impl<T> Object<T> {
    /// # Safety
    /// If `open` answers zero, it has made such an object.
    unsafe fn open(open: impl FnOnce(*mut *mut T) -> isize) -> Status<Object<T>> {
        let mut made = null_mut();
        let status = open(&mut made);
        NonNull::new(made).filter(|_| status == 0).map(Object).ok_or(status)
    }

    fn fid(&self) -> *mut fid {
        self.0.as_ptr().cast()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        unsafe { (*(*self.fid()).ops).close.map(|close| close(self.fid())) };
    }
}

/// An operation that has ended: its context, and the bytes received or else the error's number.
pub type Completion = (*mut c_void, std::result::Result<usize, i32>);

/// The fields are closed in their order.
pub struct Endpoint {
    ep: Object<fid_ep>,
    regions: Slab<Object<fid_mr>>,
    queue: Object<fid_cq>,
    addresses: Object<fid_av>,
    pub registrar: Arc<Registrar>,
    descriptor: Option<RawFd>,
    pub offer: Arc<Offer>,
}

// SAFETY: with `FI_THREAD_DOMAIN` any thread may call, so long as none does at the same time.
unsafe impl Send for Endpoint {}

/// The objects that outlast an endpoint, with which memory is registered beside its calls.
pub struct Registrar {
    domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
    offer: Arc<Offer>,
}

// SAFETY: the objects belong to no thread, and the one method leaves the order of calls to its caller.
unsafe impl Send for Registrar {}
// SAFETY: as above.
unsafe impl Sync for Registrar {}

/// A registration, which ends when this is dropped.
pub struct Region(Object<fid_mr>);

impl Registrar {
    /// Registers memory with libfabric's rights, under a random key unless the provider chooses one.
    ///
    /// # Safety
    /// `memory` and this outlive the result. Unless the provider is thread-safe, no other call is under way.
    pub unsafe fn register(&self, memory: Span, about: &Pointer, access: u64) -> Result<Region> {
        const TAKEN: isize = -FI_ENOKEY as isize;
        let gpu = self.offer.gpus.iter().find(|(gpu, _)| gpu.kind == about.class.kind);
        if gpu.is_none() && !about.class.is_host() {
            return Err(Code::RefusedClasses.because(format!("this provider does not reach {} memory", about.class)));
        }
        let (iface, device) = gpu.map_or((FI_HMEM_SYSTEM, 0), |&(_, iface)| (iface, about.class.device.into()));
        let offset = about.dmabuf_offset + memory.address.addr().saturating_sub(about.allocation.address.addr()) as u64;
        let base_addr = memory.address.wrapping_sub(offset as usize);
        let dmabuf = fi_mr_dmabuf { fd: about.dmabuf, offset, len: memory.length, base_addr };
        let mr_iov = (&raw const memory).cast();
        let by_address = fi_mr_attr { mr_iov, iov_count: 1, access, iface, device, ..Default::default() };
        let by_dmabuf = fi_mr_attr { mr_iov: (&raw const dmabuf).cast(), ..by_address };
        let has_dmabuf = about.dmabuf >= 0 && self.offer.library().version() >= DMABUF_VERSION;
        let seed = random()?;
        let open = |mut wanted: fi_mr_attr, flags: u64| {
            let mut tries = (0..32).map(|attempt| {
                wanted.requested_key = mix(seed, [attempt]) >> (64 - 8 * self.offer.key_size.clamp(1, 8));
                // SAFETY: the caller vouches for the memory, and each description is what its flags say.
                unsafe { Object::open(|made| call!(self.domain, mr => regattr(&wanted, flags, made))) }
            });
            tries.find(|outcome| !matches!(outcome, Err(TAKEN))).unwrap_or(Err(TAKEN))
        };
        let first = has_dmabuf.then(|| open(by_dmabuf, FI_MR_DMABUF).ok()).flatten();
        let region = first.map_or_else(|| open(by_address, 0), Ok);
        region.map(Region).map_err(|status| self.offer.error(Code::RefusedBuffer, "register memory", status))
    }
}

impl Offer {
    /// The error for a call that answered `status`.
    #[cold]
    pub fn error(&self, code: Code, doing: &str, status: isize) -> Error {
        let cause = self.library().describe(status.unsigned_abs() as i32);
        code.because(format!("libfabric's {} cannot {doing}: {cause}; FI_LOG_LEVEL=warn may say more", self.provider))
    }
}

fn checked(status: isize) -> Status<()> {
    if status < 0 { Err(status) } else { Ok(()) }
}

impl Endpoint {
    pub fn open(offer: &Arc<Offer>) -> Result<Endpoint> {
        let (info, none) = (offer.info(), null_mut());
        // SAFETY: each object is open when it is used, and each argument lasts for its call.
        let open = || unsafe {
            let fabric = Object::open(|made| (offer.library().fi_fabric)((*info).fabric_attr, made, none) as isize)?;
            let domain = Object::open(|made| call!(fabric, ops => domain(info, made, none)))?;
            let addresses = Object::open(|made| call!(domain, ops => av_open(&mut Default::default(), made, none)))?;
            let ep = Object::open(|made| call!(domain, ops => endpoint(info, made, none)))?;
            // With its own shared memory, efa cannot sleep. Other providers refuse the option.
            let (level, option) = (FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED);
            call!(ep, ops => setopt(level, option, ptr::from_ref(&false).cast(), size_of::<bool>()));
            let open_queue = |wait_obj| {
                let mut wanted = fi_cq_attr { format: FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
                Object::open(|made| call!(domain, ops => cq_open(&mut wanted, made, none)))
            };
            let waitable = offer.sleeps().then(|| open_queue(FI_WAIT_FD).ok()).flatten();
            let (queue, mut descriptor) = (waitable.map_or_else(|| open_queue(FI_WAIT_NONE), Ok)?, -1);
            let (registrar, offer) = (Arc::new(Registrar { domain, fabric, offer: offer.clone() }), offer.clone());
            let it = Endpoint { ep, regions: Slab::new(), queue, addresses, registrar, descriptor: None, offer };
            checked(call!(it.ep, fid.ops => bind(it.addresses.fid(), 0)))?;
            checked(call!(it.ep, fid.ops => bind(it.queue.fid(), FI_SEND | FI_RECV)))?;
            checked(call!(it.ep, fid.ops => control(FI_ENABLE, none)))?;
            call!(it.queue, fid.ops => control(FI_GETWAIT, (&raw mut descriptor).cast()));
            let can_wait = descriptor >= 0 && [0, -FI_EAGAIN as isize].contains(&it.try_wait());
            Ok((it, can_wait.then_some(descriptor)))
        };
        let (mut it, descriptor) = open().map_err(|status| offer.error(Code::Failed, "open an endpoint", status))?;
        it.descriptor = descriptor;
        Ok(it)
    }

    /// The provider's name for this endpoint.
    pub fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut length) = (vec![0; MAX_NAME], MAX_NAME);
        // SAFETY: the call is told the buffer's length.
        checked(unsafe { call!(self.ep, cm => getname(name.as_mut_ptr(), &mut length)) })
            .map_err(|status| self.offer.error(Code::Failed, "name its endpoint", status))?;
        name.truncate(length);
        Ok(name)
    }

    /// Makes a peer's name known, and gives the number to send to.
    pub fn insert(&self, name: &[u8]) -> Result<u64> {
        let (padded, mut target) = ([name, &[0; MAX_NAME]].concat(), 0);
        // SAFETY: the name is of this provider's form, and the zeros make up for one that is cut short.
        match unsafe { call!(self.addresses, ops => insert(padded.as_ptr(), 1, &mut target, 0, null_mut())) } {
            1 => Ok(target),
            0 => Err(Code::Unreachable.because("libfabric refuses the peer's address, or has no room for more")),
            status => Err(self.offer.error(Code::Unreachable, "take the peer's address", status)),
        }
    }

    pub fn remove(&self, mut target: u64) {
        // SAFETY: the list has one entry. A failure only leaves it where it is.
        unsafe { call!(self.addresses, ops => remove(&mut target, 1, 0)) };
    }

    /// Makes a registration ready for use, and gives its number and its key.
    pub fn adopt(&mut self, Region(region): Region) -> Result<(usize, u64)> {
        // SAFETY: both objects are open.
        unsafe {
            if self.offer.mr_mode & FI_MR_ENDPOINT != 0 {
                checked(call!(region, fid.ops => bind(self.ep.fid(), 0)))
                    .and_then(|()| checked(call!(region, fid.ops => control(FI_ENABLE, null_mut()))))
                    .map_err(|status| self.offer.error(Code::RefusedBuffer, "enable a registration", status))?;
            }
            let key = (*region.0.as_ptr()).key;
            Ok((self.regions.insert(region), key))
        }
    }

    pub fn release(&mut self, region: usize) -> Option<Region> {
        self.regions.try_remove(region).map(Region)
    }

    /// What calls say of a registration.
    pub fn descriptor_of(&self, region: usize) -> Option<*mut c_void> {
        // SAFETY: the region is open.
        self.regions.get(region).map(|region| unsafe { (*region.0.as_ptr()).mem_desc })
    }

    /// Sends bytes that are copied at once, and of which no completion follows.
    #[inline]
    pub fn inject(&self, bytes: &[u8], target: u64) -> isize {
        // SAFETY: the bytes last for the call.
        unsafe { call!(self.ep, msg => inject(bytes.as_ptr(), bytes.len(), target)) }
    }

    /// # Safety
    /// The memory, which has that descriptor, and the context are left to the provider until their completion.
    pub unsafe fn send(&self, from: Span, descriptor: *mut c_void, target: u64, context: *mut c_void) -> isize {
        // SAFETY: the caller vouches for all.
        unsafe { call!(self.ep, msg => send(from.address, from.length, descriptor, target, context)) }
    }

    /// # Safety
    /// As for [`Endpoint::send`].
    #[inline]
    pub unsafe fn receive(&self, into: Span, descriptor: *mut c_void, context: *mut c_void) -> isize {
        // SAFETY: the caller vouches for all.
        unsafe { call!(self.ep, msg => recv(into.address, into.length, descriptor, u64::MAX, context)) }
    }

    /// Posts a put or a get, which ends only once its bytes are in place. So no order of accesses is needed.
    ///
    /// # Safety
    /// All that `access` points to is left to the provider until its completion.
    pub unsafe fn access(&self, access: &fi_msg_rma, is_put: bool) -> isize {
        let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
        // SAFETY: the caller vouches for all.
        unsafe {
            if is_put {
                call!(self.ep, rma => writemsg(access, flags))
            } else {
                call!(self.ep, rma => readmsg(access, flags))
            }
        }
    }

    /// Advances the provider, and gives some of the operations that have ended.
    #[inline]
    pub fn completions<'a>(&self, room: &'a mut [MaybeUninit<fi_cq_msg_entry>]) -> Completions<'a> {
        // SAFETY: the call is told how many entries there is room for, and says how many it has written.
        unsafe {
            let count = call!(self.queue, ops => read(room.as_mut_ptr().cast(), room.len()));
            let done = std::slice::from_raw_parts(room.as_ptr().cast(), count.max(0) as usize).iter();
            Completions { done, failed: if count == -FI_EAVAIL as isize { self.failure() } else { None } }
        }
    }

    #[cold]
    fn failure(&self) -> Option<Completion> {
        let mut entry = fi_cq_err_entry::default();
        // SAFETY: the entry is longer than any version's, and lends no buffer for the provider's own data.
        (unsafe { call!(self.queue, ops => readerr(&mut entry, 0)) } > 0).then_some((entry.op_context, Err(entry.err)))
    }

    /// What to sleep on, if the provider has anything.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is open as long as the queue.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Prepares the descriptor for a sleep. False means that there is work.
    pub fn arm(&self) -> bool {
        self.descriptor.is_none() || self.try_wait() != -FI_EAGAIN as isize
    }

    fn try_wait(&self) -> isize {
        // SAFETY: the list has one entry, which is open.
        unsafe { call!(self.registrar.fabric, ops => trywait(&mut self.queue.fid(), 1)) }
    }
}

impl Drop for Endpoint {
    /// Registrations go before an endpoint that they are bound to, and otherwise after the receives that use them.
    fn drop(&mut self) {
        if self.offer.mr_mode & FI_MR_ENDPOINT != 0 {
            self.regions.clear();
        }
    }
}

pub struct Completions<'a> {
    done: std::slice::Iter<'a, fi_cq_msg_entry>,
    failed: Option<Completion>,
}

impl Iterator for Completions<'_> {
    type Item = Completion;

    #[inline]
    fn next(&mut self) -> Option<Completion> {
        self.done.next().map(|entry| (entry.op_context, Ok(entry.len))).or_else(|| self.failed.take())
    }
}
