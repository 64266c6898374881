//! The software adapter with libmlx5 as its client, and Laneway's rings against libmlx5's.

mod adapter;
mod client;
mod completions;
mod headers;
mod requests;
