//! GPU memory, as a program uses it.
//!
//! Each test runs as a few processes. Its `stand_in` form loads this crate as the driver. Its `real_gpu` form is
//! ignored unless asked for: `cargo test -p laneway-cuda-stand-in -- --ignored real_gpu`.

/// Runs functions on the stand-in alone, each as so many processes.
macro_rules! on_stand_in {
    ($ranks:literal: $($name:ident),* $(,)?) => {$(mod $name { on_stand_in!(@test $ranks $name); })*};
    (@test $ranks:literal $name:ident) => {
        #[test]
        fn stand_in() {
            crate::job::run(concat!(module_path!(), "::stand_in"), $ranks, true, super::$name);
        }
    };
}

/// Runs functions on the stand-in and on the real GPU.
macro_rules! on_both {
    ($ranks:literal: $($name:ident),* $(,)?) => {$(
        mod $name {
            on_stand_in!(@test $ranks $name);

            #[test]
            #[ignore = "needs a GPU"]
            fn real_gpu() {
                crate::job::run(concat!(module_path!(), "::real_gpu"), $ranks, false, super::$name);
            }
        }
    )*};
}

mod cuda;
mod engine;
mod failures;
mod guest;
mod job;
mod log;
mod memory;
mod offers;
mod operations;
mod party;
mod routes;
