//! Plugins that are built outside the workspace.

use std::path::Path;

use laneway::Class;
use laneway_install_tests::{assert_says, installed, quoted, unpacked};
use laneway_testing::finish;
use laneway_testing::pair::worker;
use libloading::{Library, Symbol};

use crate::common::{Holding, Host, Memory, carry_everything};
use crate::from_git::{URL, building, steps};

#[test]
#[ignore = "needs a release build and pkg-config"]
fn a_transport_in_c_goes_from_an_empty_folder_to_carrying_traffic() {
    let output = installed().run(&quoted("docs/plugins.md", "A transport in C", "sh"));
    assert_says(&output, &["\nacme conforms: ", "eager acme/sockets frames"]);
}

/// Memory of the pretend accelerator, by the calls that its library has for programs.
struct Toy {
    driver: &'static Library,
    address: u64,
    length: usize,
}

impl Toy {
    /// # Safety
    /// `F` must be the function's type.
    unsafe fn call<F>(driver: &'static Library, name: &str) -> Symbol<'static, F> {
        // SAFETY: the caller vouches for the type.
        unsafe { driver.get(name.as_bytes()) }.unwrap()
    }

    fn holding(driver: &'static Library, bytes: &[u8]) -> Box<dyn Memory> {
        let length = bytes.len();
        // SAFETY: these are the functions' types, and the bytes have that length.
        unsafe {
            let address = Toy::call::<extern "C" fn(usize) -> u64>(driver, "toy_allocate")(length);
            assert!(Toy::call::<extern "C" fn(u64, *const u8, usize) -> bool>(driver, "toy_write")(
                address,
                bytes.as_ptr(),
                length
            ));
            Box::new(Toy { driver, address, length })
        }
    }
}

impl Memory for Toy {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    fn load(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        // SAFETY: this is the function's type.
        let read = unsafe { Toy::call::<extern "C" fn(*mut u8, u64, usize) -> bool>(self.driver, "toy_read") };
        assert!(read(bytes.as_mut_ptr(), self.address, self.length));
        bytes
    }
}

impl Drop for Toy {
    fn drop(&mut self) {
        // SAFETY: this is the function's type.
        unsafe { Toy::call::<extern "C" fn(u64)>(self.driver, "toy_free")(self.address) };
    }
}

fn assert_staged(plugins: &Path) {
    // SAFETY: this is the example, which does nothing as it loads.
    let driver = &*Box::leak(Box::new(unsafe { Library::new(plugins.join("liblaneway_toy.so")) }.unwrap()));
    let (toy, host): (Holding, Holding) = (&|bytes| Toy::holding(driver, bytes), &Host::holding);
    for transport in ["mm", "tcp"] {
        let settings = [("plugin_path", plugins.to_str().unwrap()), ("transports", &format!("{transport},toy"))];
        let (near, far) = (worker(&settings), worker(&settings));
        for (source, sink) in [(toy, toy), (toy, host), (host, toy)] {
            carry_everything(&near, &far, transport, source, sink);
        }
        let endpoint = near.connect(&far.address()).unwrap();
        finish!([&near, &far], endpoint.connected()).unwrap();
        let routes = format!("{:?}", endpoint.explain(Class::named("toy"), Class::named("toy")).unwrap().thresholds);
        assert_says(&routes, &["toy to host", "toy from host", &format!("{transport}/")]);
    }
}

#[test]
#[ignore = "needs a release build, pkg-config, git and the registry"]
fn a_memory_engine_in_rust_gets_staged_transfers_and_is_refused_with_another_layout() {
    let folder = unpacked(building());
    assert_says(&folder.run(&steps("docs/plugins.md", "A memory engine in Rust")), &["\ntoy conforms: "]);
    assert_staged(&folder.path("laneway-toy/target/debug"));

    // Two fields of one size change places, deep in the ABI.
    let refusal = folder.run(&format!(
        "git clone -q {:?} fork
        sed -i 's/pub min_size/pub swap/; s/pub max_size/pub min_size/; s/pub swap/pub max_size/' fork/plugin-api/src/abi/capability.rs
        cd fork/examples/plugins/toy; cargo build
        laneway conform target/debug/liblaneway_toy.so || echo \"status $?\"",
        *URL
    ));
    assert_says(&refusal, &["is refused", "laid out differently", "status 1"]);
}
