//! Operations, and how the run hears of their ends: by a callback, a token or a request of its own, so that a second end would show.

use std::num::NonZeroU64;
use std::ops::Range;
use std::ptr::NonNull;
use std::time::Duration;

use laneway_core::raw::{self, RawRequest};
use laneway_core::{Buffer, EndpointId, Error, Outcome, Raw, Request, RequestId};

use crate::memory::{Ended, Memory, Shape, is_blank, noise};
use crate::run::Run;

/// Adds a line to the story, if it is being told.
macro_rules! tell {
    ($run:expr, $($line:tt)*) => {
        if $run.is_told {
            println!("{:?} {}", $run.clock.now(), format_args!($($line)*));
        }
    };
}

/// Posts an operation on its memory, in that memory's shape. A source is `Packed`, and a sink `Unpacked`.
macro_rules! submit {
    ($run:ident, $number:expr, $codec:ident, $it:ident => $post:expr) => {{
        let number = $number;
        let waits = $run.begin_work(number, stringify!($codec) == "Packed");
        let memory = $run.ops[number].memory.as_ref().unwrap();
        match memory.shape {
            $crate::memory::Shape::Flat(_) if waits => {
                // SAFETY: any number is a stream of the simulated engine.
                let $it = unsafe { laneway_core::After::stream("simdev", number as u64, memory.parts()[0]) };
                $run.watch(number, $post)
            }
            $crate::memory::Shape::Flat(_) => {
                let $it = memory.parts()[0];
                $run.watch_plain(number, $post)
            }
            $crate::memory::Shape::List(_) => {
                let $it = laneway_core::List::new(memory.parts());
                $run.watch(number, $post)
            }
            $crate::memory::Shape::Packed => {
                let $it = laneway_core::$codec::new(memory.datatype());
                $run.watch(number, $post)
            }
        }
    }};
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Send {
        channel: u64,
    },
    Receive {
        channel: u64,
    },
    SendLibrary,
    ReceiveLibrary {
        send: usize,
    },
    SendActive,
    /// The payload of an active message, or of a claimed one.
    Take {
        send: usize,
    },
    Write,
    Read,
    Put {
        window: usize,
        ranges: Vec<Range<u64>>,
    },
    Get {
        window: usize,
        ranges: Vec<Range<u64>>,
    },
    /// A get of what a put wrote, behind a fence.
    GetBack {
        put: usize,
    },
    /// A put to a region that is about to be revoked, or a get from this offset in it.
    Raid {
        get: Option<usize>,
    },
    Add {
        fetches: bool,
    },
    Flush,
    /// A flush behind a get that nobody waits for. There are no ranges if the get's key was revoked.
    FlushOfGet {
        window: usize,
        ranges: Option<Vec<Range<u64>>>,
    },
    Close,
    Copy,
}

/// An operation. Its place in the run's list is its number, which picks its bytes and is part of its tag.
pub struct Op {
    pub side: usize,
    pub kind: Kind,
    pub length: usize,
    /// Its side's, as it was posted.
    pub life: usize,
    pub endpoint: Option<(EndpointId, usize)>,
    pub is_before_any_end: bool,
    pub request: Option<RequestId>,
    pub has_token: bool,
    pub memory: Option<Memory>,
    /// What a copy reads.
    pub source: Option<Memory>,
    /// While the device works on its buffer: whether that is to produce a payload.
    pub work: Option<bool>,
    /// It is to be cancelled as soon as its buffer has been written to.
    pub is_ambushed: bool,
    pub ended: Option<Ended>,
    /// What a read took from the stream, or a get brought back.
    pub bytes: Vec<u8>,
    /// For a message, whether it arrived; for a put, whether a flush or a close has had its say.
    pub is_settled: bool,
    /// For a message: how many operations had been posted when its receive was seen to succeed.
    pub received_at: Option<usize>,
}

pub fn ended<B>(outcome: Outcome<B>) -> Ended {
    match outcome {
        Ok(it) => Ended { error: None, length: it.length, value: it.value },
        Err(it) => Ended { error: Some(it.error), length: it.length, value: it.value },
    }
}

/// A request in the caller's own memory, as libucp's are.
#[repr(C)]
struct Brought(RawRequest, Box<dyn FnOnce(Outcome<()>)>);

impl Brought {
    fn take_over<B: Buffer + Copy>(request: Request<'_, B>, callback: impl FnOnce(Outcome<()>) + 'static) -> raw::Op {
        unsafe fn done(op: raw::Op, _: *const ()) {
            // SAFETY: it is the start of the box below, and this is its one call.
            let brought = unsafe { Box::from_raw(op.as_ptr().cast::<Brought>()) };
            (brought.1)(brought.0.outcome());
        }
        // SAFETY: the box stays until `done` is called, and the request is no tagged receive.
        unsafe {
            let brought = Box::leak(Box::new(Brought(RawRequest::new(done), Box::new(callback))));
            let op = raw::Op::new(NonNull::from(brought).cast());
            request.hand_over(op);
            op
        }
    }
}

impl Run<'_> {
    /// Notes an operation that is about to be posted, and returns its number.
    pub fn enter(&mut self, side: usize, kind: Kind, memory: Option<Memory>) -> usize {
        let (number, length) = (self.ops.len(), memory.as_ref().map_or(0, |memory| memory.length));
        tell!(self, "{number}: side {side} posts {kind:?} of {length} bytes");
        self.ops.push(Op {
            side,
            kind,
            length,
            life: self.sides[side].life,
            endpoint: self.sides[side].endpoint,
            is_before_any_end: !self.has_any_ended,
            request: None,
            has_token: false,
            memory,
            source: None,
            work: None,
            is_ambushed: false,
            ended: None,
            bytes: Vec::new(),
            is_settled: false,
            received_at: None,
        });
        self.pending.push(number);
        number
    }

    /// Sometimes gives a request a deadline.
    fn limit<'w, B: Buffer>(&mut self, number: usize, request: Request<'w, B>) -> Request<'w, B> {
        self.ops[number].request = Some(request.id());
        if !self.hazards.cancels || self.rng.u8(..12) > 0 {
            return request;
        }
        let limit = Duration::from_micros(self.rng.u64(..3000));
        tell!(self, "  with a deadline of {limit:?}");
        self.done.cancels = true;
        request.timeout(limit)
    }

    pub fn watch<B: Buffer + Send + 'static>(&mut self, number: usize, request: Request<'_, B>) {
        let ends = self.ends.clone();
        self.limit(number, request).then(move |_, outcome| ends.lock().unwrap().push((number, ended(outcome))));
    }

    pub fn watch_plain<B: Buffer + Copy + Send + 'static>(&mut self, number: usize, request: Request<'_, B>) {
        if self.rng.u8(..4) == 0 {
            return self.watch(number, request);
        }
        let is_tagged = matches!(self.ops[number].kind, Kind::Receive { .. } | Kind::ReceiveLibrary { .. });
        if self.setup.is_like_ucx && !is_tagged && self.rng.bool() {
            let ends = self.ends.clone();
            Brought::take_over(self.limit(number, request), move |it| ends.lock().unwrap().push((number, ended(it))));
            return;
        }
        self.ops[number].has_token = true;
        self.limit(number, request).report(NonZeroU64::MIN.saturating_add(number as u64));
    }

    /// Gives up the request of an access. libucp has it end in one of its own, which the client then frees.
    pub fn let_go(&self, side: usize, request: Request<'_, Raw>) {
        let worker = &self.sides[side].worker;
        if !self.setup.is_like_ucx {
            return request.detach();
        }
        request.leave_unobserved();
        let op = Brought::take_over(request, drop);
        if worker.forget_access(op) {
            // SAFETY: it is the box that was just made, and the core has let go of it.
            drop(unsafe { Box::from_raw(op.as_ptr().cast::<Brought>()) });
        }
    }

    /// Sometimes keeps a buffer busy on a device, and says whether it is. A payload is not there until that ends.
    pub fn begin_work(&mut self, number: usize, is_source: bool) -> bool {
        let op = &mut self.ops[number];
        let memory = op.memory.as_mut().unwrap();
        if self.setup.spec.engine.is_empty() || !matches!(memory.shape, Shape::Flat(_)) || self.is_over {
            return false;
        }
        if self.rng.u8(..8) > 0 {
            return false;
        }
        if is_source {
            memory.fill(noise(number + 1, op.length));
        }
        op.work = Some(is_source);
        self.world.begin_work(number as u64);
        tell!(self, "  after work on the device");
        true
    }

    pub fn end_work(&mut self, number: usize, succeeds: bool) {
        let op = &mut self.ops[number];
        let (Some(is_source), Some(memory)) = (op.work.take(), &mut op.memory) else { return };
        if is_source {
            memory.fill(noise(number, op.length));
        } else {
            assert!(is_blank(&memory.read()), "the buffer of {number} was written while the device had it");
            // A message that such a receive has matched is dropped with it.
            self.has_dropped |= !succeeds;
        }
        self.done.refusals |= !succeeds;
        self.world.end_work(number as u64, succeeds);
        tell!(self, "the work before {number} {}", if succeeds { "ends" } else { "fails" });
    }

    /// Takes the outcomes of a side's requests that have ended, and checks each.
    pub fn collect(&mut self, side: usize) {
        let mut ends = std::mem::take(&mut *self.ends.lock().unwrap());
        let reports = std::iter::from_fn(|| self.sides[side].worker.next_report());
        ends.extend(reports.map(|(token, outcome)| (token.get() as usize - 1, ended(outcome))));
        // The two ways keep no order between them, and a flush counts on what earlier ones have reported.
        ends.sort_by_key(|&(number, _)| number);
        for (number, ended) in &ends {
            tell!(self, "{number} has ended: {ended:?}");
            assert!(self.ops[*number].ended.replace(ended.clone()).is_none(), "{number} has ended twice");
        }
        self.pending.retain(|&number| self.ops[number].ended.is_none());
        ends.into_iter().for_each(|(number, _)| self.check_end(number));
    }

    /// A worker runs every callback as it is dropped. Its tokens go with it.
    pub fn collect_after_drop(&mut self, side: usize) {
        let lost = self.pending.iter().filter(|&&number| self.ops[number].side == side && self.ops[number].has_token);
        let unknown = Ended { error: Some(Error::Abandoned), length: 0, value: 0 };
        self.ends.lock().unwrap().extend(lost.map(|&number| (number, unknown.clone())));
        self.collect(side);
        let left: Vec<_> = self.pending.iter().filter(|&&number| self.ops[number].side == side).collect();
        assert!(left.is_empty(), "{left:?} have outlived their worker");
    }
}
