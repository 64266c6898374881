//! Endpoints. A client may make several to one address, which all stand for Laneway's one.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use laneway::{Address, EndpointId, RequestId};

use crate::abi::*;
use crate::call::Call;
use crate::envelope::ADDRESS;
use crate::listener::Knock;
use crate::request::Kind;
use crate::status::{Answer, Failure, Result, answer, given, status};
use crate::stream::Prefetch;
use crate::worker::Worker;
use crate::{context, print, socket};

pub struct Endpoint {
    pub worker: &'static Worker,
    pub inner: laneway::Endpoint<'static>,
    /// It has had a put, a get or an atomic since the last fence.
    is_unfenced: Cell<bool>,
    /// It was made for a reply, and the client has yet to ask for one to this peer.
    is_implicit: Cell<bool>,
    /// The request that calls its error handler.
    watcher: Cell<RequestId>,
    pub user_data: Cell<Opaque>,
    pub name: Cell<Name>,
    /// This side's and the peer's, if they met through a listener.
    pub sockets: Cell<Option<[SocketAddr; 2]>>,
    pub prefetch: Prefetch,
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
    /// No list is empty.
    by_id: RefCell<HashMap<EndpointId, Vec<Rc<Endpoint>>>>,
    unfenced: RefCell<Vec<EndpointId>>,
}

impl Endpoints {
    /// One for each peer.
    pub fn distinct(&self) -> Vec<Rc<Endpoint>> {
        self.by_id.borrow().values().map(|aliases| aliases[0].clone()).collect()
    }

    /// Forgets one, and says whether it was the last to its peer.
    fn remove(&self, id: EndpointId, handle: Opaque) -> bool {
        let mut by_id = self.by_id.borrow_mut();
        let aliases = by_id.entry(id).or_default();
        aliases.retain(|alias| alias.handle() != handle);
        let is_last = aliases.is_empty();
        if is_last {
            by_id.remove(&id);
            self.unfenced.borrow_mut().retain(|&unfenced| unfenced != id);
        }
        is_last
    }

    pub fn clear(&self) {
        self.by_id.take().values().for_each(|aliases| print::log_traffic(aliases[0].inner));
    }
}

impl Worker {
    fn add_endpoint(&'static self, inner: laneway::Endpoint<'static>) -> Rc<Endpoint> {
        let endpoint = Rc::new(Endpoint {
            worker: self,
            inner,
            is_unfenced: Cell::new(false),
            is_implicit: Cell::new(true),
            watcher: Cell::default(),
            user_data: Cell::default(),
            name: Cell::new(context::name(Place::NOWHERE, "laneway")),
            sockets: Cell::new(None),
            prefetch: Prefetch::default(),
        });
        self.endpoints.by_id.borrow_mut().entry(inner.id()).or_default().push(endpoint.clone());
        endpoint
    }

    /// Any endpoint to this peer, made if need be.
    pub fn reply_endpoint(&'static self, inner: laneway::Endpoint<'static>) -> Rc<Endpoint> {
        let known = self.endpoints.by_id.borrow().get(&inner.id()).map(|aliases| aliases[0].clone());
        known.unwrap_or_else(|| self.add_endpoint(inner))
    }

    /// An endpoint that the client will close.
    pub fn own_endpoint(&'static self, inner: laneway::Endpoint<'static>) -> Rc<Endpoint> {
        let first = self.reply_endpoint(inner);
        let endpoint = if first.is_implicit.get() { first } else { self.add_endpoint(inner) };
        endpoint.is_implicit.set(false);
        if self.context.prints_tables {
            inner.connected().then(self.later(move |_, _| eprint!("{}", print::describe_endpoint(inner))));
        }
        self.wakeup.stir();
        endpoint
    }
}

/// Tells the client once if the endpoint fails, after the requests that failed with it.
fn watch(endpoint: &Rc<Endpoint>, handler: ErrorHandler) {
    let (Some(callback), weak) = (handler.cb, Rc::downgrade(endpoint)) else { return };
    let lost = endpoint.inner.lost();
    endpoint.watcher.set(lost.id());
    lost.then(endpoint.worker.later(move |worker, outcome: laneway::Outcome<()>| {
        worker.complete_requests();
        if let Some((handle, failed)) = weak.upgrade().map(|endpoint| endpoint.handle()).zip(outcome.err()) {
            callback(handler.arg, handle, Failure::from(failed.error).0);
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
        let knock = params.conn_request().get().and_then(|knock| unsafe { Knock::take(knock) });
        let _entered = (knock.as_ref().map(|knock| knock.worker.enter()), worker.enter());
        let endpoint = if let Some(knock) = knock {
            knock.accept_on(worker)?
        } else if params.sockaddr().exists() {
            dial(worker, params)?
        } else {
            // SAFETY: the client passes a whole address.
            let address = unsafe { ADDRESS.open(given(params.address().get(), "address to connect to")?) }?;
            worker.own_endpoint(worker.inner.connect(&Address::from_bytes(address)?)?)
        };
        let handler = params.err_handler().get();
        endpoint.user_data.set(params.user_data().get().or(handler.map(|it| it.arg)).unwrap_or_default());
        endpoint.name.set(context::name(params.name(), "laneway"));
        handler.inspect(|&handler| watch(&endpoint, ErrorHandler { arg: endpoint.user_data.get(), ..handler }));
        handle.set(endpoint.handle());
        Ok(())
    })
}

fn dial(worker: &'static Worker, params: Masked<EndpointParams>) -> Result<Rc<Endpoint>> {
    let remote = socket::read(params.sockaddr().get())?;
    let sends_id = params.flags().get().unwrap_or(0) & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0;
    let id = if sends_id { worker.client_id } else { 0 };
    let endpoint = worker.own_endpoint(worker.inner.dial(&remote.to_string(), &id.to_le_bytes())?);
    let local = if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    endpoint.sockets.set(Some([SocketAddr::new(local, 0), remote]));
    Ok(endpoint)
}

/// The handle is void from this call on. Until the last endpoint to a peer is closed, closing only flushes.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_close_nbx(endpoint: *const Endpoint, params: Masked<Params>) -> Answer {
    answer(|| {
        // SAFETY: a client uses an endpoint only until it closes it, and nothing here refers to it once it is removed.
        let &Endpoint { worker, inner, ref watcher, .. } = given(unsafe { endpoint.as_ref() }, "endpoint")?;
        let _entered = worker.enter();
        let call = Call::new(worker, params, Kind::Plain);
        worker.inner.cancel(watcher.get());
        let is_last = worker.endpoints.remove(inner.id(), endpoint.cast_mut().cast());
        worker.wakeup.stir();
        if is_last {
            print::log_traffic(inner);
        }
        if params.flags().get().unwrap_or(0) & UCP_EP_CLOSE_FLAG_FORCE == 0 {
            return Ok(call.conclude(if is_last { inner.close() } else { inner.flush() }));
        }
        if is_last {
            inner.abort();
        }
        Ok(call.succeed())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_flush_nbx(endpoint: Option<&Endpoint>, params: Masked<Params>) -> Answer {
    answer(|| {
        let endpoint = given(endpoint, "endpoint")?;
        let _entered = endpoint.worker.enter();
        Ok(endpoint.call(params, Kind::Plain).conclude(endpoint.inner.flush()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_flush_nbx(worker: Option<&'static Worker>, params: Masked<Params>) -> Answer {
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
        worker.wakeup.stir();
        let by_id = worker.endpoints.by_id.borrow();
        for id in worker.endpoints.unfenced.borrow_mut().drain(..) {
            by_id.get(&id).into_iter().flatten().for_each(|alias| alias.is_unfenced.set(false));
            // An endpoint that has failed has nothing left to order, and its operations say why.
            let _ = worker.inner.endpoint(id).fence();
        }
        Ok(())
    })
}
