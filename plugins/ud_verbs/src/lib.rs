//! Laneway's transport over the datagrams of any InfiniBand or RoCE adapter: one queue pair for all of a worker's
//! peers, driven through libibverbs.
//!
//! `laneway-verbs` has the code, and `docs/ud.md` describes it.

use laneway_verbs::datagram::{Domain, Verbs};

laneway_plugin_api::export_plugin!(transport "ud_verbs": Domain<Verbs>);
