#!/usr/bin/env python3
"""Loads a model's weights once, for any number of workers on this host and on others.

examples/weights.py share far:///model distilgpt2/model.safetensors &    # or a folder of shards
examples/weights.py load far:///model
"""

import argparse
import json
import signal
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import farlane

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F8_{it}": f"float8_{it.lower()}" for it in ("E5M2", "E4M3FNUZ", "E5M2FNUZ")},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# The format allows no more.
LONGEST_HEADER = 100_000_000


def shards(model: Path) -> dict[str, Path]:
    if model.is_file():
        return {model.name: model}
    index = model / "model.safetensors.index.json"
    if index.exists():
        names = json.loads(index.read_bytes())["weight_map"].values()
        if any(Path(name).name != name for name in names):
            raise ValueError(f"{index} names a file in another folder; move that beside it")
        return {name: model / name for name in names}
    if found := {path.name: path for path in model.glob("*.safetensors")}:
        return found
    raise ValueError(f"{model} is no safetensors file, nor a folder of them")


def load(address: str) -> dict[str, NDArray[Any]]:
    """The tensors are the owner's own pages if they can be mapped, and otherwise copies."""
    tensors: dict[str, NDArray[Any]] = {}
    for descriptor in farlane.catalog(address).values():
        with farlane.open(descriptor) as shard:
            tensors |= load_shard(shard)
    return tensors


def load_shard(shard: farlane.Remote) -> dict[str, NDArray[Any]]:
    length = int.from_bytes(shard.read(0, 8), "little")
    if length > LONGEST_HEADER:
        raise ValueError("a shard is not in the safetensors format")
    entries = json.loads(shard.read(8, length))
    entries.pop("__metadata__", None)
    bounds = np.array([it["data_offsets"] for it in entries.values()], int).reshape(-1, 2)
    offsets, sizes = 8 + length + bounds[:, 0], bounds[:, 1] - bounds[:, 0]

    if shard.is_mapped:
        memory, places = shard.view(), offsets
    else:
        # One batch of reads, which puts each tensor on a cache line of its own.
        rooms = -(-sizes // 64) * 64
        memory, places = np.empty(rooms.sum(), np.uint8), rooms.cumsum() - rooms
        shard.read_blocks(memory, places, offsets, sizes)
    return {
        name: tensor(memory[place : place + size], it["dtype"], it["shape"])
        for (name, it), place, size in zip(entries.items(), places, sizes, strict=True)
    }


def tensor(data: NDArray[np.uint8], dtype: str, shape: list[int]) -> NDArray[Any]:
    if dtype not in DTYPES:
        raise ValueError(f"NumPy has no type for tensors of {dtype}")
    array = farlane.view(data, DTYPES[dtype], shape)
    if array.nbytes != data.nbytes:
        raise ValueError(f"a shard is damaged: {shape} of {dtype} has {data.nbytes} bytes")
    return array


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    roles = parser.add_subparsers(dest="role", required=True)
    roles.add_parser("load").add_argument("address")
    share = roles.add_parser("share")
    share.add_argument("address")
    share.add_argument("model", type=Path)
    flags = parser.parse_args()
    try:
        if flags.role == "load":
            tensors = load(flags.address).values()
            print(f"{len(tensors)} tensors, {sum(it.nbytes for it in tensors):,} bytes")
            return
        with farlane.publish(flags.address, shards(flags.model)) as publication:
            print(publication.address, flush=True)
            signal.pause()
    except (farlane.Error, OSError, ValueError) as error:
        parser.exit(1, f"weights.py: {error}\n")


if __name__ == "__main__":
    main()
