//! What Laneway's tests share.

pub mod pair;
