//! The software adapter's datagrams, with the stock library as its client.

use std::ptr::null_mut;

use laneway_verbs::datagram::Destination;
use laneway_verbs::sys::*;
use laneway_verbs::{Owned, checked};
use mlx5_stand_in::{Control, Device, INFINIBAND, ROCE};

use super::client::{ALL_RIGHTS, Node, verbs};

const KEY: u32 = 0x1234_5678;
const IBV_QPT_UD: u32 = 4;
const IBV_QP_QKEY: u32 = 1 << 6;
/// Where in a node's memory a payload waits to be sent.
const PAYLOAD: usize = 8192;

struct End {
    pair: Owned<ibv_qp>,
    node: Node,
    device: Device,
}

impl End {
    fn open(device: Device) -> End {
        let node = Node::open(device);
        let cap = ibv_qp_cap { max_send_wr: 8, max_recv_wr: 8, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        let (send_cq, recv_cq) = (node.sent.as_ptr(), node.received.as_ptr());
        let mut wanted = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type: IBV_QPT_UD, ..Default::default() };
        // SAFETY: the queue pair is made from the node's objects, and dropped before them.
        let pair = unsafe { Owned::new((verbs().ibv_create_qp)(domain(&node), &mut wanted), verbs().ibv_destroy_qp) };
        let end = End { pair: pair.unwrap(), node, device };
        let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        assert!(!end.enter(IBV_QPS_INIT, place), "a queue key is needed");
        assert!(end.enter(IBV_QPS_INIT, place | IBV_QP_QKEY) && end.enter(IBV_QPS_RTR, 0));
        assert!(end.enter(IBV_QPS_RTS, IBV_QP_SQ_PSN));
        end
    }

    fn enter(&self, qp_state: u32, mask: u32) -> bool {
        let mut attributes = ibv_qp_attr { qp_state, port_num: 1, qkey: KEY, ..Default::default() };
        // SAFETY: the queue pair is live.
        unsafe { (verbs().ibv_modify_qp)(self.pair.as_ptr(), &mut attributes, mask | IBV_QP_STATE) == 0 }
    }

    fn expect(&self, length: usize) {
        type PostReceive = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32;
        let mut local = self.node.local(0, length);
        let mut request = ibv_recv_wr { sg_list: &mut local, num_sge: 1, ..Default::default() };
        // SAFETY: `post_recv` follows `post_send` in the table. The queue pair and the memory are live.
        checked(unsafe {
            let table: *const ibv_context_ops = self.node.calls();
            (&raw const (*table).post_send).add(1).cast::<PostReceive>().read()(
                self.pair.as_ptr(),
                &mut request,
                &mut null_mut(),
            )
        })
        .unwrap();
    }

    /// Sends with a global header to a queue pair that may not be on `device`, and gives the completion's status.
    fn send(&self, device: Device, to: &End, remote_qkey: u32, payload: &[u8]) -> u32 {
        let grh = ibv_global_route { dgid: ibv_gid(device.gid()), hop_limit: 9, ..Default::default() };
        let mut route = ibv_ah_attr { grh, dlid: device.lid(), is_global: 1, port_num: 1, ..Default::default() };
        self.node.write(PAYLOAD, payload);
        let mut local = self.node.local(PAYLOAD, payload.len());
        let (opcode, send_flags) = (IBV_WR_SEND, IBV_SEND_SIGNALED);
        let mut request = ibv_send_wr { sg_list: &mut local, num_sge: 1, opcode, send_flags, ..Default::default() };
        // SAFETY: the destination is a member of that union. All that the request names lasts until it has completed.
        unsafe {
            let handle = (verbs().ibv_create_ah)(domain(&self.node), &mut route);
            let (_kept, remote_qpn) = (Owned::new(handle, verbs().ibv_destroy_ah).unwrap(), (*to.pair.as_ptr()).qp_num);
            let destination = Destination { ah: handle, remote_qpn, remote_qkey };
            (&raw mut request.wr).cast::<Destination>().write(destination);
            checked(self.node.calls().post_send.unwrap()(self.pair.as_ptr(), &mut request, &mut null_mut())).unwrap();
            self.node.wait(&self.node.sent).status
        }
    }

    fn arrival(&self) -> Option<(u32, u32)> {
        self.node.poll(&self.node.received).map(|it| (it.status, it.byte_len))
    }
}

fn domain(node: &Node) -> *mut ibv_pd {
    // SAFETY: the region is live, and its domain is the node's.
    unsafe { (*node.register(ALL_RIGHTS).1.as_ptr()).pd }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_datagram_lands_behind_its_routing_header() {
    let _control = Control::take();
    for (devices, address_length) in [(INFINIBAND, 16), (ROCE, 4)] {
        let [near, far] = devices.map(End::open);
        far.expect(45);
        assert_eq!(near.send(far.device, &far, KEY, b"hello"), IBV_WC_SUCCESS);
        assert_eq!(far.arrival(), Some((IBV_WC_SUCCESS, 45)));
        let [from, to] = devices.map(|device| device.gid()[16 - address_length..].to_vec());
        assert!(far.node.read(0, 45).ends_with(&[from, to, b"hello".into()].concat()));
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn one_with_no_receive_no_route_or_the_wrong_key_is_dropped_in_silence() {
    let control = Control::take();
    let [near, far] = INFINIBAND.map(End::open);
    assert_eq!(near.send(far.device, &far, KEY, b"no receive"), IBV_WC_SUCCESS);
    far.expect(100);
    for (device, key) in [(far.device, KEY + 1), (near.device, KEY), (ROCE[0], KEY)] {
        assert_eq!((near.send(device, &far, key, b"astray"), far.arrival()), (IBV_WC_SUCCESS, None));
    }
    let [ours, theirs] = INFINIBAND.map(|device| control.usage(device));
    assert_eq!((ours.datagrams_unrouted, ours.datagrams_dropped, theirs.datagrams_dropped), (1, 1, 2));
    // With its top bit set, a key stands for the sender's own.
    near.send(far.device, &far, 1 << 31, b"x");
    assert_eq!(far.arrival(), Some((IBV_WC_SUCCESS, 41)));
}

#[test]
#[ignore = "needs libmlx5"]
fn one_beyond_the_mtu_stops_only_its_senders_sending_and_one_beyond_its_buffer_stops_its_receiver() {
    let _control = Control::take();
    let [near, far] = ROCE.map(End::open);
    let statuses = [1024, 1025, 1].map(|length| near.send(far.device, &far, KEY, &vec![0; length]));
    assert_eq!(statuses, [IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR]);
    (0..3).for_each(|_| near.expect(41));
    [&b"1"[..], b"22"]
        .iter()
        .for_each(|payload| assert_eq!(far.send(near.device, &near, KEY, payload), IBV_WC_SUCCESS));
    let statuses = [(); 3].map(|()| near.arrival().unwrap().0);
    assert_eq!(statuses, [IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR]);
}
