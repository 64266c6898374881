"""Two ranks pass CuPy arrays of many sizes, also to and from host memory, and check every element."""

import cupy
import numpy
from mpi4py import MPI


def exchange(count: int, to_host: bool) -> None:
    """Each rank sends a device array to the other."""
    world = MPI.COMM_WORLD
    peer = 1 - world.rank
    sent = cupy.arange(count, dtype="i4") + world.rank
    received = (numpy if to_host else cupy).zeros(count, dtype="i4")
    cupy.cuda.Device().synchronize()
    world.Sendrecv(sent, peer, recvbuf=received, source=peer)
    numpy.testing.assert_array_equal(cupy.asnumpy(received), numpy.arange(count, dtype="i4") + peer)


def main() -> None:
    """Runs every exchange."""
    for count in (1, 1000, 250_000, 1 << 24):
        exchange(count, to_host=False)
        exchange(count, to_host=True)
    print(f"rank {MPI.COMM_WORLD.rank} is right")


main()
