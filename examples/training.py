#!/usr/bin/env python3
"""A parameter server that survives kill -9, training a small network on scikit-learn's digits.

    farlane serve &
    examples/training.py server a.pool &
    examples/training.py server b.pool &         # a standby
    examples/training.py worker & examples/training.py worker
    examples/training.py score

The leader is whoever holds the lock. It keeps its state in its pool, and checkpoints to a volume
that the lock fences, so a leader that was paused cannot spoil its successor's work. The volume's
first sector tells workers where the leader is.
"""

import argparse
import json
import sys
import time
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import farlane

Array = NDArray[Any]

NAME = "training"
HIDDEN, BATCH, RATE = 64, 32, 0.1
COMMIT_EVERY, CHECKPOINT_EVERY = 100, 500
PATIENCE = 0.5

WEIGHTS = np.dtype(
    [("w1", "f4", (64, HIDDEN)), ("b1", "f4", HIDDEN), ("w2", "f4", (HIDDEN, 10)), ("b2", "f4", 10)]
)
COUNT = WEIGHTS.itemsize // 4
STATE = np.dtype([("step", "u8"), ("weights", "f4", COUNT)])
# Checkpoints take turns in two slots, so that a torn one leaves the one before.
SECTOR, SLOT = 512, 64 << 10


def digits(held_out: bool) -> tuple[Array, Array]:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    chosen = order[:360] if held_out else order[360:]
    return (images[chosen] / 16).astype("f4"), labels[chosen]


def forward(weights: Array, images: Array) -> tuple[Array, Array]:
    net = weights.view(WEIGHTS)[0]
    hidden = np.maximum(images @ net["w1"] + net["b1"], 0)
    return hidden, hidden @ net["w2"] + net["b2"]


def gradient(weights: Array, images: Array, labels: Array) -> Array:
    hidden, scores = forward(weights, images)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    outer = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype="f4")[labels]) / len(labels)
    inner = outer @ weights.view(WEIGHTS)[0]["w2"].T * (hidden > 0)
    parts = images.T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0)
    return np.concatenate([part.ravel() for part in parts])


def save(volume: farlane.Volume, state: Array, slot: int) -> None:
    data = state.tobytes()
    volume.write_at(SECTOR + slot * SLOT, zlib.crc32(data).to_bytes(4) + data)
    volume.flush()


def restore(volume: farlane.Volume) -> tuple[Array, int]:
    """The newest whole checkpoint, and its slot."""
    found = [(np.zeros((), STATE), 0)]
    for slot in 0, 1:
        volume.read_at(SECTOR + slot * SLOT, data := bytearray(4 + STATE.itemsize))
        if zlib.crc32(data[4:]).to_bytes(4) == data[:4]:
            found.append((farlane.view(data, STATE, (), offset=4), slot))
    return max(found, key=lambda it: int(it[0]["step"]))


def lead(flags: argparse.Namespace, guard: farlane.Guard, pool: farlane.Pool) -> None:
    node = farlane.Node(flags.node)
    node.create(NAME, SECTOR + 2 * SLOT, exist_ok=True)
    node.fence(NAME, NAME)
    state, live = pool.zeros("state", (), STATE), farlane.zeros(COUNT, "f4")
    with (
        farlane.Volume(flags.node + NAME, token=guard.token) as volume,
        farlane.publish(f"far://{flags.host}:0", live) as publication,
        farlane.Socket("ROUTER", linger=0) as router,
    ):
        checkpoint, slot = restore(volume)
        if checkpoint["step"] > state["step"]:
            state[...] = checkpoint
        elif state["step"] == 0:
            state["weights"] = np.random.default_rng(1).normal(0, 0.1, COUNT)
        live[:] = state["weights"]
        places = json.dumps([publication.address, router.bind(f"tcp://{flags.host}:*")])
        volume.write_at(0, places.encode().ljust(SECTOR))
        print(f"leading from step {state['step']}", flush=True)

        while state["step"] < flags.steps:
            if not guard.is_held:
                return
            if not farlane.poll([router], PATIENCE):
                continue
            worker, pushed = router.recv_parts()
            live -= RATE * farlane.view(pushed, "f4")
            state["weights"], state["step"] = live, state["step"] + 1
            router.send_parts([worker, b""])
            if state["step"] % COMMIT_EVERY == 0:
                pool.commit()
            if state["step"] % CHECKPOINT_EVERY == 0:
                save(volume, state, slot := 1 - slot)
                print(f"step {state['step']}", flush=True)
        save(volume, state, 1 - slot)


def serve(flags: argparse.Namespace) -> None:
    with (
        farlane.Pool(flags.pool) as pool,
        farlane.Locks(flags.node, lease=2 * PATIENCE) as locks,
        locks.acquire(NAME) as guard,
    ):
        lead(flags, guard, pool)


def work(flags: argparse.Namespace, images: Array, labels: Array) -> None:
    with farlane.Volume(flags.node + NAME) as volume:
        address, endpoint = json.loads(volume.read(SECTOR).strip(b"\0") or "[null, null]")
    if not address:
        raise farlane.UnreachableError("there is no leader yet")
    weights, random = np.empty(COUNT, "f4"), np.random.default_rng()
    with farlane.open(address, PATIENCE) as leader, farlane.Socket("DEALER", linger=0) as dealer:
        leader.set_timeout(PATIENCE)
        dealer.connect(endpoint)
        while True:
            # The leader takes no part in this, and may be half-way through a step: SGD bears that.
            leader.read_at(0, weights)
            batch = random.integers(len(labels), size=BATCH)
            dealer.send(gradient(weights, images[batch], labels[batch]), PATIENCE)
            dealer.recv(PATIENCE)


def latest(flags: argparse.Namespace) -> Array:
    if NAME not in farlane.Node(flags.node).volumes():
        return np.zeros((), STATE)
    with farlane.Volume(flags.node + NAME) as volume:
        return restore(volume)[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("role", choices=["server", "worker", "score"])
    parser.add_argument("pool", nargs="?", default="training.pool", help="a server's own file")
    parser.add_argument("--node", default="far:///", help="such as far://HOST/")
    parser.add_argument("--host", default="127.0.0.1", help="where workers reach this server")
    parser.add_argument("--steps", type=int, default=10_000)
    flags = parser.parse_args()
    if flags.role == "score":
        state, (images, labels) = latest(flags), digits(held_out=True)
        accuracy = (forward(state["weights"], images)[1].argmax(axis=1) == labels).mean()
        print(f"{accuracy:.1%} of held-out digits are right after {state['step']} steps")
        return

    examples = digits(held_out=False) if flags.role == "worker" else None
    while True:
        try:
            if latest(flags)["step"] >= flags.steps:
                return
            work(flags, *examples) if examples else serve(flags)
        except farlane.Error as error:
            print(f"starting over: {error}", file=sys.stderr)
            time.sleep(PATIENCE / 5)


if __name__ == "__main__":
    main()
