//! The memory engine `simdev`.

use std::time::Duration;

use laneway_plugin_api::{
    Armed, Class, Events, MemoryEngine, Operation, Piece, Port, Posted, Result, Span, Token, export_plugin,
};

use crate::Call;
use crate::domain::{Role, SimDomain};
use crate::faults::Doom;
use crate::limits::split;
use crate::memory::total;
use crate::state::{Delay, Shared, Site, lock};

export_plugin!(memory_engine "simdev": SimDomain<EnginePort>);

/// The answer of a port with nothing under way. It has no descriptor, so it asks to be polled again soon.
pub(crate) const DOZING: Armed = Armed::Asleep(Some(Duration::from_millis(1)));

struct EnginePort {
    state: Shared,
    site: Site,
    /// They finish in any order.
    copies: Vec<PendingCopy>,
    /// With the stream that each waits for.
    waits: Vec<(Token, u64)>,
}

struct PendingCopy {
    token: Token,
    from: Vec<Span>,
    to: Vec<Span>,
    delay: Delay,
    doom: Doom,
}

impl Role for EnginePort {
    const IS_ENGINE: bool = true;

    fn open(state: Shared, site: Site) -> EnginePort {
        EnginePort { state, site, copies: Vec::new(), waits: Vec::new() }
    }
}

impl Port for EnginePort {
    fn poll(&mut self, events: &mut Events<'_>, _thorough: bool) {
        if self.copies.is_empty() && self.waits.is_empty() {
            return;
        }
        let (mut state, site) = (lock(&self.state), self.site);
        if state.devices[site.device].paused {
            return;
        }
        state.jobs -= self.copies.len();
        self.waits.retain(|&(token, stream)| {
            let outcome = state.work.get(&stream).map_or(Some(Ok(0)), |failure| failure.clone().map(Err));
            outcome.filter(|_| events.room() > 0).map(|outcome| events.completion(token, outcome)).is_none()
        });
        self.copies.retain_mut(|copy| {
            let due = copy.delay.is_over() && events.room() > 0;
            if due {
                let bytes = copy.doom.take().map_or_else(|| state.read(site, &copy.from), Err);
                events.completion(copy.token, bytes.and_then(|bytes| state.write(site, &copy.to, &bytes)).map(|()| 0));
            }
            !due
        });
        state.jobs += self.copies.len();
    }

    fn arm(&mut self) -> Armed {
        if self.copies.is_empty() || lock(&self.state).devices[self.site.device].paused { DOZING } else { Armed::Busy }
    }
}

impl MemoryEngine for EnginePort {
    unsafe fn copy(&mut self, pieces: &[Piece], source: &Class, destination: &Class, token: Token) -> Result<Posted> {
        let (mut state, site, (from, to)) = (lock(&self.state), self.site, split(pieces));
        let mut sides = [state.side(site, &from, Some(*source))?, state.side(site, &to, Some(*destination))?];
        // Only host memory needs pinning.
        sides.iter_mut().for_each(|side| side.unregistered &= side.class.is_some_and(|class| class.is_host()));
        state.admit(site, Operation::COPY, sides[0], sides[1])?;
        if self.copies.iter().any(|copy| copy.token == token) {
            return Err(state.violation(site, format!("token {token} is already pending")));
        }
        if self.copies.len() >= state.spec.queue {
            return Ok(Posted::Busy);
        }
        let doom = state.strike(site, Call::Copy)?;
        state.count(site, Call::Copy, (*source, *destination), total(&from) as u64);
        state.jobs += 1;
        self.copies.push(PendingCopy { token, from, to, delay: state.delay(site), doom });
        Ok(Posted::Pending)
    }

    unsafe fn wait_for(&mut self, stream: u64, _: bool, token: Token) -> Result<Posted> {
        if self.waits.len() >= lock(&self.state).spec.queue {
            return Ok(Posted::Busy);
        }
        self.waits.push((token, stream));
        Ok(Posted::Pending)
    }
}
