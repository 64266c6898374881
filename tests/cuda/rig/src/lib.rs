//! Runs a test as several processes, on the stand-in CUDA driver or on a GPU.
//!
//! `on_both!(2: name)` runs `fn name(rank: &Rank)` as two processes, in `name::stand_in` and `name::real_gpu`.

#![allow(missing_docs, reason = "it serves only tests, and the names say enough")]
#![allow(clippy::macro_metavars_in_unsafe, clippy::not_unsafe_ptr_arg_deref, reason = "tests pass live handles")]

pub mod cuda;
pub mod job;
pub mod log;
pub mod party;
pub mod resident;

pub use cudarc::driver::sys;

/// Runs functions on the stand-in alone, each as so many processes.
#[macro_export]
macro_rules! on_stand_in {
    ($ranks:literal: $($name:ident),* $(,)?) => {$(mod $name { $crate::on_stand_in!(@test $ranks $name); })*};
    (@test $ranks:literal $name:ident) => {
        #[test]
        fn stand_in() {
            $crate::job::run(concat!(module_path!(), "::stand_in"), $ranks, true, super::$name);
        }
    };
}

/// Runs functions on the stand-in and on the real GPU.
#[macro_export]
macro_rules! on_both {
    ($ranks:literal: $($name:ident),* $(,)?) => {$(
        mod $name {
            $crate::on_stand_in!(@test $ranks $name);

            #[test]
            #[ignore = "needs a GPU"]
            fn real_gpu() {
                $crate::job::run(concat!(module_path!(), "::real_gpu"), $ranks, false, super::$name);
            }
        }
    )*};
}
