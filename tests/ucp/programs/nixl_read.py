"""One NIXL agent reads the host memory of another."""

import numpy
from nixl_cu13._api import nixl_agent, nixl_agent_config

LENGTH = 1 << 20


def main() -> None:
    """Reads, and checks every byte."""
    source = numpy.random.default_rng(0).integers(0, 256, LENGTH, dtype=numpy.uint8)
    sink = numpy.zeros_like(source)
    target, reader = (nixl_agent(name, nixl_agent_config(enable_prog_thread=True)) for name in ("target", "reader"))
    for agent, array in ((target, source), (reader, sink)):
        agent.register_memory([(array.ctypes.data, LENGTH, 0, "")], "DRAM")
    reader.add_remote_agent(target.get_agent_metadata())
    near, far = (reader.get_xfer_descs([(array.ctypes.data, LENGTH, 0)], "DRAM") for array in (sink, source))
    handle = reader.initialize_xfer("READ", near, far, "target")
    state = reader.transfer(handle)
    while state == "PROC":
        state = reader.check_xfer_state(handle)
    handle.release()
    numpy.testing.assert_array_equal(sink, source)
    print(f"the read is {state}")


main()
