//! A plugin that breaks its side of the contract.

use laneway_plugin_api::abi::{Bytes, MAX_LINKS};
use laneway_plugin_api::{Code, Events, Head, Token};

use crate::state::State;

/// How a transport's polls go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Madness {
    /// Each also reports a link or an operation that does not exist, or a link as up once more.
    Babbles,
    /// Each panics.
    Panics,
}

impl State {
    /// Follows a port's honest events.
    pub(super) fn act_madly(&mut self, port: u64, madness: Madness, events: &mut Events<'_>) {
        assert!(madness != Madness::Panics, "the plugin has gone mad");
        let (links, random) = (&self.network.links, &mut self.random);
        let up = self.network.ports[&port].links.iter().map(|(_, &at)| &links[at]).find(|link| link.up);
        let (unknown, token): (_, Token) = (random.u32(1000..), random.u64(..));
        let error = Code::Failed.because("nonsense");
        match (random.u8(..8), up) {
            _ if events.room() == 0 => {}
            // SAFETY: the data is a constant.
            (0, _) => unsafe { events.frame(unknown, Head(token, token), Bytes::new(b"nonsense"), token) },
            (1, _) => events.sent(unknown, u64::MAX),
            (2, _) => events.completion(token, if random.bool() { Ok(token) } else { Err(error) }),
            (3, _) => events.link_down(unknown, &error),
            (4, _) => events.setup(unknown, b"nonsense"),
            (5, _) => events.completion(0, Ok(MAX_LINKS.into())),
            (6, Some(link)) => events.link_up(link.id),
            _ => events.link_up(unknown),
        }
    }
}
