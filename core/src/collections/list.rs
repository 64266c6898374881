//! An intrusive queue. Its items hold the links, so it allocates nothing.

use std::cell::Cell;
use std::ops::Deref;
use std::ptr::NonNull;

/// A pointer whose maker has promised that it stays valid. What it points to changes only through cells.
pub struct Ptr<T>(NonNull<T>);

impl<T> Ptr<T> {
    /// # Safety
    /// The value must stay valid, and in place, for as long as any copy of the result is used.
    #[inline]
    pub unsafe fn new(pointer: NonNull<T>) -> Ptr<T> {
        Ptr(pointer)
    }

    /// It stays valid until it is made [a box](Ptr::into_box) again.
    #[inline]
    pub(crate) fn from_box(value: Box<T>) -> Ptr<T> {
        Ptr(NonNull::from(Box::leak(value)))
    }

    /// # Safety
    /// It must have come [from a box](Ptr::from_box), and no copy of it may be used again.
    #[inline]
    pub(crate) unsafe fn into_box(self) -> Box<T> {
        // SAFETY: the caller vouches for it.
        unsafe { Box::from_raw(self.as_ptr()) }
    }

    /// # Safety
    /// A `U` must begin at the same address, and last as long.
    #[inline]
    pub unsafe fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// The address.
    #[inline]
    pub fn as_ptr(self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Deref for Ptr<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: its maker keeps the value valid.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Ptr<T> {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> PartialEq for Ptr<T> {
    fn eq(&self, other: &Ptr<T>) -> bool {
        self.0 == other.0
    }
}

/// An item's link to the next.
#[derive(Default)]
pub(crate) struct Next(Cell<Option<NonNull<()>>>);

/// An item, which is in at most one list at a time.
pub(crate) trait Linked {
    fn next(&self) -> &Next;
}

pub(crate) struct List<T> {
    first: Cell<Option<Ptr<T>>>,
    /// Of no meaning while the list is empty.
    last: Cell<Ptr<T>>,
}

impl<T> Default for List<T> {
    fn default() -> List<T> {
        List { first: Cell::new(None), last: Cell::new(Ptr(NonNull::dangling())) }
    }
}

fn after<T: Linked>(item: Ptr<T>) -> Option<Ptr<T>> {
    item.next().0.get().map(|next| Ptr(next.cast()))
}

fn link<T: Linked>(item: Ptr<T>, next: Option<Ptr<T>>) {
    item.next().0.set(next.map(|next| next.0.cast()));
}

impl<T: Linked> List<T> {
    #[inline]
    pub fn first(&self) -> Option<Ptr<T>> {
        self.first.get()
    }

    #[inline]
    pub fn push(&self, item: Ptr<T>) {
        link(item, None);
        let last = self.last.replace(item);
        if self.first.get().is_some() { link(last, Some(item)) } else { self.first.set(Some(item)) }
    }

    /// For a list that is used as a stack, and so never [pushed](List::push) to.
    #[inline]
    pub fn push_front(&self, item: Ptr<T>) {
        link(item, self.first.replace(Some(item)));
    }

    #[inline]
    pub fn pop(&self) -> Option<Ptr<T>> {
        self.first.get().inspect(|&first| self.first.set(after(first)))
    }

    pub fn iter(&self) -> impl Iterator<Item = Ptr<T>> {
        std::iter::successors(self.first(), |&item| after(item))
    }

    /// Takes out the first item that is `wanted`, if it `suits`. The error says whether the search stopped at `limit`.
    #[inline(always)]
    pub fn take(
        &self,
        limit: usize,
        wanted: impl Fn(Ptr<T>) -> bool,
        suits: impl Fn(Ptr<T>) -> bool,
    ) -> Result<Ptr<T>, bool> {
        let mut before = self.first.get().ok_or(false)?;
        if wanted(before) {
            return suits(before).then(|| self.pop()).flatten().ok_or(false);
        }
        for _ in 1..limit {
            let item = after(before).ok_or(false)?;
            if wanted(item) {
                suits(item).then(|| link(before, after(item))).ok_or(false)?;
                if after(item).is_none() {
                    self.last.set(before);
                }
                return Ok(item);
            }
            before = item;
        }
        Err(after(before).is_some())
    }
}

/// A list that owns its items.
pub(crate) struct BoxList<T: Linked>(List<T>);

impl<T: Linked> Default for BoxList<T> {
    fn default() -> BoxList<T> {
        BoxList(List::default())
    }
}

impl<T: Linked> BoxList<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.first().is_none()
    }

    #[inline]
    pub fn push(&self, item: Box<T>) {
        self.0.push(Ptr::from_box(item));
    }

    /// See [`List::push_front`].
    #[inline]
    pub fn push_front(&self, item: Box<T>) {
        self.0.push_front(Ptr::from_box(item));
    }

    #[inline]
    pub fn pop(&self) -> Option<Box<T>> {
        // SAFETY: it came from a box, and has left the list.
        self.0.pop().map(|item| unsafe { item.into_box() })
    }

    pub fn for_each(&self, mut visit: impl FnMut(&T)) {
        self.0.iter().for_each(|item| visit(&item));
    }

    /// See [`List::take`].
    #[inline(always)]
    pub fn take(
        &mut self,
        limit: usize,
        wanted: impl Fn(&T) -> bool,
        suits: impl Fn(&T) -> bool,
    ) -> Result<Box<T>, bool> {
        // SAFETY: as above.
        self.0.take(limit, |item| wanted(&item), |item| suits(&item)).map(|item| unsafe { item.into_box() })
    }
}

impl<T: Linked> Drop for BoxList<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
