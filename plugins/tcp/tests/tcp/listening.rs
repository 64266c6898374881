//! Devices, addresses, settings and listeners.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use laneway_plugin_api::{Code, DeviceFlags};
use laneway_sandbox::alone;

use crate::support::{Settings, Side, assert_says, deliver, discover, drive};

#[test]
fn loopback_is_cheapest_and_bulk_overtakes_frames_between_8_and_32_kib() {
    let devices = discover(&Settings::default()).unwrap();
    let lo = devices.iter().find(|device| device.name == "lo").unwrap();
    assert!(lo.flags.has(DeviceFlags::NETWORK | DeviceFlags::SAME_HOST));
    for device in devices.iter().filter(|device| device.domain.is_ok()) {
        let cost =
            |it: &laneway_plugin_api::Capability, bytes| it.latency_ns + it.overhead_ns + bytes / it.bandwidth_gbs;
        let [frames, bulk] = &device.capabilities[..] else { panic!() };
        assert!(frames.is_sane() && bulk.is_sane());
        assert!(cost(frames, 8192.0) < cost(bulk, 8192.0) && cost(bulk, 32768.0) < cost(frames, 32768.0));
        assert!([0.0, 1e9].iter().all(|&bytes| cost(&lo.capabilities[1], bytes) <= cost(bulk, bytes)));
    }
}

#[test]
fn a_damaged_or_future_address_is_refused() {
    let mut side = Side::new();
    let mut address = side.port.address().to_vec();
    assert_eq!(side.port.reaches(&address), Ok(()));
    for length in 0..address.len() {
        assert_says(&side.port.reaches(&address[..length]).unwrap_err(), "damaged");
        assert_eq!(side.port.connect(&address[..length]).unwrap_err().code(), Code::Invalid);
    }
    address[1] ^= 1;
    assert_says(&side.port.reaches(&address).unwrap_err(), "on another host");
    address[0] = 9;
    assert_says(&side.port.reaches(&address).unwrap_err(), "version 9 and this plugin reads version 1");
}

#[test]
fn a_time_of_zero_and_a_full_port_range_name_their_settings() {
    let settings = Settings { keepalive: Duration::ZERO, ..Settings::default() };
    assert_says(&discover(&settings).err().unwrap(), "tcp.keepalive");

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let settings = Settings { port_range: port..=port, ..Settings::default() };
    assert_says(&Side::open("lo", &settings).err().unwrap(), "tcp.port_range");

    let side = Side::open("lo", &Settings { port_range: port..=u16::MAX, ..settings }).unwrap();
    assert!(u16::from_le_bytes(*side.port.address().last_chunk().unwrap()) > port);
}

#[test]
fn links_outlive_their_listener_whose_port_is_free_at_once() {
    let (mut client, mut server) = (Side::new(), Side::new());
    let address = server.listen();
    assert_eq!(server.port.listen(1, address).unwrap_err().code(), Code::Invalid);
    assert_says(&server.port.listen(2, address).unwrap_err(), "in use");

    let link = client.port.dial(address).unwrap();
    drive(&mut client, &mut server, |client, server| client.up.len() == 1 && server.accepted.len() == 1);
    assert_eq!(server.accepted[0].1, 1);
    assert!(server.accepted[0].2.starts_with("127.0.0.1:"));
    server.port.unlisten(1);
    deliver(&mut client, link, &mut server);

    drop(server);
    client.sleep_until(|client| !client.down.is_empty());
    assert_eq!(Side::new().port.listen(1, address), Ok(address));
}

#[test]
fn a_link_local_address_needs_a_zone() {
    let (mut side, address) = (Side::new(), "[fe80::1]:7000".parse().unwrap());
    assert_says(&side.port.dial(address).unwrap_err(), "no zone");
    assert_says(&side.port.listen(1, address).unwrap_err(), "no zone");
}

#[test]
fn a_link_comes_from_the_chosen_port_and_an_unusable_address_says_why() {
    alone(|| {
        let (mut client, mut server) = (Side::new(), Side::new());
        let address = server.listen();
        let holder = TcpListener::bind("127.0.0.3:0").unwrap();
        let from = holder.local_addr().unwrap();
        assert_says(&client.port.dial_from(address, from).unwrap_err(), "in use");
        drop(holder);
        let link = client.port.dial_from(address, from).unwrap();
        drive(&mut client, &mut server, |client, server| client.up.len() == 1 && server.accepted.len() == 1);
        assert_eq!((client.port.local_address(link), &server.accepted[0].2), (Ok(from), &from.to_string()));

        for (from, why) in [
            (from.to_string().as_str(), "in use"),
            ("192.0.2.1:0", "not an address of this host"),
            ("127.255.255.255:0", "not an address of this host"),
            ("[::1]:0", "one IP version"),
        ] {
            let error = client.port.dial_from(address, from.parse().unwrap()).unwrap_err();
            assert_eq!(error.code(), Code::Invalid);
            assert_says(&error, why);
        }
    });
}

#[test]
fn a_port_that_answers_nothing_is_unreachable_though_its_host_is_alive() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    rustix::net::listen(&silent, 0).unwrap();
    let _fills_the_backlog = TcpStream::connect(silent.local_addr().unwrap()).unwrap();
    let settings = Settings { connect_timeout: Duration::from_millis(100), ..Settings::default() };
    let mut side = Side::open("lo", &settings).unwrap();
    side.port.dial(silent.local_addr().unwrap()).unwrap();
    side.sleep_until(|side| !side.down.is_empty());
    assert_says(&side.down[0].1, "did not answer within 100ms");
}
