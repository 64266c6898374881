//! Requests as libibverbs takes them.

use std::sync::Arc;
use std::{io, ptr};

use laneway_plugin_api::{Code, Head, Result, Setting, Values};
use laneway_verbs::sys::*;
use laneway_verbs::{
    Action, DataPath, Introduction, MAX_CHAIN, Name, Path, Profile, QueuePair, Queues, Receive, Received, Remote,
    Request, Sent, Site, checked, settings,
};

use crate::completions::Completions;

/// A send through the library and its driver, with their locks.
const OVERHEAD_NS: f64 = 100.0;
/// With its own headers, a request of this much fills three cache lines on common adapters.
const INLINE: u32 = 156;

pub struct Verbs {
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    post_receive: unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    sent: Completions,
    received: Completions,
    /// Room in which chains are built.
    sends: [(ibv_send_wr, ibv_sge); MAX_CHAIN],
    receives: [(ibv_recv_wr, ibv_sge); 2 * MAX_CHAIN],
    queues: Arc<Queues>,
}

// SAFETY: its pointers are to the library's objects, which any thread may use, or are set afresh before each use.
unsafe impl Send for Verbs {}

pub struct Queue {
    pair: QueuePair,
    name: Name,
}

impl DataPath for Verbs {
    type Queue = Queue;
    type Options = ();

    const BUNDLES: bool = true;
    const SETTINGS: &'static [Setting] = settings!();

    fn assess(site: &Site, _: &Values) -> Result<Option<(Profile, ())>> {
        if site.adapter.attributes.orig_attr.max_srq_wr < Queues::RECEIVE_DEPTH as i32 {
            return Err(Code::Unsupported.because("the adapter has no shared receive queues that are deep enough"));
        }
        Ok(Some((Profile::connected(site, OVERHEAD_NS), ())))
    }

    fn open(queues: &Arc<Queues>, (): &()) -> Result<Verbs> {
        // SAFETY: the context is open, and the result keeps the queues.
        let (operations, sent, received) = unsafe {
            let operations = (*queues.site.adapter.context.as_ptr()).ops;
            (operations, Completions::new(&queues.sent)?, Completions::new(&queues.received)?)
        };
        let (post_send, post_receive) = (operations.post_send.zip(operations.post_srq_recv))
            .ok_or_else(|| Code::Unsupported.because("the adapter's driver cannot post requests"))?;
        let (sends, receives) = Default::default();
        Ok(Verbs { post_send, post_receive, sent, received, sends, receives, queues: queues.clone() })
    }

    fn open_queue(&mut self, name: Name) -> Result<(Queue, Introduction)> {
        let pair = QueuePair::new(&self.queues, 2, INLINE)?;
        let introduction = pair.introduction();
        Ok((Queue { pair, name }, introduction))
    }

    fn connect(&mut self, queue: &mut Queue, path: &Path, peer: &Introduction) -> Result<()> {
        queue.pair.connect(path, peer)
    }

    fn abort(&mut self, queue: &mut Queue) {
        queue.pair.abort();
    }

    fn is_drained(&self, queue: &Queue) -> bool {
        queue.pair.is_drained()
    }

    #[inline(always)]
    fn inline_limit(&self, queue: &Queue) -> usize {
        queue.pair.inline_limit()
    }

    #[inline(always)]
    fn send_inline(
        &mut self,
        queue: &mut Queue,
        to: Name,
        head: Head,
        data: &[u8],
        is_signalled: bool,
    ) -> io::Result<()> {
        let entry = |first: *const u8, length| ibv_sge { addr: first.expose_provenance() as u64, length, lkey: 0 };
        let mut list =
            [entry((&raw const head).cast(), size_of::<Head>() as u32), entry(data.as_ptr(), data.len() as u32)];
        let request = &mut self.sends[0].0;
        (request.wr_id, request.next) = (queue.name.0.into(), ptr::null_mut());
        (request.sg_list, request.num_sge) = (list.as_mut_ptr(), if data.is_empty() { 1 } else { 2 });
        (request.opcode, request.imm_data) = (IBV_WR_SEND_WITH_IMM, to.0);
        request.send_flags = IBV_SEND_INLINE | if is_signalled { IBV_SEND_SIGNALED } else { 0 };
        // SAFETY: the queue pair is live, and inline data is copied during the call.
        checked(unsafe { (self.post_send)(queue.pair.as_ptr(), request, &mut ptr::null_mut()) })
    }

    #[inline]
    unsafe fn post(&mut self, queue: &mut Queue, chain: &[Request]) -> io::Result<()> {
        let mut next: *mut ibv_send_wr = ptr::null_mut();
        for ((request, entry), Request { action, local }) in self.sends.iter_mut().zip(chain).rev() {
            *entry = *local;
            (request.wr_id, request.next, request.sg_list, request.num_sge) = (queue.name.0.into(), next, entry, 1);
            request.send_flags = if next.is_null() { IBV_SEND_SIGNALED } else { 0 };
            describe(*action, request);
            next = request;
        }
        // SAFETY: the queue pair is live, the chain lasts for the call, and the caller vouches for its memory.
        checked(unsafe { (self.post_send)(queue.pair.as_ptr(), next, &mut ptr::null_mut()) })
    }

    unsafe fn post_receives(&mut self, buffers: &[Receive]) -> io::Result<()> {
        buffers.chunks(self.receives.len()).try_for_each(|buffers| {
            let mut next = ptr::null_mut();
            for ((request, entry), receive) in self.receives.iter_mut().zip(buffers).rev() {
                *entry = receive.local;
                *request = ibv_recv_wr { wr_id: receive.buffer.into(), next, sg_list: entry, num_sge: 1 };
                next = request;
            }
            // SAFETY: the queue is live, the chain lasts for the call, and the caller vouches for its memory.
            checked(unsafe { (self.post_receive)(self.queues.receives.as_ptr(), next, &mut ptr::null_mut()) })
        })
    }

    #[inline]
    fn poll_sent(&mut self, most: usize, mut each: impl FnMut(Sent)) {
        self.sent.take(most, |it| each(Sent { name: Name(it.wr_id as u32), status: it.status }));
    }

    #[inline]
    fn poll_received(&mut self, most: usize, mut each: impl FnMut(Received)) {
        self.received.take(most, |it| {
            each(Received { buffer: it.wr_id as u32, status: it.status, to: Name(it.imm_data), length: it.byte_len })
        });
    }

    fn arm(&mut self) -> bool {
        self.received.arm() && self.sent.arm()
    }

    fn woken(&mut self, queue: *mut ibv_cq) {
        let completions = if queue == self.sent.queue { &mut self.sent } else { &mut self.received };
        completions.is_armed = false;
    }
}

#[inline(always)]
fn describe(action: Action, request: &mut ibv_send_wr) {
    let rdma = |at: Remote| SendTarget { rdma: RdmaTarget { remote_addr: at.address, rkey: at.key } };
    let atomic = |at: Remote, compare_add, swap| SendTarget {
        atomic: AtomicTarget { remote_addr: at.address, compare_add, swap, rkey: at.key },
    };
    match action {
        Action::Send(to) => (request.opcode, request.imm_data) = (IBV_WR_SEND_WITH_IMM, to.0),
        Action::Write(at) => (request.opcode, request.wr) = (IBV_WR_RDMA_WRITE, rdma(at)),
        Action::Read(at) => (request.opcode, request.wr) = (IBV_WR_RDMA_READ, rdma(at)),
        Action::Add(at, operand) => {
            (request.opcode, request.wr) = (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(at, operand, 0))
        }
        Action::CompareSwap { word, expected, new } => {
            (request.opcode, request.wr) = (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(word, expected, new))
        }
    }
}
