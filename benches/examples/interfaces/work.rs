//! What each operation posts.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use laneway::{AtomicOp, EndpointId, Message, RemoteRegion, Request, Source, Worker};

const DATA: u64 = 1;
const BARRIER: u64 = 2;
const HANDLER: u32 = 1;

/// The other side, and its region, which has a slot for each message of a window.
pub struct Partner {
    pub endpoint: EndpointId,
    pub region: RemoteRegion,
    pub size: u64,
    pub window: u64,
}

impl Partner {
    fn offset(&self, message: u64) -> u64 {
        (message & (self.window - 1)) * self.size
    }
}

/// Starts an operation on the message with some number.
pub trait Post<B: Source>: for<'w> Fn(&'w Worker, &Partner, u64, B) -> Request<'w, B> + Copy + Send + 'static {}

impl<B: Source, F> Post<B> for F where
    F: for<'w> Fn(&'w Worker, &Partner, u64, B) -> Request<'w, B> + Copy + Send + 'static
{
}

pub fn send_barrier<'w>(worker: &'w Worker, to: &Partner, _: u64, (): ()) -> Request<'w, ()> {
    worker.endpoint(to.endpoint).send(BARRIER, ())
}

pub fn await_barrier<'w>(worker: &'w Worker, _: &Partner, _: u64, (): ()) -> Request<'w, ()> {
    worker.receive(BARRIER, ())
}

pub fn flush<'w>(worker: &'w Worker, to: &Partner, _: u64, (): ()) -> Request<'w, ()> {
    worker.endpoint(to.endpoint).flush()
}

#[inline]
pub fn fetch_add<'w>(worker: &'w Worker, at: &Partner, message: u64, (): ()) -> Request<'w, ()> {
    worker.endpoint(at.endpoint).fetch_atomic(&at.region, at.offset(message), AtomicOp::Add(0_u64))
}

#[inline]
pub fn send<'w>(worker: &'w Worker, to: &Partner, _: u64, bytes: Vec<u8>) -> Request<'w, Vec<u8>> {
    worker.endpoint(to.endpoint).send(DATA, bytes)
}

#[inline]
pub fn receive<'w>(worker: &'w Worker, _: &Partner, _: u64, bytes: Vec<u8>) -> Request<'w, Vec<u8>> {
    worker.receive(DATA, bytes)
}

#[inline]
pub fn send_active<'w>(worker: &'w Worker, to: &Partner, message: u64, bytes: Vec<u8>) -> Request<'w, Vec<u8>> {
    worker.endpoint(to.endpoint).send_active(HANDLER, &to.offset(message).to_ne_bytes(), bytes)
}

#[inline]
pub fn write<'w>(worker: &'w Worker, to: &Partner, _: u64, bytes: Vec<u8>) -> Request<'w, Vec<u8>> {
    worker.endpoint(to.endpoint).write(bytes)
}

#[inline]
pub fn read<'w>(worker: &'w Worker, from: &Partner, _: u64, bytes: Vec<u8>) -> Request<'w, Vec<u8>> {
    worker.endpoint(from.endpoint).read_exact(bytes)
}

#[inline]
pub fn put<'w>(worker: &'w Worker, to: &Partner, message: u64, bytes: Vec<u8>) -> Request<'w, Vec<u8>> {
    worker.endpoint(to.endpoint).put(&to.region, to.offset(message), bytes)
}

#[inline]
pub fn get<'w>(worker: &'w Worker, at: &Partner, message: u64, bytes: Vec<u8>) -> Request<'w, Vec<u8>> {
    worker.endpoint(at.endpoint).get(&at.region, at.offset(message), bytes)
}

/// How many active messages have landed.
pub static LANDED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The buffers in which they land, by their headers. One is empty while it is being received into.
    pub static SLOTS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub fn serve_active_messages(worker: &Worker) {
    let count = || LANDED.store(LANDED.load(Relaxed) + 1, Release);
    worker.set_handler(HANDLER, move |_, message: Message| {
        let (header, size) = (message.header().try_into().expect("the header is an offset"), message.length());
        let slot = usize::from_ne_bytes(header) / size;
        let mut buffer = SLOTS.with_borrow_mut(|slots| std::mem::take(&mut slots[slot]));
        buffer.resize(size, 0);
        let land = move |buffer| {
            SLOTS.with_borrow_mut(|slots| slots[slot] = buffer);
            count();
        };
        if let Some(payload) = message.payload() {
            buffer.copy_from_slice(payload);
            land(buffer);
        } else {
            message.receive(buffer).then(move |_, outcome| land(outcome.expect("the payload lands").buffer));
        }
    });
}
