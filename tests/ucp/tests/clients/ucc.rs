//! Open MPI's collectives, on Laneway's libucc.

use std::collections::BTreeSet;

use laneway_ucp_tests::shell;

use crate::ucc_abi::{CONSTANTS, LAYOUTS};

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
fn the_library_has_uccs_name_and_exports_only_its_public_functions_and_some_of_open_mpis() {
    let names = |script| shell(60, &[], script).lines().map(String::from).collect::<BTreeSet<_>>();
    let declared = names(
        r#"echo '#include <ucc/api/ucc.h>' >all.c
        build "$OMPI" -fsyntax-only -aux-info declared all.c
        grep '/ucc/api/.* extern ' declared | grep -o 'ucc_[a-z0-9_]* (' | tr -d ' ('"#,
    );
    assert!(declared.contains("ucc_collective_post"));
    let exported = names(r#"nm --dynamic --defined-only --format=just-symbols "$BUILD/libucc.so""#);
    let (entries, own): (BTreeSet<_>, _) = exported.into_iter().partition(|name| name.starts_with("mca_coll_ucc_"));
    assert_eq!(own, declared);
    assert!(entries.is_subset(&names(r#"nm --dynamic --format=just-symbols "$OMPI/lib/libmpi.so""#)));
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

#[test]
#[ignore = "needs Open MPI"]
fn every_collective_is_right_in_every_form() {
    for ranks in [2, 3, 6] {
        assert!(ran(&run("every_collective", ranks, &[], "", "")) > 5100);
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn threads_run_collectives_at_once() {
    assert!(ran(&run("every_collective", 3, &[], "", "threads")) > 50);
}

#[test]
#[ignore = "needs Open MPI"]
fn ten_thousand_communicators_need_no_more_descriptors_than_a_few() {
    assert!(ran(&run("every_collective", 3, &[], "ulimit -n 200;", "communicators")) > 5000);
}

#[test]
#[ignore = "needs Open MPI"]
fn ranks_may_differ_in_their_datatypes_and_in_working_in_place() {
    // In each of seven rounds, it serves eight calls with long blocks and four with short ones. Two more follow.
    assert_eq!(ran(&run("other_datatypes", 3, &[], "", "")), 7 * (8 + 4) + 2);
    run("other_datatypes", 4, &[], "", "between-groups");
    // Where Open MPI keeps its own functions, as when libucc is not preloaded, none of those calls is served.
    let unloaded = r#"ln -s "$BUILD/libucc.so" libucc.so.1
        build "$OMPI" "$PROGRAMS/other_datatypes.c" -lmpi -Wl,--no-as-needed,-rpath,"$PWD" ./libucc.so.1 -o program
        "$OMPI/bin/mpiexec" -n 3 --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 ./program"#;
    let text = shell(60, &[("LANEWAY_LOG", "info")], unloaded);
    assert_eq!((ran(&text), text.matches("is right").count()), (0, 3), "{text}");
}

#[test]
#[ignore = "needs Open MPI"]
fn a_communicator_may_span_jobs() {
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
    // As Python does, the second program loads MPI so that nothing else in the process sees it.
    let loader = r#"int main(int count, char **words) {
        return ((int (*)(int, char **))dlsym(dlopen("./module.so", RTLD_NOW | RTLD_LOCAL), "main"))(count, words);
    }"#;
    for build in [
        r#"build "$OMPI" "$PROGRAMS/every_collective.c" -lmpi -o program"#,
        r#"build "$OMPI" "$PROGRAMS/every_collective.c" -lmpi -shared -fPIC -o module.so
        echo "$LOADER" | cc -include dlfcn.h -x c - -o program"#,
    ] {
        let script =
            format!(r#"{build}; laneway run -- "$OMPI/bin/mpiexec" -n 3 ./program mismatch || echo "ended with $?""#);
        let text = shell(60, &[("LOADER", loader)], &script);
        assert!(text.contains("called allreduce (sum) of 2 i32") && text.contains("ended with 1"), "{text}");
        assert!(!text.contains("is right"), "{text}");
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn without_shared_memory_open_mpi_runs_its_own() {
    assert_eq!(ran(&run("every_collective", 3, &[("UCX_TLS", "tcp,self")], "", "threads")), 0);
}

/// Runs `device_reductions.c` on four ranks, which share a GPU of the stand-in driver.
fn on_the_stand_in(part: &str) -> String {
    let stand_in = std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
    let script = format!(
        r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS/device_reductions.c" -lmpi -o program
        ln -s {stand_in:?} libcuda.so.1
        LD_LIBRARY_PATH=$PWD laneway run -- "$OMPI/bin/mpiexec" -n 4 ./program {part} || echo "ended with $?""#
    );
    shell(120, &[("OMPI_MCA_accelerator", "null"), ("LANEWAY_LOG", "info")], &script)
}

#[test]
#[ignore = "needs Open MPI, and the stand-in CUDA driver beside this test"]
fn buffers_may_be_on_a_device_on_some_ranks_or_on_all() {
    let text = on_the_stand_in("");
    assert!(text.matches("is right").count() == 4 && !text.contains(" WARN ") && ran(&text) > 600, "{text}");
    // The last allreduce is all on the device, and one kernel of the first rank's.
    assert!(text.contains("rank 0 launched 1 ") && text.matches(" launched 0 ").count() == 3, "{text}");
}

#[test]
#[ignore = "needs Open MPI, and the stand-in CUDA driver beside this test"]
fn a_failed_kernel_is_logged_once_by_each_rank_and_ends_the_job() {
    let text = on_the_stand_in("failing");
    for rank in 0..4 {
        assert_eq!(
            text.matches(&format!("a group has failed on rank {rank}: rank 0 failed: cannot reduce")).count(),
            1,
            "{text}"
        );
    }
    assert!(
        text.matches(" ERROR ").count() == 4 && text.contains("ended with 1") && !text.contains("is right"),
        "{text}"
    );
}

#[test]
#[ignore = "needs Open MPI and a GPU"]
fn real_gpu_buffers_are_reduced() {
    assert!(ran(&run("device_reductions", 4, &[], "", "")) > 600);
}

/// The other host is a network namespace, behind an `ssh` that enters it. Ranks are placed on the two in turn.
#[test]
#[ignore = "needs Open MPI"]
fn ranks_on_two_hosts_combine_within_each_first() {
    let script = r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS/every_collective.c" -lmpi -o program
        unshare --net --uts sleep 200 &
        while [[ $(readlink /proc/$!/ns/net) == $(readlink /proc/$$/ns/net) ]]; do sleep 0.01; done
        far="nsenter --net --uts --target $!"
        ip link add eth0 type veth peer name eth0 netns $!
        ip address add 192.0.2.1/24 dev eth0 && ip link set eth0 up
        $far sh -c 'hostname elsewhere; ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up; ip link set lo up'
        printf '%s\n' '#!/bin/sh' 'while [ "$1" != elsewhere ]; do shift; done; shift' "exec $far sh -c \"\$*\"" >ssh
        chmod +x ssh
        crossed() { awk '$1 == "eth0:" { print $2 + $10 }' /proc/net/dev; }
        export PATH=$PWD:$PATH UCX_NET_DEVICES=eth0
        job="laneway run -- $OMPI/bin/mpiexec -H localhost:2,elsewhere:2 -n 4 --map-by node:oversubscribe --bind-to none ./program"
        $job
        before=$(crossed)
        $job long
        echo "crossed $((($(crossed) - before) >> 20)) MiB""#;
    let text = shell(180, &[("LANEWAY_LOG", "info")], script);
    // Ten sums of 4 MiB cross once each way.
    assert!(text.matches("is right").count() == 8 && text.contains("crossed 80 MiB"), "{text}");
}

#[test]
#[ignore = "needs Open MPI and mpi4py"]
fn mpi4pys_collectives_pass() {
    let script =
        r#"PATH=$OMPI/bin:$PATH laneway run -- mpiexec -n 3 python "$CLIENTS/mpi4py/test/main.py" -q -i test_cco_"#;
    let text = shell(300, &[("LANEWAY_LOG", "info")], script);
    assert!(ran(&text) > 10_000, "{text}");
}
