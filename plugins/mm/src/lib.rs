//! Laneway's shared-memory transport.
