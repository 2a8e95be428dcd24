"""The parallel map that uses threads only where the calls wait."""

import threading
import time

import pytest

from shardmix.util import threads
from shardmix.util.threads import in_order, in_order_if_waiting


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


def test_calls_that_keep_up_the_pace_run_only_a_few_at_once(monkeypatch):
    monkeypatch.setattr(threads, "_SECONDS_OF_A_QUICK_CALL", 3600)
    begun = []

    def work(number):
        begun.append(number)
        return number

    for taken, number in enumerate(in_order(work, range(300), 32, starts_narrow=True), 1):
        assert number == taken - 1
        assert len(begun) <= taken + 8
    assert len(begun) == 300


def test_calls_that_wait_get_all_threads_after_a_narrow_start():
    all_have_begun = threading.Barrier(32, timeout=30)

    def work(number):
        if number >= 36:
            all_have_begun.wait()
        return number

    assert list(in_order(work, range(100), 32, starts_narrow=True)) == list(range(100))
