//! Endpoints. As in UCX, a worker's nth endpoint to an address is paired with that peer's nth endpoint back.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use laneway::raw::Direct;
use laneway::{Address, EndpointId, RequestId};

use crate::abi::*;
use crate::call::Call;
use crate::listener::ConnectionRequest;
use crate::packed::ADDRESS;
use crate::request::Kind;
use crate::status::{Failure, Result, StatusPointer, answer, given, invalid, status, unsupported};
use crate::worker::{self, Worker};
use crate::{context, print, socket};

/// How long a graceful close waits for the peer to match a send. UCX's does not wait, and `MPI_Finalize` counts on that.
const PATIENCE: Duration = Duration::from_millis(100);

/// How many reply endpoints are kept after their end, so that a late reply gets an error. UCX frees each as it fails.
const ENDED_KEPT: usize = 4096;

pub struct Endpoint {
    pub worker: &'static Worker,
    pub inner: laneway::Endpoint<'static>,
    pub direct: Direct<'static>,
    /// The client will close it. Otherwise it knows it only as the way to reply to an active message.
    is_owned: Cell<bool>,
    /// It has had a put, a get or an atomic since the last fence.
    is_unfenced: Cell<bool>,
    /// It leads to itself, though the client wants it paired with another endpoint. Only a stream would show that.
    pub is_mispaired: Cell<bool>,
    error_handler: Cell<Option<ErrorCallback>>,
    /// The request that calls its error handler.
    watcher: Cell<RequestId>,
    pub user_data: Cell<Opaque>,
    pub name: Cell<Name>,
    /// This side's and the peer's, if they met through a listener.
    pub sockets: Cell<Option<[SocketAddr; 2]>>,
}

impl Endpoint {
    #[inline(always)]
    pub fn call(&self, params: Masked<Params>, kind: Kind) -> Call {
        Call::new(self.worker, params, kind)
    }

    pub fn handle(&self) -> Opaque {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// Laneway's endpoint, for an operation that the next fence has to order.
    #[inline(always)]
    pub fn for_remote_access(&self) -> laneway::Endpoint<'static> {
        if !self.is_unfenced.get() {
            self.note_unfenced();
        }
        self.inner
    }

    #[cold]
    fn note_unfenced(&self) {
        self.is_unfenced.set(true);
        self.worker.endpoints.unfenced.borrow_mut().push(self.inner.id());
    }
}

/// A worker's endpoints. A client's handle points into this, which alone holds them for longer than a call.
#[derive(Default)]
pub struct Endpoints {
    by_id: RefCell<HashMap<EndpointId, Rc<Endpoint>>>,
    unfenced: RefCell<Vec<EndpointId>>,
    /// The reply endpoints that have ended, oldest first.
    ended: RefCell<VecDeque<EndpointId>>,
    /// How many the client has made to each address, by its hash.
    made: RefCell<HashMap<u64, u32>>,
}

impl Endpoints {
    /// Up to `most` that have bytes of their stream to read.
    pub fn readable(&self, most: usize) -> Vec<Rc<Endpoint>> {
        self.by_id.borrow().values().filter(|it| it.inner.readable() > 0).take(most).cloned().collect()
    }

    fn get(&self, id: EndpointId) -> Option<Rc<Endpoint>> {
        self.by_id.borrow().get(&id).cloned()
    }

    fn remove(&self, id: EndpointId) {
        let removed = self.by_id.borrow_mut().remove(&id);
        if removed.is_some_and(|endpoint| endpoint.is_unfenced.get()) {
            self.unfenced.borrow_mut().retain(|&unfenced| unfenced != id);
        }
    }

    pub fn clear(&self) {
        self.by_id.take().values().for_each(|endpoint| print::log_traffic(endpoint.inner));
    }
}

impl Worker {
    /// The client's handle to an endpoint, made if the peer has begun it.
    #[cold]
    pub fn reply_endpoint(&'static self, inner: laneway::Endpoint<'static>) -> Opaque {
        if let Some(endpoint) = self.endpoints.by_id.borrow().get(&inner.id()) {
            return endpoint.handle();
        }
        self.await_end(inner);
        self.find_or_add(inner).handle()
    }

    /// Notes the end of a reply endpoint, and then frees the one that ended longest ago.
    fn await_end(&'static self, inner: laneway::Endpoint<'static>) {
        inner.lost().then(self.later(move |worker, _| {
            let mut ended = worker.endpoints.ended.borrow_mut();
            ended.push_back(inner.id());
            let oldest = if ended.len() > ENDED_KEPT { ended.pop_front() } else { None };
            let Some(oldest) = oldest.and_then(|id| worker.endpoints.get(id)).filter(|it| !it.is_owned.get()) else {
                return;
            };
            // One with an unread stream goes on if its peer connects again.
            match oldest.inner.error() {
                Some(_) => worker.endpoints.remove(oldest.inner.id()),
                None => worker.await_end(oldest.inner),
            }
        }));
    }

    fn find_or_add(&'static self, inner: laneway::Endpoint<'static>) -> Rc<Endpoint> {
        let make = || Endpoint {
            worker: self,
            inner,
            direct: Direct::to(inner),
            is_owned: Cell::new(false),
            is_unfenced: Cell::new(false),
            is_mispaired: Cell::new(false),
            error_handler: Cell::new(None),
            watcher: Cell::default(),
            user_data: Cell::default(),
            name: Cell::new(context::name(Place::NOWHERE, "laneway")),
            sockets: Cell::new(None),
        };
        self.endpoints.by_id.borrow_mut().entry(inner.id()).or_insert_with(|| Rc::new(make())).clone()
    }

    /// An endpoint that the client will close.
    pub fn own_endpoint(&'static self, inner: laneway::Endpoint<'static>) -> Rc<Endpoint> {
        let endpoint = self.find_or_add(inner);
        endpoint.is_owned.set(true);
        if self.context.prints_tables {
            inner.connected().then(self.later(move |_, _| eprint!("{}", print::describe_endpoint(inner))));
        }
        self.wakeup.disarm();
        endpoint
    }
}

/// Takes on the parameters that may also be changed later.
fn configure(endpoint: &Rc<Endpoint>, params: Masked<EndpointParams>) {
    let handler = params.err_handler().get();
    params.user_data().get().or(handler.map(|it| it.arg)).inspect(|&data| endpoint.user_data.set(data));
    if params.name().exists() {
        endpoint.name.set(context::name(params.name(), "laneway"));
    }
    if let Some(handler) = handler {
        endpoint.error_handler.set(handler.cb);
        if handler.cb.is_some() && endpoint.watcher.get() == RequestId::default() {
            watch(endpoint);
        }
    }
}

/// Tells the client once if the endpoint fails, after the requests that failed with it.
fn watch(endpoint: &Rc<Endpoint>) {
    let (lost, weak) = (endpoint.inner.lost(), Rc::downgrade(endpoint));
    endpoint.watcher.set(lost.id());
    lost.then(endpoint.worker.later(move |_, outcome: laneway::Outcome<()>| {
        let told = weak.upgrade().and_then(|it| Some((it.error_handler.get()?, it.user_data.get(), it.handle())));
        if let Some(((callback, argument, handle), failed)) = told.zip(outcome.err()) {
            callback(argument, handle, Failure::from(failed.error).0);
        }
    }));
}

/// A dead peer is always noticed, whatever the mode of error handling.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: Option<&'static Worker>,
    params: Masked<EndpointParams>,
    handle: Place<Opaque>,
) -> Status {
    status(|| {
        let worker = given(worker, "worker")?;
        // SAFETY: a connection request is a box that the client was given, and answers once.
        let request = params.conn_request().get().and_then(|request| unsafe { ConnectionRequest::take(request) });
        let _entered = (request.as_ref().map(|request| request.sharing.0.enter()), worker.enter());
        let endpoint = create(worker, params, request)?;
        configure(&endpoint, params);
        handle.set(endpoint.handle());
        Ok(())
    })
}

/// A connection request that is not accepted is rejected, since the client does not answer it a second time.
fn create(
    worker: &'static Worker,
    params: Masked<EndpointParams>,
    request: Option<ConnectionRequest>,
) -> Result<Rc<Endpoint>> {
    if let Some(mode) = params.err_mode().get().filter(|&mode| mode > UCP_ERR_HANDLING_MODE_FAILOVER) {
        return Err(unsupported(format_args!("the mode of error handling {mode}")));
    }
    if params.local_sockaddr().exists() && !params.sockaddr().exists() {
        return Err(invalid("only an endpoint that dials a socket address can choose its local one"));
    }
    match request {
        Some(request) => request.accept_on(worker),
        None if params.sockaddr().exists() => dial(worker, params),
        None => connect(worker, params),
    }
}

fn connect(worker: &'static Worker, params: Masked<EndpointParams>) -> Result<Rc<Endpoint>> {
    // SAFETY: the client passes a whole address.
    let bytes = unsafe { ADDRESS.open(given(params.address().get(), "address to connect to")?) }?;
    let address = Address::from_bytes(bytes)?;
    let (id, mut made) = (worker::id_of(bytes), worker.endpoints.made.borrow_mut());
    let channel = made.get(&id).copied().unwrap_or(0);
    let inner = worker.inner.connect_channel(&address, channel)?;
    made.insert(id, channel.wrapping_add(1));
    let endpoint = worker.own_endpoint(inner);
    let shuns_itself = params.flags().get().unwrap_or(0) & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0;
    endpoint.is_mispaired.set(shuns_itself && address == worker.inner.address());
    Ok(endpoint)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_modify_nb(endpoint: Option<&Endpoint>, params: Masked<EndpointParams>) -> StatusPointer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        if params.address().exists() || params.sockaddr().exists() || params.err_mode().exists() {
            return Err(invalid("an endpoint's peer and its mode of error handling cannot be changed"));
        }
        let _entered = endpoint.worker.enter();
        let endpoint = endpoint.worker.find_or_add(endpoint.inner);
        endpoint.is_owned.set(true);
        configure(&endpoint, params);
        endpoint.worker.wakeup.disarm();
        Ok(StatusPointer::of(UCS_OK))
    })
}

fn dial(worker: &'static Worker, params: Masked<EndpointParams>) -> Result<Rc<Endpoint>> {
    let remote = socket::read(params.sockaddr().get())?;
    let sends_id = params.flags().get().unwrap_or(0) & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0;
    let id = if sends_id { worker.client_id } else { 0 };
    let from = params.local_sockaddr().get().map(|address| socket::read(Some(address))).transpose()?;
    let (inner, local) = worker.inner.dial_from(remote, from, &id.to_le_bytes())?;
    let anywhere = if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let endpoint = worker.own_endpoint(inner);
    endpoint.sockets.set(Some([local.unwrap_or(SocketAddr::new(anywhere, 0)), remote]));
    Ok(endpoint)
}

/// The handle is void from this call on.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_close_nbx(endpoint: *const Endpoint, params: Masked<Params>) -> StatusPointer {
    answer(|| {
        // SAFETY: a client uses an endpoint only until it closes it, and nothing here refers to it once it is removed.
        let &Endpoint { worker, inner, ref watcher, .. } = given(unsafe { endpoint.as_ref() }, "endpoint")?;
        let _entered = worker.enter();
        let call = Call::new(worker, params, Kind::Plain);
        worker.inner.cancel(watcher.get());
        worker.endpoints.remove(inner.id());
        worker.wakeup.disarm();
        print::log_traffic(inner);
        if params.flags().get().unwrap_or(0) & UCP_EP_CLOSE_FLAG_FORCE == 0 {
            return Ok(call.conclude(inner.close_within(PATIENCE)));
        }
        inner.abandon();
        Ok(call.succeed_in_turn())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_flush_nbx(endpoint: Option<&Endpoint>, params: Masked<Params>) -> StatusPointer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let _entered = endpoint.worker.enter();
        Ok(endpoint.call(params, Kind::Plain).conclude(endpoint.inner.flush()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_flush_nbx(worker: Option<&'static Worker>, params: Masked<Params>) -> StatusPointer {
    answer(|| {
        let worker = given(worker, "worker")?;
        let _entered = worker.enter();
        Ok(Call::new(worker, params, Kind::Plain).conclude(worker.inner.flush()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: Option<&'static Worker>) -> Status {
    status(|| {
        let worker = given(worker, "worker")?;
        let _entered = worker.enter();
        worker.wakeup.disarm();
        let by_id = worker.endpoints.by_id.borrow();
        for id in worker.endpoints.unfenced.borrow_mut().drain(..) {
            by_id.get(&id).inspect(|endpoint| endpoint.is_unfenced.set(false));
            // An endpoint that has failed has nothing left to order, and its operations say why.
            let _ = worker.inner.endpoint(id).fence();
        }
        Ok(())
    })
}
