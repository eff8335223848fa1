"""Writes safetensors files with several threads, while the devices compute the next tensors.

The library takes a whole file's tensors at once. Here the headers come first, and each tensor goes to its place as it
arrives, so little is in memory at a time. The bytes are those that the library writes.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mtgrpo_jax.model.files.lazy_tensors import Block, LazyTensors
from mtgrpo_jax.model.files.tensor_files import DTYPES

BYTES_IN_FLIGHT = 2**30  # computed and not yet written; a larger block is in flight alone
_MOST_THREADS = 8

Contents = dict[str, np.ndarray]  # a file's tensors or their blanks, by name


class _Place(NamedTuple):
    descriptor: int
    offset: int


def write_files(files: dict[Path, Contents], tensors: LazyTensors) -> None:
    """Writes each tensor into the file that names it. A file that exists is overwritten in place.

    All processes call it together and compute every block, since that takes them all. Process 0 writes.
    """
    blocks = iter(_taking_turns(files, tensors))
    try:
        with contextlib.ExitStack() as stack:
            places: dict[str, _Place] = {}
            if jax.process_index() == 0:
                for path, contents in files.items():
                    places |= _begin_file(stack, path, contents)

            def write(block: Block, computed: dict[str, Any]) -> None:
                for name, tensor in block.tensors(computed):
                    if places:
                        _write_at(places[name], np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)

            _in_threads(blocks, write, threads=min(len(files) + 1, _MOST_THREADS))
    except OSError:
        if jax.process_count() > 1:  # the others wait in the remaining gathers
            for block in blocks:
                jax.block_until_ready(block.compute())
        raise


def _taking_turns(files: dict[Path, Contents], tensors: LazyTensors) -> list[Block]:
    """Orders the blocks so that neighbours go to different files: Linux lets one thread write to a file at a time."""
    file_of = {name: path for path, contents in files.items() for name in contents}
    by_file = collections.defaultdict(list)
    for block in tensors.blocks:
        by_file[file_of[next(iter(block.blanks))]].append(block)
    return [block for turn in itertools.zip_longest(*by_file.values()) for block in turn if block]


def _in_threads(blocks: Iterator[Block], write: Callable[[Block, dict[str, Any]], None], threads: int) -> None:
    """This thread starts each block's computation. It takes no block from `blocks` that it does not compute."""
    sizes: dict[concurrent.futures.Future[None], int] = {}
    with concurrent.futures.ThreadPoolExecutor(threads, "write-tensors") as pool:
        for block in blocks:
            finished = set[concurrent.futures.Future[None]]()
            while sizes and (len(sizes) > threads or sum(sizes.values()) + block.nbytes > BYTES_IN_FLIGHT):
                finished |= concurrent.futures.wait(sizes, return_when=concurrent.futures.FIRST_COMPLETED).done
                sizes = {future: size for future, size in sizes.items() if future not in finished}
            sizes[pool.submit(write, block, block.compute())] = block.nbytes
            for future in finished:
                future.result()
        for future in sizes:
            future.result()


def _begin_file(stack: contextlib.ExitStack, path: Path, contents: Contents) -> dict[str, _Place]:
    """Writes the header, and returns each tensor's place. As in the library, they are sorted by type and name."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    ranks = {dtype: rank for rank, dtype in enumerate(codes)}
    entries: dict[str, Any] = {}
    end = 0
    for name in sorted(contents, key=lambda name: (ranks[contents[name].dtype], name)):
        blank, start = contents[name], end
        end += blank.nbytes
        entries[name] = {"dtype": codes[blank.dtype], "shape": blank.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text

    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    stack.callback(os.close, descriptor)
    os.ftruncate(descriptor, len(header) + end)
    _write_at(_Place(descriptor, 0), memoryview(header))
    return {name: _Place(descriptor, len(header) + entry["data_offsets"][0]) for name, entry in entries.items()}


def _write_at(place: _Place, data: memoryview) -> None:
    written = 0
    while written < len(data):  # one call writes at most 2 GiB
        written += os.pwrite(place.descriptor, data[written:], place.offset + written)
