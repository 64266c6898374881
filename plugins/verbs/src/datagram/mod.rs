//! Reliable, ordered frames over unreliable datagrams, with one queue pair for all of a worker's peers.
//!
//! `protocol` is the logic, which owns no adapter and no clock. A plugin supplies a [`Driver`], such as [`Verbs`], and
//! exports [`Domain`] over it. `buffers` and `port` join the two, and `thread` serves the ports that nobody polls.
//! `docs/ud.md` describes the mechanism.

mod address;
mod buffers;
mod domain;
mod port;
mod protocol;
mod queue_pair;
mod sys;
mod thread;
mod verbs;

use std::io;
use std::sync::Arc;

pub use domain::Domain;
use laneway_plugin_api::Result;
pub use port::Port;
pub use queue_pair::QueuePair;
pub use sys::{Destination, FACTS};
pub use verbs::Verbs;

use crate::sys::ibv_sge;
use crate::{Profile, Receive, Received, Site};

/// What differs between the datagram transports: how requests reach a queue pair, and how completions come back.
pub trait Driver: Send + Sized + 'static {
    /// What a request says of its destination.
    type Target: Send + Sync;

    /// What it costs.
    const PROFILE: Profile;

    /// Whether the site's adapter is of its kind.
    fn drives(site: &Site) -> bool;

    /// Makes the queue pair.
    ///
    /// # Safety
    /// It [drives](Driver::drives) the site.
    unsafe fn open(site: &Arc<Site>) -> Result<Self>;

    /// The queue pair.
    fn pair(&self) -> &QueuePair;

    /// Prepares to send to a destination.
    ///
    /// # Safety
    /// Its address handle is of an adapter that this drives, and outlives the result.
    unsafe fn target(destination: Destination) -> io::Result<Self::Target>;

    /// Posts a signalled send of `bytes`, which the adapter knows as `local` and which start with the protocol's header.
    ///
    /// # Safety
    /// Fewer than [`QueuePair::SEND_DEPTH`] are outstanding. The bytes and the target are kept until the completion
    /// or a reset.
    unsafe fn post_send(&mut self, to: &Self::Target, bytes: &[u8], local: ibv_sge) -> io::Result<()>;

    /// Posts a receive.
    ///
    /// # Safety
    /// Fewer than [`QueuePair::RECEIVE_DEPTH`] are outstanding. Nothing touches the buffer until the completion or a
    /// reset.
    unsafe fn post_receive(&mut self, receive: Receive) -> io::Result<()>;

    /// Gives the `ibv_wc_status` of some of the sends that have completed, oldest first. Says whether there were any.
    fn poll_sent(&mut self, each: impl FnMut(u32)) -> bool;

    /// Gives some of the receives that have completed. Says whether there were any.
    fn poll_received(&mut self, each: impl FnMut(Received)) -> bool;

    /// Asks for an event at the next receive. `had_event` says that one was taken from the channel since the last call.
    fn request_event(&mut self, had_event: bool) -> io::Result<()>;

    /// The queue pair was reset, and all its completions were taken.
    fn rewind(&mut self) {}
}
