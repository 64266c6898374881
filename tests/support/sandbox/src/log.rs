//! What each test's thread logs.

use std::cell::RefCell;
use std::fmt::Debug;
use std::sync::Once;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

thread_local! {
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// This thread's warnings since the last call. From the first call on, every line is printed, in forked children too.
pub fn take_warnings() -> Vec<String> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        install(|level, text| {
            println!("{level} {text:?}");
            WARNINGS.with_borrow_mut(|all| all.extend((level <= Level::WARN).then(|| format!("{text:?}"))));
        })
    });
    WARNINGS.take()
}

/// Has `hear` take every line that the process logs. A process can call this or [`take_warnings`], but not both.
pub fn install(hear: fn(Level, &dyn Debug)) {
    tracing::subscriber::set_global_default(Listener(hear)).unwrap();
}

struct Listener(fn(Level, &dyn Debug));

impl Subscriber for Listener {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn event(&self, event: &Event) {
        event.record(&mut |_: &Field, text: &dyn Debug| self.0(*event.metadata().level(), text));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
