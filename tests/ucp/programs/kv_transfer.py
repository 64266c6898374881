#!/usr/bin/env python3
"""Moves scattered blocks of a KV cache between two processes, as an inference server does.

It needs NumPy, `nixl-cu13` or Mooncake's transfer engine, and PyTorch for `--memory cuda`. NIXL's wheel brings its own
UCX: run this alone for UCX's figures, and under `laneway run --` for Laneway's. It checks every byte, and prints a JSON
object for each shape and operation.
"""

import argparse
import contextlib
import fcntl
import json
import multiprocessing
import os
import signal
import socket
import statistics
import struct
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

DEADLINE_S = 30
# A row has at least and at most so many transfers after its first, which is timed apart.
FEWEST, MOST = 3, 200

# Makes one transfer, and returns the seconds from its posting to its end.
Transfer = Callable[[], float]


class Shape(NamedTuple):
    """What is moved from each layer: a random half of the blocks at its start."""

    count_in_layer: int
    block: int

    @property
    def blocks(self) -> int:
        return 2 * self.count_in_layer

    def pattern(self, layer: int, seed: int, blocks: np.ndarray) -> np.ndarray:
        """A row of bytes for each of these blocks. No two words are alike, in any layer or for any seed."""
        words = -(-self.block // 8)
        firsts = blocks.astype(np.uint64) * np.uint64(words) + np.uint64((seed << 56) + (layer << 40))
        rows: np.ndarray = firsts[:, None] + np.arange(words, dtype=np.uint64)
        rows *= np.uint64(0x9E3779B97F4A7C15)
        return rows.view(np.uint8)[:, : self.block]


class Cache:
    """An allocation for each layer."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.length = max(shape.blocks * shape.block for shape in options.shapes)
        self.on_device = options.memory == "cuda"
        self.layers: list[Any]
        if self.on_device:
            import torch

            self.layers = [torch.zeros(self.length, dtype=torch.uint8, device="cuda") for _ in range(options.layers)]
            self.bases = [layer.data_ptr() for layer in self.layers]
        else:
            self.layers = [np.zeros(self.length, np.uint8) for _ in range(options.layers)]
            self.bases = [layer.ctypes.data for layer in self.layers]

    def fill(self, shape: Shape, seed: int) -> None:
        for index, layer in enumerate(self.layers):
            data = shape.pattern(index, seed, np.arange(shape.blocks)).reshape(-1)
            if self.on_device:
                import torch

                layer[: data.size].copy_(torch.from_numpy(data))
                torch.cuda.synchronize()
            else:
                layer[: data.size] = data

    def holds(self, shape: Shape, seed: int, moved: tuple[int, np.ndarray, np.ndarray] | None) -> bool:
        """Whether it is as it was filled, except for what has come by another seed, from some blocks to others."""
        for index, layer in enumerate(self.layers):
            due = shape.pattern(index, seed, np.arange(shape.blocks))
            if moved:
                their_seed, theirs, ours = moved
                due[ours] = shape.pattern(index, their_seed, theirs)
            data = layer[: due.size]
            if not np.array_equal(data.cpu().numpy() if self.on_device else data, due.reshape(-1)):
                return False
        return True


def addresses(bases: list[int], shape: Shape, blocks: np.ndarray) -> np.ndarray:
    """Where these blocks are in each layer."""
    return (np.array(bases, np.uint64)[:, None] + blocks.astype(np.uint64) * np.uint64(shape.block)).reshape(-1)


class Nixl:
    """An agent with prepared lists of all blocks, from which a transfer picks by index, as in vLLM."""

    def __init__(self, name: str, cache: Cache, options: argparse.Namespace) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        from nixl_cu13._api import nixl_agent, nixl_agent_config

        config = nixl_agent_config(enable_prog_thread=not options.no_thread, num_threads=options.threads)
        self.agent = nixl_agent(name, config)
        self.kind = "VRAM" if cache.on_device else "DRAM"
        self.notice = b"" if options.stop_target else b"moved"
        self.agent.register_memory([(base, cache.length, 0, "") for base in cache.bases], self.kind)

    def address(self) -> bytes:
        return bytes(self.agent.get_agent_metadata())

    def connect(self, address: bytes) -> None:
        self.agent.add_remote_agent(address)

    def step(self) -> None:
        self.agent.get_new_notifs()

    def prepare(self, operation: str, shape: Shape, sides: list[tuple[list[int], np.ndarray]]) -> Transfer:
        lists = []
        for name, (bases, blocks) in zip(("NIXL_INIT_AGENT", "target"), sides, strict=True):
            rows = np.zeros((len(bases) * shape.blocks, 3), np.uint64)
            rows[:, 0], rows[:, 1] = addresses(bases, shape, np.arange(shape.blocks)), shape.block
            picks = (np.arange(len(bases))[:, None] * shape.blocks + blocks).reshape(-1).astype(np.int32)
            lists += [self.agent.prep_xfer_dlist(name, rows, self.kind), picks]

        def transfer() -> float:
            handle = self.agent.make_prepped_xfer(operation, *lists, self.notice, skip_desc_merge=True)
            start = time.perf_counter()
            state = self.agent.transfer(handle)
            while state == "PROC" and time.perf_counter() - start < DEADLINE_S:
                state = self.agent.check_xfer_state(handle)
            seconds = time.perf_counter() - start
            if state != "DONE":
                raise SystemExit(f"a {operation} of blocks of {shape.block} B ended as {state}")
            handle.release()
            return seconds

        return transfer


class Mooncake:
    """A transfer engine on TCP, with one batch for a transfer, as in its connector for vLLM."""

    def __init__(self, name: str, cache: Cache, options: argparse.Namespace) -> None:
        if any(is_up(interface) for _, interface in socket.if_nameindex() if interface != "lo"):
            raise SystemExit("Mooncake listens on every address, so run it in a network namespace with only loopback")
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        os.environ["MC_FORCE_TCP"] = "1"
        # At its defaults, it fails a batch of some thousands of blocks.
        for limit in ("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER"):
            os.environ.setdefault(limit, "65535")
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") != 0:
            raise SystemExit(f"the {name}'s engine does not start")
        if self.engine.batch_register_memory(cache.bases, [cache.length] * options.layers) != 0:
            raise SystemExit(f"the {name}'s memory cannot be registered")

    def address(self) -> bytes:
        return f"127.0.0.1:{self.engine.get_rpc_port()}".encode()

    def connect(self, address: bytes) -> None:
        self.target = address.decode()

    def step(self) -> None:
        """Its own threads serve."""

    def prepare(self, operation: str, shape: Shape, sides: list[tuple[list[int], np.ndarray]]) -> Transfer:
        near, far = (addresses(bases, shape, blocks).tolist() for bases, blocks in sides)
        call, lengths = getattr(self.engine, f"batch_transfer_sync_{operation.lower()}"), [shape.block] * len(near)

        def transfer() -> float:
            start = time.perf_counter()
            if call(self.target, near, far, lengths) != 0:
                raise SystemExit(f"a {operation} of blocks of {shape.block} B failed")
            return time.perf_counter() - start

        return transfer


def is_up(interface: str) -> bool:
    get_flags, layout = 0x8913, struct.Struct("16sH22x")
    with socket.socket() as probe:
        return bool(layout.unpack(fcntl.ioctl(probe, get_flags, layout.pack(interface.encode(), 0)))[1] & 1)


def start_side(name: str, options: argparse.Namespace) -> tuple[Cache, Nixl | Mooncake]:
    cache = Cache(options)
    return cache, (Nixl if options.engine == "nixl" else Mooncake)(name, cache, options)


def target(pipe: Connection, options: argparse.Namespace) -> None:
    """Fills and checks its cache on request, until the pipe is closed."""
    cache, engine = start_side("target", options)
    pipe.send((os.getpid(), engine.address(), cache.bases))
    while True:
        # With no progress thread, this is how often the target calls the library, as between a model's steps.
        while not pipe.poll(None if options.stop_target else options.step_ms / 1e3):
            engine.step()
        try:
            order, *arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(cache, order)(*arguments))


def answer(pipe: Connection) -> object:
    if not pipe.poll(4 * DEADLINE_S):
        raise SystemExit("the target does not answer")
    return pipe.recv()


@contextlib.contextmanager
def stopped(child: int) -> Iterator[None]:
    os.kill(child, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
    finally:
        os.kill(child, signal.SIGCONT)


def initiator(pipe: Connection, options: argparse.Namespace) -> None:
    cache, engine = start_side("initiator", options)
    greeting: Any = answer(pipe)
    child, address, bases = greeting
    engine.connect(address)
    for shape in options.shapes:
        random = np.random.default_rng(shape.count_in_layer)
        for operation in options.operations:
            pipe.send(("fill", shape, 2))
            cache.fill(shape, 1)
            here, there = (random.permutation(shape.blocks)[: shape.count_in_layer] for _ in range(2))
            transfer = engine.prepare(operation, shape, [(cache.bases, here), (bases, there)])
            answer(pipe)
            with stopped(child) if options.stop_target else contextlib.nullcontext():
                first, times = transfer(), [transfer() for _ in range(FEWEST)]
                while len(times) < MOST and sum(times) < options.seconds:
                    times.append(transfer())
            pipe.send(("holds", shape, 2, (1, here, there) if operation == "WRITE" else None))
            right = all([cache.holds(shape, 1, (2, there, here) if operation == "READ" else None), answer(pipe)])
            blocks, median = options.layers * shape.count_in_layer, statistics.median(times)
            row = {"operation": operation, "blocks": blocks, "block": shape.block, "right": right}
            figures = {"first_ms": first * 1e3, "median_ms": median * 1e3, "gbs": blocks * shape.block / median / 1e9}
            print(json.dumps(row | {name: float(f"{value:.4g}") for name, value in figures.items()}), flush=True)
            if not right:
                raise SystemExit("wrong bytes")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["nixl", "mooncake"], default="nixl")
    parser.add_argument("--memory", choices=["host", "cuda"], default="host")
    parser.add_argument("--shapes", default="4096x2048,4096x32768,64x2097152", help="blocks x bytes, ...")
    parser.add_argument("--operations", choices=["READ", "WRITE", "READ,WRITE"], default="READ,WRITE")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--threads", type=int, default=0, help="NIXL's posting threads")
    parser.add_argument("--no-thread", action="store_true", help="no progress thread: the target calls in once a step")
    parser.add_argument("--step-ms", type=float, default=20)
    parser.add_argument("--stop-target", action="store_true", help="stop the target while bytes move; send no notice")
    parser.add_argument("--seconds", type=float, default=1, help="time to spend on each row")
    options = parser.parse_args()
    pairs = [shape.split("x") for shape in options.shapes.split(",")]
    options.shapes = [Shape(max(1, int(count) // options.layers), int(block)) for count, block in pairs]
    options.operations = options.operations.split(",")
    return options


def main() -> None:
    options, spawn = parse(), multiprocessing.get_context("spawn")
    mine, theirs = spawn.Pipe()
    child = spawn.Process(target=target, args=(theirs, options), daemon=True)
    child.start()
    theirs.close()
    with mine:
        initiator(mine, options)
    child.join(DEADLINE_S)
    if child.exitcode != 0:
        raise SystemExit(f"the target ended with {child.exitcode}")


if __name__ == "__main__":
    main()
