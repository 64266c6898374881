//! Meeting the command on another host.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

use crate::output::{self, Usage};

const DEFAULT_PORT: u16 = 7477;
/// How long a refused connection is tried again, since a script starts both sides at once.
pub const PATIENCE: Duration = Duration::from_secs(3);
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

/// The address, with the usual port if it has none.
pub fn with_port(address: &str) -> String {
    let host = address.trim().trim_start_matches('[').trim_end_matches(']');
    match host.split('%').next().map(str::parse) {
        Some(Ok(IpAddr::V6(_))) if !host.contains(']') => format!("[{host}]:{DEFAULT_PORT}"),
        _ if address.contains(':') => address.into(),
        _ => format!("{host}:{DEFAULT_PORT}"),
    }
}

fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let whole = with_port(address);
    // The system's resolver reads an interface's name after an IPv6 address, but no brackets round them.
    let found = match whole.strip_prefix('[') {
        Some(rest) => rest.replace("]:", ":").to_socket_addrs(),
        None => whole.to_socket_addrs(),
    };
    let advise = |cause| Usage(format!("cannot resolve {address:?}: {cause}; expected HOST, HOST:PORT or [IPV6]:PORT"));
    Ok(found.map_err(advise)?.collect())
}

pub fn listen(address: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(&*resolve(address)?).with_context(|| format!("cannot listen on {address}"))?;
    output::note(format_args!("listening on {}", listener.local_addr()?));
    Ok(listener)
}

/// Waits for one connection.
pub fn accept(listener: TcpListener, limit: Option<Duration>) -> Result<TcpStream> {
    let timeout = limit.map(Timespec::try_from).transpose()?;
    let ready = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&listener, PollFlags::IN)], timeout.as_ref()))?;
    ensure!(ready > 0, "nobody connected in time");
    tune(listener.accept().context("cannot accept a connection")?.0)
}

/// Connects to the listener of `command`.
pub fn connect(address: &str, command: &str) -> Result<TcpStream> {
    let (candidates, start) = (resolve(address)?, Instant::now());
    loop {
        let mut cause = std::io::ErrorKind::NotFound.into();
        for candidate in &candidates {
            match TcpStream::connect_timeout(candidate, CONNECT_LIMIT) {
                Ok(socket) => return tune(socket),
                Err(error) => cause = error,
            }
        }
        if cause.kind() != std::io::ErrorKind::ConnectionRefused || start.elapsed() > PATIENCE {
            return Err(cause).context(format!("cannot reach `laneway {command} --listen` at {address}"));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Has the kernel notice a host that vanishes. The other side always reads this socket, so a timeout is safe.
fn tune(socket: TcpStream) -> Result<TcpStream> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(2))?;
    sockopt::set_tcp_user_timeout(&socket, 15_000)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_without_a_port_gets_the_usual_one() {
        let cases = [
            ("node1", "node1:7477"),
            ("10.0.0.1:5", "10.0.0.1:5"),
            ("::", "[::]:7477"),
            ("[fe80::1%eth0]", "[fe80::1%eth0]:7477"),
            ("[fe80::1%eth0]:5", "[fe80::1%eth0]:5"),
        ];
        cases.into_iter().for_each(|(typed, meant)| assert_eq!(super::with_port(typed), meant));
    }

    #[test]
    fn a_link_local_address_may_name_its_interface() {
        for (typed, meant) in
            [("fe80::1%lo", "[fe80::1%1]:7477"), ("[fe80::1%lo]:5", "[fe80::1%1]:5"), ("[::1]:5", "[::1]:5")]
        {
            assert_eq!(super::resolve(typed).unwrap(), [meant.parse().unwrap()]);
        }
    }
}
