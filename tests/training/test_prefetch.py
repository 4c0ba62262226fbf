import itertools
import threading

import pytest

from mhc.errors import UsageError
from mhc.training.prefetch import prefetched


def test_the_next_item_is_made_on_another_thread_before_it_is_asked_for():
    made = [threading.Event() for _ in range(3)]

    def items():
        for event in made:
            event.set()
            yield threading.current_thread()

    stream = prefetched(items())
    worker = next(stream)
    assert worker is not threading.current_thread()
    assert made[1].wait(30)
    assert not made[2].is_set()
    assert list(stream) == [worker, worker]


def test_an_error_comes_after_the_items_before_it():
    def items():
        yield from (0, 1)
        raise UsageError("the token file was cut")

    stream = prefetched(items())
    assert [next(stream), next(stream)] == [0, 1]
    with pytest.raises(UsageError, match="the token file was cut"):
        next(stream)


def test_a_stream_that_is_dropped_ends_its_thread():
    worker = next(prefetched(threading.current_thread() for _ in itertools.count()))
    worker.join(30)
    assert not worker.is_alive()
