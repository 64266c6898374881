//! The way of every operation: from its parameters to a buffer, and from Laneway's request to a status or a handle.

use std::cell::OnceCell;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use laneway::raw::Untyped;
use laneway::{Buffer, List, Packed, Raw, Selector, Unpacked};

use crate::abi::*;
use crate::datatype;
use crate::generic::{Fragment, Packer, Session, Shared, Unpacker};
use crate::memory::Mapped;
use crate::request::{Completion, Finish, Kind, Request, wants_request};
use crate::status::{Failure, Result, StatusPointer, answer};
use crate::worker::Worker;

/// The longest payload that UCX sends in one fragment, and that its clients expect to be eager.
pub const SHORT: usize = 8192;

const IMMEDIATE_FLAGS: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

pub type Started<B> = laneway::Request<'static, B>;

/// One call. Its worker must be entered for it, unless it goes by [`Call::with_buffer`].
#[derive(Clone, Copy)]
pub struct Call {
    worker: &'static Worker,
    params: Masked<Params>,
    kind: Kind,
    /// Where a stream's receive tells its length, if it ends within the call.
    length: Place<usize>,
}

/// The memory that a call names, and which way its bytes go.
#[derive(Clone, Copy)]
pub struct Data {
    pub memory: Memory,
    pub count: usize,
    pub is_sink: bool,
}

impl Data {
    #[inline]
    pub fn source(memory: Memory, count: usize) -> Data {
        Data { memory, count, is_sink: false }
    }

    #[inline]
    pub fn sink(memory: Memory, count: usize) -> Data {
        Data { memory, count, is_sink: true }
    }
}

/// A buffer's description, and the last step of its request, which holds it until then.
pub fn held(
    mut buffer: impl Buffer + 'static,
    finish: impl FnOnce(Completion) -> Completion + 'static,
) -> Result<(Untyped, Finish)> {
    // SAFETY: the request drops the buffer only as it ends.
    let untyped = unsafe { Untyped::of(&mut buffer) }?;
    Ok((untyped, Some(Box::new(move |completion| (drop(buffer), finish(completion)).1))))
}

/// Describes a generic datatype. `limit` gives the part of a sink's room to use.
#[inline(always)]
pub fn describe_generic(
    session: Session,
    is_sink: bool,
    limit: impl Fn(usize) -> Result<usize>,
) -> Result<(Untyped, Finish)> {
    #[inline(never)]
    fn describe_other(session: Session, capacity: Option<usize>) -> Result<(Untyped, Finish)> {
        // The twin of a packer or an unpacker keeps the client's session until the client's request ends.
        if let Some(capacity) = capacity {
            let [ours, theirs] = Shared::pair(Unpacker::new(session, capacity));
            held(Unpacked::new(theirs), |completion| ours.finish(completion))
        } else if session.is_short() {
            held(session.pack_all(&mut Fragment::uninit()).to_vec(), |completion| completion)
        } else {
            let [ours, theirs] = Shared::pair(Packer::new(session));
            held(Packed::new(theirs), |completion| (drop(ours), completion).1)
        }
    }
    match is_sink.then(|| limit(session.length)).transpose()? {
        Some(capacity) if session.is_short() => Ok(session.unpack_later(capacity)),
        capacity => describe_other(session, capacity),
    }
}

impl Call {
    #[inline(always)]
    pub fn new(worker: &'static Worker, params: Masked<Params>, kind: Kind) -> Call {
        Call { worker, params: params.or_blank(), kind, length: Place::NOWHERE }
    }

    #[inline]
    pub fn telling(self, length: Place<usize>) -> Call {
        Call { length, ..self }
    }

    #[inline]
    pub fn datatype(self) -> u64 {
        self.params.datatype().get().unwrap_or(datatype::BYTES)
    }

    #[inline(always)]
    pub fn may_be_on_device(self) -> bool {
        self.worker.knows_devices && self.params.memory_type().get() != Some(UCS_MEMORY_TYPE_HOST)
    }

    #[inline]
    pub fn raw(self, memory: Memory, length: usize) -> Raw {
        // SAFETY: the client leaves an operation's memory alone until that has ended.
        unsafe { if self.may_be_on_device() { Raw::new(memory.0, length) } else { Raw::host(memory.0, length) } }
    }

    /// One run of memory. If it lies within the handle, nobody has to be asked about it, and it is registered already.
    #[inline(always)]
    pub fn run(self, memory: Memory, length: usize, handle: Option<&Mapped>) -> Result<Untyped> {
        // SAFETY: the client leaves an operation's memory alone, and its handle open, until that has ended.
        unsafe {
            match handle.and_then(|handle| self.worker.inner.within(&handle.region, memory.0, length)) {
                Some(within) => Ok(within),
                None => Ok(Untyped::of(&mut self.raw(memory, length))?),
            }
        }
    }

    /// Starts a put or a get, with the memory handle that the client may have passed. The worker must be entered.
    #[inline(always)]
    pub fn access(self, data: Data, start: impl FnOnce(Untyped) -> Started<Untyped>) -> Result<StatusPointer> {
        // SAFETY: a client passes null, or a handle that it has not unmapped.
        let handle = self.params.memh().get().and_then(|handle| unsafe { handle.cast::<Mapped>().as_ref() });
        let (buffer, finish) = match self.flat_length(data) {
            Some(length) => (self.run(data.memory, length, handle)?, None),
            None => self.describe(data, None)?,
        };
        Ok(self.conclude_with(start(buffer), finish))
    }

    /// The length of the buffer, if that is contiguous.
    #[inline(always)]
    fn flat_length(self, data: Data) -> Option<usize> {
        self.params.datatype().get().map_or(Some(data.count), |datatype| datatype::contiguous(datatype, data.count))
    }

    /// Whether the operation is to end within the call, or else not to start.
    #[inline]
    pub fn is_forced(self) -> bool {
        self.params.mask() & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL != 0
    }

    /// Sends a copy of a short buffer, unless it would have to queue.
    #[cold]
    pub fn send_now(
        self,
        memory: Memory,
        count: usize,
        send: impl FnOnce(Vec<u8>) -> Started<Vec<u8>>,
    ) -> Result<StatusPointer> {
        let (_entered, data) = (self.worker.enter(), Data::source(memory, count));
        let length = self.flat_length(data).filter(|&length| length <= SHORT).ok_or(Failure(UCS_ERR_NO_RESOURCE))?;
        let copied = self.worker.inner.copy(self.raw(memory, length), vec![0; length]).wait_quietly();
        let started = send(copied.map_err(|failed| failed.error)?.buffer.1);
        self.worker.wakeup.disarm();
        if started.is_queued() {
            started.cancel();
            return Err(Failure(UCS_ERR_NO_RESOURCE));
        }
        Ok(StatusPointer::of(if started.is_done() { Completion::of(started.wait()).status } else { UCS_OK }))
    }

    /// Starts an operation on data of any type.
    #[inline(always)]
    pub fn post(self, data: Data, start: impl FnOnce(Untyped) -> Started<Untyped>) -> Result<StatusPointer> {
        Ok(self.with_buffer(
            data,
            #[inline(always)]
            move |call, buffer, finish| call.conclude_with(start(buffer), finish),
        ))
    }

    /// Whether the client has said nothing about an end within the call.
    #[inline(always)]
    pub fn may_end_at_once(self) -> bool {
        self.params.mask() & IMMEDIATE_FLAGS == 0
    }

    /// Posts a tagged receive into one run of host memory, if that needs no lock.
    #[inline(always)]
    pub fn receive_plain(self, data: Data, tags: Selector) -> Option<StatusPointer> {
        let (address, length) = self.plain(data).filter(|_| !self.is_forced() && !self.worker.wakeup.is_armed())?;
        // SAFETY: the client leaves an operation's memory alone until that has ended.
        Some(self.post_receive(unsafe { Untyped::host(address, length) }, None, tags))
    }

    /// The same for data of any type.
    pub fn receive(self, data: Data, tags: Selector) -> Result<StatusPointer> {
        let _entered = self.worker.enter();
        let (buffer, finish) = match Session::start(self.datatype(), data)? {
            Some(session) => describe_generic(session, true, Ok)?,
            None => self.describe(data, None)?,
        };
        self.worker.wakeup.disarm();
        Ok(self.post_receive(self.worker.inner.classify(buffer)?, finish, tags))
    }

    /// The client's request is the only record of a tagged receive.
    #[inline(always)]
    fn post_receive(self, buffer: Untyped, finish: Finish, tags: Selector) -> StatusPointer {
        let request = Request::begin(self.worker, self.params, Kind::Tagged, finish, |op| op.receive(tags, buffer));
        // SAFETY: the request is new, and its buffer classified.
        unsafe {
            if self.worker.inner.post_at_once(request.op()) { request.handle() } else { request.post(self.params) }
        }
    }

    /// The address and length of a buffer that is one run of host memory, on a worker that needs no lock.
    #[inline(always)]
    pub fn plain(self, data: Data) -> Option<(*const u8, usize)> {
        let length = self.flat_length(data).filter(|&length| length <= isize::MAX as usize)?;
        let (address, inner) = (data.memory.0.cast_const(), &self.worker.inner);
        if self.worker.is_shared() {
            None
        } else if inner.is_known_host(address) {
            Some((address, length))
        } else if length == 0 {
            Some((std::ptr::dangling(), 0))
        } else {
            (!address.is_null() && (!self.may_be_on_device() || inner.ask_if_host(address)))
                .then_some((address, length))
        }
    }

    /// Gives `go_on` a call's buffer. One run of host memory on a worker that needs no lock stays in registers.
    #[inline(always)]
    fn with_buffer(self, data: Data, go_on: impl FnOnce(Call, Untyped, Finish) -> StatusPointer) -> StatusPointer {
        #[cold]
        #[inline(never)]
        fn aside(
            (worker, params): (&'static Worker, Masked<Params>),
            (kind, length): (Kind, Place<usize>),
            (memory, count): (Memory, usize),
            is_sink: bool,
            go_on: impl FnOnce(Call, Untyped, Finish) -> StatusPointer,
        ) -> StatusPointer {
            let (_entered, call) = (worker.enter(), Call { worker, params, kind, length });
            answer(|| {
                call.describe(Data { memory, count, is_sink }, None).map(|(buffer, finish)| go_on(call, buffer, finish))
            })
        }
        let Data { memory, count, is_sink } = data;
        match self.plain(data) {
            // SAFETY: the client leaves an operation's memory alone until that has ended.
            Some((address, length)) => go_on(self, unsafe { Untyped::host(address, length) }, None),
            None => aside((self.worker, self.params), (self.kind, self.length), (memory, count), is_sink, go_on),
        }
    }

    /// Describes data of any type, or as many of its first bytes as `exactly` says.
    pub fn describe(self, data: Data, exactly: Option<usize>) -> Result<(Untyped, Finish)> {
        let limit = |room| {
            exactly.map_or(Ok(room), |it| if it <= room { Ok(it) } else { Err(Failure(UCS_ERR_MESSAGE_TRUNCATED)) })
        };
        if let Some(length) = self.flat_length(data) {
            // SAFETY: the client leaves an operation's memory alone until that has ended.
            return Ok((unsafe { Untyped::of(&mut self.raw(data.memory, limit(length)?)) }?, None));
        }
        match Session::start(self.datatype(), data)? {
            Some(session) => describe_generic(session, data.is_sink, limit),
            None => {
                let pieces = datatype::pieces(self.datatype(), data)?;
                let taken = pieces.iter().scan(limit(datatype::total(&pieces)?)?, |left, piece| {
                    let taken = piece.length.min(*left);
                    *left -= taken;
                    Some(self.raw(piece.buffer, taken))
                });
                held(List::new(taken), |completion| completion)
            }
        }
    }

    #[inline(always)]
    fn begin(self, finish: Finish) -> Request {
        self.worker.wakeup.disarm();
        Request::begin(self.worker, self.params, self.kind, finish, |op| op)
    }

    /// Answers for an operation that has no last step.
    #[inline(always)]
    pub fn conclude(self, started: Started<impl Buffer + Copy>) -> StatusPointer {
        self.conclude_with(started, None)
    }

    /// Answers for any operation.
    #[inline(always)]
    pub fn conclude_with(self, started: Started<impl Buffer + Copy>, finish: Finish) -> StatusPointer {
        // A request that a panic would have to drop is kept on the stack, and moving it from there stalls the CPU.
        let started = ManuallyDrop::new(started);
        if started.is_done() && self.kind.may_end_in_call(self.worker, self.params) {
            let completion = Completion::of(ManuallyDrop::into_inner(started).wait());
            return self.end(if let Some(finish) = finish { finish(completion) } else { completion });
        }
        let request = self.begin(finish);
        // Clients free these unread, even once they have ended, and trust the flush.
        if matches!(self.kind, Kind::Access | Kind::Fetched32 | Kind::Fetched64) {
            started.leave_unobserved();
        }
        // SAFETY: the request is new, and a tagged receive that can wait for its message goes by `Call::receive`.
        unsafe { ManuallyDrop::into_inner(started).hand_over(request.op()) };
        request.handle()
    }

    /// Answers for accesses that have one request between them. It ends with the last, and reports the first failure.
    pub fn conclude_all(self, parts: impl Iterator<Item = Started<Untyped>>) -> StatusPointer {
        struct Whole(Request, OnceCell<Status>);
        let whole = Rc::new(Whole(self.begin(None), OnceCell::new()));
        let end = |whole: Rc<Whole>, status: Status| {
            if status != UCS_OK {
                whole.1.get_or_init(|| status);
            }
            if let Some(Whole(request, failure)) = Rc::into_inner(whole) {
                request.complete(Completion { status: failure.into_inner().unwrap_or(UCS_OK), word: 0, length: 0 });
            }
        };
        for part in parts {
            part.leave_unobserved();
            let whole = whole.clone();
            part.then(self.worker.later(move |_, outcome| end(whole, Completion::of(outcome).status)));
        }
        let handle = whole.0.handle();
        self.worker.inner.ready().then(self.worker.later(move |_, _| end(whole, UCS_OK)));
        handle
    }

    /// Answers for an operation that had nothing to do.
    #[cold]
    pub fn succeed(self) -> StatusPointer {
        self.conclude(self.worker.inner.ready())
    }

    /// Answers with a request that ends after the callbacks that are due, if there are any.
    pub fn succeed_in_turn(self) -> StatusPointer {
        if !self.worker.has_due() {
            return self.succeed();
        }
        let request = self.begin(None);
        // SAFETY: the request is new.
        unsafe { self.worker.inner.call_in_turn(request.op()) };
        request.handle()
    }

    /// Answers for an operation that has ended within its call.
    #[inline(always)]
    fn end(self, completion: Completion) -> StatusPointer {
        if matches!(self.kind, Kind::Tagged | Kind::Counted | Kind::Payload) {
            if wants_request(self.params) {
                let request = self.begin(None);
                request.complete(completion);
                return request.handle();
            }
            // Open MPI ignores the answer, and asks the request that it brought.
            if self.params.request().get().is_some_and(|area| !area.is_null()) {
                self.begin(None).record(completion);
            }
            self.length.set(completion.length);
            return completion.tell(self.kind, self.params);
        }
        // SAFETY: a fetching atomic has checked that it has a reply buffer.
        unsafe { completion.reply(self.kind, self.params.reply_buffer().get().unwrap_or_default()) };
        StatusPointer::of(completion.status)
    }
}
