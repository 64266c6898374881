//! A listener and its visitor, either of which may be absent, leave, or be something else.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::common::{Running, eventually, laneway, run};
use crate::{Adapters, assert_check, failed_report};

const LISTEN: &str = "qualify --quick --listen 127.0.0.1:0";

fn greeting() -> Value {
    concat!("laneway qualify ", env!("CARGO_PKG_VERSION")).into()
}

fn say(mut socket: &TcpStream, what: Value) {
    writeln!(socket, "{}", json!({ "Say": what })).unwrap();
}

/// Starts a visitor with these flags, and plays a listener as far as the greetings.
fn visited(flags: &str) -> (Running, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let visitor =
        Running::start(&mut laneway(&format!("qualify {flags} --connect {}", listener.local_addr().unwrap())));
    listener.set_nonblocking(true).unwrap();
    let (socket, _) = eventually("the visitor", || listener.accept().ok());
    socket.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    BufReader::new(&socket).read_line(&mut String::new()).unwrap();
    say(&socket, greeting());
    (visitor, socket)
}

#[test]
fn two_hosts_try_the_plugins_that_both_have() {
    let ours = Adapters::new(&[("sound", "NONE"), ("ours", "NONE")]);
    let theirs = Adapters::new(&[("sound", "NONE"), ("theirs", "NONE")]);
    let listener = Running::start(theirs.laneway(LISTEN).env("LANEWAY_DEVICES", "fake1,lo"));
    let mut visitor = ours.laneway(&format!("qualify --quick --json --connect {}", listener.address()));
    let report = run(visitor.env("LANEWAY_DEVICES", "fake0,lo")).object();
    assert!(listener.finish().text().contains("Qualified"));
    assert_eq!(report["peer"]["settings"][0], "devices = fake1,lo");
    assert_check(&report, "sound", "peer's conformance of fake1:1", "passed", "cases passed");
    assert_check(&report, "sound", "get, host memory", "passed", "by sound/fake0:1->fake1:1");
    assert_check(&report, "sound", "kill", "passed", "keepalive of 3s");
    assert_check(&report, "ours", "transfers", "untried", "the other side does not offer it");
    assert_check(&report, "theirs", "transfers", "untried", "this side does not offer it");
}

#[test]
fn with_no_adapter_both_sides_end_and_fail() {
    let listener = Running::start(&mut laneway(LISTEN));
    run(&mut laneway(&format!("qualify --connect {}", listener.address())))
        .assert_fails(1, "no transfer could be tried");
    listener.finish().assert_fails(1, "not qualified");
}

#[test]
fn a_wrong_address_is_named() {
    // A socket that is bound and does not listen refuses connections, and keeps other tests off its port.
    let closed = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM, None).unwrap();
    rustix::net::bind(&closed, &std::net::SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = std::net::SocketAddr::try_from(rustix::net::getsockname(&closed).unwrap()).unwrap();
    let ended = run(&mut laneway(&format!("qualify --connect {address}")));
    ended.assert_fails(1, &format!("cannot reach `laneway qualify --listen` at {address}"));
    run(&mut laneway("qualify --connect 127.0.0.1:port")).assert_fails(2, "cannot resolve");

    let perf = Running::start(&mut laneway("perf --listen 127.0.0.1:0"));
    run(&mut laneway(&format!("qualify --connect {}", perf.address())))
        .assert_fails(1, "the other side is \"laneway perf");
    perf.finish().assert_fails(1, "error");
}

#[test]
fn a_listener_ends_by_itself() {
    run(&mut laneway(&format!("{LISTEN} --limit 100ms"))).assert_fails(1, "nobody connected in time");

    let listener = Running::start(&mut laneway(&format!("{LISTEN} --limit 10s")));
    let silent = TcpStream::connect(listener.address()).unwrap();
    say(&silent, greeting());
    listener.finish().assert_fails(1, "reached its --limit");
}

#[test]
fn a_listener_serves_only_its_own_candidates() {
    let adapters = Adapters::new(&[("sound", "NONE"), ("other", "NONE")]);
    for plugin in ["tcp", "other", "sound,tcp"] {
        let listener = Running::start(&mut adapters.laneway(&format!("{LISTEN} --transport sound")));
        let visitor = TcpStream::connect(listener.address()).unwrap();
        say(&visitor, greeting());
        say(&visitor, json!({ "Start": plugin }));
        listener.finish().assert_fails(1, "not on offer");
    }
}

#[test]
fn either_side_outlives_the_other_only_to_say_so() {
    // The first transfer hangs, so the run cannot be over when the side is killed.
    let adapters = Adapters::new(&[("hangs", "HANG_OUTSIDE_CONFORM")]);
    let start = || {
        let side = |flags: &str| Running::start(adapters.laneway(flags).env("LANEWAY_DEVICES", "fake0,lo"));
        let listener = side(LISTEN);
        let visitor = side(&format!("qualify --quick --json --connect {}", listener.address()));
        eventually("the trial", || visitor.stderr().contains("passed     connect").then_some(()));
        (listener, visitor)
    };
    let (listener, visitor) = start();
    drop(listener);
    let report = failed_report(visitor.finish(), "checks failed");
    assert_check(&report, "hangs", "the other side", "failed", "lost the other process");
    assert_check(&report, "hangs", "kill", "untried", "the other side was lost");

    let (listener, visitor) = start();
    drop(visitor);
    listener.finish().assert_fails(1, "lost the other process");
}

#[test]
fn a_listener_that_leaves_before_its_welcome_still_gets_a_report() {
    let (visitor, socket) = visited("--json");
    drop(socket);
    let report = failed_report(visitor.finish(), "checks failed");
    assert_check(&report, "(all)", "the other side", "failed", "lost the other process");
}

#[test]
fn the_peers_text_stays_text() {
    const TEXT: &str = "a\u{1b}[2J\u{9b}\u{202e}\nQualified";
    for flags in ["", "--json"] {
        let (visitor, socket) = visited(flags);
        let host = json!({
            "laneway": TEXT, "kernel": "k".repeat(5000), "locked_memory": "", "software": [], "ports": [],
            "settings": [TEXT], "memory": TEXT,
        });
        let check = json!({ "check": TEXT, "verdict": "passed", "reason": TEXT, "figures": [] });
        say(&socket, json!({ "Welcome": { "host": host, "plugins": [TEXT], "findings": [[TEXT, [check]]] } }));
        let ended = visitor.finish();
        ended.assert_fails(1, "no transfer could be tried");
        assert!(!ended.stdout.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{ended:?}");
        if flags.is_empty() {
            assert!(ended.stdout.contains("a\\u{1b}[2J"), "{ended:?}");
            assert!(ended.stdout.lines().all(|line| !line.starts_with("Qualified") && line.len() < 1000), "{ended:?}");
        } else {
            assert_eq!(serde_json::from_str::<Value>(&ended.stdout).unwrap()["peer"]["laneway"], TEXT);
        }
    }
}
