"""A small Dask job on two workers that talk through UCXX, with its results checked against NumPy's."""

import dask.array
import numpy
import ucxx
from distributed import Client, LocalCluster


def compute() -> None:
    """Adds an array to its transpose, and cuts it anew: both move chunks between the workers."""
    spread = dask.array.random.RandomState(0).random((4000, 4000), chunks=500).persist()
    whole = spread.compute()
    for _ in range(3):
        numpy.testing.assert_allclose((spread + spread.T).sum(axis=0).compute(), (whole + whole.T).sum(axis=0))
    numpy.testing.assert_allclose(spread.rechunk((4000, 100), method="p2p").std(axis=0).compute(), whole.std(axis=0))


def main() -> None:
    """Runs the job, and prints two settings as UCXX reports them: one that is set, and one that is not."""
    config = ucxx.get_config()
    print(f"settings: {config['TLS']} {config['RNDV_SCHEME']}")
    with (
        LocalCluster(
            protocol="ucxx", host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None
        ) as cluster,
        Client(cluster),
    ):
        compute()
    print("the job is right")


if __name__ == "__main__":
    main()
