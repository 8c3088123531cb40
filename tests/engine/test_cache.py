import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from dask_sbc.engine.cache import Cache


def test_the_cache_makes_room_before_it_loads():
    alive, counts = weakref.WeakValueDictionary(), []

    def load(key):
        alive[key] = value = np.zeros(1000, np.uint8)
        counts.append(len(alive))
        return value

    cache = Cache(4000)
    for key in [*range(8), *range(4, 8)]:
        cache.get(key, partial(load, key), len)
    assert (max(counts), len(counts)) == (4, 8)


def test_the_last_few_stay_however_large():
    cache, loads = Cache(10, least=3), []
    for key in [0, 1, 2, 0, 1, 2, 3, 1, 2, 0]:
        cache.get(key, partial(loads.append, key), lambda _: 1000)
    assert loads == [0, 1, 2, 3, 0]


def test_a_slow_load_blocks_only_those_that_want_its_key():
    cache, loading, release, loads = Cache(10), threading.Event(), threading.Event(), []

    def slow():
        loads.append("slow")
        loading.set()
        assert release.wait(60)
        return "late"

    cache.get("held", lambda: "early")
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(cache.get, "slow", slow) for _ in range(2)]
        assert loading.wait(60)
        try:
            assert pool.submit(cache.get, "held", slow).result(30) == "early"
            assert pool.submit(cache.get, "other", lambda: "new").result(30) == "new"
        finally:
            release.set()
        assert [future.result() for future in waiting] == ["late", "late"] and loads == ["slow"]


def test_a_load_that_fails_is_tried_again():
    cache = Cache(10)
    with pytest.raises(ZeroDivisionError):
        cache.get("key", lambda: 1 / 0)
    assert cache.get("key", lambda: 1) == 1
