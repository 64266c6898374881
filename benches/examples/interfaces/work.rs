//! What each operation posts.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use laneway::{AtomicOp, EndpointId, Message, RemoteRegion, Request, Worker};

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

pub type Post<B> = for<'w> fn(&'w Worker, &Partner, u64, B) -> Request<'w, B>;

pub const SEND_BARRIER: Post<()> = |worker, to, _, ()| worker.endpoint(to.endpoint).send(BARRIER, ());
pub const AWAIT_BARRIER: Post<()> = |worker, _, _, ()| worker.receive(BARRIER, ());
pub const FLUSH: Post<()> = |worker, to, _, ()| worker.endpoint(to.endpoint).flush();
pub const FETCH_ADD: Post<()> = |worker, at, message, ()| {
    worker.endpoint(at.endpoint).fetch_atomic(&at.region, at.offset(message), AtomicOp::Add(0_u64))
};

/// What the sender of an operation's bytes posts, if anything.
pub fn output(operation: &str) -> Option<Post<Vec<u8>>> {
    Some(match operation {
        "tag" => |worker, to, _, bytes| worker.endpoint(to.endpoint).send(DATA, bytes),
        "am" => |worker, to, message, bytes| {
            worker.endpoint(to.endpoint).send_active(HANDLER, &to.offset(message).to_ne_bytes(), bytes)
        },
        "stream" => |worker, to, _, bytes| worker.endpoint(to.endpoint).write(bytes),
        "put" => |worker, to, message, bytes| worker.endpoint(to.endpoint).put(&to.region, to.offset(message), bytes),
        _ => return None,
    })
}

/// The same for their receiver.
pub fn input(operation: &str) -> Option<Post<Vec<u8>>> {
    Some(match operation {
        "tag" => |worker, _, _, bytes| worker.receive(DATA, bytes),
        "stream" => |worker, from, _, bytes| worker.endpoint(from.endpoint).read_exact(bytes),
        "get" => |worker, at, message, bytes| worker.endpoint(at.endpoint).get(&at.region, at.offset(message), bytes),
        _ => return None,
    })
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
