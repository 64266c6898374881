//! The thread that hands out the handles of granted memory, so that its owner need neither poll nor hold descriptors.
//!
//! A peer connects and sends a grant's secret. It is then sent a share for each of that grant's allocations, in order,
//! as fast as it reads them. Any failure ends the connection.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{mem, process};

use laneway_gpu::{Allocation, Driver};
use laneway_local::link::{Address, check_user, socket};
use laneway_local::system::random;
use laneway_plugin_api::system::with_signals_blocked;
use laneway_plugin_api::{Code, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown, sockopt};

use crate::links::PROTOCOL;
use crate::message::Message;
use crate::remote::lock;

/// Beyond this many, the connection that has been idle for longest is dropped.
const MAX_CONNECTIONS: usize = 256;
/// Room for a few dozen shares. Descriptors in a socket count against their sender's limit.
const SOCKET_BUFFER: usize = 32 << 10;
/// The pause after the system has lacked something, such as descriptors.
const RETRY: Duration = Duration::from_millis(10);

pub struct Exporter {
    address: Address,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

struct Shared {
    driver: Driver,
    /// Shutting it down ends the thread.
    listener: OwnedFd,
    /// By secret. The lock is held during an export, so memory that has been removed is not touched again.
    granted: Mutex<HashMap<u64, Vec<Allocation>>>,
}

struct Connection {
    socket: OwnedFd,
    secret: Option<u64>,
    sent: usize,
    served_at: Instant,
}

impl Exporter {
    pub fn start(driver: Driver) -> Result<Exporter> {
        let address = Address::new(&PROTOCOL)?;
        let shared = Arc::new(Shared { driver, listener: address.listen(None)?, granted: Mutex::default() });
        let (theirs, builder) = (shared.clone(), thread::Builder::new().name("laneway-export".into()));
        let thread = with_signals_blocked(|| builder.spawn(move || theirs.run()));
        let thread = thread.map_err(|cause| Code::Exhausted.while_doing("start a thread", cause))?;
        Ok(Exporter { address, shared, thread: Some(thread), process: process::id() })
    }

    pub fn is_running(&self) -> bool {
        self.process == process::id()
    }

    /// Returns the address at which peers ask for these allocations.
    pub fn add(&self, allocations: Vec<Allocation>) -> Result<Address> {
        let mut address = self.address;
        address.secret = random()?;
        lock(&self.shared.granted).insert(address.secret, allocations);
        Ok(address)
    }

    pub fn remove(&self, secret: u64) {
        if self.is_running() {
            lock(&self.shared.granted).remove(&secret);
        }
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.is_running() && shutdown(&self.shared.listener, Shutdown::Both).is_ok() => {
                let _ = thread.join();
            }
            thread => mem::forget(thread),
        }
    }
}

impl Shared {
    fn run(&self) {
        let mut connections = Vec::<Connection>::new();
        loop {
            let wanted = |it: &Connection| if it.secret.is_some() { PollFlags::OUT } else { PollFlags::IN };
            let mut files = vec![PollFd::new(&self.listener, PollFlags::IN)];
            files.extend(connections.iter().map(|it| PollFd::new(&it.socket, wanted(it))));
            if poll(&mut files, None).is_err() {
                thread::sleep(RETRY);
            }
            let mut ready = files.iter().map(PollFd::revents).collect::<Vec<_>>().into_iter();
            let listener = ready.next().unwrap_or(PollFlags::HUP);
            if listener.intersects(PollFlags::HUP | PollFlags::NVAL) {
                return;
            }
            connections.retain_mut(|it| ready.next().is_none_or(|it| it.is_empty()) || self.serve(it).is_some());
            if !listener.is_empty() {
                self.accept(&mut connections);
            }
        }
    }

    fn accept(&self, connections: &mut Vec<Connection>) {
        let Ok(socket) = socket::accept(&self.listener) else { return thread::sleep(RETRY) };
        if check_user(socket.as_fd()).is_ok() && sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER).is_ok() {
            if connections.len() == MAX_CONNECTIONS {
                connections.sort_by_key(|it| it.served_at);
                connections.remove(0);
            }
            connections.push(Connection { socket, secret: None, sent: 0, served_at: Instant::now() });
        }
    }

    /// Takes one step, and gives `None` if the connection is over.
    fn serve(&self, connection: &mut Connection) -> Option<()> {
        connection.served_at = Instant::now();
        let Some(secret) = connection.secret else {
            let Ok(Some(Message::Ask(secret))) = Message::receive(&connection.socket) else { return None };
            connection.secret = Some(secret);
            return Some(());
        };
        let granted = lock(&self.granted);
        let allocation = granted.get(&secret)?.get(connection.sent)?;
        let share = Message::share(allocation, Some(self.driver.export(allocation).ok()?));
        drop(granted);
        match share.send(&connection.socket) {
            Ok(()) => connection.sent += 1,
            Err(errno) if socket::lacks_room(errno) => thread::sleep(RETRY),
            Err(_) => return None,
        }
        Some(())
    }
}
