"""From scored episodes to the trees of an update, and back to the advantages that the episodes' files hold."""

from benchmarks.host.measuring import Figures, cpu_seconds, peak_gb
from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.learn.samples import note_advantages, to_samples
from mtgrpo_jax.learn.trees import pack

_TREE_NODES = 65_536


def to_trees(groups: list[list[Episode]], config: Config) -> Figures:
    """`peak_gb` is the whole process's, with the episodes, their samples and all micro-batches in memory at once."""
    figures: Figures = {}
    with cpu_seconds(figures, "samples_cpu_s"):
        samples = to_samples(groups, config)
        note_advantages([episode for group in groups for episode in group], samples)
    with cpu_seconds(figures, "packing_cpu_s"):
        batches = pack(samples, budget=_TREE_NODES, trees=8, rows=False)
    return figures | {"tree_nodes": sum(batch.nodes for batch in batches), "peak_gb": peak_gb()}
