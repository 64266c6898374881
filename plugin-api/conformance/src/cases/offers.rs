//! Copies that one side offers and the other fetches.

use laneway_plugin_api::{Capability, Code, Key, Operation, Token};

use super::{size_near, sizes};
use crate::report::{Check, require};
use crate::rig::{End, Memory, Rig};

/// An offer that has been made, and the memory that it is meant for.
struct Offer {
    token: Token,
    ticket: Key,
    from: Memory,
    into: Memory,
    fetcher: End,
    claim: Capability,
}

impl Offer {
    fn make(rig: &mut Rig, (offerer, fetcher): (End, End), claim: Capability, length: usize) -> Check<Offer> {
        let from = rig.filled(rig[offerer].side, &claim, length)?;
        let into = rig.buffer(rig[fetcher].side, &claim, length)?;
        let (token, ticket) = rig.offer(offerer, &claim, &from)?;
        Ok(Offer { token, ticket, from, into, fetcher, claim })
    }

    fn fetch(&self, rig: &mut Rig) -> Check<Token> {
        rig.fetch(self.fetcher, &self.claim, &self.ticket, &self.into)
    }

    /// Waits for either side's success, after which the data must be there.
    fn succeed(&self, rig: &mut Rig, token: Token) -> Check {
        rig.succeed(token)?;
        require!(
            self.into.read() == self.from.read(),
            "{} fetched bytes differ from those offered",
            self.from.span.length
        );
        Ok(())
    }
}

pub(super) fn offers_are_fetched(rig: &mut Rig) -> Check {
    let (claims, (near, far)) = (rig.claims(Operation::OFFER)?, rig.connect()?);
    for claim in claims {
        for (length, ends) in
            sizes(&claim).into_iter().flat_map(|length| [(length, (near, far)), (length, (far, near))])
        {
            let offer = Offer::make(rig, ends, claim, length)?;
            rig.idle()?;
            require!(rig.is_pending(offer.token), "an offer ended before it was fetched");
            let fetching = offer.fetch(rig)?;
            offer.succeed(rig, fetching)?;
            rig.succeed(offer.token)?;
        }
    }
    Ok(())
}

pub(super) fn either_side_finishes_an_offer_alone(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::OFFER)?, rig.connect()?);
    for offerer_first in [false, true] {
        let offer = Offer::make(rig, (near, far), claim, size_near(&claim, 3 << 20))?;
        let mut turns = [(far, offer.fetch(rig)?), (near, offer.token)];
        turns.rotate_left(offerer_first.into());
        for (end, token) in turns {
            rig.poll_only(Some(end));
            offer.succeed(rig, token)?;
        }
        rig.poll_only(None);
    }
    Ok(())
}

pub(super) fn a_link_holds_its_offers_each_way(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::OFFER)?, rig.connect()?);
    for _ in 0..2 {
        let make = |ends| Offer::make(rig, ends, claim, size_near(&claim, 100));
        let room = if claim.flags & Capability::MANY_OFFERS == 0 { 128 } else { 2048 };
        let offers = [(near, far), (far, near)].repeat(room).into_iter().map(make).collect::<Check<Vec<_>>>()?;
        let fetches = offers.iter().rev().map(|offer| offer.fetch(rig)).collect::<Check<Vec<_>>>()?;
        for (offer, fetching) in offers.iter().rev().zip(fetches) {
            offer.succeed(rig, fetching)?;
            rig.succeed(offer.token)?;
        }
    }
    Ok(())
}

pub(super) fn a_recalled_offer_cannot_be_fetched(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::OFFER)?, rig.connect()?);
    let offer = Offer::make(rig, (near, far), claim, size_near(&claim, 65536))?;
    rig.poll_only(Some(near));
    let outcome = recall(rig, near, offer.token)?;
    require!(outcome == Some(Code::Recalled), "an offer that nobody fetched was recalled, and ended with {outcome:?}");
    rig.poll_only(None);
    // The old ticket must not fetch a newer offer either.
    let newer = Offer::make(rig, (near, far), claim, size_near(&claim, 65536))?;
    let outcome = offer.fetch(rig).and_then(|fetching| ending(rig, fetching))?;
    require!(outcome == Some(Code::Recalled), "fetching a recalled offer ended with {outcome:?}");
    require!(offer.into.is_untouched(), "a recalled offer was copied");
    newer.fetch(rig).and_then(|fetching| newer.succeed(rig, fetching))
}

pub(super) fn a_recall_ends_both_sides_alike(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::OFFER)?, rig.connect()?);
    for (by_offerer, polls) in [(false, 0), (true, 0), (false, 1), (true, 1), (false, 4), (true, 4)] {
        let offer = Offer::make(rig, (near, far), claim, size_near(&claim, 3 << 20))?;
        let mut sides = [(far, offer.fetch(rig)?), (near, offer.token)];
        sides.rotate_left(by_offerer.into());
        let [(recaller, recalled), (_, other)] = sides;
        (0..polls).try_for_each(|_| rig.step())?;
        rig.poll_only(Some(recaller));
        let (first, when_back) = (recall(rig, recaller, recalled)?, offer.into.read());
        rig.poll_only(None);
        let second = ending(rig, other)?;
        require!(first == second, "one side of an offer ended with {first:?}, and the other with {second:?}");
        require!(offer.into.read() == when_back, "an offer was copied after one side had its memory back");
        match first {
            None => offer.succeed(rig, other)?,
            Some(code) => require!(code == Code::Recalled, "a recalled operation ended with {code:?}"),
        }
    }
    Ok(())
}

pub(super) fn a_link_that_is_down_offers_nothing(rig: &mut Rig) -> Check {
    let (claim, (near, far)) = (rig.claim(Operation::OFFER)?, rig.connect()?);
    let offer = Offer::make(rig, (near, far), claim, size_near(&claim, 65536))?;
    rig.close(near, false)?;
    rig.poll_only(Some(near));
    rig.until_down(near)?;
    rig.poll_only(None);
    let outcome = offer.fetch(rig).and_then(|fetching| ending(rig, fetching))?;
    require!(outcome.is_some() && offer.into.is_untouched(), "an offer was fetched after its link was reported down");
    Ok(())
}

/// Waits for an operation, and returns its error's code.
fn ending(rig: &mut Rig, token: Token) -> Check<Option<Code>> {
    Ok(rig.outcome(token)?.err().map(|error| error.code()))
}

fn recall(rig: &mut Rig, end: End, token: Token) -> Check<Option<Code>> {
    if rig.recall(end, token)?.is_some() { Ok(Some(Code::Recalled)) } else { ending(rig, token) }
}
