"""Options become what the constructor's annotations ask for."""

from collections.abc import Sequence
from typing import Any, Literal

import pytest

from mtgrpo_jax import UserError
from mtgrpo_jax.rollout.environment_options import constructor_arguments


class Shop:
    def __init__(
        self,
        sizes: list[int] | None = None,
        shares: "tuple[float, ...]" = (),
        names: Sequence[str] = (),
        levels=(1, 2),
        prices: dict[str, Any] | None = None,
        either: str | list[int] = "",
        count: int | None = None,
        view: Literal["list", "grid"] = "grid",
        offer: tuple[str, int] = ("", 0),
        offers: list[tuple[str, int]] | None = None,
        floors: set[int] | None = None,
    ): ...


@pytest.mark.parametrize(
    ("options", "value"),
    [
        (["sizes=3"], [3]),
        (["sizes=3 4"], [3, 4]),
        (["sizes=3,4"], [3, 4]),
        (["sizes=[3, 4]"], [3, 4]),
        (["sizes="], []),
        (["shares=1 0.5"], (1.0, 0.5)),
        (["names=007 b"], ["007", "b"]),
        (["names=['a b']"], ["a b"]),
        (["levels=5"], (5,)),
        (['prices={"tea": 2}'], {"tea": 2}),
        (["prices.tea=2", "prices.cake=ask us"], {"tea": 2, "cake": "ask us"}),
        (["either=3"], "3"),
        (["count=3"], 3),
        (["view=list"], "list"),
        (["offer=tea 2"], ("tea", 2)),
        (["offers=[('7', 2)]"], [("7", 2)]),
        (["floors={1, 2}"], {1, 2}),
    ],
)
def test_an_option_has_its_parameters_type(options, value):
    (given,) = constructor_arguments(Shop, options).values()
    assert repr(given) == repr(value)


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        ("sizes=3 large", "each item of sizes must be a whole number, not 'large'"),
        ("sizes=[3", "sizes must be a list"),
        ("prices=2", "prices must be an object"),
        ("count.a=2", "has no option count.a"),
    ],
)
def test_a_value_of_another_type_is_refused(option, problem):
    with pytest.raises(UserError, match=problem):
        constructor_arguments(Shop, [option])
