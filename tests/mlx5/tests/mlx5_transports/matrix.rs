//! The operations and sizes that every transport is tried with.

use laneway::{Access, AtomicOp};
use laneway_testing::finish;
use mlx5_stand_in::{Control, INFINIBAND, ROCE};

use crate::datagrams::{UD_MLX5, UD_VERBS};
use crate::operations::run;
use crate::rig::{Backing, Pair, end};
use crate::setup::*;

macro_rules! matrix {
    ($($name:ident: $transport:ident, $devices:ident, $route:literal, [$($setting:literal = $value:literal),*];)*) => {$(
        #[test]
        #[ignore = "needs libmlx5"]
        fn $name() {
            let _control = Control::take();
            run(&pair_on($devices, $transport, &[$(($setting, $value)),*]), &format!("{}/{}", $transport, $route));
        }
    )*};
}

matrix! {
    on_rc: RC, INFINIBAND, "", [];
    on_rc_eagerly: RC, ROCE, " eager", ["rendezvous_threshold" = "inf"];
    on_rc_by_frames: RC, INFINIBAND, " rendezvous frames", ["route" = "frames", "rendezvous_threshold" = "0"];
    on_rc_by_gets: RC, ROCE, " rendezvous get", ["route" = "get", "rendezvous_threshold" = "0"];
    on_rc_by_puts: RC, INFINIBAND, " rendezvous put", ["route" = "put", "rendezvous_threshold" = "0"];
    on_dc: DC, INFINIBAND, "", [];
    on_dc_eagerly: DC, ROCE, " eager", ["rendezvous_threshold" = "inf"];
    on_dc_by_frames: DC, INFINIBAND, " rendezvous frames", ["route" = "frames", "rendezvous_threshold" = "0"];
    on_dc_by_gets: DC, ROCE, " rendezvous get", ["route" = "get", "rendezvous_threshold" = "0"];
    on_ud_verbs: UD_VERBS, INFINIBAND, "", [];
    on_ud_verbs_eagerly: UD_VERBS, ROCE, " eager", ["rendezvous_threshold" = "inf"];
    on_ud_mlx5: UD_MLX5, INFINIBAND, "", [];
    on_ud_mlx5_eagerly: UD_MLX5, ROCE, " eager", ["rendezvous_threshold" = "inf"];
    on_ud_mlx5_by_frames: UD_MLX5, INFINIBAND, " rendezvous frames", ["rendezvous_threshold" = "0"];
}

/// Both ends of the link compete for the one initiator.
#[test]
#[ignore = "needs libmlx5"]
fn on_dc_to_itself() {
    let _control = Control::take();
    run(&Pair::join(worker_on(NEAR, DC, &[("dc_mlx5.initiators", "1")]), None), "dc_mlx5/");
}

#[test]
#[ignore = "needs libmlx5"]
fn puts_gets_and_adapter_atomics_need_no_help_from_the_target() {
    let _control = Control::take();
    for transport in [RC, DC] {
        let pair = pair_on(INFINIBAND, transport, &[]);
        // A flush after messages waits for the target's worker.
        pair.assert_works();
        end!(pair, pair.out().flush()).unwrap();
        let (_region, remote) = pair.region(Backing::Registered, 100_000, Access::ALL | Access::ADAPTER_ATOMIC);
        let (out, alone) = (pair.out(), [&pair.sender]);
        finish!(alone, out.put(&remote, 0, vec![0x0f; 100_000])).unwrap();
        finish!(alone, out.flush()).unwrap();
        let mut word = 0x0f0f_0f0f_0f0f_0f0f;
        for (operation, next) in [(AtomicOp::Swap(6_u64), 6), (AtomicOp::Add(6), 12), (AtomicOp::Xor(5), 9)] {
            assert_eq!(finish!(alone, out.fetch_atomic(&remote, 8, operation)).unwrap().value, word);
            word = next;
        }
        let read = finish!(alone, out.get(&remote, 8, vec![0; 90_000])).unwrap().buffer;
        assert!(read[..8] == word.to_ne_bytes() && read[8..].iter().all(|&byte| byte == 0x0f));
    }
}
