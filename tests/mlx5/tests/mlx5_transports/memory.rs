//! The kinds of registration that soft-RoCE lacks.

use std::sync::atomic::Ordering::SeqCst;

use laneway::{Access, Context, Raw};
use laneway_testing::pair::{pattern, settings};
use mlx5_stand_in::{Control, INFINIBAND};

use crate::pretend_gpu::{self, COPIED};
use crate::rig::{Backing, Pair, assert_same, contents, end};
use crate::setup::*;

const LENGTH: usize = 3_000_001;
const MARGIN: usize = 5003;

/// Sends between the insides of two GPU buffers, and counts the bytes that were staged.
fn staged_bytes(transport: &str, gpu_direct: [&str; 2]) -> usize {
    let [sender, receiver] = [0, 1].map(|side| {
        let (devices, setting) = (format!("lo,{}", INFINIBAND[side].name()), format!("{transport}.gpu_direct"));
        let transports = format!("{transport},pretend_gpu");
        let settings = settings(&[("transports", &transports), ("devices", &devices), (&setting, gpu_direct[side])]);
        let plugins = [&laneway::BUNDLED[..], &[pretend_gpu::entry]].concat();
        // SAFETY: all are built with this very ABI.
        unsafe { Context::with_plugins(settings, &plugins) }.unwrap().worker().unwrap()
    });
    let pair = Pair::join(sender, Some(receiver));
    let whole = [vec![0; MARGIN], pattern(1, LENGTH), vec![0; MARGIN]].concat();
    let [from, into] = [&whole, &vec![0; whole.len()]].map(|bytes| pretend_gpu::allocate(bytes));
    // SAFETY: the allocations last for ever.
    let [source, sink] = [from, into].map(|start| unsafe { Raw::new(start.wrapping_add(MARGIN), LENGTH) });

    let (before, send) = (COPIED.load(SeqCst), pair.out().send(1, source));
    end!(pair, pair.back().receive(1, sink)).unwrap();
    end!(pair, send).unwrap();
    let mut received = vec![0; whole.len()];
    pretend_gpu::read(into as u64, &mut received);
    assert_same(&received, &whole);
    COPIED.load(SeqCst) - before
}

#[test]
#[ignore = "needs libmlx5"]
fn gpu_memory_goes_by_dma_buf_where_both_sides_offer_it_and_is_staged_elsewhere() {
    let _control = Control::take();
    for transport in ["rc_verbs", RC, DC] {
        println!("with {transport}");
        assert_eq!(staged_bytes(transport, ["on", "on"]), 0);
        assert!(staged_bytes(transport, ["off", "on"]) >= LENGTH);
        assert!(staged_bytes(transport, ["on", "off"]) >= LENGTH);
        assert_eq!(staged_bytes(transport, ["off", "off"]), 2 * LENGTH);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn memory_is_paged_on_demand_where_the_adapter_the_transport_and_the_settings_allow() {
    let control = Control::take();
    control.offer_paging();
    for (transport, setting, is_paged) in
        [("rc_verbs", "on", true), (RC, "on", true), (RC, "off", false), (DC, "on", false)]
    {
        let pair = pair_on(INFINIBAND, transport, &[(&format!("{transport}.on_demand_paging"), setting)]);
        let before = control.census(FAR);
        let (region, remote) = pair.region(Backing::Registered, LENGTH, Access::ALL);
        let after = control.census(FAR);
        assert_eq!((after.paged - before.paged, after.pinned - before.pinned >= LENGTH), (is_paged.into(), !is_paged));
        end!(pair, pair.out().put(&remote, 0, pattern(1, LENGTH))).unwrap();
        end!(pair, pair.out().flush()).unwrap();
        assert_same(&contents(&region), &pattern(1, LENGTH));
        pair.assert_works();
    }
}
