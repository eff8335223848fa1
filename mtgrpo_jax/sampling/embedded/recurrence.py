"""The sampler's view of the recurrent layers' states."""

from mtgrpo_jax.model.delta_states import Moves, States, decoding_recurrence, prefill_recurrence, state_shapes

__all__ = ["Moves", "States", "decoding_recurrence", "prefill_recurrence", "state_shapes"]
