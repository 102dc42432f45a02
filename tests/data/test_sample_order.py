from itertools import islice

import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_wse.data._order import SampleOrder

orders = st.builds(
    SampleOrder,
    samples=st.integers(1, 30),
    batch_size=st.integers(1, 12),
    shuffle=st.booleans(),
    seed=st.integers(0, 2**32),
    drop_last=st.booleans(),
)


def epoch_by_epoch(order, epochs):
    """The rule as Model Zoo states it: cut each epoch up, and carry what is left to the next."""
    batches, waiting = [], []
    for epoch in range(epochs):
        generator = torch.Generator().manual_seed(order.seed + epoch)
        waiting += (
            torch.randperm(order.samples, generator=generator).tolist() if order.shuffle else range(order.samples)
        )
        while len(waiting) >= order.batch_size or (waiting and not order.drop_last):
            batches.append(waiting[: order.batch_size])
            del waiting[: order.batch_size]
    return batches


@given(orders)
def test_batches_follow_model_zoo(order):
    expected = epoch_by_epoch(order, 4)
    assert list(islice(order.batches(0), len(expected))) == expected
    assert order.batches_per_epoch == len(epoch_by_epoch(order, 1))


@given(orders, st.integers(0, 20))
def test_a_count_of_samples_restores_the_place(order, done):
    batches = list(islice(order.batches(0), done + 5))
    assert list(islice(order.batches(sum(map(len, batches[:done]))), 5)) == batches[done:]
