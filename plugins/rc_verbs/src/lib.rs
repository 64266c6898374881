//! Laneway's transport for any InfiniBand or RoCE adapter: a reliable connected queue pair for each link, driven
//! through libibverbs.
//!
//! This crate is only the data path. `laneway-verbs` has the rest, and `docs/rdma.md` describes both.

mod completions;
mod data_path;

laneway_plugin_api::export_plugin!(transport "rc_verbs": laneway_verbs::Domain<data_path::Verbs>);
