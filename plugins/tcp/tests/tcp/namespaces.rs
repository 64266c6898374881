//! Two hosts, each a network namespace, joined by veth pairs. These need root and `ip`.

use std::net::{SocketAddr, SocketAddrV6};
use std::time::{Duration, Instant};

use laneway_plugin_api::{Code, Head, LinkId};
use laneway_sandbox::Host;

use crate::support::{Settings, Side, assert_says, deliver, discover, drive, join};

const KEEPALIVE: Duration = Duration::from_secs(4);
/// More links than two backlogs hold.
const CROWD: usize = 12;

fn open(host: &Host, device: &str) -> Side {
    host.enter();
    let settings = Settings { keepalive: KEEPALIVE, connect_timeout: Duration::from_millis(1500), port_range: 0..=0 };
    Side::open(device, &settings).unwrap()
}

/// Why `device` on a host does not reach `peer`.
fn refusal(host: &Host, device: &str, peer: &Side) -> laneway_plugin_api::Error {
    open(host, device).port.reaches(peer.port.address()).unwrap_err()
}

/// Opens a link between two devices, and tries it in both directions.
fn talk(from: (&Host, &str), to: (&Host, &str)) -> (Side, LinkId, Side) {
    let (mut b, mut a) = (open(to.0, to.1), open(from.0, from.1));
    let (ab, ba) = join(&mut a, &mut b);
    deliver(&mut a, ab, &mut b);
    deliver(&mut b, ba, &mut a);
    (a, ab, b)
}

#[test]
#[ignore = "needs namespaces"]
fn only_the_cable_reaches_and_each_other_device_says_why_not() {
    let (a, b) = Host::pair("10.1.0.1/24", "10.1.0.2/24");
    for (host, lone) in [(&a, "10.9.0.1/32"), (&b, "10.9.0.2/32")] {
        host.dead_end("docker0", "172.17.0.1/16");
        host.dead_end("lone", lone);
    }
    a.dead_end("six", "fd01::1/64");
    talk((&a, "eth0"), (&b, "eth0"));

    assert_says(&refusal(&a, "lo", &open(&b, "lo")), "another network namespace");
    assert_says(&refusal(&a, "eth0", &open(&b, "lo")), "another network namespace");
    assert_says(&refusal(&a, "docker0", &open(&b, "docker0")), "172.17.0.1 is also one of this host's");
    assert_says(&refusal(&a, "eth0", &open(&b, "docker0")), "172.17.0.1 is also one of this host's");
    assert_says(&refusal(&a, "docker0", &open(&b, "eth0")), "leaves by eth0, not docker0");
    assert_says(&refusal(&a, "lone", &open(&b, "eth0")), "leaves by eth0, not lone");
    assert_says(&refusal(&a, "eth0", &open(&b, "lone")), "no route to 10.9.0.2");
    assert_says(&refusal(&a, "six", &open(&b, "eth0")), "no IP version in common");

    b.ip("link set spare-peer up");
    let devices = discover(&Settings::default()).unwrap();
    for (name, words) in [("spare", "is down"), ("spare-peer", "no carrier"), ("lone-peer", "no IP address")] {
        let problem = devices.iter().find(|device| device.name == name).unwrap().domain.as_ref().err().unwrap();
        assert!(problem.contains(words), "{name}: {problem}");
    }
}

#[test]
#[ignore = "needs namespaces"]
fn rails_on_one_subnet_routed_addresses_and_neighbours_without_loopback_work() {
    let (a, b) = Host::pair("10.1.0.1/24", "10.1.0.2/24");
    Host::cable("eth1", [(&a, "10.1.0.11/24"), (&b, "10.1.0.12/24")]);
    let (_, _, far) = talk((&a, "eth1"), (&b, "eth1"));
    assert!(far.accepted[0].2.starts_with("10.1.0.11:"));
    talk((&a, "eth0"), (&a, "eth0"));
    talk((&a, "eth0"), (&a, "eth1"));

    for (host, own, other, via) in [(&a, 1, 2, "10.1.0.2"), (&b, 2, 1, "10.1.0.1")] {
        host.dead_end("lone", &format!("10.9.0.{own}/32"));
        host.ip(&format!("route add 10.9.0.{other} via {via} src 10.9.0.{own}"));
    }
    talk((&a, "lone"), (&b, "lone"));
}

#[test]
#[ignore = "needs namespaces"]
fn link_local_addresses_are_enough() {
    let (a, b) = Host::pair("fe80::1/64", "fe80::2/64");
    let (mut client, _, mut server) = talk((&a, "eth0"), (&b, "eth0"));

    b.enter();
    let port = server.port.listen(1, "[::]:0".parse().unwrap()).unwrap().port();
    a.enter();
    // SAFETY: the name is terminated.
    let zone = unsafe { libc::if_nametoindex(c"eth0".as_ptr()) };
    let link = client.port.dial(SocketAddrV6::new("fe80::2".parse().unwrap(), port, 0, zone).into()).unwrap();
    drive(&mut client, &mut server, |client, _| client.up.len() == 2);
    deliver(&mut client, link, &mut server);
    assert!(server.accepted[1].2.starts_with("[fe80::1%"));
}

#[test]
#[ignore = "needs namespaces"]
fn the_unspecified_address_takes_both_versions() {
    let host = Host::make();
    host.ip("address add fd01::1/64 dev lo nodad");
    std::fs::write("/proc/sys/net/ipv6/bindv6only", "1").unwrap();
    let (mut client, mut server) = (open(&host, "lo"), open(&host, "lo"));
    let port = server.port.listen(1, "[::]:0".parse().unwrap()).unwrap().port();
    for ip in ["127.0.0.1", "::1", "fd01::1"].map(|ip| ip.parse().unwrap()) {
        client.port.dial(SocketAddr::new(ip, port)).unwrap();
        drive(&mut client, &mut server, |_, server| !server.accepted.is_empty());
        assert_eq!(server.accepted.remove(0).2.parse::<SocketAddr>().unwrap().ip(), ip);
    }
}

#[test]
#[ignore = "needs namespaces"]
fn an_address_that_does_not_answer_times_out_and_the_next_is_tried() {
    let (a, b) = Host::pair("10.1.0.1/24", "10.1.0.2/24");
    b.ip("address add fd01::2/64 dev eth0 nodad");
    a.ip("address add fd01::1/64 dev eth0 nodad; neighbour add 10.1.0.2 lladdr 02:00:00:00:00:99 dev eth0");
    let (mut near, _, far) = talk((&a, "eth0"), (&b, "eth0"));
    assert!(far.accepted[0].2.starts_with("[fd01::1]"));

    near.port.dial("10.1.0.2:7000".parse().unwrap()).unwrap();
    near.sleep_until(|near| !near.down.is_empty());
    assert_eq!(near.down[0].1.code(), Code::Unreachable);
    assert_says(&near.down[0].1, "tcp.connect_timeout");
}

/// Starts links to a server with a backlog of two, and polls only the client for several times its `connect_timeout`.
fn crowd(near: &Host, far: &Host, server_ip: &str) -> (Side, Side) {
    const TIMEOUT: Duration = Duration::from_millis(600);
    far.enter();
    std::fs::write("/proc/sys/net/core/somaxconn", "2").unwrap();
    let mut server = open(far, "eth0");
    let port = server.port.listen(1, "[::]:0".parse().unwrap()).unwrap().port();
    near.enter();
    let mut client = Side::open("eth0", &Settings { connect_timeout: TIMEOUT, ..Settings::default() }).unwrap();
    // Finding the peer's hardware address on a new cable can take longer than that.
    join(&mut Side::open("eth0", &Settings::default()).unwrap(), &mut server);
    let listener = SocketAddr::new(server_ip.parse().unwrap(), port);
    for _ in 0..CROWD / 2 {
        client.port.connect(server.port.address()).unwrap();
        client.port.dial(listener).unwrap();
    }
    let began = Instant::now();
    client.sleep_until(|client| !client.down.is_empty() || began.elapsed() > 4 * TIMEOUT);
    assert!(client.up.len() < CROWD && client.down.is_empty(), "{:?} up, {:?} down", client.up, client.down);
    (client, server)
}

#[test]
#[ignore = "needs namespaces"]
fn a_peer_with_a_full_backlog_is_waited_for() {
    for (near, far, prefix) in [("10.1.0.1", "10.1.0.2", 24), ("fd01::1", "fd01::2", 64)] {
        let (a, b) = Host::pair(&format!("{near}/{prefix}"), &format!("{far}/{prefix}"));
        let (mut client, mut server) = crowd(&a, &b, far);
        drive(&mut client, &mut server, |client, _| client.up.len() == CROWD);
        client.up.clone().into_iter().for_each(|link| deliver(&mut client, link, &mut server));
        assert!(client.down.is_empty());
    }
}

#[test]
#[ignore = "needs namespaces"]
fn the_wait_for_a_full_backlog_ends_with_the_peer_or_the_way_to_it() {
    for (is_cut, words) in [(false, "refused"), (true, "did not answer")] {
        let (a, b) = Host::pair("10.1.0.1/24", "10.1.0.2/24");
        let (mut client, server) = crowd(&a, &b, "10.1.0.2");
        let waiting = CROWD - client.up.len();
        if is_cut {
            a.ip("neighbour replace 10.1.0.2 lladdr 02:00:00:00:00:99 dev eth0");
        } else {
            drop(server);
        }
        let failed = |client: &mut Side| client.down.iter().filter(|(_, why)| why.text().contains(words)).count();
        client.sleep_until(|client| failed(client) == waiting);
    }
}

/// Cuts a link between `before` and `after`, and requires that a sleeping worker notices within the bound.
fn notices_a_cut(before: fn(&mut Side, LinkId), after: fn(&mut Side, LinkId)) {
    let (a, b) = Host::pair("10.1.0.1/24", "10.1.0.2/24");
    let (mut near, link, _far) = talk((&a, "eth0"), (&b, "eth0"));
    before(&mut near, link);
    assert!(near.down.is_empty());
    b.ip("address flush dev eth0");
    let cut = Instant::now();
    after(&mut near, link);
    near.sleep_until(|near| !near.down.is_empty());
    assert!(cut.elapsed() < KEEPALIVE, "noticed after {:?}", cut.elapsed());
    assert_says(&near.down[0].1, "stopped answering");
}

#[test]
#[ignore = "needs namespaces"]
fn a_cut_is_noticed_on_an_idle_link() {
    notices_a_cut(|_, _| {}, |_, _| {});
}

#[test]
#[ignore = "needs namespaces"]
fn a_cut_is_noticed_with_unacknowledged_data() {
    notices_a_cut(|_, _| {}, |near, link| _ = near.port.send(link, Head(0, 0), b"lost", false));
}

#[test]
#[ignore = "needs namespaces"]
fn a_cut_is_noticed_while_closing() {
    notices_a_cut(|near, link| _ = near.fill(link), |near, link| near.port.close(link, true));
}

#[test]
#[ignore = "needs namespaces"]
fn a_cut_is_noticed_long_after_the_window_has_closed() {
    let stall = |near: &mut Side, link| {
        near.fill(link);
        let began = Instant::now();
        near.sleep_until(|_| began.elapsed() > 2 * KEEPALIVE);
    };
    notices_a_cut(stall, |_, _| {});
}
