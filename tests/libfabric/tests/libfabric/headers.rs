//! The bindings against the real headers.

use std::io::Write;
use std::process::{Command, Stdio};

use laneway_libfabric::sys::FACTS;
use laneway_verbs::sys::{Fact, assertions};

use crate::setup::installed;

/// What the C compiler has against these facts.
fn objections(facts: &[Fact]) -> Option<String> {
    let mut command = Command::new("cc");
    command.args(["-fsyntax-only", "-x", "c", "-", "-I"]).arg(installed("libfabric-headers/include"));
    let mut compiler = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let headers = ["cm", "endpoint", "errno", "rma"].map(|name| format!("#include <rdma/fi_{name}.h>\n")).concat();
    compiler.stdin.take().unwrap().write_all((headers + &assertions(facts)).as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
#[ignore = "needs libfabric's headers"]
fn every_size_offset_and_constant_matches_the_headers() {
    // Rust cannot give this field its name.
    let kind = Fact::Field("fi_ep_attr", "type", std::mem::offset_of!(laneway_libfabric::sys::fi_ep_attr, _type), 4);
    if let Some(objections) = objections(&[&FACTS.concat()[..], &[kind]].concat()) {
        panic!("{objections}");
    }
    for wrong in
        [Fact::Constant("FI_EP_RDM", 2), Fact::Size("fi_rma_iov", 16, &[]), Fact::Field("fid_mr", "key", 24, 8)]
    {
        assert!(objections(&[wrong]).is_some(), "{wrong:?} went unnoticed");
    }
}
