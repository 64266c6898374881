//! Runs a test as several processes, on a stand-in driver or on a GPU.
//!
//! `on_both!(2: name)` runs `fn name(rank: &Rank)` as two processes, in `name::stand_in` and `name::real_gpu`.
//! `on_all!` adds `name::hip_stand_in`.

#![allow(missing_docs, reason = "it serves only tests, and the names say enough")]
#![allow(clippy::macro_metavars_in_unsafe, clippy::not_unsafe_ptr_arg_deref, reason = "tests pass live handles")]

pub mod cuda;
pub mod job;
pub mod log;
pub mod party;
pub mod resident;
pub mod vendor;

pub use cudarc::driver::sys;

/// Runs functions on some [platforms](job::Platform), each as so many processes.
#[macro_export]
macro_rules! on {
    ($platforms:tt $ranks:literal: $($name:ident),* $(,)?) => {
        $(mod $name { $crate::on!(@each $platforms $ranks $name); })*
    };
    (@each [$($test:ident: $platform:ident $(#[$ignore:meta])?),*] $ranks:literal $name:ident) => {$(
        #[test]
        $(#[$ignore])?
        fn $test() {
            let path = concat!(module_path!(), "::", stringify!($test));
            $crate::job::run(path, $ranks, $crate::job::Platform::$platform, super::$name);
        }
    )*};
}

/// Runs functions on the CUDA stand-in alone.
#[macro_export]
macro_rules! on_stand_in {
    ($($tests:tt)*) => { $crate::on!([stand_in: Cuda] $($tests)*); };
}

/// Runs functions on the stand-in for each vendor.
#[macro_export]
macro_rules! on_stand_ins {
    ($($tests:tt)*) => { $crate::on!([stand_in: Cuda, hip_stand_in: Hip] $($tests)*); };
}

/// Runs functions on the CUDA stand-in and on the real GPU.
#[macro_export]
macro_rules! on_both {
    ($($tests:tt)*) => { $crate::on!([stand_in: Cuda, real_gpu: Real #[ignore = "needs a GPU"]] $($tests)*); };
}

/// Runs functions on those two and on the HIP stand-in.
#[macro_export]
macro_rules! on_all {
    ($($tests:tt)*) => {
        $crate::on!([stand_in: Cuda, hip_stand_in: Hip, real_gpu: Real #[ignore = "needs a GPU"]] $($tests)*);
    };
}
