//! A queue for the fast path. Its items lie in one slice, so that using either end costs less than in a ring.

#[derive(Default)]
pub(super) struct Fifo<T> {
    items: Vec<T>,
    first: usize,
    end: usize,
}

impl<T: Default> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.end - self.first
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == self.end
    }

    /// Oldest first.
    #[inline(always)]
    pub fn as_slice(&self) -> &[T] {
        self.items.get(self.first..self.end).unwrap_or_default()
    }

    #[inline(always)]
    pub fn first(&self) -> Option<&T> {
        if self.is_empty() { None } else { self.items.get(self.first) }
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) {
        let place = loop {
            match self.items.get_mut(self.end) {
                Some(place) => break place,
                None => self.make_room(),
            }
        };
        self.end += 1;
        // What was there has been taken, or owns nothing.
        std::mem::forget(std::mem::replace(place, item));
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let item = std::mem::take(if self.is_empty() { None } else { self.items.get_mut(self.first) }?);
        self.first += 1;
        Some(item)
    }

    #[inline(always)]
    pub fn drop_first(&mut self)
    where
        T: Copy,
    {
        if !self.is_empty() {
            self.first += 1;
        }
    }

    /// Takes out an item that exists. This moves all before it.
    pub fn remove(&mut self, at: usize) -> T
    where
        T: Copy,
    {
        let (first, item) = (self.first, self.as_slice()[at]);
        self.items[first..=first + at].rotate_right(1);
        self.first += 1;
        item
    }

    /// Moves the items to the front, and leaves more room than they take.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self) {
        for at in self.first..self.end {
            self.items.swap(at - self.first, at);
        }
        (self.first, self.end) = (0, self.end - self.first);
        self.items.resize_with(self.items.len().max(3 * self.end).max(64), T::default);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_keeps_the_order_of_a_deque_in_bounded_room() {
        let (mut fifo, mut deque, mut random) = (Fifo::default(), VecDeque::new(), fastrand::Rng::with_seed(1));
        for item in 0..20_000 {
            match random.usize(..300) {
                at if at < deque.len() && at < 4 => assert_eq!(Some(fifo.remove(at)), deque.remove(at)),
                draw if draw < deque.len() || draw == 299 => assert_eq!(fifo.pop(), deque.pop_front()),
                _ => {
                    fifo.push(item);
                    deque.push_back(item);
                }
            }
            assert_eq!(deque, fifo.as_slice());
        }
        assert!(fifo.items.len() <= 900);
    }
}
