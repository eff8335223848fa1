import importlib

import pytest

from mtgrpo_jax.moved import MODULES


@pytest.mark.parametrize(
    ("old", "name"), [("mtgrpo_jax.model.blockwise", "tree_attention"), ("mtgrpo_jax.model.products", "row_dot")]
)
def test_a_released_path_gives_the_module_that_has_moved(old, name):
    assert getattr(importlib.import_module(old), name).__module__ == MODULES[old]
