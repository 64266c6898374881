//! The rules that every event must keep.

use laneway_plugin_api::abi::Event;
use laneway_plugin_api::{Code, Error};

use super::{End, Rig};
use crate::Verdict;
use crate::report::{Check, require};

impl Rig {
    pub(super) fn poll(&mut self, at: usize) -> Check {
        let side = &mut self.sides[at];
        for (data, copy) in side.borrowed.drain(..) {
            // SAFETY: a frame's data lasts until its port's next poll, which is still to come.
            require!(unsafe { data.as_slice() } == copy, "a frame's data changed before the next poll");
        }
        side.live_links.retain(|_, end| self.links[end.0].down.is_none());
        side.polls += 1;
        let thorough = self.sleeps || side.polls.is_multiple_of(8);
        // The least room that a poll may get.
        let mut events = [Event::NONE; 8];
        let count = side.port()?.poll(&mut events, thorough)?;
        let mut messages = Vec::new();
        for event in &events[..count] {
            // SAFETY: an event's data lasts until the next poll.
            let (data, error) = unsafe { (event.data.as_slice().to_vec(), (event.status != 0).then(|| event.error())) };
            match event.kind {
                Event::COMPLETION => self.completed(at, event, error)?,
                Event::ACCEPTED => self.accepted(at, event, &data)?,
                Event::SETUP => messages.push((self.live_link(at, event)?, data)),
                _ => self.link_event(self.live_link(at, event)?, event, data, error)?,
            }
        }
        messages.into_iter().try_for_each(|(from, message)| self.relay(from, &message))
    }

    fn live_link(&self, side: usize, event: &Event) -> Check<End> {
        let end = self.sides[side].live_links.get(&event.link).copied().filter(|&end| self[end].down.is_none());
        let Event { kind, link, .. } = event;
        end.ok_or_else(|| {
            Verdict::Failed(format!("an event of kind {kind} names link {link}, which is unknown or down"))
        })
    }

    fn completed(&mut self, side: usize, event: &Event, error: Option<Error>) -> Check {
        let token = event.head.0;
        let was_pending = self.pending.remove(&token).is_some_and(|(posted_on, _)| posted_on == side);
        require!(was_pending, "a completion names token {token}, which is not pending");
        self.outcomes.insert(token, error.map_or(Ok(event.value), Err));
        Ok(())
    }

    fn accepted(&mut self, side: usize, event: &Event, peer: &[u8]) -> Check {
        let end = self.add_link(side, event.link)?;
        self[end].up = true;
        self[end].accepted = Some((event.head.0, String::from_utf8_lossy(peer).into_owned()));
        Ok(())
    }

    fn link_event(&mut self, end: End, event: &Event, data: Vec<u8>, error: Option<Error>) -> Check {
        let link = &mut self[end];
        match event.kind {
            Event::FRAME => self.frame(end, event, data)?,
            Event::SENT => {
                let (left, held) = (event.value, link.pending_frames);
                require!(left <= held, "{left} frames were reported sent, and only {held} were pending");
                link.pending_frames -= left;
            }
            Event::LINK_UP => require!(!std::mem::replace(&mut link.up, true), "a link came up twice"),
            Event::LINK_DOWN => {
                let why = error.unwrap_or_else(|| Code::LinkDown.because("no reason was given"));
                link.down = Some(why.clone());
                let ended = self.pending.extract_if(|_, (_, link)| *link == Some(end));
                self.outcomes.extend(ended.map(|(token, _)| (token, Err(why.clone()))));
            }
            kind => return Err(Verdict::Failed(format!("an event has the unknown kind {kind}"))),
        }
        Ok(())
    }

    fn frame(&mut self, end: End, event: &Event, data: Vec<u8>) -> Check {
        let placing = self[end].placement.is_some_and(|token| self.pending.contains_key(&token));
        let link = &mut self[end];
        require!(link.up, "a frame came before its link was up");
        require!(!link.closed, "a frame was reported after its link was closed");
        require!(!placing, "a frame came before the last one's placement had completed");
        let Some(mut sent) = link.expected.pop_front() else {
            return Err(Verdict::Failed("a frame arrived that was never sent, or arrived twice".into()));
        };
        require!(event.head == sent.head, "{:?} arrived where {:?} was due", event.head, sent.head);
        let (whole, here, unplaced) = (sent.data.len(), data.len(), event.value);
        require!(
            here >= sent.prefix && unplaced.checked_add(here as u64) == Some(whole as u64),
            "a frame of {whole} bytes arrived as {here}, with {unplaced} unplaced"
        );
        require!(sent.data.starts_with(&data), "a frame of {whole} bytes arrived with other data");
        link.unplaced = sent.data.split_off(here);
        let side = link.side;
        self.sides[side].borrowed.push((event.data, data));
        Ok(())
    }
}
