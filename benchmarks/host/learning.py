"""From scored episodes to the trees of an update, and back to the advantages that the episodes' files hold."""

from benchmarks.host.measuring import Figures, cpu_seconds, peak_gb
from mtgrpo_jax.config import Config
from mtgrpo_jax.episode import Episode
from mtgrpo_jax.learn.samples import note_advantages, to_samples
from mtgrpo_jax.learn.trees import Packing

_TREE_NODES = 65_536


def to_trees(groups: list[list[Episode]], config: Config) -> Figures:
    """`peak_gb` is the whole process's, until the last micro-batch has been laid out."""
    figures: Figures = {}
    with cpu_seconds(figures, "samples_cpu_s"):
        samples = to_samples(groups, config)
        note_advantages([episode for group in groups for episode in group], samples)
    with cpu_seconds(figures, "packing_cpu_s"):
        batches = Packing(samples, budget=_TREE_NODES, trees=8, rows=False)
        nodes = sum(batch.nodes for batch in batches)
    return figures | {"tree_nodes": nodes, "peak_gb": peak_gb()}
