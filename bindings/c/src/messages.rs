//! Tagged messages, active messages and streams.

use std::ffi::c_void;

use laneway::Selector;

use crate::arguments::{Bytes, Theirs, bytes, null, output};
use crate::buffer::Way;
use crate::endpoint::Endpoint;
use crate::options::{FLAG_EXACT, FLAG_SYNCHRONOUS, Kind, OF_BUFFERS, Options, Post};
use crate::request::Request;
use crate::status::{OK, PENDING, Status};
use crate::worker::{Stage, Worker};

/// The mask that matches one tag alone.
#[expect(dead_code, reason = "only the header has it")]
pub const WHOLE_TAG: u64 = u64::MAX;

/// A message that has arrived and has no buffer yet. What it points to is valid until it is received or discarded.
#[repr(C)]
pub struct Message {
    /// Names it on its worker; zero from a probe.
    pub id: u64,
    /// The endpoint that it came by, on which to reply.
    pub source: Endpoint,
    /// Its tag, or its handler's id.
    pub tag: u64,
    /// The length of its payload.
    pub length: usize,
    /// Its payload. Null from a probe, and if that waits at the sender until it is received, as a large one does.
    pub payload: *const c_void,
    /// An active message's header.
    pub header: Bytes,
    /// Zero.
    pub reserved: [u64; 2],
}

/// Takes an active message, in a call that makes progress. It may use the worker freely, even to wait.
///
/// If it answers zero, a message that it has not received is discarded. Otherwise the message is kept, for a later
/// [`laneway_receive_message`] or [`laneway_discard`].
pub type Handler = Option<unsafe extern "C" fn(worker: *mut Worker, message: *const Message, user: *mut c_void) -> i32>;

impl Message {
    /// Puts a message in the worker's table. What it lends is on the heap, and does not move with it.
    #[inline]
    fn kept(worker: &Worker, message: laneway::Message<'static>) -> Message {
        Message {
            source: Endpoint::of(worker, message.source().id()),
            tag: message.tag(),
            length: message.length(),
            payload: message.payload().map_or(std::ptr::null(), |payload| payload.as_ptr().cast()),
            header: Bytes::of(message.header()),
            reserved: [0; 2],
            id: worker.messages.insert(message),
        }
    }
}

/// Sends a tagged message. Messages of each kind arrive in the order in which they were sent. A send that has ended
/// arrives with no further call; a large one ends only once it has been received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_send(
    worker: *mut Worker,
    endpoint: Endpoint,
    tag: u64,
    data: *const c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Output(OF_BUFFERS | FLAG_SYNCHRONOUS), |post| {
            let to = endpoint.on(post.worker)?;
            post.start(
                (Way::From, data, length),
                #[inline(always)]
                move |buffer| match post.has(FLAG_SYNCHRONOUS) {
                    true => to.send_synchronous(tag, buffer),
                    false => to.send(tag, buffer),
                },
            )
        })
    }
}

/// Receives the oldest message whose tag equals `tag` in the bits of `mask`: from one peer, and then it fails if that
/// peer dies or closes first, or from [`ANYONE`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_receive(
    worker: *mut Worker,
    endpoint: Endpoint,
    tag: u64,
    mask: u64,
    data: *mut c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Input(OF_BUFFERS), |post| {
            let (from, tags) = (endpoint.unless_anyone(post.worker)?, Selector::masked(tag, mask));
            post.start(
                (Way::Into, data, length),
                #[inline(always)]
                move |buffer| match from {
                    Some(from) => from.receive(tags, buffer),
                    None => post.worker.inner().receive(tags, buffer),
                },
            )
        })
    }
}

/// Describes the message that such a receive would match now, or answers [`PENDING`]. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_probe(
    worker: *mut Worker,
    endpoint: Endpoint,
    tag: u64,
    mask: u64,
    message: *mut Message,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (from, message) = (endpoint.unless_anyone(worker)?, output(message, "message")?);
            let tags = Selector::masked(tag, mask);
            let found = from.map_or_else(|| worker.inner().probe(tags), |from| from.probe(tags));
            let Some(laneway::Probe { tag, length, source, .. }) = found else { return Ok(PENDING) };
            let (source, payload, header) = (Endpoint::of(worker, source), std::ptr::null(), Bytes::of(&[]));
            message.write(Message { id: 0, source, tag, length, payload, header, reserved: [0; 2] });
            Ok(OK)
        })
    }
}

/// Like [`laneway_probe`], and takes the message, so that nothing else can match it. Receive it or discard it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_claim(
    worker: *mut Worker,
    endpoint: Endpoint,
    tag: u64,
    mask: u64,
    message: *mut Message,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Worker::call(worker, |worker| {
            let (from, message) = (endpoint.unless_anyone(worker)?, output(message, "message")?);
            let tags = Selector::masked(tag, mask);
            let found = from.map_or_else(|| worker.inner().claim(tags), |from| from.claim(tags));
            Ok(found.map(|found| message.write(Message::kept(worker, found))).map_or(PENDING, |_| OK))
        })
    }
}

/// Receives the payload of the claimed or active message `id`, wherever that is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_receive_message(
    worker: *mut Worker,
    id: u64,
    data: *mut c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Input(OF_BUFFERS), |post| {
            let (buffer, owner) = post.describe(Way::Into, data, length)?;
            Ok(post.keep(post.worker.messages.remove(id, "id")?.receive(buffer), owner))
        })
    }
}

/// Discards the claimed or active message `id`. Its sender succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_discard(worker: *mut Worker, id: u64) -> Status {
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, |worker| worker.messages.remove(id, "id").map(|_| OK)) }
}

/// Sets or replaces the handler of the active messages with this id. Until it has one, an id's messages wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_set_handler(
    worker: *mut Worker,
    id: u32,
    handler: Handler,
    user: *mut c_void,
) -> Status {
    let (theirs, user) = (Theirs::new(worker), Theirs::new(user));
    let set = |worker: &Worker| {
        let handler = handler.ok_or_else(|| null("handler"))?;
        worker.inner().set_handler(id, move |_, message| {
            // SAFETY: a handler runs only within a call on the worker, and the caller vouched for the function. The
            // message borrows the inner worker, which stays in place until the table is emptied for closing; one that
            // comes after that is taken out again here.
            unsafe {
                let worker = &*theirs.get();
                let message = std::mem::transmute::<laneway::Message<'_>, laneway::Message<'static>>(message);
                let message = Message::kept(worker, message);
                if handler(theirs.get(), &message, user.get()) == 0 || worker.stage.get() == Stage::Closing {
                    worker.messages.take(message.id);
                }
            }
        });
        Ok(OK)
    };
    // SAFETY: the caller vouches for the worker.
    unsafe { Worker::call(worker, set) }
}

/// Removes an id's handler, after which its messages wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_remove_handler(worker: *mut Worker, id: u32) -> Status {
    // SAFETY: the caller vouches for the worker.
    unsafe {
        Worker::call(worker, |worker| {
            worker.inner().remove_handler(id);
            Ok(OK)
        })
    }
}

/// Sends an active message to the peer's handler `id`. The header, at most 1 MiB, is copied during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_send_active(
    worker: *mut Worker,
    endpoint: Endpoint,
    id: u32,
    header: *const c_void,
    header_length: usize,
    data: *const c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Output(OF_BUFFERS), |post| {
            let (to, header) = (endpoint.on(post.worker)?, bytes(header, header_length, "header")?);
            post.start(
                (Way::From, data, length),
                #[inline(always)]
                move |buffer| to.send_active(id, header, buffer),
            )
        })
    }
}

/// Appends to the endpoint's byte stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_write(
    worker: *mut Worker,
    endpoint: Endpoint,
    data: *const c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Output(OF_BUFFERS), |post| {
            let to = endpoint.on(post.worker)?;
            post.start(
                (Way::From, data, length),
                #[inline(always)]
                move |buffer| to.write(buffer),
            )
        })
    }
}

/// Receives what has arrived of the peer's stream, once that is at least a byte. At the stream's end it fails with
/// [`ERROR_PEER_CLOSED`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_read(
    worker: *mut Worker,
    endpoint: Endpoint,
    data: *mut c_void,
    length: usize,
    options: *const Options,
    request: *mut Request,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        Post::run(worker, options, request, Kind::Input(OF_BUFFERS | FLAG_EXACT), |post| {
            let from = endpoint.on(post.worker)?;
            post.start(
                (Way::Into, data, length),
                #[inline(always)]
                move |buffer| match post.has(FLAG_EXACT) {
                    true => from.read_exact(buffer),
                    false => from.read(buffer),
                },
            )
        })
    }
}
