//! Reading a rank, a size and an address from what a launcher has put in the environment.

use laneway::inspect::LAUNCHERS;

/// Ports that follow from a job's name lie here, below those that Linux gives to outgoing connections.
const PORTS: std::ops::Range<u64> = 20_000..30_000;
/// A job has this many, evenly spread. Rank 0 takes the first that no other program has.
const PORTS_OF_A_JOB: u64 = 4;

/// Variables that are the same for all ranks of a launch, and differ between launches.
const JOB_NAMES: [&str; 5] =
    ["TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID"];

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Launch {
    /// Rank 0 listens at one of them. There is at least one.
    pub addresses: Vec<String>,
    pub rank: usize,
    pub size: usize,
    pub job: u64,
}

impl Launch {
    pub fn read(address: Option<&str>, variable: Variables) -> Result<Launch, String> {
        let found = LAUNCHERS.iter().find_map(|names| Some((names, variable(names[0])?, variable(names[1])?)));
        let (names, rank, size) = found.ok_or(
            "no launcher has set a rank and a size; start the program with srun, mpiexec or torchrun, \
             or set RANK, WORLD_SIZE and LANEWAY_JOIN_ADDRESS",
        )?;
        let (rank, size) = (number(names[0], &rank)?, number(names[1], &size)?);
        let launch = |addresses, job| Ok(Launch { addresses, rank, size, job });
        if let Some(address) = address {
            return launch(vec![address.into()], 0);
        }
        if let Some((host, port)) = variable("MASTER_ADDR").zip(variable("MASTER_PORT")) {
            // PyTorch's own store listens on the port itself.
            let port = number::<u16>("MASTER_PORT", &port)?.checked_add(1).unwrap_or(u16::MAX - 1);
            return launch(vec![join(&host, port.into())], 0);
        }
        let is_local =
            size == 1 || (!names[2].is_empty() && variable(names[2]).is_some_and(|it| it.parse() == Ok(size)));
        let nodes =
            if names[0] == "SLURM_PROCID" || names[0] == "PMI_RANK" { variable("SLURM_STEP_NODELIST") } else { None };
        let nodes = nodes.or_else(|| variable("SLURM_JOB_NODELIST")).or_else(|| variable("SLURM_NODELIST"));
        let host = if is_local { Some("127.0.0.1".into()) } else { nodes.as_deref().map(first_node) };
        let host =
            host.ok_or("the launcher does not say where rank 0 runs; set LANEWAY_JOIN_ADDRESS to its host:port")?;
        let mut job_name: Vec<_> = JOB_NAMES.iter().filter_map(|name| variable(name)).collect();
        if is_local && (job_name.is_empty() || names[0] == "PMI_RANK") {
            // MPICH names no job, but one process starts all the ranks on a host.
            job_name.push(std::os::unix::process::parent_id().to_string());
        }
        let job = crate::hash(0, job_name.join("\0").bytes());
        let span = PORTS.end - PORTS.start;
        let port = |at| PORTS.start + ((job >> 32) + at * span / PORTS_OF_A_JOB) % span;
        launch((0..PORTS_OF_A_JOB).map(|at| join(&host, port(at))).collect(), job)
    }
}

fn number<T: std::str::FromStr>(name: &str, text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|_| format!("{name} is {text:?}, which is not a whole number in range"))
}

fn join(host: &str, port: u64) -> String {
    if host.contains(':') && !host.starts_with('[') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// The first name in one of Slurm's lists, such as `rack[2-3]n[07,09-12],other`.
fn first_node(list: &str) -> String {
    let (mut name, mut is_in_range, mut is_skipping) = (String::new(), false, false);
    for letter in list.chars() {
        match letter {
            '[' | ']' => (is_in_range, is_skipping) = (letter == '[', false),
            ',' | '-' if is_in_range => is_skipping = true,
            ',' => break,
            _ => name.extend((!is_skipping).then_some(letter)),
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Launch, String> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        let variable = |name: &str| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.to_string());
        Launch::read(variable("join_address").as_deref(), &variable)
    }

    const SLURM: &str = "SLURM_PROCID=5 SLURM_NTASKS=9 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=77 SLURM_JOB_NODELIST=a-1,b";

    #[test]
    fn the_innermost_launcher_gives_the_rank_the_size_and_the_host() {
        for (variables, rank, size, address) in [
            ("SLURM_STEP_NODELIST=r[2-3]n[07,09-12],z", 5, 8, "r2n07:2"),
            ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=29500", 1, 2, "[::1]:29501"),
            ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", 3, 4, "127.0.0.1:2"),
            ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 SLURM_STEP_NODELIST=b", 3, 4, "a-1:2"),
            ("PMI_RANK=0 PMI_SIZE=3 MPI_LOCALNRANKS=3", 0, 3, "127.0.0.1:2"),
            ("PMI_RANK=0 PMI_SIZE=3 join_address=there:9", 0, 3, "there:9"),
        ] {
            let launch = read(&format!("{variables} {SLURM}")).unwrap();
            assert_eq!((launch.rank, launch.size), (rank, size), "{variables}");
            assert!(launch.addresses.iter().all(|it| it.starts_with(address)), "{launch:?}");
        }
    }

    #[test]
    fn two_steps_of_a_job_meet_apart() {
        let [first, second] = [0, 1].map(|step| read(&format!("{SLURM} SLURM_STEP_ID={step}")).unwrap());
        assert!(first.addresses != second.addresses && first.job != second.job);
    }

    #[test]
    fn what_is_missing_or_wrong_is_named() {
        for (variables, words) in [
            ("RANK=0", "no launcher"),
            ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=65536", "MASTER_PORT"),
            ("PMI_RANK=0 PMI_SIZE=3 MPI_LOCALNRANKS=2", "LANEWAY_JOIN_ADDRESS"),
        ] {
            assert!(read(variables).unwrap_err().contains(words), "{variables}");
        }
    }
}
