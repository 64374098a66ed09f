import torch

from hopmm.models.feature_cache import MemoryFeatureCache


def test_the_least_recently_used_go_and_the_bound_holds():
    cache, batch = MemoryFeatureCache(max_gb=2.5e-3), torch.rand(3, 250_000)  # 1 MB a row
    cache.put('a', {'x': batch[0]})
    cache.put('b', {'x': batch[1]})
    cache.get('a')
    cache.put('c', {'x': batch[2]})
    cache.put('too large', {'x': batch})
    assert [cache.get(key) is not None for key in ('a', 'b', 'c', 'too large')] == [1, 0, 1, 0]
    assert torch.equal(cache.get('c')['x'], batch[2])
    assert cache.get('c')['x'].untyped_storage().nbytes() == 1_000_000  # not its whole batch
