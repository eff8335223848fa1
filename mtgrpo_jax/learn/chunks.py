"""The packer's view of the chunks in which recurrent layers run."""

from mtgrpo_jax.model.chunks import ChunkCounter, cut_into_chunks, empty_chunks

__all__ = ["ChunkCounter", "cut_into_chunks", "empty_chunks"]
