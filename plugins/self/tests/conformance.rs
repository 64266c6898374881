//! The suite that every plugin passes.

laneway_conformance::suite!(laneway_self::entry, "self");
