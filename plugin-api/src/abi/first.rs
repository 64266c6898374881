//! The table as version 1.0 declared it. Only its layout is used, to compare with a Rust plugin's. It never changes.

use std::ffi::c_void;

use abi_stable::StableAbi;

use super::{
    Array, Atomic, Bytes, Class, Event, Handle, Head, Host, Key, LinkId, Piece, Pointer, RawDevice, RawSetting,
    RawValue, Reduction, Registration, SocketAddress, Span, Status, Token,
};

/// The comparison includes the name.
#[repr(C)]
#[derive(StableAbi)]
pub(super) struct Table {
    major: u16,
    minor: u16,
    size: u32,
    name: Bytes,
    flags: u64,
    layouts: Array<*const c_void>,
    settings: Option<unsafe extern "C" fn() -> Array<RawSetting>>,
    last_error: Option<unsafe extern "C" fn() -> Bytes>,
    discover: Option<
        unsafe extern "C" fn(
            host: *const Host,
            values: Array<RawValue>,
            devices: *mut RawDevice,
            stride: usize,
            count: *mut usize,
        ) -> Status,
    >,
    close_domain: Option<unsafe extern "C" fn(domain: Handle)>,
    query: Option<unsafe extern "C" fn(domain: Handle, address: u64, dmabuf: u32, found: *mut Pointer) -> Status>,
    allocate:
        Option<unsafe extern "C" fn(domain: Handle, class: *const Class, length: usize, memory: *mut Span) -> Status>,
    free: Option<unsafe extern "C" fn(domain: Handle, memory: Span)>,
    register: Option<
        unsafe extern "C" fn(
            domain: Handle,
            memory: Span,
            about: *const Pointer,
            access: u32,
            made: *mut Registration,
        ) -> Status,
    >,
    deregister: Option<unsafe extern "C" fn(domain: Handle, registration: u64)>,
    map: Option<unsafe extern "C" fn(domain: Handle, key: *const Key, memory: *mut Span) -> Status>,
    unmap: Option<unsafe extern "C" fn(domain: Handle, memory: Span)>,
    open_port: Option<unsafe extern "C" fn(domain: Handle, port: *mut Handle) -> Status>,
    close_port: Option<unsafe extern "C" fn(port: Handle)>,
    poll: Option<
        unsafe extern "C" fn(port: Handle, events: *mut Event, stride: usize, capacity: u32, thorough: u32) -> Status,
    >,
    descriptor: Option<unsafe extern "C" fn(port: Handle) -> i32>,
    arm: Option<unsafe extern "C" fn(port: Handle, deadline_ns: *mut u64) -> Status>,
    address: Option<unsafe extern "C" fn(port: Handle) -> Bytes>,
    reaches: Option<unsafe extern "C" fn(port: Handle, address: Bytes) -> Status>,
    connect: Option<unsafe extern "C" fn(port: Handle, address: Bytes, link: *mut LinkId) -> Status>,
    setup: Option<unsafe extern "C" fn(port: Handle, message: Bytes, link: *mut LinkId) -> Status>,
    listen: Option<unsafe extern "C" fn(port: Handle, listener: u64, address: *mut SocketAddress) -> Status>,
    unlisten: Option<unsafe extern "C" fn(port: Handle, listener: u64)>,
    dial: Option<unsafe extern "C" fn(port: Handle, address: *const SocketAddress, link: *mut LinkId) -> Status>,
    close: Option<unsafe extern "C" fn(port: Handle, link: LinkId, graceful: u32)>,
    send: Option<unsafe extern "C" fn(port: Handle, link: LinkId, head: Head, data: Bytes, may_hold: u32) -> Status>,
    reserve: Option<unsafe extern "C" fn(port: Handle, link: LinkId, wanted: usize, room: *mut Span) -> Status>,
    commit:
        Option<unsafe extern "C" fn(port: Handle, link: LinkId, head: Head, length: usize, may_hold: u32) -> Status>,
    send_bulk: Option<
        unsafe extern "C" fn(
            port: Handle,
            link: LinkId,
            head: Head,
            prefix: Bytes,
            body: *const Span,
            count: usize,
            token: Token,
        ) -> Status,
    >,
    place: Option<
        unsafe extern "C" fn(port: Handle, link: LinkId, into: *const Span, count: usize, token: Token) -> Status,
    >,
    offer: Option<
        unsafe extern "C" fn(
            port: Handle,
            link: LinkId,
            from: *const Span,
            count: usize,
            class: *const Class,
            token: Token,
            ticket: *mut Key,
        ) -> Status,
    >,
    fetch: Option<
        unsafe extern "C" fn(
            port: Handle,
            link: LinkId,
            ticket: *const Key,
            into: *const Span,
            count: usize,
            class: *const Class,
            token: Token,
        ) -> Status,
    >,
    recall: Option<unsafe extern "C" fn(port: Handle, link: LinkId, token: Token, moved: *mut u64) -> Status>,
    put: Option<
        unsafe extern "C" fn(port: Handle, link: LinkId, pieces: Array<Piece>, key: *const Key, token: Token) -> Status,
    >,
    get: Option<
        unsafe extern "C" fn(port: Handle, link: LinkId, pieces: Array<Piece>, key: *const Key, token: Token) -> Status,
    >,
    atomic: Option<
        unsafe extern "C" fn(
            port: Handle,
            link: LinkId,
            atomic: *const Atomic,
            key: *const Key,
            token: Token,
        ) -> Status,
    >,
    flush: Option<unsafe extern "C" fn(port: Handle, link: LinkId, token: Token) -> Status>,
    copy: Option<
        unsafe extern "C" fn(
            port: Handle,
            pieces: Array<Piece>,
            source: *const Class,
            destination: *const Class,
            token: Token,
        ) -> Status,
    >,
    wait_for: Option<unsafe extern "C" fn(port: Handle, object: u64, is_event: u32, token: Token) -> Status>,
    reduce:
        Option<unsafe extern "C" fn(port: Handle, work: Array<Reduction>, class: *const Class, token: Token) -> Status>,
}

const _: () = assert!(size_of::<Table>() == std::mem::offset_of!(super::Table, dial_from));
