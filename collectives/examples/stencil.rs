//! Solves Laplace's equation on a square by Jacobi's iteration. Each rank has a band of rows, and swaps its first and
//! last with its neighbours; an allreduce tells all when to stop.
//!
//! `cargo run -p laneway-collectives --example stencil` runs four ranks as threads. With the argument `launched`, each
//! process is one rank of those that srun, mpiexec or torchrun started.

use laneway_collectives::{Group, Reduce, Result};

/// The points along a side, without the two on the boundary.
const SIDE: usize = 24;
const TOLERANCE: f64 = 1e-9;
const HALO: u64 = 1;

/// The boundary's values. The function is harmonic, on the grid too, so it is also the solution inside.
fn exact(row: usize, column: usize) -> f64 {
    let (y, x) = (row as f64 / (SIDE + 1) as f64, column as f64 / (SIDE + 1) as f64);
    x * x - y * y
}

/// Gives the neighbours this band's outer rows, and puts theirs in the rows around it.
fn swap_halos(group: &Group, band: &mut [Vec<f64>]) -> Result<()> {
    let (rank, last) = (group.rank(), band.len() - 1);
    let sides = [(rank.checked_sub(1), 1, 0), (Some(rank + 1).filter(|&it| it < group.size()), last - 1, last)];
    let mut swaps = Vec::new();
    for (neighbour, edge, halo) in sides {
        let Some(neighbour) = neighbour else { continue };
        let (peer, bytes) = (group.endpoint(neighbour)?, band[edge].iter().flat_map(|it| it.to_le_bytes()));
        swaps.push((halo, peer.receive(HALO, vec![0; 8 * (SIDE + 2)]), peer.send(HALO, bytes.collect::<Vec<_>>())));
    }
    for (halo, receive, send) in swaps {
        let bytes = send.wait().and(receive.wait()).map_err(|failed| failed.error)?.buffer;
        band[halo] = bytes.as_chunks().0.iter().map(|&it| f64::from_le_bytes(it)).collect();
    }
    Ok(())
}

fn solve(group: &Group) -> Result<()> {
    assert!(group.size() <= SIDE, "there are only {SIDE} rows to share");
    let [above, end] = [0, 1].map(|next| (group.rank() + next) * SIDE / group.size());
    let start = |row, column| if row % (SIDE + 1) == 0 || column % (SIDE + 1) == 0 { exact(row, column) } else { 0.0 };
    let mut band: Vec<Vec<_>> = (above..=end + 1).map(|row| (0..SIDE + 2).map(|it| start(row, it)).collect()).collect();
    let points = || (1..=end - above).flat_map(|row| (1..=SIDE).map(move |column| (row, column)));

    let (mut sweeps, mut change) = (0, f64::INFINITY);
    while change > TOLERANCE {
        swap_halos(group, &mut band)?;
        let (old, mut own_change) = (band.clone(), 0.0_f64);
        for (y, x) in points() {
            band[y][x] = (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]) / 4.0;
            own_change = own_change.max((band[y][x] - old[y][x]).abs());
        }
        change = group.allreduce(Reduce::Maximum, vec![own_change]).wait()?[0];
        sweeps += 1;
    }

    let own_error = points().map(|(y, x)| (band[y][x] - exact(above + y, x)).abs()).fold(0.0, f64::max);
    let error = group.reduce(0, Reduce::Maximum, vec![own_error]).wait()?[0];
    if group.rank() == 0 {
        println!("{} ranks took {sweeps} sweeps, and are within {error:.1e} of the exact solution", group.size());
        assert!(error < 1e-6);
    }
    Ok(())
}

fn main() -> Result<()> {
    const THREADS: usize = 4;
    let context = laneway::open()?;
    let worker = context.worker()?;
    if std::env::args().any(|argument| argument == "launched") {
        return solve(&Group::from_env(&worker)?);
    }
    let listener = worker.listen("127.0.0.1:0")?;
    let address = listener.address().to_string();
    let guest = |rank| solve(&Group::join(&context.worker()?, &address, rank, THREADS)?);
    std::thread::scope(|scope| {
        let guests: Vec<_> = (1..THREADS).map(|rank| scope.spawn(move || guest(rank))).collect();
        solve(&Group::host(&worker, listener, THREADS)?)?;
        guests.into_iter().try_for_each(|guest| guest.join().expect("a rank panicked"))
    })
}
