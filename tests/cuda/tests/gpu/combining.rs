//! Reducing the regions of several processes where they lie. Rank 0 does it, and rank 1 does not poll meanwhile.

use laneway::{Access, Element, Error, Reduce, Region, RemoteRegion};
use laneway_cuda_rig::cuda::{Buffer, Kind, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::party::{Party, WITH_IPC};

on_all!(2: inputs_are_combined_in_order_into_every_output, bounds_rights_and_revocation_are_checked);
on_stand_ins!(2: a_gpu_out_of_reach_shows_with_no_elements);

/// Opens this rank's buffer, and also returns both ranks'.
fn share(party: &Party, buffer: &Buffer, access: Access) -> (Region, [RemoteRegion; 2]) {
    let context = party.worker.context();
    // SAFETY: the tests drop the region first.
    let region = unsafe { context.register_raw(buffer.address as *mut u8, buffer.length, access) }.unwrap();
    let keys = party.rank.meet(&region.key());
    (region, [0, 1].map(|rank| context.open_remote(&keys[rank]).unwrap()))
}

fn inputs_are_combined_in_order_into_every_output(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    let bytes = |numbers: [f32; 3]| numbers.map(f32::to_le_bytes).concat();
    let buffer = Buffer::holding(Kind::Plain, &bytes([[1e20, 1.0, 7.0], [-1e20, 2.0, 8.0]][rank.index]));
    let (region, [near, far]) = share(&party, &buffer, Access::ALL);
    let devices = rank.meet(&region.device().unwrap().to_le_bytes());
    assert_eq!(devices[0], devices[1]);
    if party.is_first() {
        // In any other order, the small number would be rounded away.
        let (inputs, outputs) = ([(&near, 0), (&far, 0), (&far, 4)], [(&near, 0), (&far, 8)]);
        party.worker.combine((Reduce::Sum, Element::F32, 1), region.class(), &inputs, &outputs).wait().unwrap();
    }
    rank.meet(&[]);
    assert_eq!(buffer.read(), bytes([[2.0, 1.0, 7.0], [-1e20, 2.0, 2.0]][rank.index]));
}

fn bounds_rights_and_revocation_are_checked(rank: &Rank) {
    use_gpu(0);
    let (party, buffer) = (Party::join(rank, WITH_IPC), Buffer::holding(Kind::Plain, &[1; 8]));
    let (region, [near, far]) = share(&party, &buffer, [Access::ALL, Access::READ][rank.index]);
    let refusal = |count, inputs: &[_], outputs: &[_]| {
        party
            .worker
            .combine((Reduce::Sum, Element::U32, count), region.class(), inputs, outputs)
            .wait()
            .err()
            .map(|it| it.error)
    };
    if party.is_first() {
        assert_eq!(refusal(0, &[(&far, 0)], &[(&near, 0)]), None);
        assert!(matches!(refusal(2, &[(&far, 4)], &[(&near, 0)]), Some(Error::Denied(_))));
        assert!(matches!(refusal(usize::MAX, &[(&far, 0)], &[(&near, 0)]), Some(Error::Denied(_))));
        assert!(matches!(refusal(1, &[(&near, 0)], &[(&far, 0)]), Some(Error::Denied(_))));
        assert!(matches!(refusal(1, &[], &[(&near, 0)]), Some(Error::Invalid(_))));
        assert!(matches!(refusal(1, &[(&far, 0); 32], &[(&near, 0)]), Some(Error::Invalid(_))));
        assert!(refusal(1, &[(&far, 2)], &[(&near, 0)]).unwrap().to_string().contains("multiples"));
    }
    rank.meet(&[]);
    if !party.is_first() {
        region.revoke();
    }
    rank.meet(&[]);
    assert!(!party.is_first() || matches!(refusal(1, &[(&far, 0)], &[(&near, 0)]), Some(Error::Denied(_))));
    assert_eq!(buffer.read(), [1; 8]);
    rank.meet(&[]);
}

fn a_gpu_out_of_reach_shows_with_no_elements(rank: &Rank) {
    use_gpu([0, 5][rank.index]);
    let (party, buffer) = (Party::join(rank, WITH_IPC), Buffer::new(Kind::Plain, 8));
    let (region, [near, far]) = share(&party, &buffer, Access::ALL);
    let devices = rank.meet(&region.device().unwrap().to_le_bytes());
    assert_ne!(devices[0], devices[1]);
    if party.is_first() {
        let trial = party.worker.combine((Reduce::Sum, Element::U8, 0), region.class(), &[(&near, 0)], &[(&far, 0)]);
        let error = trial.wait().unwrap_err().error.to_string();
        assert!(error.contains("IpcOpenMemHandle"), "{error}");
    }
    rank.meet(&[]);
}
