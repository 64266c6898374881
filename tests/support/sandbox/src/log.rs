//! What each test's thread logs. All of it is printed, and the warnings are kept.

use std::cell::RefCell;
use std::fmt::Debug;
use std::sync::Once;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

thread_local! {
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// This thread's warnings since the last call. The first call starts the recording, which a forked child inherits.
pub fn take_warnings() -> Vec<String> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Recorder).unwrap());
    WARNINGS.take()
}

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn event(&self, event: &Event) {
        let level = *event.metadata().level();
        event.record(&mut |_: &Field, text: &dyn Debug| {
            println!("{level} {text:?}");
            WARNINGS.with_borrow_mut(|all| all.extend((level <= Level::WARN).then(|| format!("{text:?}"))));
        });
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
