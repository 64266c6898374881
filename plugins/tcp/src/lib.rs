//! Laneway's TCP transport.
