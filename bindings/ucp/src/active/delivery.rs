//! The way of an active message to its handler.

use std::cell::RefCell;
use std::ptr;

use laneway::Message;

use super::waiting::Waiting;
use super::{ID_BITS, check_id};
use crate::abi::*;
use crate::call::SHORT;
use crate::descriptor::Descriptor;
use crate::status::{Result, invalid};
use crate::worker::Worker;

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

impl Handler {
    fn is_old(self) -> bool {
        matches!(self.callback, Callback::Old(_))
    }

    /// Whether a message's payload waits at the sender, though the handler must be given it whole. Clients take it for
    /// granted that a short one is eager, as it is not when the receiver is full or the payload is on a device.
    pub(super) fn must_fetch(self, message: &Message<'static>) -> bool {
        let origin = Origin::of(message);
        let is_short = message.length() <= SHORT && !origin.has(UCP_AM_SEND_FLAG_RNDV);
        message.payload().is_none() && (self.is_old() || origin.has(UCP_AM_SEND_FLAG_EAGER) || is_short)
    }
}

/// Who sent a message, and to which id with which flags.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub source: laneway::Endpoint<'static>,
    word: u32,
}

impl Origin {
    #[inline(always)]
    pub fn id(self) -> u16 {
        self.word as u16
    }

    #[inline(always)]
    pub fn of(message: &Message<'static>) -> Origin {
        Origin { source: message.source(), word: message.tag() as u32 }
    }

    #[inline(always)]
    fn has(self, flag: u32) -> bool {
        self.word >> ID_BITS & flag != 0
    }
}

pub struct Active {
    handlers: RefCell<Vec<Option<Handler>>>,
    pub waiting: Waiting,
    pub(super) alignment: usize,
}

impl Active {
    pub fn new(params: Masked<WorkerParams>) -> Result<Active> {
        let alignment = params.am_alignment().get().unwrap_or(1).max(1);
        if !alignment.is_power_of_two() {
            return Err(invalid(format_args!("the alignment of active messages, {alignment}, is not a power of two")));
        }
        Ok(Active { handlers: RefCell::default(), waiting: Waiting::default(), alignment })
    }

    #[inline(always)]
    pub(super) fn handler(&self, origin: Origin) -> Option<Handler> {
        *self.handlers.borrow().get(usize::from(origin.id()))?
    }
}

impl Worker {
    pub fn set_handler(&'static self, id: u32, handler: Option<Handler>) -> Result<()> {
        let (id, _entered) = (check_id(id)? as usize, self.enter());
        let mut handlers = self.active.handlers.borrow_mut();
        let length = handlers.len().max(id + 1);
        handlers.resize(length, None);
        if std::mem::replace(&mut handlers[id], handler).is_some() && handler.is_none() {
            self.active.waiting.retired.borrow_mut().insert(id as u16);
        }
        if handler.is_some() && self.active.waiting.release(id as u16) {
            // Any callback handles them first, and this one sees to it that there is one.
            self.inner.ready().then(self.later(|_, _| ()));
            self.wakeup.disarm();
        }
        Ok(())
    }

    #[inline(always)]
    pub fn on_active_message(&'static self, message: Message<'static>) {
        let origin = Origin::of(&message);
        match (self.active.handler(origin), message.payload()) {
            (Some(handler), Some(payload))
                if !self.active.waiting.is_busy()
                    && !handler.keeps_data
                    && !origin.has(UCP_AM_SEND_FLAG_RNDV)
                    && payload.as_ptr().addr() & (self.active.alignment - 1) == 0 =>
            {
                self.call(handler, origin, message.header(), (payload.as_ptr(), payload.len()), 0);
            }
            _ => self.take_in(message),
        }
    }

    /// Calls a handler with a copy of the payload, or with the means to fetch it.
    pub(super) fn deliver(&'static self, handler: Handler, message: Message<'static>) {
        let origin = Origin::of(&message);
        if let Some(payload) = message.payload().filter(|_| handler.is_old() || !origin.has(UCP_AM_SEND_FLAG_RNDV)) {
            if let Ok(descriptor) = Descriptor::copy_of(payload, self.active.alignment) {
                self.deliver_fetched(handler, origin, message.header(), descriptor);
            }
        } else if let Ok(descriptor) = Descriptor::new(0, 1) {
            let header = message.header().to_vec();
            self.lend(handler, origin, &header, descriptor, UCP_AM_RECV_ATTR_FLAG_RNDV, Some(message));
        }
    }

    pub(super) fn deliver_fetched(
        &'static self,
        handler: Handler,
        origin: Origin,
        header: &[u8],
        descriptor: Descriptor,
    ) {
        self.lend(handler, origin, header, descriptor, UCP_AM_RECV_ATTR_FLAG_DATA, None);
    }

    /// Calls a handler with data that it may keep.
    fn lend(
        &'static self,
        handler: Handler,
        origin: Origin,
        header: &[u8],
        descriptor: Descriptor,
        attributes: u64,
        message: Option<Message<'static>>,
    ) {
        let length = message.as_ref().map_or(descriptor.header().length, Message::length);
        descriptor.header().message.set(message);
        descriptor.header().is_on_loan.set(true);
        let status = self.call(handler, origin, header, (descriptor.address(), length), attributes);
        if descriptor.header().is_on_loan.replace(false) && status == UCS_INPROGRESS {
            descriptor.into_address();
        } else if status < UCS_OK
            && let Some(message) = descriptor.header().message.take()
        {
            message.refuse();
        }
    }

    #[inline(always)]
    fn call(
        &'static self,
        handler: Handler,
        origin: Origin,
        header: &[u8],
        data: (*const u8, usize),
        about: u64,
    ) -> Status {
        let mut info = ActiveInfo { recv_attr: about, reply_ep: ptr::null_mut() };
        if origin.has(UCP_AM_SEND_FLAG_REPLY) {
            info.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
            info.reply_ep = self.reply_endpoint(origin.source);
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
