//! The kinds of memory that buffers are of.

use laneway_plugin_api::{Class, Pointer, Span};

use super::{Data, UNKNOWN};
use crate::planner::Buffer;
use crate::{Error, Result};

/// The classes that a worker has met, so that a buffer's description can hold a small number.
pub(crate) struct Classes(Vec<Class>);

impl Default for Classes {
    fn default() -> Classes {
        Classes(vec![Class::HOST])
    }
}

impl Classes {
    /// `data`, known to be of `class`. Host memory is one class here: only staging cares whether it is pinned.
    #[inline]
    pub fn assign(&mut self, data: Data, class: Class) -> Result<Data> {
        let class = if class.is_host() { Class::HOST } else { class };
        let index = self.0.iter().position(|&known| known == class).unwrap_or(self.0.len());
        if index == UNKNOWN as usize {
            return Err(Error::failed("the memory engines name too many classes of memory"));
        }
        if index == self.0.len() {
            self.0.push(class);
        }
        Ok(Data { class: index as u32, ..data })
    }

    /// `data`, of the class that `ask` finds. A list's run in the same allocation as the one before needs no question.
    pub fn detect(&mut self, data: Data, ask: impl Fn(*const u8) -> Option<Pointer>) -> Result<Data> {
        let class_of =
            |found: &Option<Pointer>| found.map(|it| it.class).filter(|it| !it.is_host()).unwrap_or(Class::HOST);
        let Some([first, rest @ ..]) = data.as_list().map(|list| &list.spans[..]) else {
            return self.assign(data, if data.length == 0 { Class::HOST } else { class_of(&ask(data.address)) });
        };
        let mut found = ask(first.address);
        let class = class_of(&found);
        let overflow_bits = |all: usize, (span, it): (&Span, Span)| {
            let offset = span.address.addr().wrapping_sub(it.address.addr());
            all | offset | it.length.wrapping_sub(1).wrapping_sub(offset)
        };
        // Nearly always they are all in one, which a loop with no branches shows.
        let is_whole = |it: Pointer| rest.iter().map(|span| (span, it.allocation)).fold(0, overflow_bits) as isize >= 0;
        for span in if found.is_some_and(is_whole) { &[] } else { rest } {
            let holds =
                |it: &Pointer| span.address.addr().wrapping_sub(it.allocation.address.addr()) < it.allocation.length;
            if !found.as_ref().is_some_and(holds) {
                found = ask(span.address);
                if class_of(&found) != class {
                    return Err(Error::invalid(format_args!("a list mixes {class} and {} memory", class_of(&found))));
                }
            }
        }
        self.assign(data, class)
    }

    #[inline]
    pub fn class(&self, index: u32) -> Class {
        self.0[index as usize]
    }

    #[inline]
    pub fn buffer(&self, data: &Data) -> Buffer {
        // The kernel and adapters reach another's memory by the page, so smaller runs each cost a whole one.
        const PAGE: usize = 4096;
        let has_short_segments = data.as_list().is_some_and(|list| data.length / list.spans.len() < PAGE);
        Buffer { class: self.0[data.class as usize], scattered: data.is_packed() || has_short_segments }
    }
}
