//! Addresses and remote keys of the first release. Their workers are long gone, so nothing here connects to one.

use laneway::{Address, BUNDLED, Error, Settings};
use laneway_plugin_api::host::{Logger, Plugin, Port};
use laneway_plugin_api::{Code, Level};
use laneway_testing::pair::settings;

use crate::record::{part, sample};

#[test]
fn an_address_opens_whole() {
    let text = sample("address.txt");
    let address: Address = text.parse().unwrap();
    assert_eq!(address.to_string(), text.trim());
    assert_eq!(Address::from_bytes(&address.to_bytes()).as_ref(), Ok(&address));
    assert!(format!("{address:?}").ends_with("by mm/memory, self/self, tcp/lo)"), "{address:?}");
}

fn port(plugin: &str, device: &str) -> Port {
    struct Silent;
    impl Logger for Silent {
        fn log(_: Level, _: &str) {}
    }

    // SAFETY: these plugins are built with this very ABI.
    let mut bundled = BUNDLED.into_iter().map(|entry| unsafe { Plugin::link(entry) }.unwrap());
    let plugin = bundled.find(|it| it.name() == plugin).unwrap();
    let values = Settings::default().plugin_values(plugin.name(), &plugin.settings()).unwrap();
    let device = plugin.discover::<Silent>(&values).unwrap().into_iter().find(|it| it.name == device);
    device.unwrap().domain.unwrap().open_port().unwrap()
}

#[test]
fn tcp_reads_its_part_of_an_address_and_mm_names_both_versions() {
    let (mut mm, mut tcp) = (port("mm", "memory"), port("tcp", "lo"));
    let mut is_damaged = |bytes| tcp.reaches(bytes).is_err_and(|error| error.code() == Code::Invalid);
    let address = &part("ports.txt", "tcp");
    assert!(!is_damaged(address) && is_damaged(&address[..3]));
    let error = mm.reaches(&part("ports.txt", "mm")).unwrap_err();
    assert!(error.text().contains("mm version 1 and this side 2"), "{error}");
}

#[test]
fn a_remote_key_is_refused_naming_both_versions() {
    let context = laneway::open_with(settings(&[("transports", "self")])).unwrap();
    for name in ["registered", "allocated"] {
        let error = context.open_remote(&part("keys.txt", name)).unwrap_err();
        let says = |part| error.to_string().contains(part);
        assert!(matches!(error, Error::Malformed(_)) && says("version 1") && says("version 2"), "{error}");
    }
}
