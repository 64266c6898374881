//! Lists of spans, in this process or in the peer.

use std::ops::Range;
use std::slice;

use laneway_plugin_api::{Code, Result, Span};

use super::MAX_LIST;
use super::slot::Place;
use crate::process::select;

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

    pub fn place(&self) -> Place {
        match self {
            Spans::One(span) => Place { address: span.address.expose_provenance() as u64, count: 1 },
            Spans::Many(list) => Place { address: list.as_ptr().expose_provenance() as u64, count: list.len() as u64 },
        }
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
