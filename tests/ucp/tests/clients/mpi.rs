//! MPI libraries, OpenSHMEM and UCC.

use laneway_ucp_tests::{on_laneway, shell};

/// MPICH otherwise keeps the messages within a host to itself.
const MPICH_ALL_ON_UCX: &str = r#"env MPIR_CVAR_NOLOCAL=1 PATH="$MPICH/bin:$PATH" mpiexec"#;

/// Runs mpi4py's tests on two ranks, but for those that are only slow, or that fail on UCX too.
fn mpi4py(launcher: &str, left_out: &str, passing_on_ucx: usize) {
    let script = format!(
        r#"laneway run -- {launcher} -n 2 python "$CLIENTS/mpi4py/test/main.py" -q -e test_spawn -e test_util_dtlib {left_out}"#
    );
    for text in on_laneway(400, 2, &script) {
        let numbers = |mark| {
            let after = text.split(mark).skip(1);
            after.filter_map(|rest| rest.split([' ', ')']).next()?.parse().ok()).collect::<Vec<usize>>()
        };
        // The other rank's output may come between the `OK` and this.
        let (ran, skipped) = (numbers("Ran "), numbers("(skipped="));
        assert!(ran.len() == 2 && skipped.len() == 2, "{text}");
        assert!(ran[0] - skipped[0].min(skipped[1]) >= passing_on_ucx, "ran {ran:?}, skipped {skipped:?}");
    }
}

#[test]
#[ignore = "needs Open MPI and mpi4py"]
fn mpi4py_passes_on_open_mpi() {
    let launcher = r#"env PATH="$OMPI/bin:$PATH" mpiexec --mca osc ucx"#;
    mpi4py(launcher, "-e test_ulfm -e test_util_sync -x TestIntercommCreateFromGroups", 1865);
}

#[test]
#[ignore = "needs MPICH and mpi4py"]
fn mpi4py_passes_on_mpich() {
    mpi4py(MPICH_ALL_ON_UCX, "-x testDistgraphcomm", 1976);
}

/// Builds a program, and runs it on `ranks`, each of which says that it is right.
fn every_rank_is_right(build: &str, ranks: usize, launch: &str) {
    for text in on_laneway(60, ranks, &format!("{build} -Wall -Wextra -Werror -o program; laneway run -- {launch}")) {
        assert_eq!(text.matches("is right").count(), ranks, "{text}");
    }
}

const FOR_OPEN_MPI: &str = r#"build "$OMPI" "$PROGRAMS/collectives.c" -lmpi"#;

#[test]
#[ignore = "needs Open MPI"]
fn four_ranks_of_open_mpi_reduce() {
    every_rank_is_right(FOR_OPEN_MPI, 4, r#""$OMPI/bin/mpiexec" -n 4 --mca osc ucx ./program"#);
}

#[test]
#[ignore = "needs MPICH"]
fn four_ranks_of_mpich_reduce() {
    let build = r#"build "$MPICH" "$PROGRAMS/collectives.c" -lmpi"#;
    every_rank_is_right(build, 4, &format!("{MPICH_ALL_ON_UCX} -n 4 ./program"));
}

#[test]
#[ignore = "needs Debian's MPI libraries"]
fn debians_open_mpi_and_mpich_reduce() {
    let build = |mpi| format!(r#"mpicc.{mpi} "$PROGRAMS/collectives.c""#);
    every_rank_is_right(&build("openmpi"), 4, "mpiexec.openmpi -n 4 --mca osc ucx ./program");
    every_rank_is_right(&build("mpich"), 2, "mpiexec.mpich -n 2 ./program");
}

#[test]
#[ignore = "needs MPICH"]
fn the_ranks_of_mpich_share_their_host_and_receive_from_any_source() {
    let script = r#"build "$MPICH" -Wall -Wextra -Werror "$PROGRAMS/any_source.c" -lmpi -o program
        laneway run -- "$MPICH/bin/mpiexec" -n 2 ./program"#;
    let text = shell(60, &[("LANEWAY_LOG", "info")], script);
    assert_eq!(["is right", "libucp is Laneway"].map(|words| text.matches(words).count()), [2, 2], "{text}");
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_finalizes_after_a_send_that_nobody_receives() {
    every_rank_is_right(r#"build "$OMPI" "$PROGRAMS/unreceived.c" -lmpi"#, 2, r#""$OMPI/bin/mpiexec" -n 2 ./program"#);
}

/// The program is named as Open MPI allows and a shell does not: without its folder, which is not on the path.
#[test]
#[ignore = "needs both versions of Open MPI"]
fn a_program_has_the_same_name_and_one_sided_component_as_without_laneway() {
    for (build, launcher) in [("mpicc.openmpi", "mpiexec.openmpi"), (r#"build "$OMPI""#, r#""$OMPI/bin/mpiexec""#)] {
        let build = format!(r#"{build} -Wall -Wextra -Werror "$PROGRAMS/windows.c" -lmpi -o program"#);
        let seen = |text: &str| text.lines().find_map(|line| Some(line.split_once("seen: ")?.1.to_owned()));
        let without = seen(&shell(60, &[], &format!("{build}; {launcher} -n 2 program"))).unwrap();
        for text in on_laneway(60, 2, &format!("{build}; laneway run -- {launcher} -n 2 program")) {
            assert_eq!((seen(&text).as_ref(), text.matches("is right").count()), (Some(&without), 2), "{text}");
        }
    }
}

#[test]
#[ignore = "needs both versions of Open MPI"]
fn a_user_who_chooses_another_pml_gets_it() {
    for (build, launcher) in [("mpicc.openmpi", "mpiexec.openmpi"), (r#"build "$OMPI""#, r#""$OMPI/bin/mpiexec""#)] {
        let run = format!("laneway run -- {launcher} -n 2 $option ./program collectives-only");
        let script = format!(
            r#"{build} "$PROGRAMS/collectives.c" -lmpi -o program
            option="--mca pml ob1"; {run}
            mkdir .openmpi; echo "pml = ob1" >.openmpi/mca-params.conf
            option=; {run}"#
        );
        let text = shell(60, &[("LANEWAY_LOG", "info")], &script);
        assert!(text.matches("is right").count() == 4 && !text.contains("an endpoint sent"), "{text}");
    }
}

/// Open MPI's own messages go another way here, so whatever Laneway carries is UCC's.
#[test]
#[ignore = "needs Open MPI and UCC"]
fn four_ranks_reduce_through_ucc() {
    let launch = r#""$OMPI/bin/mpiexec" -n 4 --mca pml ob1 --mca osc sm --mca coll_ucc_enable 1 \
        --mca coll_ucc_priority 100 -x UCC_TLS=ucp -x UCC_COLL_TRACE=info ./program collectives-only | tee trace
        grep -q 'Allreduce.*TL_UCP' trace
        grep -q 'Reduce_scatter.*TL_UCP' trace"#;
    every_rank_is_right(&format!("set -o pipefail; {FOR_OPEN_MPI}"), 4, launch);
}

#[test]
#[ignore = "needs Open MPI"]
fn an_openshmem_program_runs() {
    let build = r#"build "$OMPI" "$PROGRAMS/shmem.c" -loshmem -lmpi"#;
    every_rank_is_right(build, 2, r#""$OMPI/bin/oshrun" -n 2 ./program"#);
}

#[test]
#[ignore = "needs MPICH and the OSU benchmarks"]
fn the_osu_benchmarks_validate() {
    let tests = [
        "pt2pt/osu_latency",
        "pt2pt/osu_bw",
        "pt2pt/osu_bibw",
        "pt2pt/persistent/osu_bw_persistent",
        "collective/osu_allreduce",
        "collective/osu_alltoall",
        "collective/osu_ibcast",
        "one-sided/osu_acc_latency",
    ];
    let run = |test| {
        let program = format!("$MPICH/libexec/osu-micro-benchmarks/mpi/{test}");
        format!("laneway run -- {MPICH_ALL_ON_UCX} -n 2 \"{program}\" --validation -m 4:1048576 -i 2 -x 1\n")
    };
    for text in on_laneway(120, 2 * tests.len(), &tests.map(run).concat()) {
        let largest = text.lines().filter(|line| line.starts_with("1048576 "));
        assert_eq!(largest.filter(|line| line.to_lowercase().contains("pass")).count(), tests.len(), "{text}");
        assert!(!text.to_lowercase().contains("fail"), "{text}");
    }
}

#[test]
#[ignore = "needs both versions of Open MPI"]
fn open_mpi_passes_the_library_to_ranks_on_another_host() {
    let script = r#"add_host_elsewhere
        mkdir .openmpi .pmix
        echo 'orte_fork_agent = env MINE=kept' >.openmpi/mca-params.conf
        echo 'pmdl_ompi_include_envars = OMPI_*,MINE' >.pmix/mca-params.conf
        for launcher in mpiexec.openmpi "$OMPI/bin/mpiexec"; do
            MINE=kept laneway run -- "$launcher" -x HOME -H localhost,elsewhere -n 2 \
                sh -c 'grep -m 1 libucp /proc/$$/maps && echo "chose $OMPI_MCA_pml, $MINE"'
        done"#;
    let text = shell(60, &[], script);
    assert_eq!((text.matches("release/libucp.so").count(), text.matches("chose ucx, kept").count()), (4, 4), "{text}");
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn a_stuck_rank_says_why_in_mpis_own_terms_and_the_job_leaves_a_report() {
    for (prefix, launch) in [("$OMPI", r#""$OMPI/bin/mpiexec""#), ("$MPICH", MPICH_ALL_ON_UCX)] {
        let script = format!(
            r#"build "{prefix}" "$PROGRAMS/wrong_tag.c" -lmpi -Wall -Wextra -Werror -o program
            laneway run --report -- {launch} -n 2 ./program &
            until [[ -s pid ]]; do sleep 0.01; done
            laneway why "$(<pid)"; laneway top --interval 0.1; touch go; wait $!"#
        );
        let text = shell(60, &[], &script);
        let has_line = |parts: &[&str]| text.lines().any(|line| parts.iter().all(|part| line.contains(part)));
        assert!(has_line(&["receive of 4 B, MPI tag 2, source any, context 0"]), "{text}");
        assert!(has_line(&["message of 4 B from rank 0 (pid ", "MPI tag 1, source 0, context 0"]), "{text}");
        assert!(has_line(&["rank 0 (pid ", "mm/"]) && has_line(&["laneway: 2 processes sent "]), "{text}");
        assert!(has_line(&["laneway:   mm/", " sent, "]) && !text.contains("WARN"), "{text}");
    }
}
