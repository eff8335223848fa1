"""Which tasks the model has solved so often that they are skipped."""

import base64
import hashlib
import logging
import zlib
from collections.abc import Iterable, Sequence

from mtgrpo_jax.config import DataConfig
from mtgrpo_jax.episode import Episode, Metrics

logger = logging.getLogger(__name__)

LONGEST_SKIP = 1000  # positions in a row; among a million retired tasks, finding the last open one would take a minute


class Curriculum:
    """Keeps one byte for each row of the tasks: its streak, of groups in which every episode succeeded."""

    def __init__(self, config: DataConfig, seed: int, size: int, streaks: bytes = b"", held_out: int = 0) -> None:
        """`held_out` of the `size` rows are never trained on."""
        self._trained = size - held_out
        self._config, self._seed = config, seed
        self._streaks = bytearray(streaks or (size if config.retire_after else 0))
        self._retired = len(self._streaks.translate(None, delete=bytes(range(config.retire_after))))
        self._revisited = self._returned = 0
        self._has_warned = False

    @property
    def streaks(self) -> bytes:
        """A copy, which later groups leave as it is."""
        return bytes(self._streaks)

    def skips(self, row: int, position: int, passed: int) -> bool:
        """Whether to pass over this position of the run's order, after `passed` others in a row."""
        if not self._is_retired(row):
            return False
        if self._retired < self._trained and passed < LONGEST_SKIP:
            noise = hashlib.blake2b(f"revisit {self._seed} {position}".encode(), digest_size=4).digest()
            return int.from_bytes(noise) >= self._config.revisit * 2**32
        if not self._has_warned:
            self._has_warned = True
            count = f"{self._retired:,} of {self._trained:,}"
            logger.warning("%s tasks are retired, so the run goes on with retired ones. Give it harder tasks.", count)
        return False

    def note(self, groups: Iterable[tuple[int, Sequence[Episode]]]) -> None:
        """Takes groups with the rows of their tasks. A failure ends a streak. Without a verdict none grows."""
        if not self._config.retire_after:
            return
        for row, group in groups:
            was_retired = self._is_retired(row)
            if any(episode.scored and episode.success is False for episode in group):
                self._streaks[row] = 0
            elif not was_retired and all(episode.success for episode in group):
                self._streaks[row] += 1
            self._retired += self._is_retired(row) - was_retired
            self._revisited += was_retired
            self._returned += was_retired and not self._is_retired(row)

    def metrics(self) -> Metrics:
        """Revisits count from the last call on."""
        found = {"tasks/retired": self._retired, "tasks/revisited": self._revisited, "tasks/returned": self._returned}
        self._revisited = self._returned = 0
        return dict(found) if self._config.retire_after else {}

    def _is_retired(self, row: int) -> bool:
        return bool(self._config.retire_after) and self._streaks[row] >= self._config.retire_after


def packed(streaks: bytes) -> str:
    """For a checkpoint. Shuffled streaks repeat no phrases, so zlib looks for runs only, which is much faster."""
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return base64.b64encode(packer.compress(streaks) + packer.flush()).decode() if streaks else ""


def unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text)) if text else b""
