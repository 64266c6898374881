//! The bindings against the real headers.

use std::io::Write;
use std::process::{Command, Stdio};

use laneway_verbs::sys::assertions;

#[test]
#[ignore = "needs libibverbs-dev"]
fn every_size_offset_and_constant_matches_the_header() {
    let facts = [&laneway_mlx5::sys::FACTS.concat(), crate::client::builders::FACTS].concat();
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    write!(compiler.stdin.take().unwrap(), "#include <infiniband/mlx5dv.h>\n{}", assertions(&facts)).unwrap();
    assert!(compiler.wait().unwrap().success(), "the compiler has printed its objections");
}
