//! Handing `tracing` events to C.

use std::ffi::{c_char, c_void};
use std::fmt::{Debug, Write};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::arguments::{Theirs, null};
use crate::status::{OK, Status, c_string, guard, invalid};

/// Takes a line of the log, on any thread. It must not call Laneway.
pub type Logger = Option<unsafe extern "C" fn(level: u32, text: *const c_char, user: *mut c_void)>;
/// Something has gone wrong.
pub const LOG_ERROR: u32 = 1;
/// Something is slower or less safe than the operator would expect.
pub const LOG_WARN: u32 = 2;
/// A decision that an operator may want to know of.
pub const LOG_INFO: u32 = 3;
/// Detail for whoever debugs.
pub const LOG_DEBUG: u32 = 4;

const LEVELS: [(u32, Level); 4] =
    [(LOG_ERROR, Level::ERROR), (LOG_WARN, Level::WARN), (LOG_INFO, Level::INFO), (LOG_DEBUG, Level::DEBUG)];

/// Has `logger` called for each line up to `level`. A process sets one logger, once. Without one Laneway is silent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_set_logger(level: u32, logger: Logger, user: *mut c_void) -> Status {
    guard(|| {
        let known = LEVELS.iter().find(|(number, _)| *number == level);
        let &(_, most) = known.ok_or_else(|| invalid(format_args!("`level` is {level}, which is no LANEWAY_LOG_*")))?;
        let forward = Forward { most, logger: logger.ok_or_else(|| null("logger"))?, user: Theirs::new(user) };
        tracing::subscriber::set_global_default(forward).map_err(|_| invalid("this process has a logger already"))?;
        Ok(OK)
    })
}

struct Forward {
    most: Level,
    logger: unsafe extern "C" fn(u32, *const c_char, *mut c_void),
    user: Theirs<c_void>,
}

impl Subscriber for Forward {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        about.is_event() && *about.level() <= self.most
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.most.into())
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ =
                if field.name() == "message" { write!(line, "{value:?}") } else { write!(line, " {field}={value:?}") };
        });
        let level = LEVELS.iter().find(|(_, level)| level == event.metadata().level()).map_or(LOG_DEBUG, |it| it.0);
        // SAFETY: the caller of `laneway_set_logger` vouched for the function.
        unsafe { (self.logger)(level, c_string(line).as_ptr(), self.user.get()) }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
