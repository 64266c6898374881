//! Keeping strangers out: a bound on links that have shown no secret yet, and a listener's shared key.

use std::collections::VecDeque;

use hmac_sha256::HMAC;

use crate::engine::link::Packet;
use crate::engine::{Engine, LinkKey};
use crate::wire::{self, Challenge, Kind, Proof, Reject};

const MAX_STRANGERS: usize = 1024;

/// Links from the network in the order in which they were accepted, some of which are known or gone by now.
pub(in crate::engine) struct Strangers {
    links: VecDeque<LinkKey>,
    limit: usize,
}

impl Default for Strangers {
    /// Strangers get at most a quarter of the process's descriptors.
    fn default() -> Strangers {
        let quarter = crate::limits::descriptors().and_then(|limit| usize::try_from(limit / 4).ok());
        Strangers { links: VecDeque::new(), limit: quarter.unwrap_or(MAX_STRANGERS).clamp(4, MAX_STRANGERS) }
    }
}

fn mac(key: &[u8], challenge: &Challenge) -> HMAC {
    let mut mac = HMAC::new(key);
    mac.update(b"laneway dial 1");
    mac.update(challenge);
    mac
}

impl Engine {
    /// Counts a link that anyone may have opened. The oldest make room, so a flood cannot lock a real peer out: its
    /// hello follows at once, and if it is dropped before that it connects again.
    pub(in crate::engine) fn note_stranger(&mut self, link: LinkKey) {
        let Strangers { links, limit } = &mut self.strangers;
        let is_stranger = |link: &LinkKey| self.links.get(*link).is_some_and(|link| !link.is_known);
        while links.front().is_some_and(|oldest| !is_stranger(oldest)) {
            links.pop_front();
        }
        if links.len() >= *limit {
            links.retain(is_stranger);
            let surplus = links.len().saturating_sub(*limit * 3 / 4);
            for oldest in links.drain(..surplus).collect::<Vec<_>>() {
                self.break_link(oldest, "too many links are waiting to say who they are");
            }
        }
        self.strangers.links.push_back(link);
    }

    /// Says whether a hello to a listener may go on. If the key has yet to be proven, asks for another that does.
    pub(super) fn check_key(&mut self, link: LinkKey, proof: Option<Proof>) -> Result<bool, Reject> {
        let Some(key) = self.context.settings().shared_key() else { return Ok(true) };
        if let Some(challenge) = &self.links[link].challenge {
            let is_proven = proof.is_some_and(|proof| mac(key, challenge).finalize_verify(&proof));
            return if is_proven {
                Ok(true)
            } else {
                Err(Reject::Never("its `shared_key` differs from this side's".into()))
            };
        }
        let word = || crate::secret().map_err(|error| Reject::Never(error.to_string()));
        let challenge = (u128::from(word()?) << 64 | u128::from(word()?)).to_le_bytes();
        self.links[link].challenge = Some(Box::new(challenge));
        self.push(link, Packet::new(Kind::REJECT, wire::version_word(), wire::encode(&Reject::Prove(challenge))));
        self.await_hello(link);
        Ok(false)
    }

    pub(super) fn on_challenge(&mut self, link: LinkKey, challenge: Challenge) {
        if self.context.settings().shared_key().is_none() {
            self.break_link(
                link,
                "the listener admits only holders of its key; give this side the setting `shared_key`",
            );
        } else if self.links[link].challenge.replace(Box::new(challenge)).is_some() {
            self.break_link(link, "the listener asked for the shared key twice");
        } else {
            self.say_hello(link);
        }
    }

    pub(super) fn proof(&self, link: LinkKey) -> Option<Proof> {
        Some(mac(self.context.settings().shared_key()?, self.links[link].challenge.as_ref()?).finalize())
    }
}
