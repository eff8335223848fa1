"""A BM25 index that is built on disk and searched through memory maps.

bm25s holds a whole corpus in memory while it builds an index. `build` writes the same arrays by an external sort,
and bm25s scores from them. A sorted array of the words' 64-bit hashes stands in for its vocabulary.
"""

import contextlib
import hashlib
import importlib
import itertools
import json
import mmap
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
K1, B = 0.9, 0.4  # Anserini's values, which suit short passages
CHUNK_PASSAGES = 10_000
_BUCKET_BITS = 10  # one of 1,024 buckets is in memory at a time
_POSTING = np.dtype([("word", "<u8"), ("passage", "<i4"), ("count", "<u2"), ("length", "<u2")])


class NoIndex(Exception):
    """Why an index cannot be read or made. It is no UserError, so that the server runs without the package."""


def _import_bm25s() -> Any:
    """Importing bm25s starts JAX if it finds it, and that would take the GPU from the trainer."""
    jax = sys.modules.get("jax")
    sys.modules["jax"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bm25s")
    finally:
        del sys.modules["jax"]
        if jax:
            sys.modules["jax"] = jax


bm25s = _import_bm25s()


class Index:
    def __init__(self, folder: Path) -> None:
        try:
            about = json.loads((folder / "index.json").read_text(encoding="utf-8"))
            if about["format"] != FORMAT:
                raise ValueError(f"it has format {about['format']}, not {FORMAT}")
            self._bm25 = bm25s.BM25()
            self._bm25.nonoccurrence_array = None
            self._bm25.load_scores(folder, "scores.npy", "holders.npy", "starts.npy", about["passages"], mmap=True)
            self._words = np.load(folder / "words.npy", mmap_mode="r")
            self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
            with open(folder / "passages.txt", "rb") as file:
                self._text = mmap.mmap(file.fileno(), int(self._offsets[-1]), access=mmap.ACCESS_READ)
        except (OSError, EOFError, ValueError, KeyError) as error:
            raise NoIndex(f"The index {folder} cannot be read ({error}). Make it anew with mtgrpo index.") from None

    def scores(self, query: str) -> np.ndarray:
        """Each passage's score. A word counts once, however often the query repeats it."""
        hashes, _ = _tokenised([query])
        places = np.searchsorted(self._words, hashes).clip(max=len(self._words) - 1)
        return self._bm25.get_scores_from_ids(places[self._words[places] == hashes])

    def search(self, query: str, count: int) -> list[str]:
        """The best passages that share a word with the query, and of equal ones the earlier."""
        scores, found = self.scores(query), list[str]()
        while len(found) < count and scores[best := scores.argmax()] > 0:
            found.append(self._text[self._offsets[best] : self._offsets[best + 1] - 1].decode())
            scores[best] = 0
        return found


def build(passages: Iterable[str], folder: Path) -> int:
    """Returns the number of passages. The folder appears only once the index is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise NoIndex(f"{folder} already exists. Delete it, or name another folder with --out.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial-", dir=folder.parent) as name:
        buckets, index = Path(name, "buckets"), Path(name, "index")
        buckets.mkdir()
        index.mkdir(mode=0o700)
        count, words = _write_passages(iter(passages), index, buckets)
        if not words:
            raise NoIndex("The corpus has no word to search for.")
        _write_scores(buckets, index, count, words / count)
        (index / "index.json").write_text(json.dumps({"format": FORMAT, "passages": count}), encoding="utf-8")
        index.replace(folder)
    return count


def _tokenised(texts: list[str]) -> tuple[np.ndarray, list[list[int]]]:
    """The hashes of the distinct words, and each text as places in them. The V of Henry V is a word."""
    ids, vocabulary = bm25s.tokenize(texts, token_pattern=r"\w+", stopwords="en", show_progress=False)
    digests = (hashlib.blake2b(word.encode(), digest_size=8).digest() for word in vocabulary)
    return np.frombuffer(b"".join(digests), "<u8"), ids


def _write_passages(passages: Iterator[str], index: Path, buckets: Path) -> tuple[int, int]:
    """Stores the texts and deals their postings out to the buckets. Returns the numbers of passages and of words."""
    count = words = 0
    with open(index / "passages.txt", "wb") as text, _growing(index / "offsets.npy", "<i8") as add_offsets:
        add_offsets([0])
        while chunk := list(itertools.islice(passages, CHUNK_PASSAGES)):
            lines = [f"{passage}\n".encode(errors="replace") for passage in chunk]
            add_offsets(text.tell() + np.cumsum(list(map(len, lines))))
            text.writelines(lines)
            postings = _postings(chunk, first=count)
            numbers, starts = np.unique(postings["word"] >> np.uint64(64 - _BUCKET_BITS), return_index=True)
            for number, part in zip(numbers, np.split(postings, starts)[1:], strict=True):
                with open(buckets / f"{number:05}", "ab") as bucket:
                    bucket.write(part.tobytes())
            count, words = count + len(chunk), words + int(postings["count"].sum())
    return count, words


def _postings(chunk: list[str], first: int) -> np.ndarray:
    """An entry for each word and passage that holds it, in order of hash and then of passage."""
    hashes, ids = _tokenised(chunk)
    hashes, ranks = np.unique(hashes, return_inverse=True)
    lengths = np.array(list(map(len, ids)))
    words = ranks[np.fromiter(itertools.chain.from_iterable(ids), np.int64)]
    pairs, counts = np.unique(words * len(chunk) + np.repeat(np.arange(len(chunk)), lengths), return_counts=True)
    word, passage = np.divmod(pairs, len(chunk))
    most = np.iinfo(np.uint16).max
    columns = [hashes[word], first + passage, counts.clip(max=most), lengths[passage].clip(max=most)]
    return np.rec.fromarrays(columns, dtype=_POSTING)


def _write_scores(buckets: Path, index: Path, count: int, mean_length: float) -> None:
    """Lucene's BM25, as a sparse matrix with a column for each word."""
    with (
        _growing(index / "words.npy", "<u8") as add_words,
        _growing(index / "starts.npy", "<i8") as add_starts,
        _growing(index / "holders.npy", "<i4") as add_holders,
        _growing(index / "scores.npy", "<f4") as add_scores,
    ):
        written = 0
        for bucket in sorted(buckets.iterdir()):
            postings = np.fromfile(bucket, _POSTING)
            bucket.unlink()
            postings = postings[np.argsort(postings["word"], kind="stable")]
            words, starts, holders = np.unique(postings["word"], return_index=True, return_counts=True)
            rarity = np.log1p((count - holders + 0.5) / (holders + 0.5))
            damping = K1 * (1 - B + B * postings["length"] / mean_length)
            add_words(words)
            add_starts(written + starts)
            add_holders(postings["passage"])
            add_scores(np.repeat(rarity, holders) * postings["count"] / (postings["count"] + damping))
            written += len(postings)
        add_starts([written])


@contextlib.contextmanager
def _growing(path: Path, dtype: str) -> Iterator[Callable[[Any], Any]]:
    """A function that appends to a .npy file. NumPy pads the header, so the final length fits in its place."""
    header = {"descr": dtype, "fortran_order": False, "shape": (0,)}
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        yield lambda values: file.write(np.asarray(values, dtype).tobytes())
        length = (file.tell() - start) // np.dtype(dtype).itemsize
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (length,)})
