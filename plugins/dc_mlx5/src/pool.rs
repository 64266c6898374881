//! Which link has which initiator.
//!
//! An initiator serves one link at a time, because an error kills all its requests. A link keeps its initiator until
//! all its requests have completed, because no order holds between initiators. Links that find none free wait in line.

use std::collections::BTreeMap;

use laneway_verbs::{Name, SEND_DEPTH};

/// How often a link may post in one turn while others wait.
const QUOTA: u32 = 32;
/// For how many polls an initiator is kept for the link whose turn has come. It may have nothing left to send.
const GRACE_POLLS: u8 = 4;

/// A link's standing in the pool.
#[derive(Debug)]
pub(crate) struct Member {
    name: Name,
    /// The seat that it had last.
    seat: usize,
    /// Its last place in line.
    ticket: u64,
}

impl Member {
    pub(crate) fn new(name: Name) -> Member {
        Member { name, seat: 0, ticket: 0 }
    }
}

/// An initiator, as the pool sees it.
#[derive(Clone, Copy, Debug, Default)]
struct Seat {
    holder: Option<Name>,
    /// The holder's posts in this turn.
    posts: u32,
    /// Those that have not completed.
    pending: u8,
    /// A bit for each of those, oldest lowest, that says whether the port wants to hear of it.
    wanted: u128,
    /// The polls left for a holder that has not posted yet.
    grace: u8,
}

const _: () = assert!(SEND_DEPTH <= u128::BITS as usize);

pub(crate) struct Pool {
    seats: Vec<Seat>,
    /// It is empty while anybody is in line.
    free: Vec<usize>,
    line: BTreeMap<u64, Name>,
    tickets: u64,
    /// Whether a seat may be waiting for its holder to post.
    pub(crate) has_grace: bool,
}

impl Pool {
    pub(crate) fn new(initiators: usize) -> Pool {
        let (seats, free) = (vec![Seat::default(); initiators], (0..initiators).rev().collect());
        Pool { seats, free, line: BTreeMap::new(), tickets: 0, has_grace: false }
    }

    /// Counts one more initiator.
    pub(crate) fn grow(&mut self) {
        self.seats.push(Seat::default());
        self.offer(self.seats.len() - 1);
    }

    #[inline]
    fn held_by(&self, member: &Member) -> Option<usize> {
        let is_held = |seat: &Seat| seat.holder == Some(member.name);
        if is_held(&self.seats[member.seat]) { Some(member.seat) } else { self.seats.iter().position(is_held) }
    }

    /// Whether the link may post now. One that has no initiator and may not is put in line.
    #[inline]
    pub(crate) fn admits(&mut self, member: &mut Member) -> bool {
        if !self.free.is_empty() {
            return true;
        }
        match self.held_by(member) {
            Some(seat) => self.line.is_empty() || self.seats[seat].posts < QUOTA,
            None => {
                if !self.line.contains_key(&member.ticket) {
                    self.tickets += 1;
                    member.ticket = self.tickets;
                    self.line.insert(member.ticket, member.name);
                }
                false
            }
        }
    }

    /// Counts a post of a link that was admitted, which ends in one completion, and gives the initiator for it.
    #[inline]
    pub(crate) fn post(&mut self, member: &mut Member, is_wanted: bool) -> Option<usize> {
        member.seat = self.held_by(member).or_else(|| self.free.pop())?;
        let seat = &mut self.seats[member.seat];
        seat.wanted |= u128::from(is_wanted) << seat.pending;
        (seat.holder, seat.grace) = (Some(member.name), 0);
        (seat.posts, seat.pending) = (seat.posts.saturating_add(1), seat.pending + 1);
        Some(member.seat)
    }

    /// Counts the completion of an initiator's oldest post, and gives its link if the port wants to hear of it.
    #[inline]
    pub(crate) fn complete(&mut self, initiator: usize) -> Option<Name> {
        let seat = &mut self.seats[initiator];
        let told = seat.holder.filter(|_| seat.wanted & 1 != 0);
        (seat.pending, seat.wanted) = (seat.pending.checked_sub(1)?, seat.wanted >> 1);
        if seat.pending == 0 {
            self.vacate(initiator);
        }
        told
    }

    /// Ends the holder's turn, whatever it has pending, and gives its name.
    #[inline]
    pub(crate) fn vacate(&mut self, initiator: usize) -> Option<Name> {
        let former = std::mem::take(&mut self.seats[initiator]).holder?;
        self.offer(initiator);
        Some(former)
    }

    /// Gives an initiator that nobody holds to the first in line.
    #[inline]
    fn offer(&mut self, initiator: usize) {
        match self.line.pop_first() {
            Some((_, next)) => {
                self.seats[initiator] = Seat { holder: Some(next), grace: GRACE_POLLS, ..Seat::default() };
                self.has_grace = true;
            }
            None => self.free.push(initiator),
        }
    }

    /// Takes a link out of the pool. If it had posts pending, this gives their initiator, which must be reset.
    pub(crate) fn leave(&mut self, member: &Member) -> Option<usize> {
        self.line.remove(&member.ticket);
        let initiator = self.held_by(member)?;
        let is_busy = self.seats[initiator].pending > 0;
        self.vacate(initiator);
        is_busy.then_some(initiator)
    }

    /// Whether a link's turn has come and it has not posted yet. No completion would tell a sleeper of that.
    #[inline]
    pub(crate) fn is_expectant(&self) -> bool {
        self.has_grace && self.seats.iter().any(|seat| seat.grace > 0)
    }

    /// Counts a poll against the links whose turn has come.
    #[inline]
    pub(crate) fn tick(&mut self) {
        if self.has_grace {
            for initiator in 0..self.seats.len() {
                match &mut self.seats[initiator].grace {
                    0 => {}
                    1 => _ = self.vacate(initiator),
                    grace => *grace -= 1,
                }
            }
            self.has_grace = self.is_expectant();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(count: u32) -> Vec<Member> {
        (0..count).map(|link| Member::new(Name(link))).collect()
    }

    #[test]
    fn greedy_links_wait_at_most_one_round_and_never_share_an_initiator() {
        let (mut pool, mut links) = (Pool::new(3), members(20));
        // Each initiator completes one post in each poll, so a turn lasts as many polls as it has posts.
        const ROUND: u32 = 20_u32.div_ceil(3) * QUOTA;
        let (mut in_flight, mut last_posts) = ([const { Vec::new() }; 3], [0; 20]);
        for poll in 0..5000 {
            for (link, last_post) in links.iter_mut().zip(&mut last_posts) {
                assert!(poll - *last_post <= ROUND, "{link:?} is passed over");
                for _ in 0..4 {
                    if pool.admits(link) {
                        let initiator = pool.post(link, true).unwrap();
                        let is_in_turn = |(at, names): (usize, &Vec<Name>)| {
                            names.iter().all(|&name| (name == link.name) == (at == initiator))
                        };
                        assert!(in_flight.iter().enumerate().all(is_in_turn));
                        in_flight[initiator].push(link.name);
                        *last_post = poll;
                    }
                }
            }
            pool.tick();
            for (initiator, names) in in_flight.iter_mut().enumerate() {
                assert_eq!(pool.complete(initiator), names.pop());
            }
        }
    }

    #[test]
    fn a_link_alone_keeps_its_initiator_and_hears_only_what_it_wants() {
        let (mut pool, mut link) = (Pool::new(1), Member::new(Name(7)));
        for post in 0..SEND_DEPTH {
            assert!(pool.admits(&mut link));
            pool.post(&mut link, post % 3 == 1).unwrap();
        }
        assert!((0..SEND_DEPTH).all(|post| pool.complete(0) == (post % 3 == 1).then_some(Name(7))));
        assert_eq!(pool.free, [0]);
    }

    #[test]
    fn a_turn_passes_over_links_that_have_left_or_do_not_use_it() {
        let mut pool = Pool::new(1);
        let [holder, leaver, idler, eager] = &mut members(4)[..] else { unreachable!() };
        pool.post(holder, false).unwrap();
        assert!(!pool.admits(leaver) && !pool.admits(idler) && !pool.admits(eager) && !pool.is_expectant());
        assert_eq!((pool.leave(leaver), pool.leave(holder)), (None, Some(0)));
        for _ in 0..GRACE_POLLS {
            assert!(pool.is_expectant() && !pool.admits(eager));
            pool.tick();
        }
        assert!(pool.admits(eager));
        assert_eq!(pool.post(eager, false), Some(0));
        assert!(!pool.is_expectant());
    }
}
