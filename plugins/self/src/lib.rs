//! Laneway's transport from a worker to itself.
