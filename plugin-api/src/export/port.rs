//! The table's calls on a port.

use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{answer, entries, guard, guard_unit, list, record_panic};
use crate::abi::{self, Array, Bytes, Event, Handle, SocketAddress, Status};
use crate::{
    Armed, Atomic, Class, Combination, Events, Head, Key, LinkId, MemoryEngine, Operand, Piece, Port, Reduction, Span,
    Token, Transport,
};

/// What a port's handle points to.
pub(super) struct Opened<P> {
    port: P,
    /// Bytes that the last poll's events point to.
    kept: Vec<Vec<u8>>,
}

impl<P> Opened<P> {
    pub(super) fn leak(port: P) -> Handle {
        Box::into_raw(Box::new(Opened { port, kept: Vec::new() })).cast()
    }
}

/// # Safety
/// `port` must come from [`Opened::leak`] for this `P`, and have no other user for `'a`.
#[inline(always)]
unsafe fn opened<'a, P>(port: Handle) -> &'a mut P {
    // SAFETY: the caller vouches for the handle.
    unsafe { &mut (*port.cast::<Opened<P>>()).port }
}

pub(super) unsafe extern "C" fn close_port<P: Port>(port: Handle) {
    // SAFETY: the host closes each port once, and never uses it again.
    guard_unit(|| drop(unsafe { Box::from_raw(port.cast::<Opened<P>>()) }));
}

pub(super) unsafe extern "C" fn poll<P: Port>(
    port: Handle,
    first: *mut Event,
    stride: usize,
    capacity: u32,
    thorough: u32,
) -> Status {
    // SAFETY: the host keeps the ABI.
    unsafe {
        if thorough != 0 || stride != size_of::<Event>() {
            return poll_fully::<P>(port, first, stride, capacity, thorough);
        }
        let Opened { port: opened, kept } = &mut *port.cast::<Opened<P>>();
        let mut events = Events::new(first, size_of::<Event>(), capacity as usize, kept);
        match catch_unwind(AssertUnwindSafe(|| opened.try_poll(&mut events))) {
            Ok(false) if events.room() == capacity as usize => {
                poll_fully::<P>(port, events.next(), size_of::<Event>(), capacity, 0)
            }
            Ok(_) => (capacity as usize - events.room()) as Status,
            Err(panic) => record_panic(panic),
        }
    }
}

/// Apart, so that the usual poll saves no registers for it.
#[inline(never)]
unsafe extern "C" fn poll_fully<P: Port>(
    port: Handle,
    first: *mut Event,
    stride: usize,
    capacity: u32,
    thorough: u32,
) -> Status {
    // SAFETY: the host keeps the ABI, so the events are writable and the last poll's are no longer in use.
    guard(|| unsafe {
        let Opened { port, kept } = &mut *port.cast::<Opened<P>>();
        kept.clear();
        let mut events = Events::new(first, stride, capacity as usize, kept);
        port.poll(&mut events, thorough != 0);
        Ok((capacity as usize - events.room()) as Status)
    })
}

pub(super) unsafe extern "C" fn descriptor<P: Port>(port: Handle) -> i32 {
    // SAFETY: the host keeps the ABI.
    guard(|| Ok(unsafe { opened::<P>(port) }.descriptor().map_or(-1, |descriptor| descriptor.as_raw_fd())))
}

pub(super) unsafe extern "C" fn arm<P: Port>(port: Handle, deadline_ns: *mut u64) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe {
        match opened::<P>(port).arm() {
            Armed::Asleep(Some(wait)) => answer(deadline_ns, wait.as_nanos().try_into().unwrap_or(u64::MAX)),
            Armed::Asleep(None) => Ok(abi::DONE),
            Armed::Busy => Ok(abi::BUSY),
        }
    })
}

pub(super) unsafe extern "C" fn address<T: Transport>(port: Handle) -> Bytes {
    let mut address = Bytes::EMPTY;
    // SAFETY: the host keeps the ABI.
    guard_unit(|| address = Bytes::new(unsafe { opened::<T>(port) }.address()));
    address
}

pub(super) unsafe extern "C" fn reaches<T: Transport>(port: Handle, address: Bytes) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { opened::<T>(port).reaches(address.as_slice()).map(|()| abi::DONE) })
}

pub(super) unsafe extern "C" fn connect<T: Transport>(port: Handle, address: Bytes, link: *mut LinkId) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(link, opened::<T>(port).connect(address.as_slice())?) })
}

pub(super) unsafe extern "C" fn setup<T: Transport>(port: Handle, message: Bytes, link: *mut LinkId) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe {
        let known = Some(*link).filter(|&link| link != LinkId::MAX);
        answer(link, opened::<T>(port).setup(known, message.as_slice())?)
    })
}

pub(super) unsafe extern "C" fn listen<T: Transport>(
    port: Handle,
    listener: u64,
    address: *mut SocketAddress,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(address, opened::<T>(port).listen(listener, (*address).into())?.into()) })
}

pub(super) unsafe extern "C" fn unlisten<T: Transport>(port: Handle, listener: u64) {
    // SAFETY: the host keeps the ABI.
    guard_unit(|| unsafe { opened::<T>(port) }.unlisten(listener));
}

pub(super) unsafe extern "C" fn dial<T: Transport>(
    port: Handle,
    to: *const SocketAddress,
    link: *mut LinkId,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(link, opened::<T>(port).dial((*to).into())?) })
}

pub(super) unsafe extern "C" fn dial_from<T: Transport>(
    port: Handle,
    to: *const SocketAddress,
    from: *const SocketAddress,
    link: *mut LinkId,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(link, opened::<T>(port).dial_from((*to).into(), (*from).into())?) })
}

pub(super) unsafe extern "C" fn local_address<T: Transport>(
    port: Handle,
    link: LinkId,
    address: *mut SocketAddress,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { answer(address, opened::<T>(port).local_address(link)?.into()) })
}

pub(super) unsafe extern "C" fn close<T: Transport>(port: Handle, link: LinkId, graceful: u32) {
    // SAFETY: the host keeps the ABI.
    guard_unit(|| unsafe { opened::<T>(port) }.close(link, graceful != 0));
}

pub(super) unsafe extern "C" fn send<T: Transport>(
    port: Handle,
    link: LinkId,
    head: Head,
    data: Bytes,
    may_hold: u32,
) -> Status {
    // SAFETY: the host keeps the ABI.
    unsafe {
        let try_send = || !data.data.is_null() && opened::<T>(port).try_send(link, head, data.as_slice());
        match catch_unwind(AssertUnwindSafe(try_send)) {
            Ok(true) => abi::DONE,
            Ok(false) => send_fully::<T>(port, link, head, data, may_hold),
            Err(panic) => record_panic(panic),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn send_fully<T: Transport>(
    port: Handle,
    link: LinkId,
    head: Head,
    data: Bytes,
    may_hold: u32,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { Ok(opened::<T>(port).send(link, head, data.as_slice(), may_hold != 0)? as Status) })
}

pub(super) unsafe extern "C" fn reserve<T: Transport>(
    port: Handle,
    link: LinkId,
    wanted: usize,
    room: *mut Span,
) -> Status {
    // SAFETY: the host keeps the ABI, and writes to the room only before its next call.
    guard(|| unsafe {
        match opened::<T>(port).reserve(link, wanted)? {
            Some(lent) => answer(room, Span { address: lent.as_mut_ptr(), length: lent.len() }),
            None => Ok(abi::BUSY),
        }
    })
}

pub(super) unsafe extern "C" fn commit<T: Transport>(
    port: Handle,
    link: LinkId,
    head: Head,
    length: usize,
    may_hold: u32,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| Ok(unsafe { opened::<T>(port) }.commit(link, head, length, may_hold != 0)? as Status))
}

pub(super) unsafe extern "C" fn send_bulk<T: Transport>(
    port: Handle,
    link: LinkId,
    head: Head,
    prefix: Bytes,
    body: *const Span,
    count: usize,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the body valid until the operation ends.
    guard(|| unsafe {
        Ok(opened::<T>(port).send_bulk(link, head, prefix.as_slice(), list(body, count), token)? as Status)
    })
}

pub(super) unsafe extern "C" fn place<T: Transport>(
    port: Handle,
    link: LinkId,
    into: *const Span,
    count: usize,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the memory valid until the operation ends.
    guard(|| unsafe { opened::<T>(port).place(link, list(into, count), token).map(|()| abi::PENDING) })
}

pub(super) unsafe extern "C" fn offer<T: Transport>(
    port: Handle,
    link: LinkId,
    from: *const Span,
    count: usize,
    class: *const Class,
    token: Token,
    ticket: *mut Key,
) -> Status {
    // SAFETY: the host keeps the ABI, and the memory valid until the operation ends.
    guard(|| unsafe {
        match opened::<T>(port).offer(link, list(from, count), &*class, token)? {
            Some(made) => answer(ticket, made).map(|_| abi::PENDING),
            None => Ok(abi::BUSY),
        }
    })
}

pub(super) unsafe extern "C" fn fetch<T: Transport>(
    port: Handle,
    link: LinkId,
    ticket: *const Key,
    into: *const Span,
    count: usize,
    class: *const Class,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the memory valid until the operation ends.
    guard(|| unsafe { Ok(opened::<T>(port).fetch(link, &*ticket, list(into, count), &*class, token)? as Status) })
}

pub(super) unsafe extern "C" fn recall<T: Transport>(
    port: Handle,
    link: LinkId,
    token: Token,
    moved: *mut u64,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { opened::<T>(port).recall(link, token).map_or(Ok(abi::PENDING), |bytes| answer(moved, bytes)) })
}

pub(super) unsafe extern "C" fn put<T: Transport>(
    port: Handle,
    link: LinkId,
    pieces: Array<Piece>,
    key: *const Key,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the memory valid until the operation ends.
    guard(|| unsafe { Ok(opened::<T>(port).put(link, &entries(pieces), &*key, token)? as Status) })
}

pub(super) unsafe extern "C" fn get<T: Transport>(
    port: Handle,
    link: LinkId,
    pieces: Array<Piece>,
    key: *const Key,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the memory valid until the operation ends.
    guard(|| unsafe { Ok(opened::<T>(port).get(link, &entries(pieces), &*key, token)? as Status) })
}

pub(super) unsafe extern "C" fn atomic<T: Transport>(
    port: Handle,
    link: LinkId,
    atomic: *const Atomic,
    key: *const Key,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| unsafe { Ok(opened::<T>(port).atomic(link, &*atomic, &*key, token)? as Status) })
}

pub(super) unsafe extern "C" fn flush<T: Transport>(port: Handle, link: LinkId, token: Token) -> Status {
    // SAFETY: the host keeps the ABI.
    guard(|| Ok(unsafe { opened::<T>(port) }.flush(link, token)? as Status))
}

pub(super) unsafe extern "C" fn access<T: Transport>(
    port: Handle,
    pieces: Array<Piece>,
    local: *const Class,
    is_put: u32,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the attachments and the memory valid until the operation ends.
    guard(|| unsafe { Ok(opened::<T>(port).access(&entries(pieces), &*local, is_put != 0, token)? as Status) })
}

pub(super) unsafe extern "C" fn combine<T: Transport>(
    port: Handle,
    work: *const Combination,
    operands: Array<Operand>,
    local: *const Class,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the attachments valid until the operation ends.
    guard(|| unsafe { Ok(opened::<T>(port).combine(&*work, &entries(operands), &*local, token)? as Status) })
}

pub(super) unsafe extern "C" fn copy<M: MemoryEngine>(
    port: Handle,
    pieces: Array<Piece>,
    source: *const Class,
    destination: *const Class,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the memory valid until the operation ends.
    guard(|| unsafe { Ok(opened::<M>(port).copy(&entries(pieces), &*source, &*destination, token)? as Status) })
}

pub(super) unsafe extern "C" fn wait_for<M: MemoryEngine>(
    port: Handle,
    object: u64,
    is_event: u32,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and passes on its caller's promise about the object.
    guard(|| unsafe { Ok(opened::<M>(port).wait_for(object, is_event != 0, token)? as Status) })
}

pub(super) unsafe extern "C" fn reduce<M: MemoryEngine>(
    port: Handle,
    work: Array<Reduction>,
    class: *const Class,
    token: Token,
) -> Status {
    // SAFETY: the host keeps the ABI, and the memory valid until the operation ends.
    guard(|| unsafe { Ok(opened::<M>(port).reduce(&entries(work), &*class, token)? as Status) })
}
