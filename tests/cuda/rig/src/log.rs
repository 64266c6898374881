//! What the process has logged.

use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Records and prints all but debugging lines from now on.
pub fn record() {
    let _ = tracing::subscriber::set_global_default(Recorder);
}

/// How many lines hold `words`.
pub fn count(words: &str) -> usize {
    LINES.lock().unwrap().iter().filter(|line| line.contains(words)).count()
}

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, text: &dyn Debug| {
            println!("logged: {text:?}");
            LINES.lock().unwrap().push(format!("{text:?}"));
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
