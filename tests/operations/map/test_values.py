"""What goes in and what comes out, on an embedded grid."""

import dataclasses
import functools
import itertools
import json
import pickle
import queue
import threading
import traceback
from collections import namedtuple

import numpy as np
import pytest

from gpugrid import Grid, InputError, JobError, TaskError
from gpugrid.pipeline.ordering import ORDERS
from tests.pool import wait_for

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Scaled:
    values: object
    factor: float


def same(actual, expected):
    assert type(actual) is np.ndarray
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("order", ORDERS)
def test_results_are_in_input_order_whatever_the_order_of_the_calls(grid, order):
    random = np.random.default_rng(0)
    arrays = [random.random(size) for size in (5, 3_000_000, 0, 70_000, 1, 1_200_001, 600_000, 9)]
    for result, array in zip(grid.map(lambda x: x * 2, arrays, order=order), arrays, strict=True):
        same(result, array * 2)
    assert (grid.summary["chunks"], grid.summary["bytes_in"]) == (8, sum(x.nbytes for x in arrays))


def test_the_function_gets_the_arrays_of_its_back_end(grid, device):
    [module] = grid.map(lambda x: type(x).__module__, [np.ones(3)])
    assert module == {"cpu": "numpy", "gpu": "cupy"}[device]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24.0).reshape(2, 3, 4).T,
        np.arange(20)[::-3],
        np.arange(5, dtype=">i4"),
        np.broadcast_to(np.float16(2), (3, 2)),
        np.array([True, False]),
        np.zeros((0, 3), np.complex64),
    ],
    ids=["column-major", "strided", "big-endian", "broadcast", "bool", "empty"],
)
def test_any_layout_arrives_in_c_order_from_memory_and_from_a_file(grid, array, tmp_path):
    np.save(path := tmp_path / "ein Feld.npy", array)
    for result, is_c in grid.map(lambda x: (x.T, x.flags.c_contiguous), [array, path, str(path)]):
        same(result, array.T.astype(array.dtype.newbyteorder("=")))
        assert is_c
        assert result.flags.writeable


def test_inputs_and_results_may_be_nested(grid):
    def function(given):
        pair, scaled = given["pair"], given["scaled"]
        kept = scaled.values[scaled.values > 1]
        return {
            "sum": Pair(pair.left + pair.right, given["name"]),
            "rest": [kept, kept.sum(), None],
        }

    given = {"pair": Pair(np.ones(2), 3), "scaled": Scaled(np.arange(4), 2.0), "name": "a.txt"}
    [result] = grid.map(function, [given])
    same(result["sum"].left, [4.0, 4.0])
    same(result["rest"][0], [2, 3])
    assert (result["sum"].right, result["rest"][1:]) == ("a.txt", [5, None])
    assert type(result["rest"][1]) is np.int64


def test_a_function_of_several_parameters_gets_the_parts_of_each_input(grid):
    a, b = np.arange(3), np.arange(3) * 10
    for function, given in [
        (lambda x, y: x + y, (a, b)),
        (lambda x, y: x + y, {"y": b, "x": a}),
        (lambda both: both[0] + both[1], (a, b)),
        (np.add, (a, b)),
    ]:
        same(next(grid.map(function, [given])), a + b)


def test_arrays_that_no_gpu_holds_stay_numpy_arrays(grid, tmp_path):
    np.save(tmp_path / "words.npy", words := np.array(["a", "bc"]))
    for result in grid.map(np.char.upper, [words, tmp_path / "words.npy"]):
        assert result.tolist() == ["A", "BC"]


def test_an_input_larger_than_all_pinned_buffers_streams_through_them(grid):
    array = np.arange(2**26 + 12345, dtype=np.int32)
    [result] = grid.map(lambda x: x, [array])
    assert np.array_equal(result, array)


def test_many_small_inputs_share_tasks_and_keep_their_own_values(grid):
    arrays = [np.full(i % 7, i, np.int16) for i in range(1500)]
    results = list(grid.map(lambda x: (x + 1, x.size), arrays))
    assert [(x.tolist(), n) for x, n in results] == [((x + 1).tolist(), x.size) for x in arrays]


def test_a_function_that_changes_its_input_leaves_the_callers_alone(grid):
    def increment(x):
        x += 1
        return x

    array = np.zeros(3)
    assert [x.tolist() for x in grid.map(increment, [array] * 3)] == [[1, 1, 1]] * 3
    assert not array.any()


def test_equal_inputs_run_separately_and_a_changed_function_of_the_same_name_runs(grid):
    def f(x):
        return x + np.random.default_rng().random()

    assert len({x[0] for x in grid.map(f, [np.zeros(4)] * 8)}) == 8

    def f(x):
        return x - 1

    assert [x[0] for x in grid.map(f, [np.zeros(4)] * 8)] == [-1] * 8


def test_common_arguments_are_uploaded_once(grid):
    seen, weights = [], np.arange(4.0)

    def weigh(x, weights, offset):
        seen.append(weights)
        return x * weights.sum() + offset

    results = grid.map(weigh, range(600), shared={"weights": weights, "offset": 1})
    assert list(results) == [6 * x + 1 for x in range(600)]
    assert len({id(each) for each in seen}) == 1
    same(next(grid.map(functools.partial(np.multiply, weights), [np.ones(4)])), weights)


def test_a_subclass_of_partial_is_called_its_own_way(grid):
    class Negated(functools.partial):
        def __call__(self, x):
            return -super().__call__(x)

    assert list(grid.map(Negated(pow, 2), [3])) == [-8]


def test_an_endless_iterator_is_read_a_bounded_way_ahead_and_then_left_alone(grid):
    numbers, threads = itertools.count(), set(threading.enumerate())
    results = grid.map(lambda x: x * x, numbers)
    assert list(itertools.islice(results, 20)) == [x * x for x in range(20)]
    results.close()
    wait_for(lambda: all("inputs" not in t.name for t in set(threading.enumerate()) - threads))
    assert next(numbers) < 200


def test_a_result_comes_while_the_iterator_waits_for_it(grid):
    requests = queue.Queue()
    results = grid.map(lambda x: x + 1, iter(requests.get, None))
    for number in range(3):
        requests.put(number)
        assert next(results) == number + 1
    requests.put(None)
    assert list(results) == []


def test_an_iterator_may_refill_its_array(grid):
    def refilled(buffer):
        for number in range(100):
            buffer[:] = number
            yield buffer

    assert list(grid.map(lambda x: x.max(), refilled(np.empty(1000, int)))) == list(range(100))


def test_an_iterators_error_comes_after_the_results_before_it(grid):
    results = grid.map(abs, (10 // x for x in (5, 2, 0, 1)))
    assert [next(results), next(results)] == [2, 5]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_no_inputs_give_no_results(grid):
    assert list(grid.map(abs, [])) == list(grid.map(abs, iter([]))) == []


def refuse_three(x):
    if x[0] == 3:
        raise ValueError("three will not do")
    return x[0]


def test_an_exception_comes_in_its_turn_with_its_class_traceback_and_index(grid):
    arrays = [np.full(1000 * (i + 1), i) for i in range(8)]
    results = grid.map(refuse_three, arrays, order="descending")
    assert list(itertools.islice(results, 3)) == [0, 1, 2]
    with pytest.raises(ValueError, match=r"^input 3: ValueError: three will not do$") as caught:
        next(results)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, TaskError)
        assert error.index == 3
        assert "in refuse_three" in error.traceback
    assert 'raise ValueError("three' in "".join(traceback.format_exception(caught.value))


def test_the_caller_may_go_on_after_failures_and_a_bad_file_is_named(grid, tmp_path):
    (tmp_path / "text.npy").write_text("1 2 3")
    inputs = [np.array([1]), tmp_path / "text.npy", np.array([3]), tmp_path / "gone.npy", [4]]
    results = list(grid.map(refuse_three, inputs, errors="return"))
    assert (results[0], results[4], grid.summary["failed"]) == (1, 4, 3)
    assert [error.index for error in results[1:4]] == [1, 2, 3]
    assert "text.npy: it is not a .npy file" in str(results[1])
    assert "gone.npy: No such file" in str(results[3])


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    "error",
    [NeedsTwo(1, 2), KeyError(threading.Lock()), StopIteration(), SystemExit(1), OSError(2, "no")],
    ids=lambda error: type(error).__name__,
)
def test_awkward_exceptions_arrive_too(grid, error):
    def fail(_):
        raise error

    with pytest.raises(TaskError, match=r"input 0: \w+") as caught:
        list(grid.map(fail, [0]))
    assert "in fail" in "".join(traceback.format_exception(caught.value))
    assert type(error).__name__ in str(caught.value)


def test_a_call_that_runs_out_of_memory_is_tried_again_alone(grid):
    tries = itertools.count()

    def tight(x):
        if x == 2 and next(tries) == 0:
            raise MemoryError
        return x

    assert list(grid.map(tight, range(5))) == list(range(5))


def test_a_call_that_fits_no_device_fails_clearly(grid):
    sizes = [np.array(1), np.array(2**50)]
    results = list(grid.map(lambda x: np.empty(int(x), like=x), sizes, errors="return"))
    assert results[0].shape == (1,)
    assert "input 1: it ran out of memory alone" in str(results[1])


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((abs, [1]), {"order": "organpipe"}, "did you mean 'organ-pipe'"),
        ((abs, [1]), {"errors": "skip"}, "choose from raise, return"),
        ((abs, [1]), {"shared": [1]}, "dict of keyword arguments"),
        ((abs, [1]), {"hints": [1]}, "not a function"),
        ((lambda x: x, [1]), {"shared": {"w": 1}}, "unexpected keyword argument 'w'"),
        (([1], abs), {}, "is one builtin|not a function"),
        ((abs, "x.npy"), {}, "give a list"),
        ((abs, 3), {}, "give a list"),
    ],
)
def test_a_wrong_call_is_refused_at_once(grid, arguments, options, words):
    with pytest.raises(InputError, match=words):
        grid.map(*arguments, **options)


def test_a_bad_hint_names_its_input(grid):
    with pytest.raises(JobError, match="input 1: its hint is -1"):
        list(grid.map(abs, [1, -1], hints=lambda x: x))


def test_results_asked_for_after_the_grid_has_closed_say_so():
    with Grid(device="cpu") as grid:
        unread, begun = grid.map(abs, [1]), grid.map(abs, itertools.count())
        next(begun)
    for results in unread, begun:
        with pytest.raises(InputError, match="closed"):
            next(results)


def test_the_trace_has_each_stage_of_each_input_in_turn_on_named_streams(grid, tmp_path):
    arrays = [np.ones(size) for size in (2_000_000, 600_000, 1_000_000)]
    list(grid.map(lambda x: x + 1, arrays, trace=tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert {(span["pid"], span["tid"]) for span in spans} == named
    for index, array in enumerate(arrays):
        up, [kernel], down = (
            [span for span in spans if span["name"] == name and span["args"]["inputs"] == [index]]
            for name in ("upload", "kernel", "download")
        )
        assert [sum(span["args"]["bytes"] for span in way) for way in (up, down)] == [
            array.nbytes
        ] * 2
        assert max(span["ts"] for span in up) < kernel["ts"] + kernel["dur"] + 5000
        assert kernel["ts"] < min(span["ts"] for span in down) + 5000
