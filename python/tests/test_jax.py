import jax
import jax.numpy as jnp
import pytest

import warploom


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_jax_arrays_give_a_new_jax_array(dtype):
    a = jnp.arange(6, dtype=dtype).reshape(2, 3)
    first, second = warploom.linear(a, a), warploom.linear(a, a, jnp.ones(2))
    assert isinstance(first, jax.Array) and first.dtype == dtype
    assert (first.tolist(), second.tolist()) == ([[5, 14], [14, 50]], [[6, 15], [15, 51]])
    assert warploom.matmul(a[0], a[0]) == 5
    assert not jnp.zeros((2, 2), dtype).any() and not jnp.zeros((), dtype)


def test_what_jax_forbids_is_refused():
    a = jnp.ones((2, 2))
    with pytest.raises(ValueError, match="out is a JAX array"):
        warploom.matmul(a, a, out=jnp.zeros((2, 2)))
    with pytest.raises(TypeError, match="the result is float64"), pytest.warns(UserWarning):
        warploom.matmul(a, a, out_dtype="float64")
    with pytest.raises(TypeError, match="JAX is tracing a; call Warploom outside jit"):
        jax.jit(warploom.matmul)(a, a)
