//! The system calls, behind types that know nothing of links.

mod descriptor;
mod interfaces;
mod probe;
mod routes;
mod socket;

pub use descriptor::Descriptor;
pub use interfaces::{Interface, Subnet, interface_name, interfaces};
pub use routes::{Route, Routes};
pub use socket::{Socket, TcpInfo, is_transient};
