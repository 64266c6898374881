//! Reading MPI's own tag, source and communicator out of the tags that an MPI library gives libucp.

use std::fmt::Write;

use laneway::inspect::Item;

/// Where an MPI library keeps each of the three in a tag: the lowest bit, and how many.
#[derive(Clone, Copy)]
pub struct Layout([(u32, u32); 3]);

const OPEN_MPI: Layout = Layout([(40, 24), (20, 20), (0, 20)]);
const MPICH: Layout = Layout([(0, 32), (32, 16), (48, 16)]);

/// MPI's parts of a tag. A receive that takes any of one has none.
#[derive(Debug, PartialEq, serde::Serialize)]
pub struct Parts {
    tag: Option<i64>,
    source: Option<i64>,
    context: Option<i64>,
}

impl Layout {
    /// That of the MPI library that a process has loaded beside libucp.
    pub fn of(pid: u32) -> Option<Layout> {
        let maps = crate::system::fact(format!("/proc/{pid}/maps"))?;
        let known = [("/libopen-pal", OPEN_MPI), ("/libmpich", MPICH), ("/libmpi.so.12", MPICH)];
        known.into_iter().find(|(library, _)| maps.contains("/libucp") && maps.contains(library)).map(|it| it.1)
    }

    pub fn parts(self, item: &Item) -> Option<Parts> {
        let is_tagged = matches!(&*item.operation, "send" | "synchronous send" | "receive" | "message");
        Some(self.split(item.tag.filter(|_| is_tagged)?, item.mask.unwrap_or(u64::MAX)))
    }

    fn split(self, word: u64, mask: u64) -> Parts {
        let [tag, source, context] = self.0;
        let is_compared = |(lowest, _): (u32, u32)| mask >> lowest & 1 == 1;
        let at_top = |(lowest, bits): (u32, u32)| word << (64 - lowest - bits);
        let unsigned = |part: (u32, u32)| is_compared(part).then(|| (at_top(part) >> (64 - part.1)) as i64);
        // A library's own collectives may have negative tags.
        let tag = is_compared(tag).then(|| at_top(tag) as i64 >> (64 - tag.1));
        Parts { tag, source: unsigned(source), context: unsigned(context) }
    }
}

impl Parts {
    pub fn describe(&self) -> String {
        let mut text = String::from("MPI");
        for (name, part) in [(" tag", self.tag), (", source", self.source), (", context", self.context)] {
            let _ = write!(text, "{name} {}", part.map_or("any".into(), |number| number.to_string()));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_and_negative_tags_are_read() {
        let any_source = OPEN_MPI.split(2 << 40 | 5, 0xffff_ff00_000f_ffff);
        assert_eq!(any_source.describe(), "MPI tag 2, source any, context 5");
        assert_eq!(OPEN_MPI.split(0xff_fff0 << 40 | 3 << 20, u64::MAX).describe(), "MPI tag -16, source 3, context 0");
    }
}
