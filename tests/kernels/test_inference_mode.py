import asyncio
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorserve import avg_pool3d, einsum, inference_mode, is_inference_mode_enabled, shuffle_dim


@pytest.mark.parametrize(
    "call",
    [
        avg_pool3d,
        lambda x: einsum("...", x),
        lambda x: einsum("...,...", x, x),
        lambda x: shuffle_dim(x, 0),
    ],
)
def test_results_freeze_when_the_block_ends(call):
    x = np.ones((2, 2, 2, 2))
    with inference_mode():
        with inference_mode():
            result = call(x)
        with inference_mode(False):
            ordinary = call(x)
        assert result.flags.writeable
    assert not result.flags.writeable
    assert all(array.flags.writeable for array in (x, ordinary, result.copy(), call(x)))


def test_a_block_keeps_no_result_alive():
    with inference_mode():
        result = weakref.ref(avg_pool3d(np.ones((1, 2, 2, 2))))
        assert result() is None


def test_the_mode_is_restored_after_an_exception_and_is_local_to_a_thread():
    with pytest.raises(KeyError), inference_mode(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_inference_mode_enabled).result()
        raise KeyError
    assert not is_inference_mode_enabled()


def test_decorated_functions_coroutines_and_generators():
    async def observe():
        await asyncio.sleep(0)
        return is_inference_mode_enabled()

    async def both():
        return await asyncio.gather(inference_mode()(observe)(), observe())

    @inference_mode
    def generate():
        yield is_inference_mode_enabled()
        yield is_inference_mode_enabled()

    assert inference_mode()(is_inference_mode_enabled)()
    assert asyncio.run(both()) == [True, False]
    assert [(inside, is_inference_mode_enabled()) for inside in generate()] == [(True, False)] * 2
