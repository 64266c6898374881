//! A sender and a receiver, and posting through the library.

use super::*;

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
