"""The parallel map that uses threads only where the calls wait."""

import threading
import time

import pytest

from shardmix.util.threads import in_order_if_waiting


@pytest.mark.parametrize("expects_waits", [False, True])
def test_results_and_the_first_error_come_in_order(expects_waits):
    def work(number):
        if number >= 300:
            raise ValueError(number)
        return -number

    results = []
    with pytest.raises(ValueError, match="300"):
        results.extend(in_order_if_waiting(work, range(400), 2, None, expects_waits))
    assert results == [-number for number in range(300)]


def test_calls_that_turn_out_to_wait_go_on_side_by_side():
    together = threading.Barrier(4, timeout=60)

    def work(number):
        if number:
            together.wait()
        else:
            time.sleep(0.2)
        return threading.current_thread()

    first, *others = in_order_if_waiting(work, range(5), 4, None, expects_waits=False)
    assert first is threading.current_thread()
    assert len(set(others)) == 4
