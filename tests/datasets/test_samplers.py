from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from hopmm.datasets import ClipBatchSampler, GlobalBatchSampler, MixedClipSampler
from hopmm.media import Footage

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


class Clips(list):
    def get_data_info(self, index):
        return {'footage': Footage((f'{self[index]}.jpg',))}


@given(clips=st.lists(st.integers(0, 5), min_size=1), batch=small, world=small, seed=small)
def test_a_clips_rows_stay_together_in_an_epoch_and_among_the_processes(clips, batch, world, seed):
    sampler, rows = ClipBatchSampler(Clips(clips), batch, seed), []
    sampler.world_size = world
    for step in range(len(sampler)):
        for sampler.rank in range(world):
            rows += sampler.share(step)
    assert sorted(rows) == list(range(len(clips)))
    assert len(list(groupby(clips[row] for row in rows))) == len(set(clips))


@given(sizes=st.lists(st.integers(1, 6), min_size=1), batch=small, seed=small)
def test_whole_clips_move_a_batchs_end_by_less_than_half_a_batch(sizes, batch, seed):
    clips = [clip for clip, size in enumerate(sizes) for _ in range(size)]
    sampler = ClipBatchSampler(Clips(clips), batch, seed, whole_clips=True)
    batches = [sampler.global_batch(step) for step in range(len(sampler))]
    assert sorted(row for rows in batches for row in rows) == list(range(len(clips)))
    assert all(0 < len(rows) < 2 * batch for rows in batches)
    if batch > 2 * max(sizes):
        assert sum(len({clips[row] for row in rows}) for rows in batches) == len(sizes)


@given(sizes=st.lists(st.integers(1, 20), min_size=1), batch=small, world=small, seed=small)
def test_mixed_clips_use_each_row_once_in_few_groups_on_any_world(sizes, batch, world, seed):
    clips = [clip for clip, size in enumerate(sizes) for _ in range(size)]
    sampler, rows = MixedClipSampler(Clips(clips), batch, seed, questions_per_clip=4), []
    alone = [row for step in sampler for row in step]
    sampler.world_size = world
    for step in range(len(sampler)):
        for sampler.rank in range(world):
            rows += sampler.share(step)
    assert rows == alone and sorted(rows) == list(range(len(clips)))
    assert len(list(groupby(clips[row] for row in rows))) <= sum(-(-size // 4) for size in sizes)


def test_a_step_holds_several_clips_though_each_could_fill_it():
    clips = [clip for clip in range(50) for _ in range(64)]
    scenes = [len({clips[row] for row in rows}) for rows in MixedClipSampler(Clips(clips), 16, 0)]
    assert max(scenes) == 2 and scenes.count(2) > 0.9 * len(scenes)
