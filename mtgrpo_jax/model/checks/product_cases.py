"""Lists the forms in which a model's run launches the product kernel, so that the start-up check can try each once.

The kernel's tile depends on the number of rows and on the matrix's width, so a model uses several.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from mtgrpo_jax.model.decoder import weight_shapes
from mtgrpo_jax.model.kernels.grouped_product import Product, tile_shape
from mtgrpo_jax.model.spec import ModelSpec, is_expert, is_projection

_SAMPLER_TOKENS = range(16, 2048 + 1, 16)  # a burst has up to `rollout.max_rows`, and a prefill up to 2,048
_TRAINER_TOKENS = (*_SAMPLER_TOKENS, *range(4096, 32768 + 1, 4096))


class ProductCase(NamedTuple):
    product: Product  # with its tile set
    kind: str  # "dense" and "experts" in the sampler; "frozen", "trained" and their "... backward" in the trainer
    lora_rank: int  # 0 for a matrix without an adapter
    shape: tuple[int, int] = (320, 192)  # of the matrix to try
    out: Any = None  # the result's type, where it is not the compute type


def product_cases(spec: ModelSpec) -> list[ProductCase]:
    distinct: dict[tuple, ProductCase] = {}
    for case in _all_cases(spec):
        product, rank = case.product, case.lora_rank
        distinct.setdefault((product.storage, product.tile, rank and product.fuses(rank), *case[1:]), case)
    return list(distinct.values())


def _all_cases(spec: ModelSpec) -> Iterator[ProductCase]:
    shapes, arch = weight_shapes(spec), spec.architecture
    for name, like in shapes.items():
        module, _, part = name.rpartition(".")
        if not (is_projection(name) and part in ("weight", "scales")):
            continue
        storage = "none" if part == "weight" else spec.storage(experts=is_expert(name))
        rank, outputs = spec.lora_rank * (f"{module}.lora_A" in shapes), like.sharding.shard_shape(like.shape)[-1]
        if not is_expert(name):
            is_split = like.sharding.shard_shape(like.shape)[-2] < like.shape[-2]
            out = jnp.float32 if is_split or module.endswith((".router", ".gate")) else None
            for rows in _SAMPLER_TOKENS:
                product = Product(spec.capability, storage, rows, variant=spec.variant("product"))
                cases = _in_sampler(spec, product, "dense", rows, outputs, rank)
                yield next(cases)._replace(out=out)
                yield from cases
            continue
        inputs = arch.hidden if "gate_up_proj" in name else arch.intermediate
        for tokens in _TRAINER_TOKENS:
            rows = tokens * arch.active_experts
            product = Product(spec.capability, storage, max(1, rows // arch.experts))
            yield from _in_trainer(spec, product, rows, inputs, outputs, rank)
            if tokens in _SAMPLER_TOKENS:
                yield from _in_sampler(spec, product, "experts", rows, outputs, rank)


def _in_sampler(
    spec: ModelSpec, product: Product, kind: str, rows: int, width: int, rank: int
) -> Iterator[ProductCase]:
    yield _case(spec, product, kind, rows, width, rank)
    if rank and not product.fuses(rank):  # the adapter's two products are then launches of their own
        yield from (_case(spec, product._replace(storage="none"), kind, rows, side) for side in (rank, width))


def _in_trainer(
    spec: ModelSpec, product: Product, rows: int, inputs: int, outputs: int, rank: int
) -> Iterator[ProductCase]:
    matrices = [(product, "frozen" if spec.lora_rank else "trained", inputs, outputs, rank)]
    if rank:
        plain = product._replace(storage="none")
        matrices += [(plain, "trained", inputs, rank, 0), (plain, "trained", rank, outputs, 0)]
    for own, kind, depth, width, own_rank in matrices:
        yield _case(spec, own, kind, rows, width, own_rank)
        backward = _case(spec, own, f"{kind} backward", rows, depth)
        # A trained matrix's gradient has a kernel of its own, whose tile shrinks for an adapter's thin side.
        yield backward._replace(shape=(min(depth, 320), min(width, 192))) if kind == "trained" else backward


def _case(spec: ModelSpec, product: Product, kind: str, rows: int, width: int, rank: int = 0) -> ProductCase:
    tile = tile_shape(product, spec.dtype, rows, width, transposed=kind.endswith("backward"))
    return ProductCase(product._replace(tile=tile), kind, rank)
