//! The way of an active message to its handler.
//!
//! An old handler, and any handler of a message that was sent as eager, must be given the whole payload. If that waits
//! at the sender, it is fetched first, and later messages from that peer queue behind it.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ptr;
use std::rc::Rc;

use laneway::{EndpointId, Message};

use super::{ID_BITS, check_id};
use crate::abi::*;
use crate::log;
use crate::parcel::Parcel;
use crate::status::{Result, invalid};
use crate::worker::Worker;

/// How many messages may wait for a handler to be set.
const MOST_EARLY: usize = 1024;

#[derive(Clone, Copy)]
pub enum Callback {
    New(ActiveCallback),
    Old(OldActiveCallback),
}

#[derive(Clone, Copy)]
pub struct Handler {
    pub callback: Callback,
    pub argument: Opaque,
    /// It must always be able to keep the data.
    pub keeps_data: bool,
}

/// Who sent a message, and to which id with which flags.
#[derive(Clone, Copy)]
struct Stamp {
    source: laneway::Endpoint<'static>,
    word: u32,
}

impl Stamp {
    #[inline(always)]
    fn of(message: &Message<'static>) -> Stamp {
        Stamp { source: message.source(), word: message.tag() as u32 }
    }

    #[inline(always)]
    fn has(self, flag: u32) -> bool {
        self.word >> ID_BITS & flag != 0
    }
}

enum Queued {
    Ready(Message<'static>),
    /// With its header, and a place for its payload once that has come or failed to.
    Fetching(Stamp, Vec<u8>, Rc<RefCell<Option<Result<Parcel>>>>),
}

pub struct Active {
    handlers: RefCell<Vec<Option<Handler>>>,
    /// No queue is empty.
    queues: RefCell<HashMap<EndpointId, VecDeque<Queued>>>,
    has_queues: Cell<bool>,
    /// Messages that came before their handler.
    early: RefCell<Vec<Message<'static>>>,
    alignment: usize,
}

impl Active {
    pub fn new(params: Masked<WorkerParams>) -> Result<Active> {
        let alignment = params.am_alignment().get().unwrap_or(1).max(1);
        if !alignment.is_power_of_two() {
            return Err(invalid(format_args!("the alignment of active messages, {alignment}, is not a power of two")));
        }
        let (handlers, queues, has_queues, early) = Default::default();
        Ok(Active { handlers, queues, has_queues, early, alignment })
    }

    pub fn clear(&self) {
        self.queues.take();
        self.early.take();
    }

    #[inline(always)]
    fn handler(&self, stamp: Stamp) -> Option<Handler> {
        *self.handlers.borrow().get(usize::from(stamp.word as u16))?
    }

    /// The first of a peer's queue, unless its payload is still on its way.
    fn pop(&self, source: EndpointId) -> Option<Queued> {
        let mut queues = self.queues.borrow_mut();
        let queue = queues.get_mut(&source)?;
        if matches!(queue.front(), Some(Queued::Fetching(.., payload)) if payload.borrow().is_none()) {
            return None;
        }
        let first = queue.pop_front();
        if queue.is_empty() {
            queues.remove(&source);
            self.has_queues.set(!queues.is_empty());
        }
        first
    }
}

impl Worker {
    pub fn set_handler(&'static self, id: u32, handler: Option<Handler>) -> Result<()> {
        let (id, _entered) = (check_id(id)? as usize, self.enter());
        let mut handlers = self.active.handlers.borrow_mut();
        let length = handlers.len().max(id + 1);
        handlers.resize(length, None);
        handlers[id] = handler;
        if handler.is_some() && !self.active.early.borrow().is_empty() {
            // Callbacks run before the next messages are handled.
            self.nothing().then(self.later(|worker, _| {
                worker.active.early.take().into_iter().for_each(|message| worker.queue_or_dispatch(message));
            }));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn on_active_message(&'static self, message: Message<'static>) {
        if message.payload().is_some() && !self.active.has_queues.get() {
            self.dispatch(message);
        } else {
            self.queue_or_dispatch(message);
        }
    }

    #[inline(never)]
    fn queue_or_dispatch(&'static self, message: Message<'static>) {
        let stamp = Stamp::of(&message);
        let is_old = matches!(self.active.handler(stamp), Some(Handler { callback: Callback::Old(_), .. }));
        let queued = if message.payload().is_none() && (is_old || stamp.has(UCP_AM_SEND_FLAG_EAGER)) {
            self.fetch(message)
        } else if self.active.queues.borrow().contains_key(&stamp.source.id()) {
            Some(Queued::Ready(message))
        } else {
            return self.dispatch(message);
        };
        if let Some(queued) = queued {
            self.active.queues.borrow_mut().entry(stamp.source.id()).or_default().push_back(queued);
            self.active.has_queues.set(true);
        }
    }

    fn fetch(&'static self, message: Message<'static>) -> Option<Queued> {
        let (stamp, header) = (Stamp::of(&message), message.header().to_vec());
        let parcel = Parcel::new(message.length(), self.active.alignment).ok()?;
        let payload = Rc::new(RefCell::new(None));
        let queued = Queued::Fetching(stamp, header, payload.clone());
        // SAFETY: the callback holds the parcel until the request has ended.
        message.receive(unsafe { parcel.raw() }).then(self.later(move |worker, outcome: laneway::Outcome<_>| {
            payload.replace(Some(outcome.map(|_| parcel).map_err(|failed| failed.error.into())));
            worker.drain(stamp.source.id());
        }));
        Some(queued)
    }

    fn drain(&'static self, source: EndpointId) {
        while let Some(queued) = self.active.pop(source) {
            match queued {
                Queued::Ready(message) => self.dispatch(message),
                Queued::Fetching(stamp, header, payload) => {
                    if let Some((handler, Ok(parcel))) = self.active.handler(stamp).zip(payload.take()) {
                        self.lend(handler, stamp, &header, parcel, UCP_AM_RECV_ATTR_FLAG_DATA, None);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn dispatch(&'static self, message: Message<'static>) {
        let stamp = Stamp::of(&message);
        match (self.active.handler(stamp), message.payload()) {
            (Some(handler), Some(payload))
                if !handler.keeps_data
                    && !stamp.has(UCP_AM_SEND_FLAG_RNDV)
                    && payload.as_ptr().addr() & (self.active.alignment - 1) == 0 =>
            {
                self.call(handler, stamp, message.header(), (payload.as_ptr(), payload.len()), 0);
            }
            (handler, _) => self.dispatch_as_parcel(handler, message),
        }
    }

    #[inline(never)]
    fn dispatch_as_parcel(&'static self, handler: Option<Handler>, message: Message<'static>) {
        let stamp = Stamp::of(&message);
        let is_old = matches!(handler, Some(Handler { callback: Callback::Old(_), .. }));
        match (handler, message.payload().filter(|_| is_old || !stamp.has(UCP_AM_SEND_FLAG_RNDV))) {
            (Some(handler), Some(payload)) => {
                if let Ok(parcel) = Parcel::copy_of(payload, self.active.alignment) {
                    self.lend(handler, stamp, message.header(), parcel, UCP_AM_RECV_ATTR_FLAG_DATA, None);
                }
            }
            (Some(handler), None) if !is_old => {
                if let Ok(parcel) = Parcel::new(0, 1) {
                    let header = message.header().to_vec();
                    self.lend(handler, stamp, &header, parcel, UCP_AM_RECV_ATTR_FLAG_RNDV, Some(message));
                }
            }
            (None, _) if self.active.early.borrow().len() < MOST_EARLY => self.active.early.borrow_mut().push(message),
            _ => log::fault(&format_args!("an active message was dropped: id {} has no handler", stamp.word as u16)),
        }
    }

    /// Calls a handler with data that it may keep.
    fn lend(
        &'static self,
        handler: Handler,
        stamp: Stamp,
        header: &[u8],
        parcel: Parcel,
        attributes: u64,
        message: Option<Message<'static>>,
    ) {
        let length = message.as_ref().map_or(parcel.label().length, Message::length);
        parcel.label().message.set(message);
        parcel.label().is_on_loan.set(true);
        let status = self.call(handler, stamp, header, (parcel.address(), length), attributes);
        if parcel.label().is_on_loan.replace(false) && status == UCS_INPROGRESS {
            parcel.into_address();
        }
    }

    #[inline(always)]
    fn call(
        &'static self,
        handler: Handler,
        stamp: Stamp,
        header: &[u8],
        data: (*const u8, usize),
        about: u64,
    ) -> Status {
        let mut info = ActiveInfo { recv_attr: about, reply_ep: ptr::null_mut() };
        if stamp.has(UCP_AM_SEND_FLAG_REPLY) {
            info.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
            info.reply_ep = self.reply_endpoint(stamp.source).handle();
        }
        match handler.callback {
            Callback::New(callback) => callback(handler.argument, header.as_ptr(), header.len(), data.0, data.1, &info),
            Callback::Old(callback) => {
                let flags = if about == 0 { 0 } else { UCP_CB_PARAM_FLAG_DATA };
                callback(handler.argument, data.0, data.1, info.reply_ep, flags)
            }
        }
    }
}
