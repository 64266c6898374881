//! What the loader takes and refuses, and what becomes of a plugin's panic.

use std::ffi::c_void;
use std::mem::offset_of;
use std::path::Path;
use std::sync::LazyLock;

use abi_stable::StableAbi;
use laneway_plugin_api::abi::{self, Array, Event, Table};
use laneway_plugin_api::host::{self, Logger, Plugin};
use laneway_plugin_api::{
    Armed, Class, Code, Device, Domain, Events, Level, MemoryEngine, Piece, Port, Posted, Result, Token, Values,
};

/// An engine whose copies are done at once, and whose polls panic.
struct Fragile;

impl Domain for Fragile {
    type Port = Fragile;

    fn discover(_: &Values) -> Result<Vec<Device<Fragile>>> {
        Ok(vec![Device::usable("fragile0", Fragile, Vec::new())])
    }

    fn open_port(&self) -> Result<Fragile> {
        Ok(Fragile)
    }
}

impl Port for Fragile {
    fn poll(&mut self, events: &mut Events<'_>, _: bool) {
        panic!("no use for {} events", events.room());
    }

    fn arm(&mut self) -> Armed {
        Armed::Busy
    }
}

impl MemoryEngine for Fragile {
    unsafe fn copy(&mut self, _: &[Piece], _: &Class, _: &Class, _: Token) -> Result<Posted> {
        Ok(Posted::Done)
    }
}

struct Silent;

impl Logger for Silent {
    fn log(_: Level, _: &str) {}
}

const SOUND: Table = Table::memory_engine::<Fragile>("fragile");

/// Links the sound table with some fields changed.
macro_rules! link {
    ($($field:ident: $value:expr),*) => {{
        extern "C" fn entry() -> *const Table {
            // What follows the table stands for the fields of a later version.
            #[repr(C)]
            struct Padded(Table, [u64; 8]);
            static TABLE: LazyLock<Padded> = LazyLock::new(|| Padded(Table { $($field: $value,)* ..SOUND }, [!0; 8]));
            (&raw const *TABLE).cast()
        }
        // SAFETY: every function in the table keeps the ABI.
        unsafe { Plugin::link(entry) }
    }};
}

fn open(plugin: Result<Plugin>) -> host::Port {
    plugin.unwrap().discover::<Silent>(&[]).unwrap().remove(0).domain.unwrap().open_port().unwrap()
}

fn copy_nothing(port: &mut host::Port) -> std::result::Result<Posted, Code> {
    // SAFETY: there are no pieces.
    unsafe { port.copy(&[], &Class::HOST, &Class::HOST, 1) }.map_err(|error| error.code())
}

#[track_caller]
fn assert_refused(plugin: Result<Plugin>, words: &[&str]) {
    let error = plugin.err().expect("the plugin is refused");
    assert!(words.iter().all(|word| error.text().contains(word)), "{error}");
}

#[test]
fn a_shorter_table_loads_and_lacks_what_lies_beyond_it() {
    let mut port = open(link!(size: offset_of!(Table, copy) as u32, layouts: Array::new(&[])));
    assert_eq!(port.arm(), Ok(Armed::Busy));
    assert_eq!(copy_nothing(&mut port), Err(Code::Unsupported));
}

#[test]
fn a_rust_plugin_of_the_first_version_loads_and_says_what_it_lacks() {
    const FIRST_LAYOUT: Array<*const c_void> = Array { count: 1, ..SOUND.layouts };
    let mut port = open(link!(minor: 0, size: offset_of!(Table, dial_from) as u32, layouts: FIRST_LAYOUT));
    let address = "127.0.0.1:1".parse().unwrap();
    for error in [port.dial_from(address, address).unwrap_err(), port.local_address(0).unwrap_err()] {
        assert!(error.code() == Code::Unsupported && error.text().contains("local"), "{error}");
    }
}

#[test]
fn a_longer_table_of_a_later_minor_version_loads() {
    let mut port = open(link!(minor: abi::MINOR + 1, size: SOUND.size + 64));
    assert_eq!(copy_nothing(&mut port), Ok(Posted::Done));
}

#[test]
fn a_table_too_short_to_use_is_refused() {
    assert_refused(link!(size: offset_of!(Table, poll) as u32), &["lacks", "poll"]);
}

#[test]
fn a_newer_major_version_is_refused_with_both_versions() {
    let (theirs, ours) = (format!("version {}.3", abi::MAJOR + 1), format!("version {}", abi::MAJOR));
    assert_refused(link!(major: abi::MAJOR + 1, minor: 3), &[&theirs, &ours]);
}

#[test]
fn a_different_layout_is_refused() {
    const OTHER: &[*const c_void] = &[std::ptr::from_ref(<Event as StableAbi>::LAYOUT).cast()];
    assert_refused(link!(layouts: Array::new(OTHER)), &["laid out differently"]);
}

#[test]
fn a_file_that_is_no_plugin_is_refused_with_the_reason() {
    // SAFETY: of these files only the C library's mathematics can be loaded, which does no harm.
    let load = |file: &str| unsafe { Plugin::load(Path::new(file), "fragile") };
    assert_refused(load(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")), &["Cargo.toml", "ELF"]);
    assert_refused(load(concat!(env!("CARGO_MANIFEST_DIR"), "/absent.so")), &["absent.so"]);
    assert_refused(load("libm.so.6"), &["laneway_plugin_fragile"]);
}

#[test]
fn a_panic_becomes_an_error() {
    let mut port = open(link!());
    let error = port.poll(&mut [Event::NONE; 8], false).unwrap_err();
    assert_eq!((error.code(), error.text()), (Code::Failed, "the plugin panicked: no use for 8 events"));
    assert_eq!(copy_nothing(&mut port), Ok(Posted::Done));
}
