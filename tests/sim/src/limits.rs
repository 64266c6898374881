//! Holding each call to what its device claimed.

use laneway_plugin_api::{Capability, Class, Operation, Piece, Result, Span};

use crate::memory::{span, total};
use crate::state::{Site, State};

/// One side of a call. The default stands for a side that the call does not tell of.
#[derive(Clone, Copy, Default)]
pub(crate) struct Side<'a> {
    pub(crate) spans: &'a [Span],
    pub(crate) class: Option<Class>,
    /// Whether it is unfit for a capability that needs registered memory.
    pub(crate) unregistered: bool,
}

/// The sources and the destinations of a list.
pub(crate) fn split(pieces: &[Piece]) -> (Vec<Span>, Vec<Span>) {
    pieces.iter().map(|piece| (span(piece.source, piece.length), span(piece.destination, piece.length))).unzip()
}

/// The classes of a call, for its tally.
pub(crate) fn classes(from: Side, to: Side) -> (Class, Class) {
    (from.class.unwrap_or(Class::HOST), to.class.unwrap_or(Class::HOST))
}

impl State {
    /// Describes local memory, which must be of one class: the `stated` one, if the call names it.
    pub(crate) fn side<'a>(&mut self, site: Site, spans: &'a [Span], stated: Option<Class>) -> Result<Side<'a>> {
        let mut side = Side { spans, class: stated, unregistered: false };
        for &span in spans.iter().filter(|span| span.length > 0) {
            let actual = self.class_of(site, span)?;
            let class = side.class.get_or_insert(actual);
            if stated.is_none() {
                class.flags &= actual.flags;
            }
            if !class.admits(&actual) {
                return Err(self.violation(site, format!("memory of {actual} was passed as {class}")));
            }
            side.unregistered |= !self.memory.is_known_to(site, span);
        }
        Ok(side)
    }

    /// Requires that one of the device's capabilities allows the call.
    pub(crate) fn admit(&mut self, site: Site, operation: Operation, from: Side, to: Side) -> Result<()> {
        let claims = self.devices[site.device].spec.capabilities.iter().filter(|claim| claim.operation == operation);
        let serves = |claimed: Class, side: Side| side.class.is_none_or(|class| claimed.admits(&class));
        let claims = claims.filter(|claim| serves(claim.source, from) && serves(claim.destination, to));
        let breach = match claims.map(|claim| breach(claim, from, to)).collect::<Option<Vec<_>>>() {
            None => return Ok(()),
            Some(breaches) if breaches.is_empty() => "is not claimed".into(),
            Some(breaches) => breaches.join(", or "),
        };
        let (source, destination) = classes(from, to);
        Err(self.violation(site, format!("{operation:?} from {source} to {destination} {breach}")))
    }

    /// The first capability for an operation, whose absence is a violation.
    pub(crate) fn claim(&mut self, site: Site, operation: Operation) -> Result<Capability> {
        let found = self.devices[site.device].spec.capabilities.iter().find(|claim| claim.operation == operation);
        found.copied().ok_or_else(|| self.violation(site, format!("{operation:?} is not claimed")))
    }
}

fn breach(claim: &Capability, from: Side, to: Side) -> Option<String> {
    let (size, entries) = (total(from.spans).max(total(to.spans)) as u64, from.spans.len().max(to.spans.len()));
    let misaligned = |span: &Span| span.length > 0 && !span.address.addr().is_multiple_of(claim.alignment as usize);
    if !(claim.min_size..=claim.max_size).contains(&size) {
        Some(format!("has {size} bytes, outside {} to {}", claim.min_size, claim.max_size))
    } else if entries > claim.max_list as usize {
        Some(format!("has {entries} entries, over {}", claim.max_list))
    } else if from.spans.iter().chain(to.spans).any(misaligned) {
        Some(format!("has an address that is no multiple of {}", claim.alignment))
    } else {
        let needs_registration = claim.flags & Capability::REGISTERED != 0;
        (needs_registration && (from.unregistered || to.unregistered)).then(|| "uses unregistered memory".into())
    }
}
