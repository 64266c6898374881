//! Reliable, ordered frames over unreliable datagrams, with one queue pair for all of a worker's peers.
//!
//! `protocol` is the logic, which owns no adapter and no clock. A plugin supplies a [`Driver`], such as [`Verbs`], and
//! exports [`Domain`] over it. `port` joins the two, and `thread` serves the ports that nobody polls. `docs/ud.md`
//! describes the mechanism.

mod address;
mod domain;
mod port;
mod protocol;
mod queue_pair;
mod sys;
mod thread;
mod verbs;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use domain::Domain;
use laneway_plugin_api::Result;
pub use port::Port;
pub use protocol::DataPath;
pub use sys::FACTS;
pub use verbs::Verbs;

use crate::{Profile, Site};

/// A [`DataPath`] on an adapter.
pub trait Driver: DataPath<Route: Send> + Send + Sized + 'static {
    /// What it costs.
    const PROFILE: Profile;

    /// Makes the queue pair.
    fn open(site: &Arc<Site>) -> Result<Self>;

    /// [`DataPath::route`] with no need of the queue pair. On RoCE it blocks while the kernel looks for the peer.
    fn route_from(site: &Arc<Site>, address: &[u8]) -> Result<(Self::Route, usize)>;

    /// Provides receive buffers for that many links, as far as it can.
    fn provide_for(&mut self, links: usize);

    /// Whether [`DataPath::receive`] may have a datagram.
    fn has_input(&mut self) -> bool;

    /// What turns readable after [`Driver::arm`]. It never changes.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Silences the descriptor until the next datagram arrives. False means that the adapter has gone, and that the
    /// descriptor must not be waited on again.
    fn arm(&mut self) -> bool;

    /// Whether a datagram that was sent has yet to leave.
    fn is_sending(&mut self) -> bool;
}
