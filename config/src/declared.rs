//! The core's settings, declared once. Reading, `laneway config` and the reference page all follow this table.

use std::time::Duration;

use crate::assignment::Assignment;
use crate::error::Error;
use crate::forms::{self, show_size};
use crate::values::{self, Secret};
use crate::{ForcedRoute, NameList, Settings, groups};

pub(crate) struct Core {
    pub name: &'static str,
    pub kind: &'static str,
    pub help: &'static str,
    pub read: fn(&mut Settings, &Assignment) -> Result<(), Error>,
    /// The value, in a form that `read` takes.
    pub show: fn(&Settings) -> String,
}

/// Declares a setting whose value `$parse` reads from text into a field, and `$show` turns back.
macro_rules! setting {
    ($name:literal, $kind:literal, $($field:ident).+, $parse:expr, $show:expr, $help:literal) => {
        Core {
            name: $name,
            kind: $kind,
            help: $help,
            read: |settings, given| given.read($parse).map(|value| settings.$($field).+ = value),
            show: |settings| $show(settings.$($field).+.clone()),
        }
    };
}

#[rustfmt::skip]
pub(crate) const CORE: &[Core] = &[
    setting!("transports", "list", transports, NameList::of_transports, text,
        "The plugins that may be used, memory engines included."),
    setting!("devices", "list", devices, NameList::of_devices, text,
        "The network devices that may be used, by name, pattern or subnet."),
    Core {
        name: "plugin_path",
        kind: "paths",
        help: "Folders to search for plugins, as a TOML list or with colons between them.",
        read: |settings, given| values::folders(given).map(|folders| settings.plugin_path = folders),
        show: |settings| settings.plugin_path.iter().map(|it| it.to_string_lossy()).collect::<Vec<_>>().join(":"),
    },
    setting!("log", "word", log, values::log_level, text,
        "`off`, `error`, `warn`, `info`, `debug` or `trace`: what the `laneway` command and libucp print, and \
         the C library once this is set. The Rust library only emits `tracing` events."),
    setting!("route", "word", route, ForcedRoute::parse, auto,
        "Forces a transport (`tcp`), an operation (`frames`, `bulk`, `offer`, `get`, `put` or `map`) or both \
         (`mm/frames`), wherever that is possible. `pull` is `get`, `offer` or `map`, and `push` is `put`, `offer` or \
         `map`."),
    setting!("rendezvous_threshold", "size", rendezvous_threshold, values::threshold, auto_size,
        "The size from which messages go by rendezvous; `inf` for as late as can be, which is 1/256 of \
         `unexpected_limit`."),
    setting!("local_rendezvous_threshold", "size", local_rendezvous_threshold, values::local_threshold,
        |it: Option<_>| it.map_or("same".into(), auto_size),
        "Takes the place of `rendezvous_threshold` for peers that share memory or a loopback device with this worker."),
    setting!("prefer_eager", "size", prefer_eager, forms::size, show_size,
        "Within a host, shorter messages go eagerly unless rendezvous is measured to be faster. A program must not \
         count on such a send ending before its receive is posted. Under libucp it is `64KiB` unless it is set."),
    setting!("steer_accesses", "switch", steer_accesses, forms::switch, text,
        "Whether `route` and the two thresholds also govern puts and gets. A forced route then has their target's \
         worker serve them, unless their region is mapped."),
    setting!("staging_memory", "word", staging_memory, values::memory_kind, auto,
        "The kind of memory to stage through, such as `host`."),
    setting!("staging_limit", "size", staging_limit, values::staging_limit, show_size,
        "The staging memory that a worker holds of each class, half for each direction, allocated on first use. \
         Memory that is lent to peers on the host is a class of its own. At least `64KiB`, and not `inf`."),
    setting!("max_rails", "count", max_rails, values::rails, text,
        "The most devices that one transfer is striped over. At least 1."),
    setting!("unexpected_limit", "size", unexpected_limit, forms::size, show_size,
        "The most bytes of unexpected messages that a worker holds. \
         Under libucp it holds senders up only if it is set."),
    setting!("registration_cache", "size", registration_cache, forms::size, show_size,
        "The most bytes of host memory that stay pinned for each rail between transfers; 0 for no cache. \
         At most half of the locked-memory limit is used."),
    setting!("handshake_timeout", "time", handshake_timeout, values::positive_time, time,
        "How long a new connection may stay silent before it is dropped. Above zero."),
    setting!("close_timeout", "time", close_timeout, forms::duration, time,
        "How long closing a worker waits for its peers."),
    Core {
        name: "shared_key",
        kind: Secret::KIND,
        help: "A secret of at least 16 bytes that a listener and its diallers prove to each other. \
               It is never sent or printed.",
        read: |settings, given| Secret::read(given).map(|key| settings.shared_key = key),
        show: |settings| if settings.shared_key.is_some() { Secret::HIDDEN } else { "none" }.into(),
    },
    setting!("join_address", "address", groups.address, groups::address, auto,
        "The `host:port` at which a launcher's ranks meet to form a group."),
    setting!("join_timeout", "time", groups.timeout, values::positive_time, time,
        "How long a rank waits for the others to join. Above zero."),
    setting!("collective_algorithm", "word", groups.algorithm, groups::algorithm, auto,
        "`knomial`, `scatter`, `ring` or `shared`, in place of the cheapest."),
    setting!("collective_radix", "count", groups.radix, groups::radix, auto,
        "How many ranks meet in each round of a collective. 2 to 16."),
    setting!("collective_piece", "size", groups.piece, groups::piece, auto_size,
        "The size of the pieces of a pipelined collective."),
];

pub(crate) fn names() -> Vec<&'static str> {
    CORE.iter().map(|setting| setting.name).collect()
}

fn text(value: impl ToString) -> String {
    value.to_string()
}

fn auto(value: Option<impl ToString>) -> String {
    value.map_or("auto".into(), text)
}

fn auto_size(size: Option<u64>) -> String {
    auto(size.map(show_size))
}

fn time(time: Duration) -> String {
    forms::show_time(time.as_nanos().try_into().unwrap_or(u64::MAX))
}
