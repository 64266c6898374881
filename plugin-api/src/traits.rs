//! What a Rust plugin implements, and the contract of each call.
//!
//! A method is `unsafe` only where it is handed memory: the host then promises that the memory stays valid until the
//! operation ends, by answering done, by a completion, or with its link. The lists themselves last only for the call.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::{
    Atomic, Class, Combination, Device, Error, Events, Head, Key, LinkId, Operand, Piece, Pointer, Reduction,
    Registration, Result, Setting, Span, Token, Values,
};

/// How a post went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It has finished, and no event will follow.
    Done = 0,
    /// It was taken, and an event will report its end.
    Pending = 1,
    /// Nothing was done for lack of room, which polling will make. Never an error.
    Busy = 2,
}

/// Whether a worker may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    /// It may, until the descriptor is readable or the given time has passed. A thorough poll follows.
    Asleep(Option<Duration>),
    /// There is work: poll first.
    Busy,
}

/// One device's state that all workers of a context share.
#[allow(unused_variables, reason = "the defaults name their parameters for the docs")]
pub trait Domain: Sized + Send + Sync + 'static {
    /// One worker's state on this device.
    type Port: Port;

    /// The plugin's settings.
    const SETTINGS: &'static [Setting] = &[];

    /// Whether the plugin has [`Transport::listen`] and [`Transport::dial`].
    const LISTENS: bool = false;

    /// Finds the devices. The settings may rule some out later, so leave costly work to [`Domain::open_port`].
    fn discover(settings: &Values) -> Result<Vec<Device<Self>>>;

    /// Opens a worker's port. The domain outlives it.
    fn open_port(&self) -> Result<Self::Port>;

    /// Describes `address` if it lies in this engine's memory, with a dma-buf if one is asked for.
    fn query(&self, address: u64, dmabuf: bool) -> Option<Pointer> {
        None
    }

    /// A range round `address` that is host memory until the process ends, if one is known. It is asked before
    /// [`Domain::query`], and the host then need not ask about that range again.
    #[inline(always)]
    fn host_range(&self, address: u64) -> Option<Span> {
        None
    }

    /// Allocates `length` bytes, aligned to a page: of a staging class, or zeroed host memory that peers can
    /// [map](Domain::map). Touching the memory never faults for lack of space.
    fn allocate(&self, class: &Class, length: usize) -> Result<Span> {
        Err(Error::unsupported())
    }

    /// Frees memory.
    ///
    /// # Safety
    /// `memory` came from [`Domain::allocate`], and is not used again.
    unsafe fn free(&self, memory: Span) {}

    /// Opens memory to peers with the rights in `access`; a memory engine pins it for its copies. A domain that
    /// maps gives a key for each whole allocation of its own.
    ///
    /// # Safety
    /// `memory` stays valid until it is deregistered.
    unsafe fn register(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        Err(Error::unsupported())
    }

    /// Ends a registration.
    fn deregister(&self, registration: u64) {}

    /// Maps the memory that a peer's key names, with no help from that peer. The mapping stays safe to touch
    /// whatever the peer does later. It may be read-only if the key allows neither writes nor atomics, and a key with no
    /// rights may map nothing.
    fn map(&self, key: &Key) -> Result<Span> {
        Err(Error::unsupported())
    }

    /// Ends a mapping.
    ///
    /// # Safety
    /// `memory` came from [`Domain::map`], and is not used again.
    unsafe fn unmap(&self, memory: Span) {}

    /// Opens memory to the [direct accesses](Transport::access) of whoever has the result's key, with the rights in
    /// `access`. They need no further call in this process.
    ///
    /// # Safety
    /// `memory` stays valid until [`Domain::revoke`] has answered true.
    unsafe fn grant(&self, memory: Span, about: &Pointer, access: u32) -> Result<Registration> {
        Err(Error::unsupported())
    }

    /// Makes later accesses to a grant fail, and says whether those that had begun have ended, or their process has
    /// exited. The host asks again until that is so. The handle is then void, and no peer touches the memory again.
    fn revoke(&self, grant: u64) -> bool {
        true
    }

    /// Reads the key of a peer's grant, and returns a name for it in direct accesses. It fails as
    /// [denied](crate::Code::Denied) if the grant is revoked, and as [unsupported](crate::Code::Unsupported) if it is on
    /// another host.
    fn attach(&self, key: &Key) -> Result<u64> {
        Err(Error::unsupported())
    }

    /// Ends an attachment.
    ///
    /// # Safety
    /// It came from [`Domain::attach`], no pending access names it, and it is not used again.
    unsafe fn detach(&self, attachment: u64) {}

    /// Names the device that holds memory of `class`, alike in every process of this host. Only a plugin that can
    /// [combine](Transport::combine) on that device answers.
    fn identify(&self, class: &Class) -> Result<u64> {
        Err(Error::unsupported())
    }
}

/// One worker's state on one device. No call blocks.
pub trait Port: Send + 'static {
    /// Advances pending work, lets held frames go, and reports what has happened.
    ///
    /// Checks that cost far more than the port's usual poll, such as new links and dead peers, wait for a `thorough`
    /// one. A busy worker asks for one every 0.1 to 10 ms, and always after sleeping.
    fn poll(&mut self, events: &mut Events<'_>, thorough: bool);

    /// The usual case of a poll that is not thorough. If it reports nothing and answers false, [`Port::poll`] follows.
    ///
    /// It is worth having only if it is inlined and calls nothing, so that it saves no registers.
    #[inline(always)]
    fn try_poll(&mut self, _events: &mut Events<'_>) -> bool {
        false
    }

    /// What to sleep on. It never changes.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Lets held frames go, and prepares to sleep until the next poll.
    ///
    /// After [`Armed::Asleep`], the descriptor turns readable, or the deadline passes, for whatever a poll would
    /// report or advance, and when a link that answered busy has room.
    fn arm(&mut self) -> Armed;
}

/// A port that reaches peers. A call on a link that has ended fails with [`Code::LinkDown`](crate::Code::LinkDown).
#[allow(unused_variables, reason = "the defaults name their parameters for the docs")]
pub trait Transport: Port {
    /// What peers connect to: at most [`MAX_ADDRESS`](crate::abi::MAX_ADDRESS) bytes, which never change.
    fn address(&self) -> &[u8];

    /// Fails, with the reason, if a link from this port to `address` is certain not to work. Sends nothing.
    fn reaches(&mut self, address: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Starts a link, which a later poll reports up or down. It never times out because the peer does not poll.
    fn connect(&mut self, address: &[u8]) -> Result<LinkId>;

    /// Takes a set-up message from the peer of a [relayed](crate::DeviceFlags::RELAYED) link. The first makes the link.
    fn setup(&mut self, link: Option<LinkId>, message: &[u8]) -> Result<LinkId> {
        Err(Error::unsupported())
    }

    /// Accepts links on any socket address of this host, under the non-zero name `listener`. Returns the one bound.
    fn listen(&mut self, listener: u64, address: SocketAddr) -> Result<SocketAddr> {
        Err(Error::unsupported())
    }

    /// Stops a listener. Its links stay.
    fn unlisten(&mut self, listener: u64) {}

    /// Starts a link to a listener, by whichever device the system routes it through.
    fn dial(&mut self, address: SocketAddr) -> Result<LinkId> {
        Err(Error::unsupported())
    }

    /// As [`Transport::dial`], from a local address whose port may be zero for any. An address that is not this host's
    /// is [invalid](crate::Code::Invalid).
    fn dial_from(&mut self, address: SocketAddr, from: SocketAddr) -> Result<LinkId> {
        Err(Error::unsupported())
    }

    /// This end's socket address of a link that was dialled, or that a listener accepted. It may change until the link
    /// is up.
    fn local_address(&mut self, link: LinkId) -> Result<SocketAddr> {
        Err(Error::unsupported())
    }

    /// Ends a link, which a later poll reports down once it is quiet. No more of its frames are reported.
    ///
    /// A `graceful` close first delivers every frame that was taken, however long the peer leaves them unread, and
    /// ends once they no longer depend on this process. A forced close may follow it.
    fn close(&mut self, link: LinkId, graceful: bool);

    /// Sends one frame, as [`Transport::commit`] does. This is the fast path; it may answer busy for any reason.
    fn send(&mut self, link: LinkId, head: Head, data: &[u8], may_hold: bool) -> Result<Posted> {
        match self.reserve(link, data.len())? {
            Some(room) if room.len() >= data.len() => room[..data.len()].copy_from_slice(data),
            _ => return Ok(Posted::Busy),
        }
        self.commit(link, head, data.len(), may_hold)
    }

    /// The usual case of [`Transport::send`], which follows if this answers false. True means that the frame has left.
    ///
    /// Like [`Port::try_poll`], it is worth having only if it is inlined and short.
    #[inline(always)]
    fn try_send(&mut self, link: LinkId, head: Head, data: &[u8]) -> bool {
        false
    }

    /// Lends room for one frame's data until the next call, or answers `None` for busy.
    ///
    /// The room may be less than `wanted`, but not less than both that and [`MIN_FRAME`](crate::abi::MIN_FRAME).
    fn reserve(&mut self, link: LinkId, wanted: usize) -> Result<Option<&mut [u8]>>;

    /// Sends the first `length` bytes of the room just reserved. Never busy.
    ///
    /// Done means that the frame arrives with no further call. Pending means that it is copied but still here, until
    /// [`Events::sent`] counts it: because the wire is full or, if `may_hold`, to leave with others of a long burst.
    fn commit(&mut self, link: LinkId, head: Head, length: usize, may_hold: bool) -> Result<Posted>;

    /// Sends a frame whose data is `prefix`, copied now and at most [`MIN_FRAME`](crate::abi::MIN_FRAME) bytes, and
    /// then `body`, read in place. It keeps its order among frames. It may be held like one; it ends once it has left.
    ///
    /// # Safety
    /// `body` stays readable until the operation ends.
    unsafe fn send_bulk(
        &mut self,
        link: LinkId,
        head: Head,
        prefix: &[u8],
        body: &[Span],
        token: Token,
    ) -> Result<Posted> {
        Err(Error::unsupported())
    }

    /// Says where the unplaced rest of the link's last frame goes. Bytes beyond `into` are dropped, and so are all if
    /// the next poll comes first. Always pending: the completion comes before the link's next frame.
    ///
    /// # Safety
    /// `into` stays writable until the operation ends.
    unsafe fn place(&mut self, link: LinkId, into: &[Span], token: Token) -> Result<()> {
        Err(Error::unsupported())
    }

    /// Offers memory to the link's peer, and returns the ticket to fetch it with, or `None` for busy. Always pending.
    ///
    /// An offer and its fetch end with the same outcome, and either side's polling is enough to reach it. A link has
    /// room for at least 128 offers in each direction.
    ///
    /// # Safety
    /// `from` stays readable until the operation ends.
    unsafe fn offer(&mut self, link: LinkId, from: &[Span], class: &Class, token: Token) -> Result<Option<Key>> {
        Err(Error::unsupported())
    }

    /// Copies an offer into memory of the same length. Never busy.
    ///
    /// # Safety
    /// `into` stays writable until the operation ends.
    unsafe fn fetch(
        &mut self,
        link: LinkId,
        ticket: &Key,
        into: &[Span],
        class: &Class,
        token: Token,
    ) -> Result<Posted> {
        Err(Error::unsupported())
    }

    /// Takes back a pending operation's memory without waiting for the peer to poll.
    ///
    /// `Some` means that it is back now, and no completion follows. A bulk send then still arrives whole, from a copy,
    /// and counts as a pending frame. A placement gives the bytes that it wrote, and leaves the rest unplaced.
    /// `None` means that a completion follows: an offer or a fetch is [recalled](crate::Code::Recalled) once the
    /// pieces under way are finished, unless it has succeeded by then.
    fn recall(&mut self, link: LinkId, token: Token) -> Option<u64> {
        None
    }

    /// Writes to the peer's registered memory. It ends once the source can be used again.
    ///
    /// # Safety
    /// The sources stay readable until the operation ends.
    unsafe fn put(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        Err(Error::unsupported())
    }

    /// Reads from the peer's registered memory.
    ///
    /// # Safety
    /// The destinations stay writable until the operation ends.
    unsafe fn get(&mut self, link: LinkId, pieces: &[Piece], key: &Key, token: Token) -> Result<Posted> {
        Err(Error::unsupported())
    }

    /// Applies an atomic. Never done at once: the completion has the word's old value.
    fn atomic(&mut self, link: LinkId, atomic: &Atomic, key: &Key, token: Token) -> Result<Posted> {
        Err(Error::unsupported())
    }

    /// Ends once the link's earlier puts and atomics are visible in the peer's memory, and the frames that have left
    /// would arrive even if this process were to exit.
    fn flush(&mut self, link: LinkId, token: Token) -> Result<Posted> {
        Ok(Posted::Done)
    }

    /// Puts to peers' [granted](Domain::grant) memory or gets from it, in any order. It ends once the bytes are in place.
    ///
    /// Each piece names an attachment, an offset in that, and memory here of the class `local`. After a failure some
    /// may have been copied. It is [denied](crate::Code::Denied) if a grant is revoked or does not allow a piece, and after
    /// any other the host has the memory's owner serve them. The capability's `max_list` is its only limit.
    ///
    /// # Safety
    /// The attachments, which are this domain's, and the local memory stay valid until the operation ends.
    unsafe fn access(&mut self, pieces: &[Piece], local: &Class, is_put: bool, token: Token) -> Result<Posted> {
        Err(Error::unsupported())
    }

    /// Has the device that holds memory of the class `local` combine granted memory where that lies.
    ///
    /// It is denied like an access. With no elements it writes nothing, but still fails if the device cannot reach an
    /// operand.
    ///
    /// # Safety
    /// The attachments, which are this domain's, stay valid until the operation ends.
    unsafe fn combine(
        &mut self,
        work: &Combination,
        operands: &[Operand],
        local: &Class,
        token: Token,
    ) -> Result<Posted> {
        Err(Error::unsupported())
    }
}

/// A port that works on a kind of memory within this process.
#[allow(unused_variables, reason = "the defaults name their parameters for the docs")]
pub trait MemoryEngine: Port {
    /// Copies between two classes. The engine may gather the copies posted before the next poll into one launch.
    ///
    /// # Safety
    /// The pieces' memory stays valid until the operation ends.
    unsafe fn copy(&mut self, pieces: &[Piece], source: &Class, destination: &Class, token: Token) -> Result<Posted>;

    /// Ends once the caller's work so far on a device stream, or before a device event, has finished.
    ///
    /// # Safety
    /// `object` is a live stream or event of this engine's driver.
    unsafe fn wait_for(&mut self, object: u64, is_event: bool, token: Token) -> Result<Posted> {
        Err(Error::unsupported())
    }

    /// Runs reductions over memory of one class.
    ///
    /// # Safety
    /// Their memory stays valid until the operation ends.
    unsafe fn reduce(&mut self, work: &[Reduction], class: &Class, token: Token) -> Result<Posted> {
        Err(Error::unsupported())
    }
}
