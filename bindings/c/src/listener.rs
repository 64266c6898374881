//! Connecting by host name and port.

use std::ffi::{c_char, c_void};

use crate::arguments::{Bytes, bytes, output, text};
use crate::endpoint::Endpoint;
use crate::status::{OK, PENDING, Status, c_string, invalid};
use crate::worker::Worker;

/// Names a listener on its worker.
pub type Listener = u64;

/// A connection request, which must be accepted or rejected. What it points to is valid until then.
#[repr(C)]
pub struct Incoming {
    /// Names it on its worker.
    pub id: u64,
    /// The socket address that it came from.
    pub peer: *const c_char,
    /// What the peer passed to [`laneway_dial`].
    pub private_data: Bytes,
    /// Zero.
    pub reserved: [u64; 2],
}

/// Listens at "host:port". The host is a name, an IPv4 address or a bracketed IPv6 address; port 0 picks one. `bound`
/// gets the address in the same form, valid as long as the listener.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_listen(
    worker: *mut Worker,
    address: *const c_char,
    listener: *mut Listener,
    bound: *mut *const c_char,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (listener, bound) = (output(listener, "listener")?, output(bound, "bound")?);
            let made = worker.inner().listen(text(address, "address")?)?;
            let address = c_string(made.address());
            let number = *listener.write(worker.listeners.insert((made, address)));
            bound.write(worker.listeners.with(number, "listener", |(_, address)| address.as_ptr())?);
            Ok(OK)
        })
    }
}

/// Stops a listener, and turns away the requests that it still holds. Its endpoints stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_unlisten(worker: *mut Worker, listener: Listener) -> Status {
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| worker.listeners.remove(listener, "listener").map(|_| OK)) }
}

/// Takes a listener's oldest connection request, or answers [`PENDING`]. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_next_incoming(
    worker: *mut Worker,
    listener: Listener,
    incoming: *mut Incoming,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let incoming = output(incoming, "incoming")?;
            let Some(next) = worker.listeners.with(listener, "listener", |(it, _)| it.try_next())? else {
                return Ok(PENDING);
            };
            let peer = c_string(next.peer());
            // Boxed, so that what C is lent stays in place as the table grows.
            let id = worker.incoming.insert((Box::new(next), peer));
            incoming.write(worker.incoming.with(id, "incoming", |(next, peer)| Incoming {
                id,
                peer: peer.as_ptr(),
                private_data: Bytes::of(next.private_data()),
                reserved: [0; 2],
            })?);
            Ok(OK)
        })
    }
}

/// Accepts the connection request `id`, with up to 4 KiB of private data for the peer. Close the endpoint when
/// done with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_accept(
    worker: *mut Worker,
    id: u64,
    data: *const c_void,
    length: usize,
    endpoint: *mut Endpoint,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            // It may be the request's own private data, which goes with the request.
            let (data, endpoint) = (private_data(data, length)?, output(endpoint, "endpoint")?);
            endpoint.write(Endpoint::of(worker, worker.incoming.remove(id, "id")?.0.accept(&data)?.id()));
            Ok(OK)
        })
    }
}

/// Rejects the connection request `id`, with up to 4 KiB of private data for the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_reject(worker: *mut Worker, id: u64, data: *const c_void, length: usize) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let data = private_data(data, length)?;
            worker.incoming.remove(id, "id")?.0.reject(&data).map(|()| OK)
        })
    }
}

/// A copy of the caller's private data. Too much is refused here, while the connection request is still the caller's.
unsafe fn private_data(data: *const c_void, length: usize) -> laneway::Result<Vec<u8>> {
    const LONGEST: usize = 4096;
    if length > LONGEST {
        return Err(invalid(format_args!("private data is at most {LONGEST} bytes, not {length}")));
    }
    // SAFETY: the caller vouches for the bytes.
    unsafe { bytes(data, length, "data") }.map(<[u8]>::to_vec)
}

/// Connects to a listener at "host:port", and hands it up to 4 KiB of private data. Only looking a name up can block.
/// Once accepted, the endpoint uses the best lanes that the two workers have. Each call makes a new endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_dial(
    worker: *mut Worker,
    address: *const c_char,
    data: *const c_void,
    length: usize,
    endpoint: *mut Endpoint,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (data, endpoint) = (bytes(data, length, "data")?, output(endpoint, "endpoint")?);
            endpoint.write(Endpoint::of(worker, worker.inner().dial(text(address, "address")?, data)?.id()));
            Ok(OK)
        })
    }
}
