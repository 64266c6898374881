//! Orders of calls and events that a worker meets only by chance.

mod fabrics;
mod flaps;
mod machines;

use std::time::Duration;

use laneway_plugin_api::abi::{Entry, Event};
use laneway_plugin_api::host::{Logger, Plugin, Port};
use laneway_plugin_api::{Head, Level, LinkId, Posted, Value};
use mlx5_stand_in::Control;

use crate::setup::NEAR;

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}

/// Two ports of a plugin on one device. Those of `dc_mlx5` have one initiator each.
pub fn ports_of(entry: Entry) -> [Port; 2] {
    ports_with_keepalive(entry, Duration::from_secs(10))
}

fn ports_with_keepalive(entry: Entry, keepalive: Duration) -> [Port; 2] {
    // SAFETY: the plugin is built with this very ABI.
    let plugin = unsafe { Plugin::link(entry) }.unwrap();
    let value = |name: &str, text: &str| {
        let number = [("initiators", 1), ("keepalive", keepalive.as_nanos() as u64)]
            .iter()
            .find(|it| it.0 == name)
            .map_or(0, |it| it.1);
        Value { number, last: 0, text: text.into() }
    };
    let values: Vec<_> = plugin.settings().iter().map(|setting| value(&setting.name, &setting.default)).collect();
    let domain = plugin.discover::<Silent>(&values).unwrap().remove(0).domain.unwrap();
    [(); 2].map(|()| domain.open_port().unwrap())
}

/// One poll's events of a kind, with their data.
pub fn poll(port: &mut Port, kind: u16) -> Vec<Vec<u8>> {
    let mut events = [Event::NONE; 8];
    let count = port.poll(&mut events, true).unwrap();
    // SAFETY: the data lasts until the next poll.
    events[..count].iter().filter(|it| it.kind == kind).map(|it| unsafe { it.data.as_slice() }.to_vec()).collect()
}

pub fn connect(near: &mut Port, far: &mut Port) -> LinkId {
    let link = near.connect(far.address()).unwrap();
    far.setup(None, &poll(near, Event::SETUP)[0]).unwrap();
    near.setup(Some(link), &poll(far, Event::SETUP)[0]).unwrap()
}

#[test]
#[ignore = "needs libmlx5"]
fn a_first_frame_does_not_overtake_a_ready_notice_that_waited_for_an_initiator() {
    let control = Control::take();
    let [mut near, mut far] = ports_of(laneway_dc_mlx5::entry);
    // The first link's notice keeps the initiator, so that the second's must wait.
    control.hold(true);
    let [_, second] = [(); 2].map(|()| connect(&mut near, &mut far));
    let has_sent = (0..10).any(|_| {
        control.run();
        poll(&mut near, Event::FRAME);
        near.send(second, Head(1, 2), b"first", false) == Posted::Done
    });
    control.run();
    control.hold(false);
    assert!(has_sent);
    assert_eq!(poll(&mut far, Event::FRAME), [b"first"]);
}

#[test]
#[ignore = "needs libmlx5"]
fn a_port_starts_no_link_while_its_address_is_not_the_one_that_peers_are_told() {
    let control = Control::take();
    let [mut near, mut far] = ports_of(laneway_dc_mlx5::entry);
    control.renumber(NEAR, true);
    let refusal = near.connect(far.address()).unwrap_err();
    assert!(refusal.text().contains("LID has changed"), "{refusal}");
    control.renumber(NEAR, false);
    connect(&mut near, &mut far);
}

#[test]
#[ignore = "needs libmlx5"]
fn a_port_starts_no_link_on_queues_that_have_failed() {
    let control = Control::take();
    let [mut near, far] = ports_of(laneway_dc_mlx5::entry);
    control.report_fatal_error(NEAR);
    for _ in 0..2 {
        let refusal = near.connect(far.address()).unwrap_err();
        assert!(refusal.text().contains("the adapter has failed"), "{refusal}");
    }
}
