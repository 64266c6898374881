//! The offers of one end of a link. A fetch copies one at once.

use laneway_plugin_api::{Code, Key, Result, Span, Token};

const MOST: usize = 256;

struct Offer {
    /// Its ticket.
    number: u64,
    token: Token,
    spans: Vec<Span>,
}

#[derive(Default)]
pub(crate) struct Offers {
    open: Vec<Offer>,
    /// Those that were fetched, until a poll reports them.
    pub(crate) fetched: Vec<Token>,
}

// SAFETY: the spans are the worker's, and move with its port.
unsafe impl Send for Offers {}

fn length_of(spans: &[Span]) -> u128 {
    spans.iter().map(|span| span.length as u128).sum()
}

impl Offers {
    /// Gives a ticket, or `None` if there are too many. No other offer of the port has had this `number`.
    pub(crate) fn add(&mut self, number: u64, spans: &[Span], token: Token) -> Option<Key> {
        (self.open.len() < MOST).then(|| self.open.push(Offer { number, token, spans: spans.to_vec() }))?;
        Key::new([number, !number].map(u64::to_le_bytes).as_flattened())
    }

    /// Says whether the offer was still open.
    pub(crate) fn recall(&mut self, token: Token) -> bool {
        self.open.iter().position(|offer| offer.token == token).map(|at| self.open.remove(at)).is_some()
    }

    /// Drops the open ones, for the link has ended.
    pub(crate) fn close(&mut self) {
        self.open.clear();
    }

    /// # Safety
    /// `into` must be writable.
    pub(crate) unsafe fn fetch(&mut self, ticket: &Key, into: &[Span]) -> Result<()> {
        let number = match ticket.as_bytes().as_chunks() {
            (&[number, check], []) if u64::from_le_bytes(number) == !u64::from_le_bytes(check) => {
                u64::from_le_bytes(number)
            }
            _ => return Err(Code::Invalid.because("the ticket is damaged")),
        };
        let at = self.open.iter().position(|offer| offer.number == number);
        let at = at.ok_or_else(|| Code::Recalled.because("the offer was recalled, or has ended"))?;
        if length_of(&self.open[at].spans) != length_of(into) {
            return Err(Code::Invalid.because("an offer cannot be fetched into memory of another length"));
        }
        let (Offer { token, spans, .. }, mut into) = (self.open.remove(at), into.iter().copied());
        let mut to = Span { address: std::ptr::null_mut(), length: 0 };
        for mut from in spans {
            while from.length > 0 {
                to = Some(to).filter(|to| to.length > 0).or_else(|| into.find(|to| to.length > 0)).unwrap_or(to);
                let length = from.length.min(to.length);
                // SAFETY: an open offer's memory is readable, and the caller vouches for the rest.
                unsafe { to.address.copy_from(from.address, length) };
                [from, to] =
                    [from, to].map(|it| Span { address: it.address.wrapping_add(length), length: it.length - length });
            }
        }
        self.fetched.push(token);
        Ok(())
    }
}
