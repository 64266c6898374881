//! Atomics that lie in shared memory as the real ones do, and that loom takes over while a model runs.
//!
//! Loom's own cannot be laid over a mapping, so each word of a file has one of them beside it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use crate::segment::Notices;

thread_local! {
    /// By address. Loom runs all of a model's threads on one.
    static WORDS: RefCell<HashMap<usize, Rc<loom::sync::atomic::AtomicU64>>> = RefCell::default();
}

/// Runs `model` with loom in charge of every link's and doorbell's words, and then puts their values back.
///
/// Those are the notices, the small rings' flags, and the flags of frames that take up 32 KiB each.
pub fn under_loom<T>(model: impl FnOnce() -> T) -> T {
    let is_word = |at: &usize| at % 4096 < size_of::<Notices>() || at.is_multiple_of(64);
    let (maps, mut by_file) = (std::fs::read_to_string("/proc/self/maps").unwrap(), HashMap::new());
    for line in maps.lines().filter(|line| line.contains("memfd:laneway-")) {
        let fields: Vec<_> = line.split([' ', '-']).take(2).map(|it| usize::from_str_radix(it, 16).unwrap()).collect();
        let (start, length, inode) = (fields[0], fields[1] - fields[0], line.split(' ').nth(4));
        for at in (0..length.min(8 << 10)).step_by(8).chain((32 << 10..length).step_by(32 << 10)).filter(is_word) {
            let word = by_file.entry((inode, at)).or_insert_with(|| Rc::new(real(start + at).load(Relaxed).into()));
            WORDS.with_borrow_mut(|words| words.insert(start + at, Rc::clone(word)));
        }
    }
    let result = model();
    // SAFETY: the model's threads have been joined.
    WORDS.take().into_iter().for_each(|(address, word)| real(address).store(unsafe { word.unsync_load() }, Relaxed));
    result
}

fn real<'a>(address: usize) -> &'a std::sync::atomic::AtomicU64 {
    // SAFETY: it is an aligned word of a mapping, and the models keep their links until they are over.
    unsafe { std::sync::atomic::AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(address)) }
}

fn is_modelled() -> bool {
    WORDS.with_borrow(|words| !words.is_empty())
}

pub fn fence(order: Ordering) {
    if is_modelled() { loom::sync::atomic::fence(order) } else { std::sync::atomic::fence(order) }
}

#[repr(transparent)]
pub struct AtomicU64(std::sync::atomic::AtomicU64);

/// Loom gives sequential consistency to fences alone, so one follows each write that asks for it.
macro_rules! writes {
    ($($name:ident -> $result:ty),*) => {$(
        pub fn $name(&self, value: u64, order: Ordering) -> $result {
            let Some(word) = self.modelled() else { return self.0.$name(value, order) };
            let result = word.$name(value, order);
            if order == SeqCst {
                fence(SeqCst);
            }
            result
        }
    )*};
}

impl AtomicU64 {
    writes!(store -> (), swap -> u64, fetch_or -> u64, fetch_sub -> u64);

    pub fn load(&self, order: Ordering) -> u64 {
        self.modelled().map_or_else(|| self.0.load(order), |word| word.load(order))
    }

    /// # Safety
    /// As for the real one.
    pub unsafe fn from_ptr<'a>(word: *mut u64) -> &'a AtomicU64 {
        // SAFETY: the layouts are the same.
        unsafe { &*word.cast() }
    }

    fn modelled(&self) -> Option<Rc<loom::sync::atomic::AtomicU64>> {
        is_modelled().then(|| WORDS.with_borrow(|words| words[&self.0.as_ptr().addr()].clone()))
    }
}

/// What only offers use, which no model makes.
impl std::ops::Deref for AtomicU64 {
    type Target = std::sync::atomic::AtomicU64;

    fn deref(&self) -> &Self::Target {
        assert!(!is_modelled(), "loom would miss this access");
        &self.0
    }
}
