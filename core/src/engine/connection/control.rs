//! Sending control packets, and dispatching those that arrive.

use crate::engine::link::Packet;
use crate::engine::{EndpointKey, Engine, LinkKey, key_of};

use crate::wire::{self, Control, Kind, Violation};

impl Engine {
    /// Queues a control packet, unless the connection has ended.
    pub(in crate::engine) fn tell(&mut self, key: EndpointKey, control: &Control) {
        if let Some(connection) = self.connections.get(key) {
            self.tell_on(connection.control, control);
        }
    }

    pub(super) fn tell_on(&mut self, link: LinkKey, control: &Control) {
        self.push(link, Packet::new(Kind::CONTROL, 0, wire::encode(control)));
    }

    pub(in crate::engine) fn on_control(&mut self, link: LinkKey, control: Control) -> Result<(), Violation> {
        let (key, is_inbound) = (self.links[link].connection, self.links[link].is_inbound);
        if !self.connections.contains_key(key) {
            return Ok(());
        }
        match control {
            Control::Start => self.on_start(key, link)?,
            Control::Setup(setup) => self.on_setup(key, setup)?,
            _ if !is_inbound => return Err(Violation("a control packet is not on the control lane")),

            Control::Close => self.on_close(key),
            Control::Stay => self.on_answer_to_close(key, true)?,
            Control::Bye => self.on_answer_to_close(key, false)?,
            Control::Reopen => self.on_reopen(key),
            Control::Leave => self.on_leave(key),
            Control::AwaitLull(number) => self.on_await_lull(key, number),
            Control::Lull(number) => self.on_lull(key, number),

            Control::Need { whole, header } => self.on_need(key, whole, header)?,
            Control::Grant { credit, full, more_follows } => self.on_grant(key, credit, full, more_follows),
            Control::Reclaim(keep) => self.on_reclaim(key, keep),
            Control::Return(credit) => self.on_return(key, credit)?,

            Control::Want(want) => self.on_want(key, want)?,
            Control::Ready { send, piece, locator } => self.on_ready(key, send, key_of(piece), &locator),
            Control::Pushed { piece } => self.on_pushed(key, key_of(piece)),
            Control::Taken { send, piece } => self.on_taken(key, key_of(send), piece),
            Control::Refuse { piece, staging, scope, reason } => {
                self.on_refuse(key, key_of(piece), staging, scope, &reason)
            }
            Control::Struck { inbound, hop, reason } => self.on_struck(key, inbound, hop, &reason),
            Control::Finish { send, fault } => self.on_finish(key, key_of(send), fault),
            Control::Fetched(sends) => sends.iter().for_each(|&send| self.on_fetched(key, key_of(send))),
            Control::Withdraw { send, fault } => self.on_withdraw(key, send, fault.into()),

            Control::Get { id, region, access } => self.serve_get(key, id, region, &access),
            Control::Atomic { id, region, secret, request } => self.serve_atomic(key, id, region, secret, &request),
            Control::Answer { id, result } => {
                self.on_answer(key, crate::key::RequestKey(id), result.map_err(Into::into))
            }
            Control::Flush => self.on_flush(key)?,
            Control::Flushed(fault) => self.on_flushed(key, fault.map(Into::into))?,
        }
        Ok(())
    }
}
