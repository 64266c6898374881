//! Laneway's C interface.
