//! Calls on a port.

use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::{Domain, call};
use crate::abi::{self, Array, Bytes, Event, Handle, SocketAddress, Status, Table};
use crate::{
    Armed, Atomic, Class, Code, Combination, Error, Head, Key, LinkId, Operand, Piece, Posted, Reduction, Result, Span,
    Token,
};

/// A plugin's open [`Port`](crate::Port), of either role. A call that its role lacks is unsupported.
///
/// A link's number must be one that the port gave out. It is safe to use after the link has ended.
pub struct Port {
    handle: Handle,
    /// A copy, so that a call follows no pointer but the function's.
    table: Table,
    domain: Arc<Domain>,
}

// SAFETY: the ABI lets a port move between threads, and every call takes `&mut self` or only reads a constant.
unsafe impl Send for Port {}

impl Port {
    /// # Safety
    /// `handle` must be an open port of `domain`, with no other owner.
    pub(super) unsafe fn new(domain: Arc<Domain>, handle: Handle) -> Port {
        Port { handle, table: domain.table, domain }
    }

    /// The port's domain.
    pub fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    /// See [`Port::poll`](crate::Port::poll). Returns how many of `events`, which are at least 8, it filled.
    pub fn poll(&mut self, events: &mut [Event], thorough: bool) -> Result<usize> {
        // SAFETY: the two have one layout, and a poll writes only whole events. The port is open, or else polls nothing.
        let polled =
            unsafe { self.poller().poll(&mut *(ptr::from_mut(events) as *mut [MaybeUninit<Event>]), thorough) };
        usize::try_from(polled).ok().filter(|&count| count <= events.len()).ok_or_else(|| self.poll_error(polled))
    }

    /// What polls it with the fewest loads. See [`Poller`].
    pub fn poller(&self) -> Poller {
        Poller { port: self.handle, poll: self.table.poll.unwrap_or(always_idle) }
    }

    /// The error that a [`Poller`] has just answered with.
    pub fn poll_error(&self, status: Status) -> Error {
        self.table.error(status)
    }

    /// Closes the port now, so that it touches no more memory. Every later call is unsupported.
    pub fn shut(&mut self) {
        // SAFETY: the port is open unless its table is empty, and zeros make an empty table.
        unsafe {
            self.table.close_port.inspect(|close| close(self.handle));
            self.table = std::mem::zeroed();
        }
    }

    /// See [`Port::descriptor`](crate::Port::descriptor).
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the port is open, and keeps its descriptor open as long as it is.
        unsafe {
            let descriptor = call!(self.table, descriptor(self.handle));
            (descriptor >= 0).then(|| BorrowedFd::borrow_raw(descriptor))
        }
    }

    /// See [`Port::arm`](crate::Port::arm).
    pub fn arm(&mut self) -> Result<Armed> {
        let mut deadline = u64::MAX;
        // SAFETY: the port is open.
        Ok(match self.table.posted(unsafe { call!(self.table, arm(self.handle, &mut deadline)) })? {
            Posted::Done => Armed::Asleep((deadline != u64::MAX).then(|| Duration::from_nanos(deadline))),
            Posted::Pending | Posted::Busy => Armed::Busy,
        })
    }

    /// See [`Transport::address`](crate::Transport::address).
    pub fn address(&self) -> &[u8] {
        // SAFETY: the port is open, and its address lasts as long.
        self.table.address.map_or(&[], |address| unsafe { address(self.handle).as_slice() })
    }

    /// See [`Transport::reaches`](crate::Transport::reaches).
    pub fn reaches(&mut self, address: &[u8]) -> Result<()> {
        // SAFETY: the port is open.
        self.table
            .reaches
            .map_or(Ok(()), |reaches| self.table.done(unsafe { reaches(self.handle, Bytes::new(address)) }))
    }

    /// See [`Transport::connect`](crate::Transport::connect).
    pub fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        // SAFETY: the port is open.
        self.new_link(LinkId::MAX, |link| unsafe { call!(self.table, connect(self.handle, Bytes::new(address), link)) })
    }

    /// See [`Transport::setup`](crate::Transport::setup).
    pub fn setup(&mut self, link: Option<LinkId>, message: &[u8]) -> Result<LinkId> {
        // SAFETY: the port is open.
        let setup = |link: *mut LinkId| unsafe { call!(self.table, setup(self.handle, Bytes::new(message), link)) };
        self.new_link(link.unwrap_or(LinkId::MAX), setup)
    }

    /// See [`Transport::dial`](crate::Transport::dial).
    pub fn dial(&mut self, address: SocketAddr) -> Result<LinkId> {
        // SAFETY: the port is open.
        self.new_link(LinkId::MAX, |link| unsafe { call!(self.table, dial(self.handle, &address.into(), link)) })
    }

    /// See [`Transport::dial_from`](crate::Transport::dial_from).
    pub fn dial_from(&mut self, address: SocketAddr, from: SocketAddr) -> Result<LinkId> {
        let (to, from) = (&address.into(), &from.into());
        // SAFETY: the port is open.
        self.new_link(LinkId::MAX, |link| unsafe { call!(self.table, dial_from(self.handle, to, from, link)) })
            .map_err(or_lacks("the plugin cannot dial from a chosen local address; leave it unset, or use tcp"))
    }

    /// See [`Transport::local_address`](crate::Transport::local_address).
    pub fn local_address(&mut self, link: LinkId) -> Result<SocketAddr> {
        let mut address = SocketAddress::default();
        // SAFETY: the port is open.
        let status = unsafe { call!(self.table, local_address(self.handle, link, &mut address)) };
        self.table.done(status).map_err(or_lacks("the plugin cannot tell a link's local socket address; tcp can"))?;
        Ok(address.into())
    }

    fn new_link(&self, mut link: LinkId, make: impl FnOnce(*mut LinkId) -> Status) -> Result<LinkId> {
        self.table.done(make(&mut link))?;
        if link < abi::MAX_LINKS { Ok(link) } else { Err(Code::Failed.because("the plugin's link number is too high")) }
    }

    /// See [`Transport::listen`](crate::Transport::listen).
    pub fn listen(&mut self, listener: u64, address: SocketAddr) -> Result<SocketAddr> {
        let mut address = SocketAddress::from(address);
        // SAFETY: the port is open.
        self.table.done(unsafe { call!(self.table, listen(self.handle, listener, &mut address)) })?;
        Ok(address.into())
    }

    /// See [`Transport::unlisten`](crate::Transport::unlisten).
    pub fn unlisten(&mut self, listener: u64) {
        // SAFETY: the port is open.
        self.table.unlisten.inspect(|unlisten| unsafe { unlisten(self.handle, listener) });
    }

    /// See [`Transport::close`](crate::Transport::close).
    pub fn close(&mut self, link: LinkId, graceful: bool) {
        // SAFETY: the port is open.
        self.table.close.inspect(|close| unsafe { close(self.handle, link, graceful.into()) });
    }

    /// See [`Transport::send`](crate::Transport::send). An error reads as busy, and [`Port::reserve`] then names it.
    #[inline]
    pub fn send(&mut self, link: LinkId, head: Head, data: &[u8], may_hold: bool) -> Posted {
        // SAFETY: the port is open, and borrowed for the call.
        unsafe { self.sender(link).send(head, data, may_hold) }
    }

    /// All that [`Port::send`] needs for one link, for a host to keep where it costs no look-up.
    #[inline]
    pub fn sender(&self, link: LinkId) -> Sender {
        Sender { port: self.handle, link, send: self.table.send.unwrap_or(always_busy) }
    }

    /// See [`Transport::reserve`](crate::Transport::reserve). The room is at most `wanted`, and may be uninitialised.
    #[inline]
    pub fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<Span>> {
        let mut room = Span { address: ptr::null_mut(), length: 0 };
        // SAFETY: the port is open.
        match self.table.posted(unsafe { call!(self.table, reserve(self.handle, link, wanted, &mut room)) })? {
            Posted::Done if room.length >= wanted.min(abi::MIN_FRAME) => {
                Ok(Some(Span { length: room.length.min(wanted), ..room }))
            }
            Posted::Busy => Ok(None),
            _ => Err(Code::Failed.because("the plugin reserved less than a frame")),
        }
    }

    /// See [`Transport::commit`](crate::Transport::commit).
    ///
    /// # Safety
    /// The last call must have reserved at least `length` bytes on this link, and they must have been written.
    #[inline]
    pub unsafe fn commit(&mut self, link: LinkId, head: Head, length: usize, may_hold: bool) -> Result<Posted> {
        // SAFETY: the port is open, and the caller vouches for the room.
        self.table.posted(unsafe { call!(self.table, commit(self.handle, link, head, length, may_hold.into())) })
    }

    /// See [`Transport::send_bulk`](crate::Transport::send_bulk).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn send_bulk(
        &mut self,
        link: LinkId,
        head: Head,
        prefix: &[u8],
        body: &[Span],
        token: Token,
    ) -> Result<Posted> {
        let (prefix, first, count) = (Bytes::new(prefix), body.as_ptr(), body.len());
        // SAFETY: the port is open, and the caller vouches for the memory.
        self.table.posted(unsafe { call!(self.table, send_bulk(self.handle, link, head, prefix, first, count, token)) })
    }

    /// See [`Transport::place`](crate::Transport::place).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn place(&mut self, link: LinkId, into: &[Span], token: Token) -> Result<()> {
        // SAFETY: the port is open, and the caller vouches for the memory.
        self.table.done(unsafe { call!(self.table, place(self.handle, link, into.as_ptr(), into.len(), token)) })
    }

    /// See [`Transport::offer`](crate::Transport::offer).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn offer(&mut self, link: LinkId, from: &[Span], class: &Class, token: Token) -> Result<Option<Key>> {
        let (first, count, mut ticket) = (from.as_ptr(), from.len(), Key::EMPTY);
        // SAFETY: the port is open, and the caller vouches for the memory.
        let status = unsafe { call!(self.table, offer(self.handle, link, first, count, class, token, &mut ticket)) };
        Ok((self.table.posted(status)? != Posted::Busy).then_some(ticket))
    }

    /// See [`Transport::fetch`](crate::Transport::fetch).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn fetch(
        &mut self,
        link: LinkId,
        ticket: &Key,
        into: &[Span],
        class: &Class,
        token: Token,
    ) -> Result<Posted> {
        let (first, count) = (into.as_ptr(), into.len());
        // SAFETY: the port is open, and the caller vouches for the memory.
        self.table.posted(unsafe { call!(self.table, fetch(self.handle, link, ticket, first, count, class, token)) })
    }

    /// See [`Transport::recall`](crate::Transport::recall).
    pub fn recall(&mut self, link: LinkId, token: Token) -> Option<u64> {
        let mut moved = 0;
        // SAFETY: the port is open.
        (unsafe { call!(self.table, recall(self.handle, link, token, &mut moved)) } == abi::DONE).then_some(moved)
    }

    /// See [`Transport::put`](crate::Transport::put).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn put(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        // SAFETY: the port is open, and the caller vouches for the memory.
        self.table.posted(unsafe { call!(self.table, put(self.handle, link, Array::new(pieces), key, token)) })
    }

    /// See [`Transport::get`](crate::Transport::get).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn get(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        // SAFETY: the port is open, and the caller vouches for the memory.
        self.table.posted(unsafe { call!(self.table, get(self.handle, link, Array::new(pieces), key, token)) })
    }

    /// See [`Transport::atomic`](crate::Transport::atomic).
    pub fn atomic(&mut self, link: LinkId, atomic: &Atomic, key: &Key, token: Token) -> Result<Posted> {
        // SAFETY: the port is open, and no local memory is involved.
        self.table.posted(unsafe { call!(self.table, atomic(self.handle, link, atomic, key, token)) })
    }

    /// See [`Transport::flush`](crate::Transport::flush).
    pub fn flush(&mut self, link: LinkId, token: Token) -> Result<Posted> {
        // SAFETY: the port is open.
        self.table.posted(self.table.flush.map_or(abi::DONE, |flush| unsafe { flush(self.handle, link, token) }))
    }

    /// See [`Transport::access`](crate::Transport::access).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn access(&mut self, pieces: &[Piece], local: &Class, is_put: bool, token: Token) -> Result<Posted> {
        let pieces = Array::new(pieces);
        // SAFETY: the port is open, and the caller vouches for the attachments and the memory.
        self.table.posted(unsafe { call!(self.table, access(self.handle, pieces, local, is_put.into(), token)) })
    }

    /// See [`Transport::combine`](crate::Transport::combine).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn combine(
        &mut self,
        work: &Combination,
        operands: &[Operand],
        local: &Class,
        token: Token,
    ) -> Result<Posted> {
        let operands = Array::new(operands);
        // SAFETY: the port is open, and the caller vouches for the attachments.
        self.table.posted(unsafe { call!(self.table, combine(self.handle, work, operands, local, token)) })
    }

    /// See [`MemoryEngine::copy`](crate::MemoryEngine::copy).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn copy(
        &mut self,
        pieces: &[Piece],
        source: &Class,
        destination: &Class,
        token: Token,
    ) -> Result<Posted> {
        // SAFETY: the port is open, and the caller vouches for the memory.
        self.table
            .posted(unsafe { call!(self.table, copy(self.handle, Array::new(pieces), source, destination, token)) })
    }

    /// See [`MemoryEngine::wait_for`](crate::MemoryEngine::wait_for).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn wait_for(&mut self, object: u64, is_event: bool, token: Token) -> Result<Posted> {
        // SAFETY: the port is open, and the caller vouches for the object.
        self.table.posted(unsafe { call!(self.table, wait_for(self.handle, object, is_event.into(), token)) })
    }

    /// See [`MemoryEngine::reduce`](crate::MemoryEngine::reduce).
    ///
    /// # Safety
    /// As there.
    pub unsafe fn reduce(&mut self, work: &[Reduction], class: &Class, token: Token) -> Result<Posted> {
        // SAFETY: the port is open, and the caller vouches for the memory.
        self.table.posted(unsafe { call!(self.table, reduce(self.handle, Array::new(work), class, token)) })
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.shut();
    }
}

/// Says what it is that a plugin lacks, and leaves other errors as they are.
fn or_lacks(text: &'static str) -> impl Fn(Error) -> Error {
    move |error| if error == Error::unsupported() { Code::Unsupported.because(text) } else { error }
}

/// See [`Port::sender`]. The default is always busy.
#[derive(Clone, Copy)]
pub struct Sender {
    port: Handle,
    link: LinkId,
    send: unsafe extern "C" fn(Handle, LinkId, Head, Bytes, u32) -> Status,
}

// SAFETY: a port may move between threads, and whoever sends vouches for having it alone.
unsafe impl Send for Sender {}

/// A port's poll, apart from the port.
#[derive(Clone, Copy)]
pub struct Poller {
    port: Handle,
    poll: unsafe extern "C" fn(Handle, *mut Event, usize, u32, u32) -> Status,
}

extern "C" fn always_idle(_: Handle, _: *mut Event, _: usize, _: u32, _: u32) -> Status {
    0
}

impl Poller {
    /// Like [`Port::poll`], into an array that costs nothing to make. An answer that is no count is for [`Port::poll_error`].
    ///
    /// # Safety
    /// The port must still be open, and in no other call.
    #[inline(always)]
    pub unsafe fn poll(self, room: &mut [MaybeUninit<Event>], thorough: bool) -> Status {
        // SAFETY: the caller vouches for the port, and the array is as described.
        unsafe {
            (self.poll)(self.port, room.as_mut_ptr().cast(), size_of::<Event>(), room.len() as u32, thorough.into())
        }
    }
}

extern "C" fn always_busy(_: Handle, _: LinkId, _: Head, _: Bytes, _: u32) -> Status {
    abi::BUSY
}

impl Default for Sender {
    fn default() -> Sender {
        Sender { port: ptr::null_mut(), link: 0, send: always_busy }
    }
}

impl Sender {
    /// See [`Port::send`].
    ///
    /// # Safety
    /// The port must still be open, and in no other call.
    #[inline(always)]
    pub unsafe fn send(&self, head: Head, data: &[u8], may_hold: bool) -> Posted {
        // SAFETY: the caller vouches for the port, which reads the data only during the call.
        match unsafe { (self.send)(self.port, self.link, head, Bytes::new(data), may_hold.into()) } {
            abi::DONE => Posted::Done,
            abi::PENDING => Posted::Pending,
            _ => Posted::Busy,
        }
    }
}
