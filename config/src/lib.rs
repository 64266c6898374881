//! Laneway's settings, read from files and the environment.
