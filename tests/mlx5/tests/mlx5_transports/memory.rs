//! The kinds of registration that soft-RoCE lacks.

use std::sync::atomic::Ordering::SeqCst;

use laneway::{Access, Context, Raw, Region, RemoteRegion};
use laneway_testing::pair::{pattern, settings};
use mlx5_stand_in::{Control, INFINIBAND};

use crate::pretend_gpu::{self, COPIED};
use crate::rig::{Backing, Pair, assert_same, contents, end};
use crate::setup::*;

const LENGTH: usize = 3_000_001;
const MARGIN: usize = 5003;

/// Two workers that have the pretend GPU, each with its own changes to the settings.
fn gpu_pair(transport: &str, changes: [Changes; 2]) -> Pair {
    let [sender, receiver] = [0, 1].map(|side| {
        let (devices, transports) = (format!("lo,{}", INFINIBAND[side].name()), format!("{transport},pretend_gpu"));
        let settings = settings(&[&[("transports", &*transports), ("devices", &devices)], changes[side]].concat());
        let plugins = [&laneway::BUNDLED[..], &[pretend_gpu::entry]].concat();
        // SAFETY: all are built with this very ABI.
        unsafe { Context::with_plugins(settings, &plugins) }.unwrap().worker().unwrap()
    });
    Pair::join(sender, Some(receiver))
}

fn on_gpu() -> (*mut u8, impl Fn() -> Vec<u8>) {
    let start = pretend_gpu::allocate(&vec![0; LENGTH]);
    (start, move || {
        let mut found = vec![0; LENGTH];
        pretend_gpu::read(start as u64, &mut found);
        found
    })
}

fn put_and_flush(pair: &Pair, remote: &RemoteRegion, offset: usize, bytes: Vec<u8>) {
    end!(pair, pair.out().put(remote, offset as _, bytes)).unwrap();
    end!(pair, pair.out().flush()).unwrap();
}

/// A new region of the receiver's on the GPU, and a way to see what it holds.
fn gpu_region(pair: &Pair, access: Access) -> (Region, impl Fn() -> Vec<u8> + use<>) {
    let (start, look) = on_gpu();
    // SAFETY: the allocation lasts for ever.
    (unsafe { pair.receiver().context().register_raw(start, LENGTH, access) }.unwrap(), look)
}

/// A new buffer on the GPU, and a way to see what it holds.
fn gpu_buffer() -> (Raw, impl Fn() -> Vec<u8>) {
    let (start, look) = on_gpu();
    // SAFETY: the allocation lasts for ever.
    (unsafe { Raw::new(start, LENGTH) }, look)
}

/// Sends between the insides of two GPU buffers, and counts the bytes that were staged.
fn staged_bytes(transport: &str, [sender, receiver]: [&str; 2]) -> usize {
    let setting = format!("{transport}.gpu_direct");
    let pair = gpu_pair(transport, [&[(&setting, sender)], &[(&setting, receiver)]]);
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
        [("rc_verbs", "on", true), (RC, "on", true), (RC, "off", false), (RC, "auto", false), (DC, "on", false)]
    {
        let pair = pair_on(INFINIBAND, transport, &[(&format!("{transport}.on_demand_paging"), setting)]);
        let before = control.census(FAR);
        let (region, remote) = pair.region(Backing::Registered, LENGTH, Access::ALL);
        let after = control.census(FAR);
        assert_eq!((after.paged - before.paged, after.pinned - before.pinned >= LENGTH), (is_paged.into(), !is_paged));
        put_and_flush(&pair, &remote, 0, pattern(1, LENGTH));
        assert_same(&contents(&region), &pattern(1, LENGTH));
        pair.assert_works();
    }
}

/// Whether the far adapter pages a new region on demand, with the default settings.
fn is_paged_by_default(control: &Control) -> bool {
    let pair = pair_on(INFINIBAND, VERBS, &[]);
    let (region, remote) = pair.region(Backing::Registered, LENGTH, Access::ALL);
    let (bytes, before) = (pattern(1, LENGTH), control.usage(FAR).served_bytes);
    put_and_flush(&pair, &remote, 0, bytes.clone());
    assert_same(&contents(&region), &bytes);
    assert!(control.registrations(FAR).iter().any(|it| it.remote_write && it.range.len() >= LENGTH));
    assert!(control.usage(FAR).served_bytes >= before + LENGTH);
    control.census(FAR).paged > 0
}

#[test]
#[ignore = "needs libmlx5"]
fn only_grace_pages_on_demand_by_default() {
    let control = Control::take();
    control.offer_paging();
    assert!(!is_paged_by_default(&control));
}

#[test]
#[ignore = "needs libmlx5"]
fn grace_pages_on_demand_and_pins_if_that_is_refused() {
    on_machine("grace", || {
        let control = Control::take();
        control.offer_paging();
        assert!(is_paged_by_default(&control));
        control.refuse_paging();
        assert!(!is_paged_by_default(&control));
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn an_adapter_waits_for_no_page_that_the_process_has_and_a_sparse_region_stays_sparse() {
    const MIB: usize = 1 << 20;
    let control = Control::take();
    control.offer_paging();
    let pair = pair_on(INFINIBAND, VERBS, &[("rc_verbs.on_demand_paging", "on")]);
    let mut memory = vec![0; 256 * MIB];
    memory[100 * MIB..][..MIB].fill(1);
    let region = pair.receiver().context().register(memory, Access::ALL).unwrap();
    let remote = pair.sender.context().open_remote(&region.key()).unwrap();
    for (offset, has_faults) in [(0, false), (100 * MIB, false), (200 * MIB, true)] {
        control.forget_usage();
        put_and_flush(&pair, &remote, offset, vec![2; MIB]);
        assert_eq!([NEAR, FAR].map(|device| control.usage(device).page_faults > 0), [false, has_faults]);
    }
}

/// Whether GPU memory is registered with relaxed ordering.
fn is_relaxed(control: &Control, changes: Changes) -> bool {
    let pair = gpu_pair(VERBS, [changes; 2]);
    let _region = gpu_region(&pair, Access::ALL);
    control.registrations(FAR).iter().find(|it| it.is_dmabuf).unwrap().is_relaxed
}

#[test]
#[ignore = "needs libmlx5"]
fn ordering_is_strict_on_other_cpus_than_amds_unless_the_settings_relax_it() {
    let control = Control::take();
    assert!(!is_relaxed(&control, &[]));
    assert!(is_relaxed(&control, &[("rc_verbs.relaxed_ordering", "Yes")]));
}

#[test]
#[ignore = "needs libmlx5"]
fn ordering_is_relaxed_on_amd_unless_the_settings_forbid_it() {
    on_machine("epyc", || {
        let control = Control::take();
        assert!(is_relaxed(&control, &[]));
        assert!(!is_relaxed(&control, &[("rc_verbs.relaxed_ordering", "0")]));
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn a_message_is_in_gpu_memory_when_its_receive_ends() {
    let control = Control::take();
    control.delay_gpu_writes();
    for (transport, route) in [(VERBS, "get"), (VERBS, "put"), (RC, "get"), (RC, "put"), (DC, "get")] {
        println!("by {route} on {transport}");
        let pair = gpu_pair(transport, [&[("route", route)]; 2]);
        let ((sink, look), before) = (gpu_buffer(), COPIED.load(SeqCst));
        let send = pair.out().send(1, pattern(1, LENGTH));
        end!(pair, pair.back().receive(1, sink)).unwrap();
        assert_same(&look(), &pattern(1, LENGTH));
        end!(pair, send).unwrap();
        assert_eq!(COPIED.load(SeqCst), before);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn a_get_and_a_flushed_put_are_in_gpu_memory_even_if_peers_may_only_write_it() {
    let control = Control::take();
    control.delay_gpu_writes();
    for transport in [VERBS, RC, DC] {
        let (pair, before) = (gpu_pair(transport, [&[]; 2]), COPIED.load(SeqCst));
        for access in [Access::ALL, Access::WRITE] {
            let (region, look) = gpu_region(&pair, access);
            let remote = pair.sender.context().open_remote(&region.key()).unwrap();
            put_and_flush(&pair, &remote, 0, pattern(1, LENGTH));
            assert_same(&look(), &pattern(1, LENGTH));
            let readable = control.registrations(FAR).into_iter().filter(|it| it.is_dmabuf && it.remote_read);
            assert_eq!(readable.map(|it| it.range.len()).max() == Some(1), access == Access::WRITE);
        }
        let ((region, remote), (sink, look)) = (pair.region(Backing::Registered, LENGTH, Access::ALL), gpu_buffer());
        region.write(0, &pattern(2, LENGTH)).unwrap();
        end!(pair, pair.out().get(&remote, 0, sink)).unwrap();
        assert_same(&look(), &pattern(2, LENGTH));
        assert_eq!(COPIED.load(SeqCst), before);
    }
}
