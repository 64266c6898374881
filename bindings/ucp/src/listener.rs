//! Listeners, and the connection requests that come to them.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::{Rc, Weak};

use laneway::Incoming;

use crate::abi::*;
use crate::endpoint::Endpoint;
use crate::socket;
use crate::status::{Failure, Result, given, invalid, status};
use crate::worker::Worker;

pub struct Listener {
    worker: &'static Worker,
    inner: laneway::Listener<'static>,
    handler: ConnectionHandler,
    /// The handler is given endpoints, and has no say.
    accepts_all: bool,
}

/// A worker's listeners. A client's handle points into this.
#[derive(Default)]
pub struct Listeners(RefCell<Vec<Rc<Listener>>>);

impl Listeners {
    pub fn clear(&self) {
        self.0.take();
    }
}

/// A connection request.
pub struct ConnectionRequest {
    incoming: Incoming<'static>,
    sockets: [SocketAddr; 2],
    /// Dropped last.
    pub sharing: Sharing,
}

/// Lets another thread enter a listener's worker.
pub struct Sharing(pub &'static Worker);

impl Drop for Sharing {
    fn drop(&mut self) {
        self.0.unshare();
    }
}

impl ConnectionRequest {
    /// # Safety
    /// `handle` must be null, or a connection request that has not been answered.
    pub unsafe fn take(handle: Opaque) -> Option<ConnectionRequest> {
        // SAFETY: the handler was given a box.
        (!handle.is_null()).then(|| *unsafe { Box::from_raw(handle.cast()) })
    }

    /// Both workers must have been entered.
    pub fn accept_on(self, worker: &'static Worker) -> Result<Rc<Endpoint>> {
        let endpoint = worker.own_endpoint(self.incoming.accept_on(&worker.inner)?);
        endpoint.sockets.set(Some(self.sockets));
        Ok(endpoint)
    }
}

/// Hands the waiting connection requests to the client, which may destroy the listener at any of them.
fn serve(weak: Weak<Listener>) {
    while let Some(listener) = weak.upgrade() {
        let Listener { worker, handler, accepts_all, .. } = *listener;
        let Some(incoming) = listener.inner.try_next() else {
            return listener.inner.ready().then(worker.later(move |_, _| serve(weak)));
        };
        let peer = incoming.peer().parse().unwrap_or(SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)));
        let sockets = [incoming.local_address().unwrap_or(listener.inner.address()), peer];
        worker.share();
        let request = ConnectionRequest { incoming, sockets, sharing: Sharing(worker) };
        drop(listener);
        let connection = if accepts_all {
            request.accept_on(worker).ok().map(|endpoint| endpoint.handle())
        } else {
            Some(Box::into_raw(Box::new(request)).cast())
        };
        handler.cb.zip(connection).inspect(|&(callback, connection)| callback(connection, handler.arg));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_create(
    worker: Option<&'static Worker>,
    params: Masked<ListenerParams>,
    handle: Place<*const Listener>,
) -> Status {
    status(|| {
        let worker = given(worker, "worker")?;
        let (handler, accepts_all) = match (params.conn_handler().get(), params.accept_handler().get()) {
            (Some(handler), None) if handler.cb.is_some() => (handler, false),
            (None, Some(handler)) if handler.cb.is_some() => (handler, true),
            _ => return Err(invalid("a listener needs one handler: for connection requests, or for endpoints")),
        };
        let address = socket::read(params.sockaddr().get())?;
        let _entered = worker.enter();
        let inner = worker.inner.listen(&address.to_string()).map_err(|error| match error {
            // Clients take this status to mean that the port is in use, and try another.
            laneway::Error::Failed(cause) => Failure::new(UCS_ERR_BUSY, cause),
            error => error.into(),
        })?;
        let listener = Rc::new(Listener { worker, inner, handler, accepts_all });
        serve(Rc::downgrade(&listener));
        handle.set(Rc::as_ptr(&listener));
        worker.listeners.0.borrow_mut().push(listener);
        worker.wakeup.disarm();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: *const Listener) {
    // SAFETY: a client uses a listener only until it destroys it.
    let Some(&Listener { worker, .. }) = (unsafe { listener.as_ref() }) else { return };
    let _entered = worker.enter();
    worker.listeners.0.borrow_mut().retain(|other| Rc::as_ptr(other) != listener);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(listener: Option<&Listener>, attributes: Masked<ListenerAttributes>) -> Status {
    status(|| given(listener, "listener").map(|it| socket::write(it.inner.address(), attributes.sockaddr())))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(_listener: Opaque, request: Option<Box<ConnectionRequest>>) -> Status {
    status(|| {
        let request = given(request, "connection request")?;
        let _entered = request.sharing.0.enter();
        Ok(request.incoming.reject(&[])?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    request: Option<&ConnectionRequest>,
    attributes: Masked<ConnectionRequestAttributes>,
) -> Status {
    status(|| {
        let request = given(request, "connection request")?;
        socket::write(request.sockets[1], attributes.client_address());
        attributes.client_id().set(request.incoming.private_data().try_into().map_or(0, u64::from_le_bytes));
        Ok(())
    })
}
