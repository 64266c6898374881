//! A program that uses an adapter through the stock library alone.

use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};
use std::time::{Duration, Instant};

use laneway_mlx5::ThreadDomain;
use laneway_mlx5::sys::{self as dv, mlx5dv_dc_init_attr, mlx5dv_qp_init_attr};
use laneway_verbs::sys::*;
use laneway_verbs::{Action, Owned, Remote, checked};
use mlx5_stand_in::Device;

pub const DC_KEY: u64 = 0x1122_3344_5566_7788;
pub const MEMORY: usize = 1 << 16;
pub const RECEIVES: usize = 15;
pub const ALL_RIGHTS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

/// The library's newer way to post, which is its only way on an initiator.
#[allow(non_camel_case_types, dead_code, reason = "these are the C library's names, and its layouts")]
pub mod builders {
    use super::*;

    type Call<T = ()> = Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> T>;
    type Call1<A> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A)>;
    type Call2<A, B> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A, B)>;
    type Call3<A, B, C> = Option<unsafe extern "C" fn(*mut ibv_qp_ex, A, B, C)>;

    laneway_verbs::c_structures! {
        struct ibv_qp_ex {
            _pair: ibv_qp, _locks: (libc::pthread_mutex_t, libc::pthread_cond_t), _events: u32, comp_mask: u64,
            wr_id: u64, wr_flags: u32,
            wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64)>,
            wr_atomic_fetch_add: Call3<u32, u64, u64>, _windows: [usize; 2], wr_rdma_read: Call2<u32, u64>,
            wr_rdma_write: Call2<u32, u64>, _plain: [usize; 2], wr_send_imm: Call1<u32>, _datagrams: [usize; 4],
            wr_set_inline_data: Call2<*const u8, usize>, _inline_list: usize, wr_set_sge: Call3<u32, u64, u32>,
            _list: usize, wr_start: Call, wr_complete: Call<i32>, _rest: (),
        }
        struct mlx5dv_qp_ex {
            comp_mask: u64, wr_set_dc_addr: Option<unsafe extern "C" fn(*mut mlx5dv_qp_ex, *mut ibv_ah, u32, u64)>,
            _rest: (),
        }
    }

    laneway_verbs::c_library! {
        Builders = "libmlx5.so.1" {
            fn ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
            fn mlx5dv_qp_ex_from_ibv_qp_ex(*mut ibv_qp_ex) -> *mut mlx5dv_qp_ex;
        }
        optional {}
    }
}

pub fn verbs() -> &'static Library {
    Library::get().unwrap()
}

#[derive(Clone, Copy)]
pub enum Data<'a> {
    Inline(&'a [u8]),
    At(ibv_sge),
}

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub action: Action,
    pub data: Data<'a>,
    pub is_signalled: bool,
}

pub fn signalled(action: Action, data: Data) -> Work {
    Work { action, data, is_signalled: true }
}

/// An open device with one of everything but queue pairs.
pub struct Node {
    pub receives: Owned<ibv_srq>,
    pub sent: Owned<ibv_cq>,
    pub received: Owned<ibv_cq>,
    pub channel: Owned<ibv_comp_channel>,
    region: Owned<ibv_mr>,
    threads: ThreadDomain,
    protection: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
    memory: Vec<u64>,
    device: Device,
}

impl Node {
    pub fn open(device: Device) -> Node {
        let (verbs, mut count, mut memory) = (verbs(), 0, vec![0; MEMORY / 8]);
        let attr = ibv_srq_attr { max_wr: RECEIVES as u32, max_sge: 1, srq_limit: 0 };
        // SAFETY: each object is made from live ones, and is dropped before them.
        unsafe {
            let list = (verbs.ibv_get_device_list)(&mut count);
            let is_named = |found: &*mut ibv_device| {
                CStr::from_ptr((**found).name.as_ptr()).to_bytes() == device.name().as_bytes()
            };
            let found = (0..count as usize).map(|at| *list.add(at)).find(is_named).expect("the stand-in is loaded");
            let context = Owned::new((verbs.ibv_open_device)(found), verbs.ibv_close_device).unwrap();
            (verbs.ibv_free_device_list)(list);
            let protection = Owned::new((verbs.ibv_alloc_pd)(context.as_ptr()), verbs.ibv_dealloc_pd).unwrap();
            let channel = (verbs.ibv_create_comp_channel)(context.as_ptr());
            let completions = || (verbs.ibv_create_cq)(context.as_ptr(), 63, null_mut(), channel, 0);
            let receives =
                (verbs.ibv_create_srq)(protection.as_ptr(), &mut ibv_srq_init_attr { attr, ..Default::default() });
            let region = (verbs.ibv_reg_mr)(protection.as_ptr(), memory.as_mut_ptr().cast(), MEMORY, ALL_RIGHTS);
            Node {
                receives: Owned::new(receives, verbs.ibv_destroy_srq).unwrap(),
                sent: Owned::new(completions(), verbs.ibv_destroy_cq).unwrap(),
                received: Owned::new(completions(), verbs.ibv_destroy_cq).unwrap(),
                channel: Owned::new(channel, verbs.ibv_destroy_comp_channel).unwrap(),
                region: Owned::new(region, verbs.ibv_dereg_mr).unwrap(),
                threads: ThreadDomain::new(verbs, protection.as_ptr()).unwrap(),
                protection,
                context,
                memory,
                device,
            }
        }
    }

    /// Registers the memory again, and gives the key with its region.
    pub fn register(&self, rights: u32) -> (u32, Owned<ibv_mr>) {
        // SAFETY: the region is dropped before the node.
        unsafe {
            let region =
                (verbs().ibv_reg_mr)(self.protection.as_ptr(), self.memory.as_ptr() as *mut c_void, MEMORY, rights);
            let region = Owned::new(region, verbs().ibv_dereg_mr).unwrap();
            ((*region.as_ptr()).rkey, region)
        }
    }

    pub fn local(&self, offset: usize, length: usize) -> ibv_sge {
        // SAFETY: the region is live.
        let region = unsafe { *self.region.as_ptr() };
        ibv_sge { addr: (region.addr as usize + offset) as u64, length: length as u32, lkey: region.lkey }
    }

    pub fn remote(&self, offset: usize) -> Remote {
        // SAFETY: the region is live.
        Remote { address: self.local(offset, 0).addr, key: unsafe { (*self.region.as_ptr()).rkey } }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= MEMORY);
        // SAFETY: the bytes are within the memory, which is never borrowed.
        unsafe { ptr::copy(bytes.as_ptr(), self.local(offset, 0).addr as *mut u8, bytes.len()) };
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        assert!(offset + length <= MEMORY);
        // SAFETY: the bytes are within the memory, and the adapter has finished with them.
        unsafe { std::slice::from_raw_parts(self.local(offset, 0).addr as *const u8, length) }.to_vec()
    }

    /// Posts a receive, which is called by its offset.
    pub fn expect(&self, offset: usize, length: usize) {
        let mut local = self.local(offset, length);
        let mut request = ibv_recv_wr { wr_id: offset as u64, sg_list: &mut local, num_sge: 1, ..Default::default() };
        // SAFETY: the queue and the memory are live.
        let status =
            unsafe { self.calls().post_srq_recv.unwrap()(self.receives.as_ptr(), &mut request, &mut null_mut()) };
        checked(status).unwrap();
    }

    pub fn calls(&self) -> &ibv_context_ops {
        // SAFETY: the context is open.
        unsafe { &(*self.context.as_ptr()).ops }
    }

    pub fn poll(&self, queue: &Owned<ibv_cq>) -> Option<ibv_wc> {
        let mut completion = ibv_wc::default();
        // SAFETY: the queue is live.
        let count = unsafe { self.calls().poll_cq.unwrap()(queue.as_ptr(), 1, &mut completion) };
        assert!(count >= 0, "the library cannot read a completion");
        (count == 1).then_some(completion)
    }

    #[track_caller]
    pub fn wait(&self, queue: &Owned<ibv_cq>) -> ibv_wc {
        eventually(|| self.poll(queue))
    }

    fn make(&self, dc_type: u32) -> Owned<ibv_qp> {
        let mut wanted = ibv_qp_init_attr_ex {
            send_cq: self.sent.as_ptr(),
            recv_cq: self.received.as_ptr(),
            srq: if dc_type == dv::MLX5DV_DCTYPE_DCI { null_mut() } else { self.receives.as_ptr() },
            qp_type: if dc_type == 0 { IBV_QPT_RC } else { IBV_QPT_DRIVER },
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: self.threads.as_ptr(),
            ..Default::default()
        };
        if dc_type != dv::MLX5DV_DCTYPE_DCT {
            wanted.cap = ibv_qp_cap { max_send_wr: 32, max_send_sge: 1, max_inline_data: 400, ..Default::default() };
            (wanted.comp_mask, wanted.send_ops_flags) = (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, 0x7d);
        }
        let mut own = mlx5dv_qp_init_attr {
            comp_mask: if dc_type == 0 { 0 } else { dv::MLX5DV_QP_INIT_ATTR_MASK_DC },
            dc_init_attr: mlx5dv_dc_init_attr { dc_type, dct_access_key: DC_KEY },
            ..Default::default()
        };
        let create = dv::Library::get().unwrap().mlx5dv_create_qp;
        // SAFETY: the queue pair is dropped before the node.
        unsafe { Owned::new(create(self.context.as_ptr(), &mut wanted, &mut own), verbs().ibv_destroy_qp) }.unwrap()
    }

    fn route(&self) -> ibv_ah_attr {
        let grh = ibv_global_route {
            dgid: ibv_gid(self.device.gid()),
            flow_label: 0x5_4321,
            hop_limit: 9,
            ..Default::default()
        };
        ibv_ah_attr {
            grh,
            dlid: self.device.lid(),
            sl: 3,
            is_global: self.device.is_roce().into(),
            port_num: 1,
            ..Default::default()
        }
    }
}

pub fn number(pair: &Owned<ibv_qp>) -> u32 {
    // SAFETY: the queue pair is live.
    unsafe { (*pair.as_ptr()).qp_num }
}

/// Sets a state, and those attributes of a pair with `peer` on `to` that `mask` names.
pub fn modify(pair: &Owned<ibv_qp>, qp_state: u32, mask: u32, to: &Node, peer: u32) -> std::io::Result<()> {
    let mut attributes = ibv_qp_attr {
        qp_state,
        port_num: 1,
        qp_access_flags: ALL_RIGHTS,
        path_mtu: 3,
        ah_attr: to.route(),
        dest_qp_num: peer,
        timeout: 8,
        retry_cnt: 7,
        rnr_retry: 7,
        ..Default::default()
    };
    // SAFETY: the queue pair is live.
    checked(unsafe { (verbs().ibv_modify_qp)(pair.as_ptr(), &mut attributes, mask | IBV_QP_STATE) })
}

/// Two nodes, of which the first can send to the second.
pub struct Link {
    pub sender: Owned<ibv_qp>,
    pub receiver: Owned<ibv_qp>,
    /// The way to the receiver, if that is a DC target.
    pub address: Option<Owned<ibv_ah>>,
    pub key: u64,
    pub near: Node,
    pub far: Node,
}

impl Link {
    pub fn open(devices: [Device; 2], is_dynamic: bool) -> Link {
        let [near, far] = devices.map(Node::open);
        let kinds = if is_dynamic { [dv::MLX5DV_DCTYPE_DCI, dv::MLX5DV_DCTYPE_DCT] } else { [0, 0] };
        // SAFETY: the handle is dropped before the node.
        let address = is_dynamic.then(|| unsafe {
            Owned::new((verbs().ibv_create_ah)(near.protection.as_ptr(), &mut far.route()), verbs().ibv_destroy_ah)
                .unwrap()
        });
        let link = Link { sender: near.make(kinds[0]), receiver: far.make(kinds[1]), address, key: DC_KEY, near, far };
        if is_dynamic {
            let init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
            modify(&link.receiver, IBV_QPS_INIT, init, &link.far, 0).unwrap();
            assert_eq!(number(&link.receiver), 0);
            modify(&link.receiver, IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER, &link.far, 0)
                .unwrap();
        }
        link.restart();
        link
    }

    /// Resets all that can be reset, and connects it again.
    pub fn restart(&self) {
        let start = |pair, to, peer, init, receive| {
            let send = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
            let init = init | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
            for (state, mask) in [(IBV_QPS_RESET, 0), (IBV_QPS_INIT, init), (IBV_QPS_RTR, receive), (IBV_QPS_RTS, send)]
            {
                modify(pair, state, mask, to, peer).unwrap();
            }
        };
        if self.address.is_some() {
            return start(&self.sender, &self.near, 0, 0, IBV_QP_PATH_MTU);
        }
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let receive = peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        start(&self.sender, &self.far, number(&self.receiver), IBV_QP_ACCESS_FLAGS, receive);
        start(&self.receiver, &self.near, number(&self.sender), IBV_QP_ACCESS_FLAGS, receive);
    }

    /// Posts requests, which are called by their places in the list, with one doorbell.
    pub fn post(&self, list: &[Work]) {
        // SAFETY: the queue pair is live, and the adapter checks the memory's keys.
        let status = unsafe { if self.address.is_some() { self.build(list) } else { self.post_send(list) } };
        checked(status).unwrap();
    }

    /// Posts one request, and gives its status.
    #[track_caller]
    pub fn status_of(&self, action: Action, data: Data) -> u32 {
        self.post(&[signalled(action, data)]);
        self.near.wait(&self.near.sent).status
    }

    unsafe fn post_send(&self, list: &[Work]) -> i32 {
        let (mut locals, mut requests): (Vec<_>, Vec<_>) = list.iter().map(describe).unzip();
        let (first, count) = (requests.as_mut_ptr(), list.len());
        // SAFETY: the places are within the vectors, which outlive the call.
        unsafe {
            for at in 0..count {
                let next = if at + 1 < count { first.add(at + 1) } else { null_mut() };
                *first.add(at) =
                    ibv_send_wr { wr_id: at as u64, next, sg_list: locals.as_mut_ptr().add(at), ..*first.add(at) };
            }
            self.near.calls().post_send.unwrap()(self.sender.as_ptr(), first, &mut null_mut())
        }
    }

    unsafe fn build(&self, list: &[Work]) -> i32 {
        let library = builders::Builders::get().unwrap();
        // SAFETY: the queue pair was made for these calls, which come in the order of their manual page.
        unsafe {
            let pair = (library.ibv_qp_to_qp_ex)(self.sender.as_ptr());
            let (calls, dc) = (*pair, (library.mlx5dv_qp_ex_from_ibv_qp_ex)(pair));
            calls.wr_start.unwrap()(pair);
            for (at, work) in list.iter().enumerate() {
                ((*pair).wr_id, (*pair).wr_flags) = (at as u64, if work.is_signalled { IBV_SEND_SIGNALED } else { 0 });
                match work.action {
                    Action::Send(to) => calls.wr_send_imm.unwrap()(pair, to.0),
                    Action::Write(at) => calls.wr_rdma_write.unwrap()(pair, at.key, at.address),
                    Action::Read(at) => calls.wr_rdma_read.unwrap()(pair, at.key, at.address),
                    Action::Add(at, operand) => calls.wr_atomic_fetch_add.unwrap()(pair, at.key, at.address, operand),
                    Action::CompareSwap { word, expected, new } => {
                        calls.wr_atomic_cmp_swp.unwrap()(pair, word.key, word.address, expected, new)
                    }
                }
                (*dc).wr_set_dc_addr.unwrap()(
                    dc,
                    self.address.as_ref().unwrap().as_ptr(),
                    number(&self.receiver),
                    self.key,
                );
                match work.data {
                    Data::Inline(bytes) => calls.wr_set_inline_data.unwrap()(pair, bytes.as_ptr(), bytes.len()),
                    Data::At(local) => calls.wr_set_sge.unwrap()(pair, local.lkey, local.addr, local.length),
                }
            }
            calls.wr_complete.unwrap()(pair)
        }
    }
}

/// A request for `ibv_post_send`, and the list entry that it has yet to point to.
pub fn describe(work: &Work) -> (ibv_sge, ibv_send_wr) {
    let (local, inline) = match work.data {
        Data::Inline(bytes) => {
            (ibv_sge { addr: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: 0 }, IBV_SEND_INLINE)
        }
        Data::At(local) => (local, 0),
    };
    let rdma = |at: Remote| SendTarget { rdma: RdmaTarget { remote_addr: at.address, rkey: at.key } };
    let atomic = |at: Remote, compare_add, swap| SendTarget {
        atomic: AtomicTarget { remote_addr: at.address, compare_add, swap, rkey: at.key },
    };
    let (opcode, imm_data, wr) = match work.action {
        Action::Send(to) => (IBV_WR_SEND_WITH_IMM, to.0, rdma(Remote::default())),
        Action::Write(at) => (IBV_WR_RDMA_WRITE, 0, rdma(at)),
        Action::Read(at) => (IBV_WR_RDMA_READ, 0, rdma(at)),
        Action::Add(at, operand) => (IBV_WR_ATOMIC_FETCH_AND_ADD, 0, atomic(at, operand, 0)),
        Action::CompareSwap { word, expected, new } => (IBV_WR_ATOMIC_CMP_AND_SWP, 0, atomic(word, expected, new)),
    };
    let send_flags = inline | if work.is_signalled { IBV_SEND_SIGNALED } else { 0 };
    (local, ibv_send_wr { num_sge: 1, opcode, send_flags, imm_data, wr, ..Default::default() })
}

/// A connected and a dynamic link on each kind of fabric.
pub fn every_link() -> impl Iterator<Item = Link> {
    let kinds = [mlx5_stand_in::INFINIBAND, mlx5_stand_in::ROCE].into_iter().flat_map(|on| [(on, false), (on, true)]);
    kinds.inspect(|kind| println!("with {kind:?}")).map(|(devices, is_dynamic)| Link::open(devices, is_dynamic))
}

#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        assert!(Instant::now() < deadline, "nothing came");
        if let Some(found) = look() {
            return found;
        }
    }
}

/// Whether a descriptor is readable within that many milliseconds.
pub fn is_readable(descriptor: i32, wait: i32) -> bool {
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 }, 1, wait) == 1 }
}

impl Node {
    /// Takes an event from the completion channel if one comes within that many milliseconds.
    pub fn take_event(&self, wait: i32) -> bool {
        let mut queue = null_mut();
        // SAFETY: the channel is live, and names a live queue.
        unsafe {
            let has_come = is_readable((*self.channel.as_ptr()).fd, wait);
            if has_come {
                checked((verbs().ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut null_mut())).unwrap();
                (verbs().ibv_ack_cq_events)(queue, 1);
            }
            has_come
        }
    }
}
