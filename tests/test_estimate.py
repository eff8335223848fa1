"""The counts of `make estimate`, on a program that is small enough to count by hand."""

from types import SimpleNamespace

import pytest

from benchmarks.estimate import hlo
from benchmarks.estimate.costs import costs
from benchmarks.estimate.work import Workload

PROGRAM = """
%layer_of (stack: bf16[4,1000,2000], n: s32[]) -> bf16[1,1000,2000] {
  %stack = bf16[4,1000,2000]{2,1,0} parameter(0)
  %n = s32[] parameter(1)
  ROOT %slice = bf16[1,1000,2000]{2,1,0} dynamic-slice(%stack, %n, %n, %n), dynamic_slice_sizes={1,1000,2000}
}

%body (x: bf16[8000,1000], stack: bf16[4,1000,2000], n: s32[]) -> bf16[8000,2000] {
  %x = bf16[8000,1000]{1,0} parameter(0)
  %stack = bf16[4,1000,2000]{2,1,0} parameter(1)
  %n = s32[] parameter(2)
  %layer = bf16[1,1000,2000]{2,1,0} fusion(%stack, %n), kind=kLoop, calls=%layer_of
  %matrix = bf16[1000,2000]{1,0} bitcast(%layer)
  ROOT %y = bf16[8000,2000]{1,0} custom-call(%x, %matrix), custom_call_target="__cublas$lt$matmul", DIMENSIONS
}

ENTRY %main (x: bf16[8000,1000]) -> bf16[8000,1000] {
  %x = bf16[8000,1000]{1,0} parameter(0)
  ROOT %loop = bf16[8000,1000]{1,0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"4"}}
}
""".replace("DIMENSIONS", 'backend_config={"lhs_contracting_dimensions":["1"]}')
SPEC = SimpleNamespace(lora_rank=16)


def test_a_loop_counts_for_each_turn_and_a_slice_only_for_its_part():
    copy, product = costs(hlo.parse(PROGRAM), SPEC, Workload())
    assert (copy.kind, copy.launches, copy.flops, copy.bytes) == ("copies and casts", 4, 0, 4 * (4e6 + 4 + 4e6))
    assert (product.kind, product.flops, product.bytes) == ("products", 4 * 32e9, 4 * (16e6 + 4e6 + 32e6))
    assert copy.seconds == pytest.approx(4 * (2e-6 + 8e6 / 2.8e12))
    assert product.seconds == pytest.approx(4 * (2e-6 + 32e9 / 680e12))


def test_a_loop_of_unknown_length_is_not_guessed():
    with pytest.raises(ValueError, match="not known"):
        list(costs(hlo.parse(PROGRAM.replace("known_trip_count", "other")), SPEC, Workload()))
