"""Rounding and loss scaling, against exact arithmetic, torch's own types and Cerebras's scaler."""

import json
import math
from fractions import Fraction

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_wse import WSEPrecision
from lightning_wse.wafer._formats import COMPRESSIONS, FORMATS, Format, compress

CB16 = FORMATS["cbfloat16"]
seeded = settings(max_examples=100, derandomize=True, deadline=None)


def exactly(value, mantissa, bias):
    if not math.isfinite(value):
        return value
    step = Fraction(2) ** (max(math.frexp(value)[1] - 1, 1 - bias) - mantissa)
    rounded = round(Fraction(value) / step) * step
    return math.copysign(math.inf, value) if abs(rounded) >= 2 ** (bias + 1) else float(rounded)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, torch.as_tensor(theirs), rtol=0, atol=0, equal_nan=True)


# On a tie, or a last bit of float32 away from one, from below the subnormals to beyond the largest value.
near_ties = st.builds(
    lambda sign, halves, nudge, power: sign * math.ldexp(halves * 2**13 + nudge, power - 23),
    st.sampled_from([-1, 1]),
    st.integers(0, 2**11),
    st.integers(-1, 1),
    st.integers(-42, 33),
)


@seeded
@given(st.lists(st.floats(width=32) | near_ties, max_size=40))
def test_cbfloat16_is_rounded_exactly(numbers):
    values = torch.tensor(numbers)
    assert_same(CB16.round(values), [exactly(each, 9, 31) for each in values.tolist()])


def test_the_ends_of_cbfloat16():
    top = 2.0**32 - 2**22
    values = [top, top + 2**21 - 256, top + 2**21, -3e38, 2.0**-39, 2.0**-40, 1.01 * 2.0**-40, 1 + 2.0**-10]
    assert_same(CB16.round(torch.tensor(values)), [top, top, math.inf, -math.inf, 2.0**-39, 0, 2.0**-39, 1])


def test_the_method_gives_torchs_float16_on_any_bits_and_layout():
    bits = torch.randint(-(2**31), 2**31, (3, 500, 400), generator=torch.Generator().manual_seed(0)).int()
    values = bits.view(torch.float32)
    for view in (values, values.permute(2, 0, 1), values[1:, ::2], values[:1].expand(2, -1, -1), values[0, 0, 0]):
        assert_same(Format(5, 10).round(view), view.half().float())


@seeded
@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=70), st.sampled_from([(3, 4, 3), (4, 3, 7)]))
def test_a_compressed_block_shares_one_scale(numbers, kind):
    (exponent, mantissa, bias), expected = kind, []
    top = (2 - 2.0**-mantissa) * 2**bias
    for block in (numbers[at : at + 32] for at in range(0, len(numbers), 32)):
        scale = 2.0 ** max(math.frexp(max(map(abs, block)))[1] - 1 - bias, -126)
        expected += [exactly(min(max(each / scale, -top), top), mantissa, bias) * scale for each in block]
    assert_same(compress(torch.tensor([numbers]), COMPRESSIONS[f"mx8-e{exponent}m{mantissa}"]), [expected])


def test_the_scale_follows_the_wafer_through_a_restart_at_every_step(shared):
    for case in json.loads((shared / "golden/components/loss_scaler.json").read_text())["cases"]:
        arguments = {key.replace("init_", "initial_loss_"): value for key, value in case["args"].items()}
        weight = torch.nn.Parameter(torch.zeros(()))
        optimizer, state, scales = torch.optim.SGD([weight], lr=1), {}, []
        for overflow in case["overflow"]:
            plugin = WSEPrecision(case["fp16_type"], **arguments)
            plugin.load_state_dict(state)
            assert plugin.scaler.get_scale() == [case["initial_scale"], *scales][-1]
            optimizer.zero_grad()
            plugin.scaler.scale(weight * (math.inf if overflow else -1)).backward()
            plugin.scaler.step(optimizer)
            plugin.scaler.update()
            state = plugin.state_dict()
            scales.append(state["scale"])
        assert scales == case["scale_after_step"]
        assert weight.item() == case["overflow"].count(0)
