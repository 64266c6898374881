//! The table of functions. The traits of the same names give each call's contract.

use std::ffi::c_void;

use abi_stable::StableAbi;
use abi_stable::type_layout::TypeLayout;

use super::{
    Array, Atomic, Bytes, Class, Combination, Event, Head, Key, Level, LinkId, Operand, Piece, Pointer, RawDevice,
    RawSetting, RawValue, Reduction, Registration, SocketAddress, Span, Status, Token,
};

/// A plugin's own pointer to a domain or a port.
pub type Handle = *mut c_void;

/// The one symbol that a plugin exports. The table lives as long as the process.
pub type Entry = unsafe extern "C" fn() -> *const Table;

/// What a host offers a plugin. It lives as long as the process.
#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct Host {
    /// The host's [`MAJOR`](super::MAJOR).
    pub major: u16,
    /// The host's [`MINOR`](super::MINOR).
    pub minor: u16,
    /// This structure's size.
    pub size: u32,
    /// Logs a line of text, from any thread.
    pub log: unsafe extern "C" fn(level: Level, text: Bytes),
}

/// Everything that a plugin does. A function that it lacks is null.
///
/// Domain calls may come from any thread at once. Calls on one port come from one thread at a time.
#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct Table {
    /// The [`MAJOR`](super::MAJOR) that the plugin was built with.
    pub major: u16,
    /// The [`MINOR`](super::MINOR) that the plugin was built with.
    pub minor: u16,
    /// This structure's size in the plugin.
    pub size: u32,
    /// The plugin's name.
    pub name: Bytes,
    /// [`Table::LISTENS`], or zero.
    pub flags: u64,
    /// A Rust plugin's `abi_stable` layouts, one for the table of each minor version. Empty from C.
    pub layouts: Array<*const c_void>,
    /// The plugin's settings.
    pub settings: Option<unsafe extern "C" fn() -> Array<RawSetting>>,
    /// The text of the last error that a call on this thread answered, valid until the thread's next call.
    pub last_error: Option<unsafe extern "C" fn() -> Bytes>,

    /// Writes up to `*count` devices, `stride` bytes apart, and sets `*count`. `values` follow the settings' order.
    pub discover: Option<
        unsafe extern "C" fn(
            host: *const Host,
            values: Array<RawValue>,
            devices: *mut RawDevice,
            stride: usize,
            count: *mut usize,
        ) -> Status,
    >,
    /// Ends a domain, after all its ports.
    pub close_domain: Option<unsafe extern "C" fn(domain: Handle)>,
    /// [`Domain::query`](crate::Domain::query); answers "unsupported" for memory that is not the engine's, or else
    /// "host range" with that range as the allocation.
    pub query: Option<unsafe extern "C" fn(domain: Handle, address: u64, dmabuf: u32, found: *mut Pointer) -> Status>,
    /// [`Domain::allocate`](crate::Domain::allocate).
    pub allocate:
        Option<unsafe extern "C" fn(domain: Handle, class: *const Class, length: usize, memory: *mut Span) -> Status>,
    /// [`Domain::free`](crate::Domain::free).
    pub free: Option<unsafe extern "C" fn(domain: Handle, memory: Span)>,
    /// [`Domain::register`](crate::Domain::register).
    pub register: Option<
        unsafe extern "C" fn(
            domain: Handle,
            memory: Span,
            about: *const Pointer,
            access: u32,
            made: *mut Registration,
        ) -> Status,
    >,
    /// [`Domain::deregister`](crate::Domain::deregister).
    pub deregister: Option<unsafe extern "C" fn(domain: Handle, registration: u64)>,
    /// [`Domain::map`](crate::Domain::map).
    pub map: Option<unsafe extern "C" fn(domain: Handle, key: *const Key, memory: *mut Span) -> Status>,
    /// [`Domain::unmap`](crate::Domain::unmap).
    pub unmap: Option<unsafe extern "C" fn(domain: Handle, memory: Span)>,

    /// [`Domain::open_port`](crate::Domain::open_port).
    pub open_port: Option<unsafe extern "C" fn(domain: Handle, port: *mut Handle) -> Status>,
    /// Ends a port and whatever links it still has.
    pub close_port: Option<unsafe extern "C" fn(port: Handle)>,
    /// [`Port::poll`](crate::Port::poll). Answers how many events it wrote, or an error if the port is beyond use.
    pub poll: Option<
        unsafe extern "C" fn(port: Handle, events: *mut Event, stride: usize, capacity: u32, thorough: u32) -> Status,
    >,
    /// [`Port::descriptor`](crate::Port::descriptor), or -1.
    pub descriptor: Option<unsafe extern "C" fn(port: Handle) -> i32>,
    /// [`Port::arm`](crate::Port::arm). Answers done or busy, and may lower `*deadline_ns` from its greatest value.
    pub arm: Option<unsafe extern "C" fn(port: Handle, deadline_ns: *mut u64) -> Status>,

    /// [`Transport::address`](crate::Transport::address), valid as long as the port.
    pub address: Option<unsafe extern "C" fn(port: Handle) -> Bytes>,
    /// [`Transport::reaches`](crate::Transport::reaches).
    pub reaches: Option<unsafe extern "C" fn(port: Handle, address: Bytes) -> Status>,
    /// [`Transport::connect`](crate::Transport::connect).
    pub connect: Option<unsafe extern "C" fn(port: Handle, address: Bytes, link: *mut LinkId) -> Status>,
    /// [`Transport::setup`](crate::Transport::setup). `*link` is all ones for a link's first message.
    pub setup: Option<unsafe extern "C" fn(port: Handle, message: Bytes, link: *mut LinkId) -> Status>,
    /// [`Transport::listen`](crate::Transport::listen). Overwrites `*address` with the one bound.
    pub listen: Option<unsafe extern "C" fn(port: Handle, listener: u64, address: *mut SocketAddress) -> Status>,
    /// [`Transport::unlisten`](crate::Transport::unlisten).
    pub unlisten: Option<unsafe extern "C" fn(port: Handle, listener: u64)>,
    /// [`Transport::dial`](crate::Transport::dial).
    pub dial: Option<unsafe extern "C" fn(port: Handle, address: *const SocketAddress, link: *mut LinkId) -> Status>,
    /// [`Transport::close`](crate::Transport::close).
    pub close: Option<unsafe extern "C" fn(port: Handle, link: LinkId, graceful: u32)>,

    /// [`Transport::send`](crate::Transport::send).
    pub send:
        Option<unsafe extern "C" fn(port: Handle, link: LinkId, head: Head, data: Bytes, may_hold: u32) -> Status>,
    /// [`Transport::reserve`](crate::Transport::reserve).
    pub reserve: Option<unsafe extern "C" fn(port: Handle, link: LinkId, wanted: usize, room: *mut Span) -> Status>,
    /// [`Transport::commit`](crate::Transport::commit).
    pub commit:
        Option<unsafe extern "C" fn(port: Handle, link: LinkId, head: Head, length: usize, may_hold: u32) -> Status>,
    /// [`Transport::send_bulk`](crate::Transport::send_bulk).
    pub send_bulk: Option<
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
    /// [`Transport::place`](crate::Transport::place).
    pub place: Option<
        unsafe extern "C" fn(port: Handle, link: LinkId, into: *const Span, count: usize, token: Token) -> Status,
    >,
    /// [`Transport::offer`](crate::Transport::offer).
    pub offer: Option<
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
    /// [`Transport::fetch`](crate::Transport::fetch).
    pub fetch: Option<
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
    /// [`Transport::recall`](crate::Transport::recall).
    pub recall: Option<unsafe extern "C" fn(port: Handle, link: LinkId, token: Token, moved: *mut u64) -> Status>,
    /// [`Transport::put`](crate::Transport::put).
    pub put: Option<
        unsafe extern "C" fn(port: Handle, link: LinkId, pieces: Array<Piece>, key: *const Key, token: Token) -> Status,
    >,
    /// [`Transport::get`](crate::Transport::get).
    pub get: Option<
        unsafe extern "C" fn(port: Handle, link: LinkId, pieces: Array<Piece>, key: *const Key, token: Token) -> Status,
    >,
    /// [`Transport::atomic`](crate::Transport::atomic).
    pub atomic: Option<
        unsafe extern "C" fn(
            port: Handle,
            link: LinkId,
            atomic: *const Atomic,
            key: *const Key,
            token: Token,
        ) -> Status,
    >,
    /// [`Transport::flush`](crate::Transport::flush).
    pub flush: Option<unsafe extern "C" fn(port: Handle, link: LinkId, token: Token) -> Status>,

    /// [`MemoryEngine::copy`](crate::MemoryEngine::copy).
    pub copy: Option<
        unsafe extern "C" fn(
            port: Handle,
            pieces: Array<Piece>,
            source: *const Class,
            destination: *const Class,
            token: Token,
        ) -> Status,
    >,
    /// [`MemoryEngine::wait_for`](crate::MemoryEngine::wait_for).
    pub wait_for: Option<unsafe extern "C" fn(port: Handle, object: u64, is_event: u32, token: Token) -> Status>,
    /// [`MemoryEngine::reduce`](crate::MemoryEngine::reduce).
    pub reduce:
        Option<unsafe extern "C" fn(port: Handle, work: Array<Reduction>, class: *const Class, token: Token) -> Status>,

    /// [`Transport::dial_from`](crate::Transport::dial_from). Since version 1.1.
    pub dial_from: Option<
        unsafe extern "C" fn(
            port: Handle,
            address: *const SocketAddress,
            from: *const SocketAddress,
            link: *mut LinkId,
        ) -> Status,
    >,
    /// [`Transport::local_address`](crate::Transport::local_address). Since version 1.1.
    pub local_address: Option<unsafe extern "C" fn(port: Handle, link: LinkId, address: *mut SocketAddress) -> Status>,
    /// [`Domain::grant`](crate::Domain::grant). Since version 1.1, as are the next six.
    pub grant: Option<
        unsafe extern "C" fn(
            domain: Handle,
            memory: Span,
            about: *const Pointer,
            access: u32,
            made: *mut Registration,
        ) -> Status,
    >,
    /// [`Domain::revoke`](crate::Domain::revoke). Answers done or busy.
    pub revoke: Option<unsafe extern "C" fn(domain: Handle, grant: u64) -> Status>,
    /// [`Domain::attach`](crate::Domain::attach).
    pub attach: Option<unsafe extern "C" fn(domain: Handle, key: *const Key, attachment: *mut u64) -> Status>,
    /// [`Domain::detach`](crate::Domain::detach).
    pub detach: Option<unsafe extern "C" fn(domain: Handle, attachment: u64)>,
    /// [`Transport::access`](crate::Transport::access).
    pub access: Option<
        unsafe extern "C" fn(
            port: Handle,
            pieces: Array<Piece>,
            local: *const Class,
            is_put: u32,
            token: Token,
        ) -> Status,
    >,
    /// [`Domain::identify`](crate::Domain::identify).
    pub identify: Option<unsafe extern "C" fn(domain: Handle, class: *const Class, device: *mut u64) -> Status>,
    /// [`Transport::combine`](crate::Transport::combine).
    pub combine: Option<
        unsafe extern "C" fn(
            port: Handle,
            work: *const Combination,
            operands: Array<Operand>,
            local: *const Class,
            token: Token,
        ) -> Status,
    >,
    /// Optional: called in place of `discover` if the setting `transports` names the plugin. So a plugin need not look
    /// for opt-in devices that nobody has asked for. Since version 1.1.
    pub discover_named: Option<
        unsafe extern "C" fn(
            host: *const Host,
            values: Array<RawValue>,
            devices: *mut RawDevice,
            stride: usize,
            count: *mut usize,
        ) -> Status,
    >,
}

// SAFETY: a table is immutable, and points only to immutable statics and to functions.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Table {
    /// The plugin can listen on socket addresses and dial them.
    pub const LISTENS: u64 = 1;

    /// The layout of each minor version's table, with all that it reaches.
    ///
    /// An earlier version's comes from a copy of its declaration, so two builds agree when the entries that both have
    /// agree.
    pub(crate) const LAYOUTS: &[*const c_void] = &[(&raw const LAYOUT_1_0).cast(), (&raw const LAYOUT_1_1).cast()];
}

// Statics, so that their addresses tell a plugin that is linked in, which needs no check.
static LAYOUT_1_0: TypeLayout = *<super::first::Table as StableAbi>::LAYOUT;
static LAYOUT_1_1: TypeLayout = *<Table as StableAbi>::LAYOUT;
