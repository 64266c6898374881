//! Lists of spans, in this process or in the peer.

use std::ops::Range;
use std::slice;

use laneway_plugin_api::{Code, Result, Span};

use super::MAX_LIST;
use super::slot::Place;
use crate::process::select;
use crate::region::Regions;

/// One side's memory in a transfer.
pub enum Spans {
    One(Span),
    /// The peer reads this list where it lies.
    Many(Vec<Span>),
}

impl Spans {
    /// Copies a caller's list, and gives its length in bytes.
    pub fn new(list: &[Span]) -> Result<(Spans, usize)> {
        let length = list.iter().try_fold(0isize, |sum, span| sum.checked_add_unsigned(span.length));
        match (list, length) {
            (_, None) => Err(Code::Invalid.because("the spans' lengths add up to more than any memory")),
            ([one], _) => Ok((Spans::One(*one), one.length)),
            (_, Some(length)) if list.len() <= MAX_LIST => Ok((Spans::Many(list.to_vec()), length as usize)),
            _ => Err(Code::Invalid.because(format!("a list has at most {MAX_LIST} spans, not {}", list.len()))),
        }
    }

    pub fn place(&self, regions: &Regions) -> Place {
        let (address, count, home) = match self {
            Spans::One(span) => (span.address.expose_provenance(), 1, regions.home_of(*span)),
            Spans::Many(list) => (list.as_ptr().expose_provenance(), list.len(), None),
        };
        Place { address: address as u64, count: count as u32, home }
    }

    /// Appends the spans that hold `bytes` of the message, and tells whether they hold all of them.
    pub fn select(&self, bytes: Range<usize>, into: &mut Vec<Span>) -> bool {
        let list = match self {
            Spans::One(span) => slice::from_ref(span),
            Spans::Many(list) => list,
        };
        select(list, bytes, into)
    }
}
