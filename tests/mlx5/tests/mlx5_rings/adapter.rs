//! The software adapter behaves as verbs promises, when libmlx5 writes its requests and reads its completions.

use laneway_verbs::sys::*;
use laneway_verbs::{Action, Name, Remote};
use mlx5_stand_in::{Control, INFINIBAND, syndrome};

use crate::client::*;

fn counting(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at * 7 + length) as u8).collect()
}

#[test]
#[ignore = "needs libmlx5"]
fn sends_of_every_size_arrive_as_all_rings_wrap() {
    let _control = Control::take();
    for link in every_link() {
        let Link { near, far, .. } = &link;
        for length in (0..=400).chain([4095, 4096, 30_000]) {
            let (bytes, into) = (counting(length), length % 7);
            near.write(0, &bytes);
            far.expect(into, 30_000);
            let data =
                if length <= 400 && length % 3 != 1 { Data::Inline(&bytes) } else { Data::At(near.local(0, length)) };
            assert_eq!(link.status_of(Action::Send(Name(length as u32)), data), IBV_WC_SUCCESS);
            let got = far.wait(&far.received);
            assert_eq!((got.status, got.wr_id, got.qp_num), (IBV_WC_SUCCESS, into as u64, number(&link.receiver)));
            assert_eq!((got.byte_len, got.imm_data), (length as u32, length as u32));
            assert_eq!(far.read(into, length), bytes);
        }
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn writes_reads_and_atomics_reach_the_peers_memory() {
    let _control = Control::take();
    for link in every_link() {
        let Link { near, far, .. } = &link;
        near.write(0, &counting(5000));
        assert_eq!(link.status_of(Action::Write(far.remote(101)), Data::At(near.local(0, 5000))), IBV_WC_SUCCESS);
        assert_eq!(far.read(100, 5002), [vec![0], counting(5000), vec![0]].concat());
        assert_eq!(link.status_of(Action::Read(far.remote(101)), Data::At(near.local(9000, 5000))), IBV_WC_SUCCESS);
        assert_eq!(near.read(9000, 5000), counting(5000));

        let word = far.remote(8);
        for (action, old) in [
            (Action::Add(word, 5), 0_u64),
            (Action::CompareSwap { word, expected: 4, new: 9 }, 5),
            (Action::CompareSwap { word, expected: 5, new: u64::MAX }, 5),
            (Action::Add(word, 3), u64::MAX),
        ] {
            assert_eq!(link.status_of(action, Data::At(near.local(0, 8))), IBV_WC_SUCCESS);
            assert_eq!(near.read(0, 8), old.to_ne_bytes());
        }
        assert_eq!(far.read(8, 8), 2_u64.to_ne_bytes());
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_wrong_key_bound_right_or_alignment_fails_and_writes_nothing() {
    let _control = Control::take();
    for link in every_link() {
        let Link { near, far, .. } = &link;
        near.write(0, &[0xee; 8]);
        let (read_only, _region) = far.register(IBV_ACCESS_REMOTE_READ);
        let (revoked, _) = far.register(ALL_RIGHTS);
        let (here, keyed) = (near.local(0, 8), |key| Remote { key, ..far.remote(0) });
        for (action, local, status) in [
            (Action::Write(keyed(read_only)), here, IBV_WC_REM_ACCESS_ERR),
            (Action::Add(keyed(read_only), 1), here, IBV_WC_REM_ACCESS_ERR),
            (Action::Read(keyed(revoked)), here, IBV_WC_REM_ACCESS_ERR),
            (Action::Read(near.remote(0)), here, IBV_WC_REM_ACCESS_ERR),
            (Action::Write(far.remote(MEMORY - 7)), here, IBV_WC_REM_ACCESS_ERR),
            (Action::Add(far.remote(4), 1), here, IBV_WC_REM_INV_REQ_ERR),
            (Action::Write(far.remote(0)), near.local(MEMORY - 7, 8), IBV_WC_LOC_PROT_ERR),
            (Action::Write(far.remote(0)), far.local(0, 8), IBV_WC_LOC_PROT_ERR),
        ] {
            assert_eq!(link.status_of(action, Data::At(local)), status, "{action:?}");
            link.restart();
        }
        assert!(far.read(0, MEMORY).iter().all(|&byte| byte == 0));

        far.expect(0, 99);
        assert_eq!(link.status_of(Action::Send(Name(0)), Data::At(near.local(0, 100))), IBV_WC_REM_INV_REQ_ERR);
        assert_eq!(far.wait(&far.received).status, IBV_WC_LOC_LEN_ERR);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn only_signalled_requests_complete_until_a_failure_flushes_the_rest() {
    let control = Control::take();
    for link in every_link() {
        let Link { near, far, .. } = &link;
        control.watch(|packet| (packet.length == 4).then_some(syndrome::REMOTE_OPERATION));
        let write = |length| Work {
            action: Action::Write(far.remote(0)),
            data: Data::At(near.local(0, length)),
            is_signalled: length == 2,
        };
        link.post(&[1, 2, 3, 4, 5].map(write));
        let ended = [(); 3].map(|()| near.wait(&near.sent)).map(|completion| (completion.wr_id, completion.status));
        assert_eq!(ended, [(1, IBV_WC_SUCCESS), (3, IBV_WC_REM_OP_ERR), (4, IBV_WC_WR_FLUSH_ERR)]);
        assert_eq!(link.status_of(write(1).action, write(1).data), IBV_WC_WR_FLUSH_ERR);
        link.restart();
        assert_eq!(link.status_of(write(1).action, write(1).data), IBV_WC_SUCCESS);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_send_waits_for_a_receive_but_not_for_a_peer_that_is_cut_off() {
    let control = Control::take();
    let mut link = Link::open(INFINIBAND, true);
    let send = signalled(Action::Send(Name(0)), Data::Inline(b"x"));
    link.post(&[send]);
    std::thread::sleep(std::time::Duration::from_millis(30));
    assert!(link.near.poll(&link.near.sent).is_none());
    link.far.expect(0, 1);
    assert_eq!(link.near.wait(&link.near.sent).status, IBV_WC_SUCCESS);

    link.far.expect(0, 1);
    link.key += 1;
    assert_eq!(link.status_of(send.action, send.data), IBV_WC_RETRY_EXC_ERR);
    link.key -= 1;
    link.restart();
    control.unplug(INFINIBAND[1], true);
    assert_eq!(link.status_of(send.action, send.data), IBV_WC_RETRY_EXC_ERR);
    let mut event = ibv_async_event::default();
    // SAFETY: the context is open. A port's event needs no acknowledgement.
    assert_eq!(unsafe { (verbs().ibv_get_async_event)(link.far.context.as_ptr(), &mut event) }, 0);
    assert_eq!((event.event_type, event.element as u8), (IBV_EVENT_PORT_ERR, 1));
}

#[test]
#[ignore = "needs libmlx5"]
fn each_arming_gives_one_event() {
    let control = Control::take();
    let link = Link::open(INFINIBAND, false);
    let write = signalled(Action::Write(link.far.remote(0)), Data::Inline(b"x"));
    for _ in 0..6 {
        // SAFETY: the queue is live.
        unsafe { link.near.calls().req_notify_cq.unwrap()(link.near.sent.as_ptr(), 0) };
        control.run();
        assert!(!link.near.take_event(0));
        link.post(&[write; 2]);
        assert!(link.near.take_event(10_000));
        assert_eq!([(); 2].map(|()| link.near.wait(&link.near.sent).wr_id), [0, 1]);
        assert!(!link.near.take_event(0));
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_transition_takes_exactly_its_attributes() {
    let _control = Control::take();
    let link = Link::open(INFINIBAND, true);
    let enter = |state, mask| modify(&link.sender, state, mask, &link.near, 0).is_ok();
    assert!(enter(IBV_QPS_RESET, 0));
    assert!(!enter(IBV_QPS_RTR, IBV_QP_PATH_MTU));
    assert!(!enter(IBV_QPS_INIT, IBV_QP_PORT));
    assert!(!enter(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
    assert!(enter(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX));
}

#[test]
#[ignore = "needs libmlx5"]
fn a_write_with_no_fence_overtakes_the_read_before_it() {
    let control = Control::take();
    for link in every_link() {
        let Link { near, far, .. } = &link;
        near.write(0, &[1; 8]);
        control.hold(true);
        link.post(&[
            signalled(Action::Read(far.remote(0)), Data::At(near.local(8, 8))),
            signalled(Action::Write(far.remote(0)), Data::At(near.local(0, 8))),
        ]);
        control.hold(false);
        assert_eq!([(); 2].map(|()| near.wait(&near.sent).status), [IBV_WC_SUCCESS; 2]);
        assert_eq!(near.read(8, 8), [1; 8]);
    }
}
