//! The laneway command.
