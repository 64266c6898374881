//! Sending a tagged message, an active one or a part of a stream.

use laneway::raw::{Outgoing, Posted};

use crate::abi::*;
use crate::call::{Data, describe_generic, held};
use crate::endpoint::Endpoint;
use crate::generic::{Fragment, Session};
use crate::request::Kind;
use crate::status::{Result, StatusPointer};

impl Endpoint {
    /// Sends one run of host memory as one frame, if that needs neither a request nor a lock.
    #[inline(always)]
    pub fn send_short(
        &self,
        message: Outgoing,
        memory: Memory,
        count: usize,
        params: Masked<Params>,
    ) -> Option<StatusPointer> {
        let (address, length) = self.call(params, Kind::Plain).plain(Data::source(memory, count))?;
        // SAFETY: the client's memory is valid during the call.
        self.send_frame(message, unsafe { std::slice::from_raw_parts(address, length) }, params)
    }

    #[inline(always)]
    fn send_frame(&self, message: Outgoing, bytes: &[u8], params: Masked<Params>) -> Option<StatusPointer> {
        if !self.call(params, Kind::Plain).may_end_at_once() {
            return None;
        }
        // SAFETY: a client's handle ends as its endpoint is closed, and the log is this library's.
        match unsafe { self.direct.try_send(message, bytes) } {
            Posted::Done => Some(StatusPointer::of(UCS_OK)),
            Posted::Pending => Some(self.await_frame(bytes.len(), params)),
            Posted::Busy => None,
        }
    }

    #[inline(never)]
    fn await_frame(&self, length: usize, params: Masked<Params>) -> StatusPointer {
        self.call(params, Kind::Plain).conclude(self.direct.pending(length))
    }

    /// Sends data of any type.
    #[inline(always)]
    pub fn send(
        &self,
        message: Outgoing,
        header: &[u8],
        memory: Memory,
        count: usize,
        params: Masked<Params>,
    ) -> Result<StatusPointer> {
        let (call, data) = (self.call(params, Kind::Plain), Data::source(memory, count));
        if call.is_forced() {
            return call.send_now(memory, count, move |data| self.direct.send(message, header, data));
        }
        if header.is_empty() && call.datatype() & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
            return self.send_generic(message, data, params);
        }
        call.post(
            data,
            #[inline(always)]
            move |data| self.direct.send(message, header, data),
        )
    }

    /// Packs a short one on the stack, as MPI's derived datatypes mostly are.
    #[inline(never)]
    fn send_generic(&self, message: Outgoing, data: Data, params: Masked<Params>) -> Result<StatusPointer> {
        let (_entered, call) = (self.worker.enter(), self.call(params, Kind::Plain));
        let (buffer, finish) = match Session::start(call.datatype(), data)? {
            Some(session) if session.is_short() => {
                let mut room = Fragment::uninit();
                let bytes = session.pack_all(&mut room);
                if let Some(sent) = self.send_frame(message, bytes, params) {
                    return Ok(sent);
                }
                held(bytes.to_vec(), |completion| completion)?
            }
            Some(session) => describe_generic(session, false, Ok)?,
            None => call.describe(data, None)?,
        };
        Ok(call.conclude_with(self.direct.send(message, &[], buffer), finish))
    }
}
