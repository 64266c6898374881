//! The declarations that datagrams add, against the real header.

use std::process::Command;

use laneway_verbs::datagram::FACTS;
use laneway_verbs::sys::assertions;

#[test]
#[ignore = "needs libibverbs-dev"]
fn what_datagrams_declare_matches_the_header() {
    let source = concat!(env!("CARGO_TARGET_TMPDIR"), "/datagram_facts.c");
    std::fs::write(source, format!("#include <infiniband/verbs.h>\n{}", assertions(&FACTS.concat()))).unwrap();
    let output = Command::new("cc").args(["-fsyntax-only", source]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
