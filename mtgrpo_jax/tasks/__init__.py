"""Task files and SFT conversations as sequences, and the order in which a run goes through them."""

from mtgrpo_jax.tasks.loading import Listed, open_conversations, open_tasks
from mtgrpo_jax.tasks.mix import Mix
from mtgrpo_jax.tasks.padding import unpadded_rows
from mtgrpo_jax.tasks.stream import TaskStream, fingerprint

__all__ = ["Listed", "Mix", "TaskStream", "fingerprint", "open_conversations", "open_tasks", "unpadded_rows"]
