//! What Laneway's tests share.

pub mod pair;

pub use laneway_sandbox as sandbox;
