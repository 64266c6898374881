//! The order in which the adapter sees this core's accesses.
//!
//! Rings and doorbell records are ordinary memory, which x86-64 keeps in order by itself. Doorbell registers are
//! write-combining, which no architecture orders without being told. Rust's own fences will not do: on AArch64 they
//! order only among cores.

/// Whether this module knows the architecture. On any other, no adapter is driven.
pub(crate) const IS_KNOWN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// Copies a block of a send ring to a register, in the widest stores that there are.
///
/// An AArch64 core may send narrower ones on separately, and the adapter then fetches the request after all.
///
/// # Safety
/// Both are aligned blocks.
#[inline(always)]
pub(crate) unsafe fn write_block(from: *const u8, to: *mut u8) {
    // SAFETY: the caller vouches for the blocks. The store undoes the load's interleaving.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "ld4 {{v0.2d-v3.2d}}, [{from}]",
            "st4 {{v0.2d-v3.2d}}, [{to}]",
            from = in(reg) from,
            to = in(reg) to,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack, preserves_flags),
        );
    }
    #[cfg(target_arch = "x86_64")]
    for at in 0..crate::sys::MLX5_SEND_WQE_BB / 16 {
        use std::arch::x86_64::__m128i;
        // SAFETY: the caller vouches for the blocks.
        unsafe { to.cast::<__m128i>().add(at).write_volatile(from.cast::<__m128i>().add(at).read()) };
    }
}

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

#[cfg(test)]
mod tests {
    #[test]
    fn a_block_arrives_byte_for_byte_and_alone() {
        #[repr(align(64))]
        struct Blocks([[u8; 64]; 3]);
        let from = Blocks([std::array::from_fn(|at| at as u8 + 1); 3]);
        let mut to = Blocks([[0; 64]; 3]);
        // SAFETY: both are aligned blocks.
        unsafe { super::write_block(from.0[1].as_ptr(), to.0[1].as_mut_ptr()) };
        assert_eq!(to.0, [[0; 64], from.0[1], [0; 64]]);
    }
}
