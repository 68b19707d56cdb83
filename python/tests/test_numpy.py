import math
import multiprocessing
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import warploom


def integers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose products every type sums exactly."""
    return np.random.default_rng([seed, *shape]).integers(-3, 5, shape).astype(dtype)


def assert_same(got, want):
    np.testing.assert_array_equal(got, np.asarray(want), strict=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 7), (7, 3)),
        ((7,), (7, 3)),
        ((5, 7), (7,)),
        ((7,), (7,)),
        ((2, 1, 5, 7), (4, 7, 3)),
        ((7,), (2, 7, 3)),
        ((3, 2, 0), (3, 0, 3)),
        ((5, 0, 7), (5, 7, 9)),
    ],
)
def test_shapes_mean_what_they_do_in_numpy(a, b):
    a, b = integers(*a), integers(*b, seed=1)
    result = warploom.matmul(a, b)
    assert_same(result, a @ b)
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (np.float64, np.float64),
        (np.float16, np.float16),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16),
        (ml_dtypes.float8_e5m2, ml_dtypes.bfloat16),
        (np.int8, np.int32),
        (np.int32, np.int32),
        (np.int64, np.int64),
    ],
)
def test_each_type_gives_its_documented_result(dtype, result):
    a, b = integers(5, 7), integers(7, 3)
    assert_same(warploom.matmul(a.astype(dtype), b.astype(dtype)), (a @ b).astype(result))


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float16"), "float16", "FP16"])
def test_out_dtype_is_taken_in_any_spelling(dtype):
    assert warploom.matmul(integers(2, 3), integers(3, 2), out_dtype=dtype).dtype == np.float16


def test_python_s_own_numbers_stand_for_64_bits():
    types = [warploom.matmul(integers(2), integers(2), out_dtype=dtype).dtype for dtype in (float, int)]
    assert types == [np.float64, np.int64]


def test_numpy_s_scalars_serve_as_arrays_and_as_numbers():
    a, two = integers(3, 3, dtype=np.int8), np.float32(2)
    assert_same(warploom.scaled_mm(a, a, two, two, two, alpha=two, out_dtype="f32"), (4 * two * a) @ a + 2)


def test_views_are_read_where_they_lie():
    stored = integers(12, 14)
    frozen = np.broadcast_to(stored[0, :7], (5, 7))
    for a in [stored[:7, :5].T, stored[10:0:-2, ::-2], frozen]:
        assert_same(warploom.matmul(a, stored[3:10, 1:4]), a @ stored[3:10, 1:4])

    weight = integers(2048, 2048).T[::-1]
    tracemalloc.start()
    warploom.linear(integers(1, 2048), weight)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.nbytes / 100


ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z / 2 * (1 + np.vectorize(math.erf)(z / math.sqrt(2))),
    "gelu-tanh": lambda z: z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: z / (1 + np.exp(-z)),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "tanh": np.tanh,
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_applies_the_whole_epilogue(activation):
    x, weight, bias, add = (integers(*shape, dtype=float) for shape in [(2, 5, 7), (6, 7), (6,), (5, 1)])
    result = warploom.linear(x, weight, bias, add=add, alpha=0.25, beta=-0.5, activation=activation)
    want = ACTIVATIONS[activation](0.25 * x @ weight.T - 0.5 * add + bias)
    np.testing.assert_allclose(result, want, rtol=1e-12, atol=1e-12)


def test_out_may_be_strided_and_may_be_the_addend():
    a, b = integers(5, 7), integers(7, 3)
    whole = np.ones((5, 6), np.float32)
    out = whole[:, ::2]
    assert warploom.matmul(a, b, add=out, out=out) is out
    assert_same(out, a @ b + 1)
    assert (whole[:, 1::2] == 1).all()


def read_only(array):
    array.flags.writeable = False
    return array


SQUARE = integers(3, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"a": [[1.0]]}, TypeError, "a must be .* not list"),
        ({"bias": 1.5}, TypeError, "bias must be .* not float"),
        ({"b": integers(4, 3)}, ValueError, r"\[3, 3\] and \[4, 3\]"),
        ({"b": SQUARE.astype(np.int16)}, TypeError, "b has elements of type int16"),
        ({"b": SQUARE.astype(complex)}, TypeError, "b has elements of type complex128"),
        ({"b": SQUARE.astype(ml_dtypes.float8_e4m3)}, TypeError, "b has elements of type float8_e4m3,"),
        ({"b": SQUARE.astype(object)}, TypeError, "b, of type object"),
        ({"add": SQUARE.astype(">f4")}, TypeError, "add, of type >f4"),
        ({"a": np.ma.masked_less(SQUARE, 0)}, TypeError, "a is a masked array"),
        ({"bias": integers(4)}, ValueError, r"bias has shape \[4\]"),
        ({"out": SQUARE}, ValueError, "out overlaps a"),
        ({"out": integers(3, 2)}, ValueError, r"out has shape \[3, 2\]"),
        ({"out": read_only(integers(3, 3))}, ValueError, "out is read-only"),
        ({"out": np.zeros((3, 3), bool)}, TypeError, "out holds booleans"),
        ({"out_dtype": "int16"}, TypeError, "out_dtype: unknown type"),
        ({"activation": "mish"}, ValueError, "mish"),
        ({"beta": np.array(2.0)}, TypeError, "beta must be a number"),
        ({"alpha": "2"}, TypeError, "alpha"),
    ],
)
def test_bad_input_raises_an_error_that_names_the_argument(arguments, error, cause):
    with pytest.raises(error, match=cause):
        warploom.matmul(**{"a": SQUARE, "b": integers(3, 3, seed=1), **arguments})


def test_a_result_too_large_for_memory_is_a_memory_error():
    tall = np.broadcast_to(np.float32(1), (900_000_000, 1))
    with pytest.raises(MemoryError):
        warploom.matmul(tall, tall.T)


def test_calls_keep_no_reference_to_their_arguments():
    a = integers(3, 3)
    before = sys.getrefcount(a)
    warploom.matmul(a, a, bias=a)
    with pytest.raises(ValueError, match="overlaps"):
        warploom.matmul(a, a, out=a)
    assert sys.getrefcount(a) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_multiplies_on_threads_of_its_own():
    a = integers(512, 512)
    want = warploom.matmul(a, a)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same(pool.apply_async(warploom.matmul, (a, a)).get(timeout=60), want)


def test_other_threads_run_during_a_product():
    a, out = np.ones((768, 768)), np.zeros((768, 768))
    is_finished = []

    def multiply():
        warploom.matmul(a, a, out=out)
        is_finished.append(True)

    # With so long an interval, the worker loses the interpreter's lock only by releasing it.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=multiply)
        worker.start()
        was_running = not is_finished
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert was_running and (out == 768).all()


def test_small_arrays_give_what_the_general_way_does():
    def outcome(*arguments, **keywords):
        try:
            result = warploom.matmul(*arguments, **keywords)
        except (TypeError, ValueError) as refusal:
            return type(refusal), str(refusal)
        return type(result), result.dtype, result.shape, result.tolist(), result is keywords.get("out")

    square, read_only = integers(3, 3), np.broadcast_to(integers(3), (3, 3))
    fields = np.zeros((3, 3), [("x", "f4"), ("y", "i1")])["x"]
    arrays = [square, square.T[::-1], square[0], square[:2], square[:0], square[0, 0, ...], read_only, fields]
    arrays += [square.astype(kind) for kind in ("f8", "f2", ">f4", "i4")] + [np.ma.array(square)]
    for a in arrays:
        for b in arrays:
            for out in [
                {},
                *({"out": out} for out in (None, np.ones((3, 3)), np.ones(3, "f4"), a, read_only)),
            ]:
                # A further keyword takes the general way.
                assert outcome(a, b, **out) == outcome(a, b, **out, tf32=False)
