//! Open MPI's collectives, on Laneway's libucc.

use std::collections::BTreeSet;

use laneway_ucp_tests::shell;

use crate::ucc_abi::{CONSTANTS, LAYOUTS};

/// Every kind that libucc has. `laneway run` turns on only some.
const KINDS: &str =
    "barrier allreduce reduce reduce_scatter reduce_scatter_block bcast gather scatter allgather allgatherv alltoall";

#[test]
#[ignore = "needs UCC's headers"]
fn every_size_offset_and_constant_is_that_of_the_headers() {
    let claim =
        |(fact, value): &(&str, i128)| format!("_Static_assert(({}) == {value}, \"\");\n", fact.replace("r#", ""));
    let claims: String = CONSTANTS.iter().chain(LAYOUTS).map(claim).collect();
    shell(60, &[("CLAIMS", &claims)], r#"echo "$CLAIMS" | build "$OMPI" -include ucc/api/ucc.h -fsyntax-only -x c -"#);
}

#[test]
#[ignore = "needs UCC's headers"]
fn the_library_has_uccs_name_and_exports_its_public_functions_and_nothing_else() {
    let names = |script| shell(60, &[], script).lines().map(String::from).collect::<BTreeSet<_>>();
    let declared = names(
        r#"echo '#include <ucc/api/ucc.h>' >all.c
        build "$OMPI" -fsyntax-only -aux-info declared all.c
        grep '/ucc/api/.* extern ' declared | grep -o 'ucc_[a-z0-9_]* (' | tr -d ' ('"#,
    );
    assert!(declared.contains("ucc_collective_post"));
    assert_eq!(names(r#"nm --dynamic --defined-only --format=just-symbols "$BUILD/libucc.so""#), declared);
    assert!(shell(60, &[], r#"readelf --dynamic "$BUILD/libucc.so""#).contains("soname: [libucc.so.1]"));
}

/// Runs a program on `ranks`, which must all be right, and returns the log.
fn run(source: &str, ranks: usize, variables: &[(&str, &str)], before: &str, part: &str) -> String {
    let script = format!(
        r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS/{source}.c" -lmpi -o program
        {before} laneway run -- "$OMPI/bin/mpiexec" -n {ranks} ./program {part}"#
    );
    let text = shell(120, &[variables, &[("LANEWAY_LOG", "info")]].concat(), &script);
    assert!(text.matches("is right").count() >= ranks && text.matches("libucc is Laneway").count() >= ranks, "{text}");
    assert!(!text.contains(" WARN ") && !text.contains(" ERROR "), "{text}");
    text
}

/// The fewest collectives that a rank has said that it ran.
fn ran(text: &str) -> usize {
    text.split("libucc ran ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).min().unwrap()
}

fn every_kind() -> String {
    KINDS.split(' ').map(|kind| format!("{kind},i{kind}")).collect::<Vec<_>>().join(",")
}

fn with_every_kind(ranks: usize, part: &str) -> String {
    run("every_collective", ranks, &[("OMPI_MCA_coll_ucc_cts", &every_kind())], "", part)
}

#[test]
#[ignore = "needs Open MPI"]
fn every_collective_is_right_in_every_form() {
    for ranks in [2, 3, 6] {
        assert!(ran(&with_every_kind(ranks, "")) > 5100);
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn threads_run_collectives_at_once() {
    assert!(ran(&with_every_kind(3, "threads")) > 100);
}

#[test]
#[ignore = "needs Open MPI"]
fn ten_thousand_communicators_need_no_more_descriptors_than_a_few() {
    assert!(ran(&run("every_collective", 3, &[], "ulimit -n 200;", "communicators")) > 10_000);
}

#[test]
#[ignore = "needs Open MPI"]
fn ranks_may_differ_in_their_datatypes_in_working_in_place_and_in_their_jobs() {
    run("every_collective", 3, &[], "", "datatypes");
    assert_eq!(run("every_collective", 2, &[], "", "spawn").matches("is right").count(), 3);
}

#[test]
#[ignore = "needs Open MPI"]
fn a_rank_may_compute_for_long_after_it_has_begun_to_connect() {
    assert!(ran(&run("every_collective", 3, &[("LANEWAY_HANDSHAKE_TIMEOUT", "300ms")], "", "computing")) > 0);
}

#[test]
#[ignore = "needs Open MPI"]
fn a_failed_collective_ends_the_job_and_names_its_cause() {
    let script = r#"build "$OMPI" "$PROGRAMS/every_collective.c" -lmpi -o program
        laneway run -- "$OMPI/bin/mpiexec" -n 3 ./program mismatch || echo "ended with $?""#;
    let text = shell(60, &[], script);
    assert!(text.contains("called allreduce (sum) of 2 i32") && text.contains("ended with 1"), "{text}");
    assert!(!text.contains("is right"), "{text}");
}

#[test]
#[ignore = "needs Open MPI"]
fn without_shared_memory_open_mpi_runs_its_own() {
    assert_eq!(ran(&run("every_collective", 3, &[("UCX_TLS", "tcp,self")], "", "threads")), 0);
}

#[test]
#[ignore = "needs Open MPI, and the stand-in CUDA driver beside this test"]
fn some_ranks_buffers_may_be_on_a_device() {
    let stand_in = std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
    let before = format!(r#"ln -s {stand_in:?} libcuda.so.1; LD_LIBRARY_PATH=$PWD"#);
    assert!(ran(&run("device_reductions", 4, &[("OMPI_MCA_accelerator", "null")], &before, "")) >= 12);
}

#[test]
#[ignore = "needs Open MPI and mpi4py"]
fn mpi4pys_collectives_pass() {
    let script =
        r#"PATH=$OMPI/bin:$PATH laneway run -- mpiexec -n 3 python "$CLIENTS/mpi4py/test/main.py" -q -i test_cco_"#;
    let text = shell(300, &[("OMPI_MCA_coll_ucc_cts", &every_kind()), ("LANEWAY_LOG", "info")], script);
    assert!(ran(&text) > 10_000, "{text}");
}
