"""Sizes, free lists and the learned order of use."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_wse.streaming._extents import Extents
from lightning_wse.streaming._order import Order
from lightning_wse.streaming._sizes import format_size, parse_size

UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


@given(st.integers(1, 10**6), st.sampled_from(list(UNITS)), st.sampled_from([str, str.lower, str.upper]), st.booleans())
def test_a_size_reads_the_same_however_it_is_typed(number, unit, case, spaced):
    assert parse_size(f"{number}{' ' * spaced}{case(unit)}", "size") == number * UNITS[unit]


@given(st.integers(1, 2**50))
def test_a_printed_size_reads_back(nbytes):
    assert parse_size(format_size(nbytes), "size") == pytest.approx(nbytes, rel=0.05)


@given(st.text(max_size=12) | st.integers() | st.floats())
def test_anything_is_a_positive_size_or_a_clear_error(value):
    try:
        outcome = parse_size(value, "device_budget")
    except ValueError as error:
        outcome = str(error)
    assert outcome > 0 if isinstance(outcome, int) else outcome.startswith(f"device_budget={value!r}")


@pytest.mark.parametrize("value", [0, -1, "", "2G", "2 gigs", "1,5GiB", "0GiB", 0.5, "1.5", True, "GiB", "1e9"])
def test_an_ambiguous_size_is_refused(value):
    with pytest.raises(ValueError, match="such as '2GiB'"):
        parse_size(value, "device_budget")


@given(st.lists(st.integers(-40, 40).filter(bool), max_size=80))
def test_extents_never_overlap_and_always_rejoin(requests):
    extents, taken = Extents(200), []
    for request in requests:
        used = "".join("x" if any(start <= at < start + size for start, size in taken) else "." for at in range(200))
        if request > 0:
            start = extents.take(request)
            assert (-1 if start is None else start) == used.find("." * request)
            taken += [] if start is None else [(start, request)]
        elif taken:
            extents.give(*taken.pop(request % len(taken)))
    for block in taken:
        extents.give(*block)
    assert extents.free == [(0, 200)]


@given(st.integers(3, 20).flatmap(lambda count: st.permutations(range(count))), st.integers(1, 4))
def test_after_one_step_every_weight_is_announced_before_its_use(layers, window):
    step = [*layers, *reversed(layers[1:-1])]
    order = Order(window)
    for layer in [*step, *step[:2]]:
        order.observe(layer, 1)
    future = (step * 8)[2:]
    for index, layer in enumerate(future[: 2 * len(step)]):
        assert order.expected == future[index : index + window]
        assert order.observe(layer, 1) == [future[index + window]]
