"""Calls a Triton kernel from JAX: compiled for a GPU, or in Triton's interpreter on a CPU."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
from jax.interpreters import partial_eval

from mtgrpo_jax.model.array_types import Array

INTERPRETER = 0  # in place of a compute capability: the interpreter is fastest with a few large tiles

# XLA's own ptxas assembles a kernel, and may be older than Triton's. So each card gets an early version of PTX that
# knows it: 8.3 is CUDA 12.3's. A later card than these gets Triton's own.
_PTX_VERSIONS = {80: 83, 86: 83, 87: 83, 89: 83, 90: 83, 100: 87, 103: 88, 120: 87, 121: 88}
_SHARED_KIB = {80: 163, 90: 227, 100: 227, 103: 227}
_LEAST_SHARED_KIB = 99  # of the other cards
_INTERPRETING = threading.Lock()  # the interpreter keeps its state in globals


class Tiling(NamedTuple):
    """A program holds `rows` rows of one operand, and goes through the other `step` rows at a time."""

    rows: int
    step: int
    warps: int
    stages: int


def shared_bytes(capability: int) -> int:
    """The shared memory that one program may use."""
    return _SHARED_KIB.get(capability, _LEAST_SHARED_KIB) * 1024


def padded(size: int) -> int:
    """Each side of a tile is a power of two, and at least 16 for a product."""
    return max(16, 1 << (size - 1).bit_length())


def launch(
    kernel: Any,
    capability: int,
    grid: tuple[int, ...],
    tiling: Tiling,
    inputs: Sequence[Array | None],
    outputs: Sequence[Any],
    updated: Sequence[Array] = (),
    **constants: Any,
) -> list[Array]:
    """`outputs` have a shape and a type. What the kernel does not write of them may hold anything.

    The kernel changes the `updated` arrays in place, and takes them after `inputs`. They are returned after `outputs`.
    """
    outputs = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in outputs]
    constants |= {"ROWS": tiling.rows, "STEP": tiling.step}
    if triton.knobs.runtime.interpret:
        interpret = functools.partial(_interpret, kernel, grid, outputs, constants)
        changed = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in updated]
        return jax.pure_callback(interpret, outputs + changed, inputs, updated)
    refs = [jax.new_ref(array) for array in updated]
    with jax.named_scope(kernel.__name__):
        results = _jax_triton().triton_call(
            *jax.tree.map(jnp.asarray, inputs),  # it would take a NumPy scalar for a constant
            *refs,
            kernel=kernel,
            name=kernel.__name__,
            out_type=outputs,
            grid=grid,
            compute_capability=capability,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            backend_options={"ptx_version": _PTX_VERSIONS.get(capability), "enable_fp_fusion": True},
            **constants,
        )
    return [*results, *map(jax.freeze, refs)]


@functools.cache
def _jax_triton() -> Any:
    # jax-triton reads this name, which came with Triton 3.7, and finds no NVIDIA back end without it.
    vars(triton.backends.nvidia.driver).setdefault("TMA_TF32", 0)
    import jax_triton

    # Its rule for dead code keeps every call. JAX's own keeps only those that are used or that write to a Ref.
    partial_eval.dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)
    return jax_triton


class _Pointer:
    """As much of a PyTorch tensor as the interpreter asks for."""

    def __init__(self, array: Any) -> None:
        self.array = np.ascontiguousarray(array)
        self.dtype = self.array.dtype.name

    def data_ptr(self) -> int:
        return self.array.ctypes.data


def _interpret(
    kernel: Any, grid: tuple[int, ...], outputs: Any, constants: dict[str, Any], inputs: Any, updated: Any
) -> list[np.ndarray]:
    from triton.runtime import interpreter

    results = [np.full(like.shape, np.nan, like.dtype) for like in outputs]  # so that reading unwritten parts shows
    changed = [np.array(array, order="C") for array in updated]
    pointers = [None if array is None else _Pointer(array) for array in (*inputs, *changed, *results)]
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    with (
        _INTERPRETING,
        # These two copy tensors to the host and back, with PyTorch.
        mock.patch.object(interpreter.GridExecutor, "_init_args_hst", lambda _, *arguments: arguments),
        mock.patch.object(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None),
        # It would put its own operations into Triton's modules again at each inner call, which takes most of the time.
        mock.patch.object(interpreter.InterpretedFunction, "__call__", lambda f, *a, **k: f.rewrite()(*a, **k)),
        mock.patch.object(interpreter.interpreter_builder, "options", options),
        np.errstate(all="ignore"),
    ):
        operations = interpreter._patch_lang(triton.language.zeros.fn)
        try:
            kernel[grid](*pointers, **constants)
        finally:
            operations.restore()
    return results + changed
