//! The log. A C client has no subscriber of its own, so the layer brings one.

use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

/// Starts logging to a file, or else to standard error. The first call in a process decides.
pub fn start(level: &str, file: Option<PathBuf>) {
    if tracing::dispatcher::has_been_set() {
        return;
    }
    let opened = file.map(|path| File::options().create(true).append(true).open(&path).map_err(|cause| (path, cause)));
    let (writer, problem) = match opened {
        Some(Ok(file)) => (BoxMakeWriter::new(file), None),
        opened => (BoxMakeWriter::new(std::io::stderr), opened.and_then(Result::err)),
    };
    let level = level.parse().unwrap_or(LevelFilter::WARN);
    // It fails only if another thread has just started the log.
    let _ = tracing_subscriber::fmt().with_writer(writer).with_max_level(level).log_internal_errors(false).try_init();
    if let Some((path, cause)) = problem {
        laneway::log!(warn, "logging here, since {path:?} cannot be opened: {cause}");
    }
}

/// Says why a call failed. After the first few, only ever rarer ones are told, so that a loop cannot flood the log.
#[cold]
pub fn fault(cause: &dyn Display) {
    const ALWAYS_TOLD: u64 = 8;
    static FAULTS: AtomicU64 = AtomicU64::new(0);
    start("warn", None);
    match FAULTS.fetch_add(1, Ordering::Relaxed) + 1 {
        ..=ALWAYS_TOLD => laneway::log!(warn, "{cause}"),
        count if count.is_power_of_two() => laneway::log!(warn, "{cause} ({count} failures so far)"),
        _ => laneway::log!(debug, "{cause}"),
    }
}
