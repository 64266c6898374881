//! Hosts, each a network namespace, joined by veth pairs. They need `ip`, and a kernel that allows user namespaces.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use rustix::process::{getegid, geteuid};
use rustix::thread::move_into_link_name_space;

use crate::{Child, alone};

/// Moves this process, which must have one thread, to a new user namespace and those that `CLONE_NEW*` flags name.
pub fn become_root_of_a_namespace(flags: libc::c_int) {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(libc::CLONE_NEWUSER | flags);
    for (file, text) in
        [("setgroups", "deny".into()), ("uid_map", format!("0 {user} 1")), ("gid_map", format!("0 {group} 1"))]
    {
        std::fs::write(format!("/proc/self/{file}"), text).unwrap();
    }
}

/// Runs a test [`alone`], where it may make [`Host`]s and can reach no network but theirs.
pub fn as_root_of_a_namespace(test: impl FnOnce()) {
    alone(|| {
        let confined = Child::fork(|_| {
            become_root_of_a_namespace(libc::CLONE_NEWNET);
            test();
        });
        confined.join();
    });
}

fn unshare(flags: libc::c_int) {
    // SAFETY: new namespaces leave memory and descriptors as they are.
    let result = unsafe { libc::unshare(flags) };
    assert_eq!(result, 0, "cannot make a namespace: {}", std::io::Error::last_os_error());
}

/// A network namespace, which lasts as long as this and the sockets in it.
pub struct Host(File);

impl Host {
    /// Makes one with only `lo`, and enters it.
    pub fn make() -> Host {
        unshare(libc::CLONE_NEWNET);
        let host = Host(File::open("/proc/thread-self/ns/net").unwrap());
        host.ip("link set lo up");
        host
    }

    /// Two hosts with these addresses, joined by `eth0`, whose interface number differs between them.
    pub fn pair(near: &str, far: &str) -> (Host, Host) {
        let (a, b) = (Host::make(), Host::make());
        b.ip("link add spare type veth peer name spare-peer");
        Host::cable("eth0", [(&a, near), (&b, far)]);
        (a, b)
    }

    /// Moves this thread here. New sockets and children belong to the namespace that it is in.
    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), None).unwrap();
    }

    /// Enters, and runs `ip` with each of the commands, which semicolons separate.
    pub fn ip(&self, commands: &str) {
        self.run("ip", commands);
    }

    /// The same for any program of iproute2.
    pub fn run(&self, program: &str, commands: &str) {
        self.enter();
        let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/usr/bin".into()));
        for command in commands.split(';') {
            let status = Command::new(program).env("PATH", &path).args(command.split_whitespace()).status();
            assert!(status.expect("install iproute2").success(), "{program} {command}");
        }
    }

    /// Joins two hosts by an interface `name`, with one address on each side and no automatic ones.
    pub fn cable(name: &str, ends: [(&Host, &str); 2]) {
        let far = format!("/proc/{}/fd/{}", std::process::id(), ends[1].0.0.as_raw_fd());
        ends[0].0.ip(&format!("link add {name} type veth peer name {name} netns {far}"));
        for (host, address) in ends {
            let flags = if address.contains(':') { "nodad" } else { "" };
            host.ip(&format!("link set {name} addrgenmode none up; address add {address} dev {name} {flags}"));
        }
    }

    /// Adds an interface that leads nowhere.
    pub fn dead_end(&self, name: &str, address: &str) {
        self.ip(&format!("link add {name} type veth peer name {name}-peer; link set {name}-peer addrgenmode none up"));
        self.ip(&format!("link set {name} addrgenmode none up; address add {address} dev {name}"));
    }
}
