//! The test suite that every Laneway plugin must pass.
