import pytest

from shardmix import ShardedSampler


def ranks(world, size, *arguments, **settings):
    return [ShardedSampler(size, *arguments, rank=rank, world_size=world, **settings) for rank in range(world)]


@pytest.mark.parametrize(
    ("world", "size", "settings", "expected"),
    [
        (3, 7, {}, [[0, 3, 6], [1, 4, 0], [2, 5, 1]]),
        (4, 1, {}, [[0], [0], [0], [0]]),
        (2, 3, {"repeats": 3}, [[0, 0, 1, 2, 2], [0, 1, 1, 2, 0]]),
        (2, 6, {"repeats": 3, "truncate_repeats": True}, [[0, 0, 1], [0, 1, 1]]),
        (4, 9, {"node_sharding": True, "ranks_per_node": 2}, [[0, 2, 4], [1, 3, 0], [5, 7, 5], [6, 8, 6]]),
        (4, 4, {"node_sharding": True, "ranks_per_node": 2, "repeats": 2}, [[0, 1], [0, 1], [2, 3], [2, 3]]),
    ],
)
def test_the_order_without_shuffling(world, size, settings, expected):
    samplers = ranks(world, size, shuffle=False, **settings)
    assert [list(sampler) for sampler in samplers] == expected
    assert {len(sampler) for sampler in samplers} == {len(expected[0])}


def test_each_node_shuffles_its_own_part(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    samplers = ranks(4, 40, node_sharding=True)
    epochs = [[list(sampler) for sampler in samplers] for _ in range(2)]
    assert epochs[0] != epochs[1]
    for a, b, c, d in epochs:
        assert sorted(a + b) + sorted(c + d) == list(range(40))


def test_evaluation_neither_shuffles_nor_repeats_and_says_what_is_padding():
    samplers = ranks(2, 5, 2, evaluation=True, repeats=4, scales={"base": [40, 50], "min": 32, "max": 96})
    assert [[[index for index, _ in batch] for batch in s] for s in samplers] == [[[0, 2], [4]], [[1, 3], [0]]]
    assert next(iter(samplers[0]))[0] == (0, (40, 50))
    assert [sampler.padding for sampler in samplers] == [0, 1]


def test_update_indices():
    samplers = ranks(2, 100)
    for sampler in samplers:
        sampler.update_indices([90, 3, 41, 7])
    assert sorted(index for sampler in samplers for index in sampler) == [3, 7, 41, 90]
    samplers[0].update_indices(None)
    assert len(samplers[0]) == 50


@pytest.mark.parametrize("drop_last", [False, True])
def test_scales_agree_across_ranks_and_grow(drop_last):
    scales = {"base": 64, "min": 32, "max": 64, "count": 2, "updates": [{"epoch": 1, "max": 128}]}
    samplers = ranks(2, 1000, 4, scales=scales, drop_last=drop_last)
    for expected in [{(32, 16), (64, 4)}, {(32, 16), (64, 4), (128, 1)}, {(64, 4)}]:
        length, epochs = len(samplers[0]), [list(sampler) for sampler in samplers]
        first, second = ([(batch[0][1][0], len(batch)) for batch in epoch] for epoch in epochs)
        assert (len(first), first) == (length, second)
        assert set(first if drop_last else first[:-1]) == expected
        indices = [index for epoch in epochs for batch in epoch for index, _ in batch]
        assert 1000 - 32 * drop_last <= len(set(indices)) == len(indices)
        for sampler in samplers if len(expected) == 3 else ():
            sampler.update_scales(64, 64)


def test_padding_that_drop_last_drops_is_not_counted():
    assert [sampler.padding for sampler in ranks(2, 9, 2, drop_last=True)] == [0, 0]
