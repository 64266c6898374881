//! What the `laneway` command and the benchmarks share: where to measure, and how to show the figures.

#![forbid(unsafe_code)]

pub mod cpus;
pub mod numbers;
pub mod plot;
