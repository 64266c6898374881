//! The way of every operation: from its parameters to a buffer, and from Laneway's request to an answer.

use std::mem::ManuallyDrop;

use laneway::{Buffer, List, Packed, Raw, RequestId, Unpacked};

use crate::abi::*;
use crate::datatype;
use crate::generic::{Packer, Session, Shared, Unpacker};
use crate::request::{Ending, Kind, Request};
use crate::status::{Answer, Failure, Result, answer};
use crate::worker::Worker;

/// The longest payload that UCX sends in one fragment, and that its clients expect to be eager.
pub const SHORT: usize = 8192;

pub type Started<B> = laneway::Request<'static, B>;

/// One call. Unless it [is plain](Call::on_host), its worker must be entered for it.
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
    #[inline(always)]
    pub fn source(memory: Memory, count: usize) -> Data {
        Data { memory, count, is_sink: false }
    }

    #[inline(always)]
    pub fn sink(memory: Memory, count: usize) -> Data {
        Data { memory, count, is_sink: true }
    }
}

/// Data of any type, as a buffer of Laneway's.
pub enum Described {
    List(List<Raw>),
    /// Each with its twin, which keeps the client's session until the client's request ends.
    Packed(Packed<Shared<Packer>>, Shared<Packer>),
    Unpacked(Unpacked<Shared<Unpacker>>, Shared<Unpacker>),
}

/// Starts `$start` on a call's data, as `$buffer`, and returns the answer. A closure could take only one type of buffer.
macro_rules! post {
    ($call:expr, $way:ident($memory:expr, $count:expr), |$buffer:ident| $start:expr) => {{
        let (call, data): ($crate::call::Call, _) = ($call, $crate::call::Data::$way($memory, $count));
        Ok(match call.on_host(data) {
            Some($buffer) => call.conclude($start),
            None => call.aside(data, move |call, data| match call.flat(data) {
                Some($buffer) => Ok(call.conclude($start)),
                None => post!(@$way call, call.describe(data, Ok)?, |$buffer| $start),
            }),
        })
    }};
    (@source $call:expr, $described:expr, |$buffer:ident| $start:expr) => {
        match $described {
            $crate::call::Described::List($buffer) => Ok($call.conclude_with($start, |ending| ending)),
            $crate::call::Described::Packed($buffer, packer) => Ok($call.conclude_with($start, move |ending| { drop(packer); ending })),
            $crate::call::Described::Unpacked(..) => Err($crate::status::invalid("a sink cannot be sent")),
        }
    };
    (@sink $call:expr, $described:expr, |$buffer:ident| $start:expr) => {
        match $described {
            $crate::call::Described::List($buffer) => Ok($call.conclude_with($start, |ending| ending)),
            $crate::call::Described::Unpacked($buffer, unpacker) => Ok($call.conclude_with($start, |ending| unpacker.finish(ending))),
            $crate::call::Described::Packed(..) => Err($crate::status::invalid("a source cannot be received into")),
        }
    };
}

pub(crate) use post;

impl Call {
    #[inline(always)]
    pub fn new(worker: &'static Worker, params: Masked<Params>, kind: Kind) -> Call {
        Call { worker, params: params.or_blank(), kind, length: Place::NOWHERE }
    }

    #[inline(always)]
    pub fn telling(self, length: Place<usize>) -> Call {
        Call { length, ..self }
    }

    #[inline(always)]
    pub fn datatype(self) -> u64 {
        self.params.datatype().get().unwrap_or(datatype::BYTES)
    }

    #[inline(always)]
    pub fn may_be_on_device(self) -> bool {
        self.worker.knows_devices && self.params.memory_type().get() != Some(UCS_MEMORY_TYPE_HOST)
    }

    #[inline(always)]
    pub fn raw(self, memory: Memory, length: usize) -> Raw {
        // SAFETY: the client leaves an operation's memory alone until that has ended.
        unsafe { if self.may_be_on_device() { Raw::new(memory.0, length) } else { Raw::host(memory.0, length) } }
    }

    /// The length of the buffer, if that is contiguous.
    #[inline(always)]
    fn flat_length(self, data: Data) -> Option<usize> {
        datatype::contiguous(self.datatype(), data.count)
    }

    /// Whether the operation is to end within the call, or else not to start.
    #[inline(always)]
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
    ) -> Result<Answer> {
        let (_entered, data) = (self.worker.enter(), Data::source(memory, count));
        let length = self.flat_length(data).filter(|&length| length <= SHORT).ok_or(Failure(UCS_ERR_NO_RESOURCE))?;
        let copied = self.worker.inner.copy(self.raw(memory, length), vec![0; length]).wait_quietly();
        let started = send(copied.map_err(|failed| failed.error)?.buffer.1);
        self.worker.wakeup.stir();
        if started.is_queued() {
            started.cancel();
            return Err(Failure(UCS_ERR_NO_RESOURCE));
        }
        Ok(Answer::of(if started.is_done() { Ending::of(started.wait()).status } else { UCS_OK }))
    }

    #[inline(always)]
    pub fn flat(self, data: Data) -> Option<Raw> {
        self.flat_length(data).map(|length| self.raw(data.memory, length))
    }

    /// The buffer, if it is also plainly host memory and the worker needs no lock. Checking it here spares the fast path Laneway's own checks.
    #[inline(always)]
    pub fn on_host(self, data: Data) -> Option<Raw> {
        let length = self.flat_length(data).filter(|&length| length <= isize::MAX as usize)?;
        // SAFETY: the client leaves an operation's memory alone until that has ended.
        (!data.memory.0.is_null() && !self.worker.is_shared() && !self.may_be_on_device())
            .then(|| unsafe { Raw::host(data.memory.0, length) })
    }

    /// Enters the worker and goes on out of line. The fields go as arguments of their own, so that the fast path keeps them in registers.
    #[inline(always)]
    pub fn aside(self, data: Data, rest: impl FnOnce(Call, Data) -> Result<Answer>) -> Answer {
        #[cold]
        #[inline(never)]
        fn run(
            (worker, params): (&'static Worker, Masked<Params>),
            (kind, length): (Kind, Place<usize>),
            (memory, count): (Memory, usize),
            is_sink: bool,
            rest: impl FnOnce(Call, Data) -> Result<Answer>,
        ) -> Answer {
            let _entered = worker.enter();
            answer(|| rest(Call { worker, params, kind, length }, Data { memory, count, is_sink }))
        }
        run((self.worker, self.params), (self.kind, self.length), (data.memory, data.count), data.is_sink, rest)
    }

    #[inline(always)]
    fn is_receive(self) -> bool {
        matches!(self.kind, Kind::Tagged | Kind::Counted | Kind::Payload)
    }

    #[inline(always)]
    fn wants_request(self) -> bool {
        self.params.mask() & UCP_OP_ATTR_FLAG_NO_IMM_CMPL != 0
    }

    /// Only a receive may call back before its call returns, and only if no other callback is due first. Clients fill a
    /// send's request afterwards, and UCXX would complete the fetch of an active message's payload twice.
    #[inline(always)]
    fn ends_now(self, started: &Started<impl Buffer>) -> bool {
        started.is_done()
            && (!self.wants_request() || (matches!(self.kind, Kind::Tagged | Kind::Counted) && !self.worker.has_due()))
    }

    #[inline(always)]
    fn begin(self, id: RequestId) -> Request {
        self.worker.wakeup.stir();
        // Clients free these unread, even once they have ended, and trust the flush.
        if matches!(self.kind, Kind::Access | Kind::Fetched32 | Kind::Fetched64) {
            self.worker.inner.forsake(id);
        }
        Request::begin(self.worker, self.params, self.kind, id)
    }

    /// Answers for an operation whose buffer owns nothing. This is the fast path.
    #[inline(always)]
    pub fn conclude(self, started: Started<impl Buffer + Copy + Send + 'static>) -> Answer {
        // A request that a panic would have to drop is kept on the stack, and moving it from there stalls the CPU.
        let started = ManuallyDrop::new(started);
        if self.ends_now(&started) {
            return self.end(Ending::of(ManuallyDrop::into_inner(started).wait()));
        }
        let request = self.begin(started.id());
        ManuallyDrop::into_inner(started)
            .then(self.worker.later(move |_, outcome| request.complete(Ending::of(outcome))));
        request.answer()
    }

    /// Answers for an operation that had nothing to do.
    #[cold]
    pub fn succeed(self) -> Answer {
        self.conclude(self.worker.nothing())
    }

    /// Answers with a request that ends after the callbacks that are due, if there are any.
    pub fn succeed_in_turn(self) -> Answer {
        if !self.worker.has_due() {
            return self.succeed();
        }
        let request = self.begin(RequestId::default());
        self.worker.nothing().then(self.worker.later(move |_, outcome| request.complete(Ending::of(outcome))));
        request.answer()
    }

    /// Describes data of any type: as many of its first bytes as `limit` says, given their number.
    pub fn describe(self, data: Data, limit: impl FnOnce(usize) -> Result<usize>) -> Result<Described> {
        Ok(match Session::start(self.datatype(), data)? {
            Some(session) if data.is_sink => {
                let capacity = limit(session.length)?;
                let [ours, theirs] = Shared::pair(Unpacker::new(session, capacity));
                Described::Unpacked(Unpacked::new(theirs), ours)
            }
            Some(session) => {
                let [ours, theirs] = Shared::pair(Packer::new(session));
                Described::Packed(Packed::new(theirs), ours)
            }
            None => {
                let pieces = datatype::pieces(self.datatype(), data)?;
                let taken = pieces.iter().scan(limit(datatype::total(&pieces)?)?, |left, piece| {
                    let taken = piece.length.min(*left);
                    *left -= taken;
                    Some(self.raw(piece.buffer, taken))
                });
                Described::List(List::new(taken))
            }
        })
    }

    /// Answers for any operation. `finish` has the last word on its ending, once its buffer is gone.
    pub fn conclude_with<B: Buffer + Send + 'static>(
        self,
        started: Started<B>,
        finish: impl FnOnce(Ending) -> Ending + 'static,
    ) -> Answer {
        if self.ends_now(&started) {
            return self.end(finish(Ending::of(started.wait())));
        }
        let request = self.begin(started.id());
        started.then(self.worker.later(move |_, outcome| request.complete(finish(Ending::of(outcome)))));
        request.answer()
    }

    /// Answers for an operation that has ended within its call.
    #[inline(always)]
    pub fn end(self, ending: Ending) -> Answer {
        if self.is_receive() {
            return self.end_receive(ending);
        }
        // SAFETY: a fetching atomic has checked that it has a reply buffer.
        unsafe { ending.reply(self.kind, self.params.reply_buffer().get().unwrap_or_default()) };
        Answer::of(ending.status)
    }

    #[inline(always)]
    fn end_receive(self, ending: Ending) -> Answer {
        if self.wants_request() {
            let request = self.begin(RequestId::default());
            request.complete(ending);
            return request.answer();
        }
        // Open MPI ignores the answer, and asks the request that it brought.
        if self.params.request().get().is_some_and(|area| !area.is_null()) {
            self.begin(RequestId::default()).record(ending);
        }
        self.length.set(ending.length);
        let told = self.params.recv_info().get().unwrap_or_default();
        match self.kind {
            // SAFETY: the operation decides what the client points to there.
            Kind::Tagged => unsafe { Place::new(told) }.set(ending.info()),
            // SAFETY: as above.
            _ => unsafe { Place::new(told) }.set(ending.length),
        }
        Answer::of(ending.status)
    }
}
