//! Handing `tracing` events to C, or else to standard error.

use std::ffi::{c_char, c_void};
use std::fmt::{Debug, Write};
use std::sync::{LazyLock, OnceLock};
use std::time::SystemTime;

use laneway::Settings;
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

static LOGGER: OnceLock<Forward> = OnceLock::new();
/// How much goes to standard error while there is no logger.
static PRINTED: OnceLock<LevelFilter> = OnceLock::new();

/// Has `logger` called for each line up to `level`. A process sets one logger, once. Without one Laneway is silent,
/// unless the setting `log` is given: then it writes to standard error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_set_logger(level: u32, logger: Logger, user: *mut c_void) -> Status {
    guard(|| {
        let known = LEVELS.iter().find(|(number, _)| *number == level);
        let &(_, most) = known.ok_or_else(|| invalid(format_args!("`level` is {level}, which is no LANEWAY_LOG_*")))?;
        let forward = Forward { most, logger: logger.ok_or_else(|| null("logger"))?, user: Theirs::new(user) };
        if LOGGER.set(forward).is_ok() && subscribe() {
            Ok(OK)
        } else {
            Err(invalid("this process has a logger already"))
        }
    })
}

/// Starts logging to standard error if `log` was set. The first such settings in a process decide.
pub(crate) fn print_if_asked(settings: &Settings) {
    let is_set = settings.describe().iter().any(|it| it.name == "log" && it.origin.is_some());
    if is_set && settings.log().parse().is_ok_and(|most| PRINTED.set(most).is_ok()) {
        subscribe();
    }
}

/// Takes the process's events at the level now in force, and answers whether no other subscriber has them.
fn subscribe() -> bool {
    static IS_OURS: LazyLock<bool> = LazyLock::new(|| tracing::subscriber::set_global_default(Log).is_ok());
    tracing::callsite::rebuild_interest_cache();
    *IS_OURS
}

fn most() -> LevelFilter {
    LOGGER.get().map(|it| it.most.into()).or(PRINTED.get().copied()).unwrap_or(LevelFilter::OFF)
}

/// Writes in one call, so that ranks' lines do not mix. A peer's text cannot forge a line or steer a terminal.
fn print(level: Level, text: &str) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut line = format!("[{}.{:06}] {level} laneway: ", now.as_secs(), now.subsec_micros());
    for letter in text.chars() {
        match letter {
            '\n' => line.push_str("\n    "),
            _ if letter.is_control() => line.extend(letter.escape_debug()),
            _ => line.push(letter),
        }
    }
    line.push('\n');
    // There is nowhere else to report a failure.
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}

struct Forward {
    most: Level,
    logger: unsafe extern "C" fn(u32, *const c_char, *mut c_void),
    user: Theirs<c_void>,
}

struct Log;

impl Subscriber for Log {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        about.is_event() && *about.level() <= most()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(most())
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ =
                if field.name() == "message" { write!(line, "{value:?}") } else { write!(line, " {field}={value:?}") };
        });
        let level = *event.metadata().level();
        let Some(Forward { logger, user, .. }) = LOGGER.get() else { return print(level, &line) };
        let number = LEVELS.iter().find(|it| it.1 == level).map_or(LOG_DEBUG, |it| it.0);
        // SAFETY: the caller of `laneway_set_logger` vouched for the function.
        unsafe { logger(number, c_string(line).as_ptr(), user.get()) }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
