//! How the two processes of `laneway perf` meet and part.

mod common;

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;

use common::{Running, eventually, laneway, run};
use rustix::process::{Pid, Signal, kill_process};

/// It prints at once, and then has hours to go. A target that spins on mapped memory hears nothing from the library.
const ENDLESS: &str = "perf put_lat --transport mm --size 8 -n 1000000000000";

/// A process's state and its parent.
fn status(pid: i32) -> Option<(String, u32)> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = text.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

fn start_endless() -> (Running, Pid) {
    let mut command = laneway(ENDLESS);
    // A shell's background job ignores SIGINT, and its children inherit that.
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    let leader = Running::start(&mut command);
    eventually("the table", || leader.stdout().contains("GB/s").then_some(()));
    let mut pids = std::fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let child = pids.find(|&pid| status(pid).is_some_and(|(_, parent)| parent == leader.child.id())).unwrap();
    (leader, Pid::from_raw(child).unwrap())
}

fn listen() -> (Running, String) {
    let server = Running::start(&mut laneway("perf --listen 127.0.0.1:0"));
    let address = eventually("the address", || {
        Some(server.stderr().strip_prefix("listening on ")?.strip_suffix('\n')?.to_string())
    });
    (server, address)
}

#[test]
fn a_killed_second_process_ends_the_first_with_an_error() {
    let (leader, child) = start_endless();
    kill_process(child, Signal::KILL).unwrap();
    leader.finish().assert_fails(1, "lost the other process");
}

#[test]
fn the_second_process_never_outlives_the_first() {
    for signal in [Signal::INT, Signal::KILL] {
        let (leader, child) = start_endless();
        kill_process(Pid::from_child(&leader.child), signal).unwrap();
        assert_eq!(leader.finish().code, None);
        let is_gone = || status(child.as_raw_pid()).is_none_or(|(state, _)| state == "Z");
        eventually("the second process to end", || is_gone().then_some(()));
    }
}

#[test]
fn two_hosts_run_the_test_that_the_connecting_one_picks() {
    let (server, address) = listen();
    let rows =
        run(&mut laneway(&format!("perf get --connect {address} --transport tcp --size 8,1M -n 3 --check --json")));
    let rows = rows.objects();
    assert!(rows.len() == 2 && rows.iter().all(|row| row["route"].as_str().unwrap().contains("tcp/lo")), "{rows:?}");
    assert_eq!(server.finish().text(), "");
}

#[test]
fn a_listener_whose_client_is_killed_fails() {
    let (server, address) = listen();
    let client = Running::start(&mut laneway(&format!("{ENDLESS} --connect {address}")));
    eventually("the table", || client.stdout().contains("GB/s").then_some(()));
    drop(client);
    server.finish().assert_fails(1, "lost the other process");
}

#[test]
fn a_listener_tells_a_stranger_from_the_command() {
    let (server, address) = listen();
    let mut stranger = TcpStream::connect(address).unwrap();
    stranger.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    server.finish().assert_fails(1, "not `laneway perf`");
}

#[test]
fn a_port_in_use_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    run(&mut laneway(&format!("perf --listen {address}"))).assert_fails(1, &format!("cannot listen on {address}"));
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    for arguments in ["info", "explain", ENDLESS, "perf --size 8 -n 1 --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ended = Running::start_with(&mut laneway(arguments), |command| _ = command.stdout(writer)).finish();
        assert!(ended.code == Some(0) && !ended.stderr.contains("error"), "{arguments}: {ended:?}");
    }
}
