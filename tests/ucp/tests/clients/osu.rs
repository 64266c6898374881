//! OSU's collectives, which check their own results, on Open MPI and Laneway's libucc.
//!
//! The binaries are built for MPICH, so `mpich_on_open_mpi.c` stands where they look for that.

use laneway_ucp_tests::shell;

const RANKS: usize = 3;

/// Runs a benchmark, of which libucc must run at least `least` collectives at every rank, and returns the output.
fn run(name: &str, options: &str, least: usize) -> String {
    // The table goes to a file, so that no line of the log lands inside a row.
    let script = format!(
        r#"folder=libexec/osu-micro-benchmarks/mpi/collective
        mkdir -p lib $folder
        cp "$CLIENTS/osu/$folder/osu_{name}" $folder
        build "$OMPI" -Wall -Wextra -Werror -shared -fPIC "$PROGRAMS/mpich_on_open_mpi.c" -lmpi -o lib/libmpi.so.0
        trap 'cat table' EXIT
        laneway run -- "$OMPI/bin/mpiexec" -n {RANKS} $folder/osu_{name} {options} >table"#
    );
    let text = shell(60, &[("LANEWAY_LOG", "info")], &script);
    let counts = text.split("libucc ran ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap());
    assert_eq!(counts.filter(|count: &usize| *count >= least).count(), RANKS, "{text}");
    assert!(!text.contains(" WARN ") && !text.contains(" ERROR "), "{text}");
    text
}

fn validate(names: &str, options: &str) {
    let sizes: Vec<usize> = (2..=18).map(|power| 1 << power).collect();
    let options = format!("--validation -m 4:262144 -i 2 -x 1 -u 1 {options}");
    for name in names.split_whitespace() {
        // OSU has barriers at each size, so libucc runs that many even where it leaves the collective to Open MPI.
        let text = run(name, &options, sizes.len());
        let rows = text.lines().filter(|line| line.ends_with(" Pass"));
        let passed: Vec<usize> = rows.map(|row| row.split(' ').next().unwrap().parse().unwrap()).collect();
        assert_eq!(passed, sizes, "{text}");
    }
}

#[test]
#[ignore = "needs Open MPI and the OSU benchmarks"]
fn blocking_collectives_validate() {
    validate("allreduce reduce reduce_scatter reduce_scatter_block bcast alltoall alltoallv", "");
    validate("allgather allgatherv gather gatherv scatter scatterv", "");
}

#[test]
#[ignore = "needs Open MPI and the OSU benchmarks"]
fn collectives_that_do_not_block_validate() {
    validate("iallreduce ireduce_scatter_block ibcast ialltoall iallgatherv", "");
}

#[test]
#[ignore = "needs Open MPI and the OSU benchmarks"]
fn collectives_in_place_validate() {
    validate("allreduce allgather", "--in-place");
}

/// A barrier has no result to validate.
#[test]
#[ignore = "needs Open MPI and the OSU benchmarks"]
fn barriers_run_on_libucc() {
    run("barrier", "-i 100 -x 1", 100);
    // Two loops start one each time, and the first has a blocking barrier too, which must not pass for them.
    run("ibarrier", "-i 100 -x 1", 200);
}
