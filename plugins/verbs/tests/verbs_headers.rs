//! The bindings against the real headers.

use std::io::Write;
use std::process::{Command, Stdio};

use laneway_verbs::sys::{FACTS, Fact, Library, assertions, ibv_port_attr};

/// What the C compiler has against these facts.
fn objections(facts: &[Fact]) -> Option<String> {
    let mut command = Command::new("cc");
    let mut compiler =
        command.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let source = format!("#include <infiniband/verbs.h>\n{}", assertions(facts));
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn every_size_offset_and_constant_matches_the_header() {
    let mut facts = FACTS.concat();
    if !std::fs::read_to_string("/usr/include/infiniband/verbs.h").unwrap().contains("active_speed_ex") {
        // An older header ends the structure where this field starts.
        facts.retain(|fact| !matches!(fact, Fact::Field(_, "active_speed_ex", ..)));
        facts.push(Fact::Size("ibv_port_attr", std::mem::offset_of!(ibv_port_attr, active_speed_ex), &[]));
    }
    if let Some(objections) = objections(&facts) {
        panic!("{objections}");
    }
    for wrong in [Fact::Constant("IBV_QPS_RTS", 2), Fact::Size("ibv_sge", 8, &[]), Fact::Field("ibv_sge", "lkey", 8, 4)]
    {
        assert!(objections(&[wrong]).is_some(), "{wrong:?} went unnoticed");
    }
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn the_library_has_every_function() {
    let library = Library::get().unwrap();
    assert!(library.ibv_is_fork_initialized.is_some());
    assert!(library.ibv_reg_mr_iova2.is_some());
    assert!(library.ibv_reg_dmabuf_mr.is_some());
    assert!(library._ibv_query_gid_ex.is_some());
}
