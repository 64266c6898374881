//! Two hosts, each a network namespace, joined by veth pairs. These need root and `ip`.

use std::fs::File;
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::{Duration, Instant};

use laneway_plugin_api::{Code, Head, LinkId};

use crate::support::{Settings, Side, assert_says, deliver, discover, drive, join};

/// A namespace, which lasts as long as this and the sockets in it.
struct Host(File);

impl Host {
    fn new() -> Host {
        let make = || {
            // SAFETY: this changes only the namespace of a thread that is about to end.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0, "cannot make a network namespace");
            Host(File::open("/proc/thread-self/ns/net").unwrap())
        };
        let host = std::thread::spawn(make).join().unwrap();
        host.ip("link set lo up");
        host
    }

    /// Moves the test's thread here. New sockets belong to the namespace that it is in.
    fn enter(&self) {
        // SAFETY: this changes only the namespace of the test's own thread.
        assert_eq!(unsafe { libc::setns(self.0.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
    }

    /// Runs `ip` with each of the commands, which semicolons separate.
    fn ip(&self, commands: &str) {
        self.enter();
        for command in commands.split(';') {
            assert!(Command::new("ip").args(command.split_whitespace()).status().unwrap().success(), "ip {command}");
        }
    }

    fn open(&self, device: &str) -> Side {
        self.enter();
        let settings =
            Settings { keepalive: KEEPALIVE, connect_timeout: Duration::from_millis(1500), port_range: 0..=0 };
        Side::open(device, &settings).unwrap()
    }

    /// Why `device` here does not reach `peer`.
    fn refusal(&self, device: &str, peer: &Side) -> laneway_plugin_api::Error {
        self.open(device).port.reaches(peer.port.address()).unwrap_err()
    }
}

const KEEPALIVE: Duration = Duration::from_secs(4);

/// Joins two hosts by an interface `name`, with one address on each side and no automatic ones.
fn cable(name: &str, ends: [(&Host, &str); 2]) {
    let far = format!("/proc/{}/fd/{}", std::process::id(), ends[1].0.0.as_raw_fd());
    ends[0].0.ip(&format!("link add {name} type veth peer name {name} netns {far}"));
    for (host, address) in ends {
        let flags = if address.contains(':') { "nodad" } else { "" };
        host.ip(&format!("link set {name} addrgenmode none up; address add {address} dev {name} {flags}"));
    }
}

/// Two hosts joined by `eth0`.
fn hosts(near: &str, far: &str) -> (Host, Host) {
    let (a, b) = (Host::new(), Host::new());
    // This gives the two ends different interface numbers.
    b.ip("link add spare type veth peer name spare-peer");
    cable("eth0", [(&a, near), (&b, far)]);
    (a, b)
}

/// Adds an interface that leads nowhere.
fn dead_end(host: &Host, name: &str, address: &str) {
    host.ip(&format!("link add {name} type veth peer name {name}-peer; link set {name}-peer addrgenmode none up"));
    host.ip(&format!("link set {name} addrgenmode none up; address add {address} dev {name}"));
}

/// Opens a link between two devices, and tries it in both directions.
fn talk(from: (&Host, &str), to: (&Host, &str)) -> (Side, LinkId, Side) {
    let (mut b, mut a) = (to.0.open(to.1), from.0.open(from.1));
    let (ab, ba) = join(&mut a, &mut b);
    deliver(&mut a, ab, &mut b);
    deliver(&mut b, ba, &mut a);
    (a, ab, b)
}

#[test]
#[ignore = "needs namespaces"]
fn only_the_cable_reaches_and_each_other_device_says_why_not() {
    let (a, b) = hosts("10.1.0.1/24", "10.1.0.2/24");
    for (host, lone) in [(&a, "10.9.0.1/32"), (&b, "10.9.0.2/32")] {
        dead_end(host, "docker0", "172.17.0.1/16");
        dead_end(host, "lone", lone);
    }
    dead_end(&a, "six", "fd01::1/64");
    talk((&a, "eth0"), (&b, "eth0"));

    assert_says(&a.refusal("lo", &b.open("lo")), "another network namespace");
    assert_says(&a.refusal("eth0", &b.open("lo")), "another network namespace");
    assert_says(&a.refusal("docker0", &b.open("docker0")), "172.17.0.1 is also one of this host's");
    assert_says(&a.refusal("eth0", &b.open("docker0")), "172.17.0.1 is also one of this host's");
    assert_says(&a.refusal("docker0", &b.open("eth0")), "leaves by eth0, not docker0");
    assert_says(&a.refusal("lone", &b.open("eth0")), "leaves by eth0, not lone");
    assert_says(&a.refusal("eth0", &b.open("lone")), "no route to 10.9.0.2");
    assert_says(&a.refusal("six", &b.open("eth0")), "no IP version in common");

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
    let (a, b) = hosts("10.1.0.1/24", "10.1.0.2/24");
    cable("eth1", [(&a, "10.1.0.11/24"), (&b, "10.1.0.12/24")]);
    let (_, _, far) = talk((&a, "eth1"), (&b, "eth1"));
    assert!(far.accepted[0].2.starts_with("10.1.0.11:"));
    talk((&a, "eth0"), (&a, "eth0"));
    talk((&a, "eth0"), (&a, "eth1"));

    for (host, own, other, via) in [(&a, 1, 2, "10.1.0.2"), (&b, 2, 1, "10.1.0.1")] {
        dead_end(host, "lone", &format!("10.9.0.{own}/32"));
        host.ip(&format!("route add 10.9.0.{other} via {via} src 10.9.0.{own}"));
    }
    talk((&a, "lone"), (&b, "lone"));
}

#[test]
#[ignore = "needs namespaces"]
fn link_local_addresses_are_enough() {
    let (a, b) = hosts("fe80::1/64", "fe80::2/64");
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
    let host = Host::new();
    host.ip("address add fd01::1/64 dev lo nodad");
    std::fs::write("/proc/sys/net/ipv6/bindv6only", "1").unwrap();
    let (mut client, mut server) = (host.open("lo"), host.open("lo"));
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
    let (a, b) = hosts("10.1.0.1/24", "10.1.0.2/24");
    b.ip("address add fd01::2/64 dev eth0 nodad");
    a.ip("address add fd01::1/64 dev eth0 nodad; neighbour add 10.1.0.2 lladdr 02:00:00:00:00:99 dev eth0");
    let (mut near, _, far) = talk((&a, "eth0"), (&b, "eth0"));
    assert!(far.accepted[0].2.starts_with("[fd01::1]"));

    near.port.dial("10.1.0.2:7000".parse().unwrap()).unwrap();
    near.sleep_until(|near| !near.down.is_empty());
    assert_eq!(near.down[0].1.code(), Code::Unreachable);
    assert_says(&near.down[0].1, "tcp.connect_timeout");
}

/// Cuts a link between `before` and `after`, and requires that a sleeping worker notices within the bound.
fn notices_a_cut(before: fn(&mut Side, LinkId), after: fn(&mut Side, LinkId)) {
    let (a, b) = hosts("10.1.0.1/24", "10.1.0.2/24");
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
