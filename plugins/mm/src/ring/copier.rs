//! Copying a long frame into a ring, in whichever of four ways is quickest.
//!
//! A store must first take its line from the reader, who had it last. That is quick if the two share a cache, and
//! otherwise up to three times slower than streaming the line to memory. With a shared cache, a few pages also take half
//! as long by a loop as by the string instruction. Prefetching the lines halves that instruction's time on one processor,
//! and doubles it on another. Processes move, and a virtual machine hides its layout, so the writer finds out by timing
//! each way now and then.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use laneway_plugin_api::system::copy_crawls;

use super::LINE;

/// Up to this length, C libraries copy by a loop. Streaming ends with a wait for memory, which takes longer than that.
const SHORTEST: usize = 2048;
/// A loop makes a longer frame slower to read, which its writer cannot see.
const LONGEST_LOOP: usize = 5 << 10;
/// Every so many frames, the last are a trial of each way in turn.
const PERIOD: u16 = 500;
/// A way's cost is that of its quickest frame in a trial: the first pays for the change, and any may be interrupted.
const TRIAL: u16 = 4;
const FIRST_ON_TRIAL: u16 = PERIOD - WAYS.len() as u16 * TRIAL;
/// Another way must beat the library's two by this much. Streaming leaves the reader to fetch from memory.
const MARGIN: f32 = 1.3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Way {
    Library,
    /// The same, into lines that were prefetched if the frame is part of a stream. So are a loop's.
    #[default]
    Prefetched,
    Loop,
    Stream,
}

const WAYS: [Way; 4] = [Way::Library, Way::Prefetched, Way::Loop, Way::Stream];

#[derive(Default)]
pub(super) struct Copier {
    /// The way of the next frame.
    way: Way,
    frames: u16,
    /// What prefetching for the next frame has taken, if that is on trial.
    prefetching: Duration,
    /// Each way's best speed in this period's trials.
    speeds: [f32; WAYS.len()],
}

impl Copier {
    /// Whether the next frame of this length goes past the cache.
    #[inline]
    pub fn streams(&self, length: usize) -> bool {
        self.way == Way::Stream && length >= SHORTEST
    }

    /// Prefetches for the next frame of a stream, if its way wants that.
    #[inline]
    pub fn prepare(&mut self, length: usize, prefetch: impl FnOnce()) {
        // Every way reads the clock, which takes as long as a short copy.
        let start = (length >= SHORTEST && self.is_on_trial()).then(Instant::now);
        if length < SHORTEST || matches!(self.way, Way::Prefetched | Way::Loop) {
            prefetch();
        }
        if let Some(start) = start {
            self.prefetching = start.elapsed();
        }
    }

    /// Puts `data` at the start of `room`, which goes on to the end of the line in which that ends.
    #[inline]
    pub fn copy(&mut self, data: &[u8], room: &mut [u8]) {
        if data.len() < SHORTEST || !cfg!(target_arch = "x86_64") {
            return room[..data.len()].copy_from_slice(data);
        }
        let start = self.is_on_trial().then(Instant::now);
        copy(self.way, data, room);
        let speed = start.map_or(0.0, |start| {
            fence(SeqCst);
            data.len() as f32 / (start.elapsed() + std::mem::take(&mut self.prefetching)).as_nanos().max(1) as f32
        });
        self.count(speed);
    }

    fn is_on_trial(&self) -> bool {
        self.frames >= FIRST_ON_TRIAL
    }

    /// Notes a frame's speed, and picks the way of the next.
    fn count(&mut self, speed: f32) {
        let best = &mut self.speeds[self.way as usize];
        (*best, self.frames) = (best.max(speed), self.frames + 1);
        if self.frames == PERIOD {
            self.speeds[Way::Loop as usize..].iter_mut().for_each(|speed| *speed /= MARGIN);
            let way = WAYS.into_iter().max_by(|&a, &b| self.speeds[a as usize].total_cmp(&self.speeds[b as usize]));
            *self = Copier { way: way.unwrap_or_default(), ..Copier::default() };
        } else if self.is_on_trial() {
            self.way = WAYS[usize::from((self.frames - FIRST_ON_TRIAL) / TRIAL)];
        }
    }
}

fn copy(way: Way, data: &[u8], room: &mut [u8]) {
    if way != Way::Stream {
        let crawls = copy_crawls(data.as_ptr(), room.as_ptr());
        let piece = if crawls || (way == Way::Loop && data.len() <= LONGEST_LOOP) { SHORTEST } else { usize::MAX };
        return data
            .chunks(piece)
            .zip(room[..data.len()].chunks_mut(piece))
            .for_each(|(from, to)| to.copy_from_slice(from));
    }
    let (lead, lines) = room.as_rchunks_mut::<LINE>();
    let (first, rest) = data.split_at(lead.len());
    let ((sources, tail), mut last) = (rest.as_chunks::<LINE>(), [0; LINE]);
    last[..tail.len()].copy_from_slice(tail);
    // Only whole lines are streamed: a part of one costs memory a read as well.
    stream(sources.iter().chain([&last]).zip(lines));
    lead.copy_from_slice(first);
}

#[cfg(target_arch = "x86_64")]
fn stream<'a>(lines: impl Iterator<Item = (&'a [u8; LINE], &'a mut [u8; LINE])>) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    for (source, line) in lines {
        let (from, to) = (source.as_ptr().cast::<__m128i>(), line.as_mut_ptr().cast::<__m128i>());
        assert!(to.is_aligned());
        for at in 0..LINE / size_of::<__m128i>() {
            // SAFETY: every x86-64 has these, the move is aligned and within its line, and the fence follows.
            unsafe { _mm_stream_si128(to.add(at), _mm_loadu_si128(from.add(at))) };
        }
    }
    // SAFETY: every x86-64 has it.
    unsafe { _mm_sfence() };
}

#[cfg(not(target_arch = "x86_64"))]
fn stream<'a>(lines: impl Iterator<Item = (&'a [u8; LINE], &'a mut [u8; LINE])>) {
    lines.for_each(|(source, line)| *line = *source);
}

#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use super::*;
    use crate::memory::Apart;
    use crate::ring::{HEADER, footprint};

    #[test]
    fn streaming_copies_every_byte_and_stays_in_its_room() {
        let data: Vec<u8> = (0..3 * LINE).map(|at| at as u8 + 1).collect();
        for length in LINE..=data.len() {
            let mut ring = Apart([0xff; 5 * LINE]);
            copy(Way::Stream, &data[..length], &mut ring.0[HEADER..footprint(length)]);
            assert_eq!(ring.0[HEADER..][..length], data[..length]);
            assert!(ring.0[..HEADER].iter().chain(&ring.0[footprint(length)..]).all(|&byte| byte == 0xff));
        }
    }

    #[test]
    fn the_way_follows_the_speeds_though_frames_are_interrupted() {
        let mut copier = Copier::default();
        for (speeds, way) in [
            ([20.0, 10.0, 20.0, 12.0], Way::Library),
            ([5.0, 5.0, 5.0, 12.0], Way::Stream),
            ([20.0, 20.0, 40.0, 12.0], Way::Loop),
            ([6.0, 11.0, 13.0, 12.0], Way::Prefetched),
            ([5.0, 5.0, 8.0, 12.0], Way::Stream),
        ] {
            for frame in 0..PERIOD {
                let speed = if frame % 2 == 0 { 0.1 } else { speeds[copier.way as usize] };
                copier.count(if copier.is_on_trial() { speed } else { 0.0 });
            }
            assert_eq!(copier.way, way);
        }
    }
}
