//! Connecting by host name and port.

use laneway::{Endpoint, Error, Listener, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{pattern, worker};

use crate::rig::*;

fn dial<'w>(client: &'w Worker, listener: &Listener, private_data: &[u8]) -> Endpoint<'w> {
    client.dial(&listener.address().to_string(), private_data).unwrap()
}

#[test]
fn a_listener_is_reached_by_name_or_by_either_ip_version() {
    for host in ["localhost", "127.0.0.1", "[::1]"] {
        let (client, server) = strangers(TCP);
        let listener = server.listen(&format!("{host}:0")).unwrap();
        let out = client.dial(&format!("{host}:{}", listener.address().port()), &pattern(1, 4096)).unwrap();
        let early = out.send(1, pattern(3, LARGE));
        finish!([&client, &server], listener.ready()).unwrap();
        let incoming = listener.wait().unwrap();
        assert!(incoming.peer().parse::<std::net::SocketAddr>().unwrap().ip().is_loopback());
        assert_same(incoming.private_data(), &pattern(1, 4096));
        let back = incoming.accept(&pattern(2, 4096)).unwrap();
        assert_same(&bytes(finish!([&client, &server], back.receive(1, vec![0; LARGE]))), &pattern(3, LARGE));
        finish!([&client, &server], early).unwrap();
        assert_eq!((out.private_data(), back.private_data()), (pattern(2, 4096), pattern(1, 4096)));
    }
}

#[test]
fn on_one_host_mm_carries_the_data_and_a_new_server_binds_the_port_at_once() {
    for way in [&[], MM] {
        let mut address = "127.0.0.1:0".to_string();
        for _ in 0..3 {
            let (client, server) = strangers(way);
            let listener = server.listen(&address).unwrap();
            address = listener.address().to_string();
            let out = dial(&client, &listener, &[]);
            let back = find(&[&client, &server], || listener.try_next()).accept(&[]).unwrap();
            assert_carries([&server, &client], back);
            assert_carries([&client, &server], out);
            let lanes = out.counters().unwrap().lanes;
            assert!(!lanes.is_empty() && lanes.iter().all(|it| it.lane.starts_with("mm/")), "{lanes:?}");
        }
    }
}

#[test]
fn each_dial_is_an_endpoint_of_its_own_and_a_close_ends_both_sides() {
    for way in [&[], TCP] {
        let (client, server) = strangers(way);
        let (both, listener) = ([&client, &server], server.listen("127.0.0.1:0").unwrap());
        let [first, second] =
            [(); 2].map(|()| (dial(&client, &listener, &[]), find(&both, || listener.try_next()).accept(&[]).unwrap()));
        let waiting = first.1.receive(1, vec![0; 9]);
        second.0.send(1, "second").detach();
        assert_eq!(bytes(finish!(both, second.1.receive(1, vec![0; 9]))), b"second");
        finish!(both, first.0.close()).unwrap();
        assert_eq!(error(finish!(both, waiting)), Error::PeerClosed);
        assert_eq!(error(finish!(both, first.1.send(1, ()))), Error::PeerClosed);
        finish!(both, first.1.close()).unwrap();
        assert_carries(both, second.0);
    }
}

#[test]
fn a_worker_can_dial_itself() {
    let worker = worker(&[]);
    let listener = worker.listen("127.0.0.1:0").unwrap();
    let out = dial(&worker, &listener, &[]);
    let back = find(&[&worker], || listener.try_next()).accept(&[]).unwrap();
    assert_carries([&worker, &worker], out);
    assert_carries([&worker, &worker], back);
}

#[test]
fn a_rejection_fails_what_was_queued_and_carries_its_private_data() {
    let (client, server) = strangers(&[]);
    let (both, listener) = ([&client, &server], server.listen("127.0.0.1:0").unwrap());
    let send = dial(&client, &listener, &[]).send(1, "queued");
    find(&both, || listener.try_next()).reject(b"full").unwrap();
    assert_eq!(error(finish!(both, send)), Error::Rejected(b"full"[..].into()));

    let send = dial(&client, &listener, &[]).send(1, "queued");
    drop(find(&both, || listener.try_next()));
    assert_eq!(error(finish!(both, send)), Error::Rejected([].into()));

    let send = dial(&client, &listener, &[]).send(1, "queued");
    finish!(both, listener.ready()).unwrap();
    drop(listener);
    assert_matches!(error(finish!(both, send)), Error::Unreachable(text) if text.contains("closed"));
}

#[test]
fn a_client_that_leaves_before_it_is_accepted_is_an_error_and_no_hang() {
    let (client, server) = strangers(&[]);
    let listener = server.listen("127.0.0.1:0").unwrap();
    for notices_first in [false, true] {
        let out = dial(&client, &listener, &[]);
        let incoming = find(&[&client, &server], || listener.try_next());
        out.abort();
        if notices_first {
            settle(&[&client, &server]);
        }
        let why = incoming.accept(&[]).map_or_else(|why| why, |back| error(finish!([&server], back.receive(1, ()))));
        assert_matches!(why, Error::PeerLost(_) | Error::Unreachable(_));
    }
}

#[test]
fn too_much_private_data_is_refused() {
    let (client, server) = strangers(&[]);
    let (both, listener) = ([&client, &server], server.listen("127.0.0.1:0").unwrap());
    assert_matches!(client.dial(&listener.address().to_string(), &[0; 4097]), Err(Error::Invalid(_)));
    let connected = dial(&client, &listener, &[]).connected();
    assert_matches!(find(&both, || listener.try_next()).accept(&[0; 4097]), Err(Error::Invalid(_)));
    assert_matches!(error(finish!(both, connected)), Error::Rejected(_));
}

#[test]
fn an_address_that_cannot_be_used_is_explained() {
    let server = worker(&[]);
    for address in ["", "127.0.0.1", "127.0.0.1:65536", "::1:80", ":80"] {
        assert_matches!(server.listen(address), Err(Error::Invalid(text)) if text.contains("host:port"));
    }
    let listener = server.listen("127.0.0.1:0").unwrap();
    assert_matches!(server.listen(&listener.address().to_string()), Err(Error::Failed(text)) if text.contains("in use"));
}

#[test]
fn with_no_usable_device_dialing_fails_at_once_and_names_each_candidate() {
    let (client, server) = (worker(&[("transports", "tcp"), ("devices", "absent0")]), worker(&[]));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let why = client.dial(&listener.address().to_string(), &[]).unwrap_err();
    assert_matches!(why, Error::Unreachable(text) if ["self", "mm", "tcp"].iter().all(|name| text.contains(name)));
}

#[test]
fn with_no_lane_to_the_server_queued_sends_fail_and_name_each_candidate() {
    let (client, server) = (worker(SELF), worker(&[]));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let send = dial(&client, &listener, &[]).send(1, vec![0; 64 << 10]);
    find(&[&client, &server], || {
        drop(listener.try_next().map(|incoming| incoming.accept(&[])));
        send.is_done().then_some(())
    });
    let why = error(send.wait());
    assert_matches!(why, Error::Unreachable(text) if ["self", "mm", "tcp"].iter().all(|name| text.contains(name)));
}
