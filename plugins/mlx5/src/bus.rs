//! The order in which the adapter sees this core's accesses.
//!
//! Rings and doorbell records are ordinary memory, which x86-64 keeps in order by itself. Doorbell registers are
//! write-combining, which no architecture orders without being told. Rust's own fences will not do: on AArch64 they
//! order only among cores.

/// Whether this module knows the architecture. On any other, no adapter is driven.
pub(crate) const IS_KNOWN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// Sixteen bytes that one instruction moves.
#[cfg(target_arch = "x86_64")]
pub(crate) type Burst = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
pub(crate) type Burst = std::arch::aarch64::uint64x2_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) type Burst = [u64; 2];

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident: $x86_64:literal, $aarch64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name() {
            // SAFETY: a barrier changes no register and no memory. The compiler moves no access across it.
            #[cfg(target_arch = "x86_64")]
            unsafe { std::arch::asm!($x86_64, options(nostack, preserves_flags)) };
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            unsafe { std::arch::asm!($aarch64, options(nostack, preserves_flags)) };
        }
    };
}

barrier! {
    /// Earlier stores to memory reach the adapter before later ones.
    order_stores: "", "dmb oshst"
}

barrier! {
    /// Earlier loads of what the adapter wrote come before later loads and stores.
    order_loads: "", "dmb oshld"
}

barrier! {
    /// Earlier stores, to memory or to a register, have left this core before later ones do.
    flush_stores: "sfence", "dsb st"
}
