from hypothesis import given
from hypothesis import strategies as st

from hopmm.datasets import GlobalBatchSampler

small = st.integers(1, 12)


@given(size=st.integers(1, 40), batch=small, world=small, epoch=st.integers(0, 3), seed=small)
def test_processes_only_divide_the_global_batch(size, batch, world, epoch, seed):
    whole = GlobalBatchSampler(range(size), batch, seed)
    steps = range(epoch * len(whole), (epoch + 1) * len(whole))
    assert sorted(i for step in steps for i in whole.global_batch(step)) == list(range(size))

    ranks = [GlobalBatchSampler(range(size), batch, seed) for _ in range(world)]
    for rank, sampler in enumerate(ranks):
        sampler.rank, sampler.world_size = rank, world
    for step in steps:
        assert sorted(i for r in ranks for i in r.share(step)) == sorted(whole.global_batch(step))
    for sampler in ranks:
        sampler.start_step = steps[0]
        batches = list(sampler)
        assert len(batches) == len(whole) and all(batches)
        sampler.start_step = steps[len(steps) // 2]
        assert list(sampler) == batches[len(steps) // 2 :]


def test_the_order_changes_with_the_seed_and_the_epoch():
    orders = {
        tuple(GlobalBatchSampler(range(20), 20, seed).global_batch(epoch))
        for seed in (0, 1)
        for epoch in (0, 1)
    }
    assert len(orders) == 4
