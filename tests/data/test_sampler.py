import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lit_ceq.data.sampler import TrainingBatches, scoring_batches


@given(st.integers(1, 40), st.integers(0, 9), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_a_step_sees_the_same_batch_however_it_is_resumed_or_shared(
    count, start, ranks, accumulate, balance
):
    labels = np.arange(count) % 3
    whole = list(TrainingBatches(labels, 12, range(10), 5, balance))
    shares = [
        np.reshape(
            list(TrainingBatches(labels, 12, range(start, 10), 5, balance, accumulate, r, ranks)),
            (10 - start, -1),
        )
        for r in range(ranks)
    ]
    assert np.array_equal(np.hstack(shares), whole[start:])


def test_each_epoch_holds_every_sample_once_in_a_new_order():
    epochs = np.reshape(list(TrainingBatches(np.zeros(10, int), 4, range(5), 0)), (2, 10))
    assert np.array_equal(np.sort(epochs), [range(10)] * 2)
    assert not np.array_equal(*epochs)


def test_balance_draws_a_rare_class_as_often_as_a_common_one():
    labels = (np.arange(1000) < 20).astype(int)
    drawn = np.concatenate(list(TrainingBatches(labels, 100, range(40), 0, balance=True)))
    assert 0.47 < labels[drawn].mean() < 0.53


@given(st.integers(1, 120), st.integers(1, 16), st.integers(1, 5))
def test_scoring_covers_everything_in_equally_many_batches(count, size, ranks):
    shares = [scoring_batches(count, size, rank, ranks) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    assert all(0 < len(batch) <= size for share in shares for batch in share)
    assert set(np.concatenate([batch for share in shares for batch in share])) == set(range(count))
