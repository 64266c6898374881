//! Addresses and remote keys of the first release. Their workers are long gone, so nothing here connects to one.

use laneway::{Access, Address, AtomicOp, BUNDLED, Error, Settings};
use laneway_plugin_api::host::{Logger, Plugin, Port};
use laneway_plugin_api::{Code, Level};
use laneway_testing::finish;
use laneway_testing::pair::{settings, worker};

use crate::record::{Parts, sample};

#[test]
fn an_address_opens_whole() {
    let text = sample("address.txt", || format!("{}\n", worker(&[("transports", "self,mm,tcp")]).address()));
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
fn each_transport_reads_its_own_part_of_an_address() {
    let mut ports = [("mm", port("mm", "memory")), ("tcp", port("tcp", "lo"))];
    let own = || Parts(ports.iter().map(|(name, port)| (name.to_string(), port.address().into())).collect());
    let recorded = Parts::sample("ports.txt", own);
    for (name, port) in &mut ports {
        let address = recorded.get(name).unwrap();
        let mut is_damaged = |bytes| port.reaches(bytes).is_err_and(|error| error.code() == Code::Invalid);
        assert!(!is_damaged(address) && is_damaged(&address[..3]), "{name}");
    }
}

#[test]
fn a_remote_key_opens_with_its_length_and_rights() {
    let keys = Parts::sample("keys.txt", || {
        let context = laneway::open_with(settings(&[("transports", "mm")])).unwrap();
        let registered = context.register(vec![0; 5000], Access::READ).unwrap().key();
        let allocated = context.allocate(70_000, Access::WRITE | Access::ATOMIC).unwrap().key();
        Parts(vec![("registered".into(), registered), ("allocated".into(), allocated)])
    });
    // With no mm, it does not look for the memory of whichever process has that id by now.
    let worker = worker(&[("transports", "self")]);
    let myself = worker.connect(&worker.address()).unwrap();
    finish!([&worker], myself.connected()).unwrap();
    for (name, length, rights) in
        [("registered", 5000, [true, false, false]), ("allocated", 70_000, [false, true, true])]
    {
        let region = worker.context().open_remote(keys.get(name).unwrap()).unwrap();
        assert_eq!(region.length(), length);
        // What the key allows goes on to the target, which no longer has the region.
        let is_allowed = |error: Option<Error>| error.is_none_or(|error| error.to_string().contains("revoked"));
        let errors = [
            finish!([&worker], myself.get(&region, 0, vec![0; 8])).err().map(Error::from),
            finish!([&worker], myself.put(&region, 0, "8 bytes.")).err().map(Error::from),
            finish!([&worker], myself.fetch_atomic(&region, 0, AtomicOp::Add(1_u64))).err().map(Error::from),
        ];
        assert_eq!(errors.clone().map(is_allowed), rights, "{name}: {errors:?}");
    }
}
