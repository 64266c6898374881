//! Offers. Each lies with the end that made it, and is copied whole at a poll of either end.

use laneway_plugin_api::{Class, Code, Key, LinkId, Operation, Posted, Result, Span, Token};

use super::{At, Link};
use crate::Call;
use crate::domain::{key_of, serial_in};
use crate::faults::Doom;
use crate::limits::{Side, classes};
use crate::memory::total;
use crate::state::{Delay, State};

/// As few as the contract allows.
const MAX_OFFERS: usize = 128;

pub(super) struct Offer {
    token: Token,
    from: Vec<Span>,
    class: Class,
    doom: Doom,
    fetch: Option<Fetch>,
}

struct Fetch {
    token: Token,
    into: Vec<Span>,
    delay: Delay,
}

impl Link {
    pub(super) fn is_being_fetched(&self) -> bool {
        self.offers.values().any(|offer| offer.fetch.is_some())
    }
}

impl State {
    pub(super) fn offer(
        &mut self,
        port: u64,
        link: LinkId,
        from: &[Span],
        class: Class,
        token: Token,
    ) -> Result<Option<Key>> {
        let ((at, _), site) = (self.usable(port, link)?, self.site(port));
        let side = self.side(site, from, Some(class))?;
        self.admit(site, Operation::OFFER, side, Side::default())?;
        self.fresh(port, token)?;
        if self.network.links[at].offers.len() >= MAX_OFFERS {
            return Ok(None);
        }
        let (doom, ticket) = (self.strike(site, Call::Offer)?, self.next_serial());
        self.count(site, Call::Offer, classes(side, Side::default()), total(from) as u64);
        self.network.links[at].offers.insert(ticket, Offer { token, from: from.into(), class, doom, fetch: None });
        self.network.links[at].tokens.insert(token);
        Ok(Some(key_of(ticket)))
    }

    pub(super) fn fetch(
        &mut self,
        port: u64,
        link: LinkId,
        ticket: &Key,
        (into, class): (&[Span], Class),
        token: Token,
    ) -> Result<Posted> {
        let ((at, peer), site, ticket) = (self.usable(port, link)?, self.site(port), serial_in(ticket));
        let offer = self.network.links[peer].offers.get(&ticket);
        let offer = offer.ok_or_else(|| Code::Recalled.because("the offer is no longer there"))?;
        let (offered, from) = (total(&offer.from), Side { class: Some(offer.class), ..Side::default() });
        if offer.fetch.is_some() {
            return Err(self.violation(site, "an offer was fetched twice"));
        }
        if offered != total(into) {
            return Err(self.violation(site, format!("an offer of {offered} bytes was fetched into {}", total(into))));
        }
        let to = self.side(site, into, Some(class))?;
        self.admit(site, Operation::OFFER, from, to)?;
        self.fresh(port, token)?;
        let doom =
            self.strike(site, Call::Fetch).inspect_err(|refusal| self.end_offer(peer, ticket, Err(refusal.clone())))?;
        self.count(site, Call::Fetch, classes(from, to), offered as u64);
        let fetch = Fetch { token, into: into.into(), delay: self.delay(site) };
        self.network.links[peer].offers.entry(ticket).and_modify(|offer| {
            (offer.fetch, offer.doom) = (Some(fetch), offer.doom.take().or(doom));
        });
        self.network.links[at].tokens.insert(token);
        Ok(Posted::Pending)
    }

    /// Ends the offer or the fetch that the token names, if it is under way.
    pub(super) fn recall_offer(&mut self, at: At, token: Token) {
        let Some(peer) = self.network.links[at].peer else { return };
        let offers = |end: At| self.network.links[end].offers.iter().map(move |(&ticket, offer)| (end, ticket, offer));
        let fetches = |offer: &Offer| offer.fetch.as_ref().is_some_and(|fetch| fetch.token == token);
        let found = offers(at).find(|one| one.2.token == token).or_else(|| offers(peer).find(|one| fetches(one.2)));
        if let Some((owner, ticket, _)) = found {
            self.end_offer(owner, ticket, Err(Code::Recalled.because("one side recalled the offer")));
        }
    }

    /// Copies those of an end's offers whose fetch is due.
    pub(super) fn move_offers(&mut self, owner: At) {
        let link = &mut self.network.links[owner];
        let due = link.offers.iter_mut().filter_map(|(&ticket, offer)| {
            let fetch = offer.fetch.as_mut()?;
            fetch.delay.is_over().then(|| (ticket, offer.from.clone(), fetch.into.clone(), offer.doom.take()))
        });
        let site = link.site;
        for (ticket, from, into, doom) in due.collect::<Vec<_>>() {
            let bytes = doom.map_or_else(|| self.read(site, &from), Err);
            let result = bytes.and_then(|bytes| self.write(site, &into, &bytes));
            self.end_offer(owner, ticket, result.map(|()| 0));
        }
    }

    fn end_offer(&mut self, owner: At, ticket: u64, result: Result<u64>) {
        let Some(offer) = self.network.links[owner].offers.remove(&ticket) else { return };
        if let Some((fetch, peer)) = offer.fetch.zip(self.network.links[owner].peer) {
            self.network.complete(peer, fetch.token, result.clone());
        }
        self.network.complete(owner, offer.token, result);
    }
}
