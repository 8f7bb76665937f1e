"""A graph's launches share one parallel loop, in which threads wait for each other between stages."""

import pytest

from tests.support import children

pytestmark = pytest.mark.on("cpu")


def replay_a_chain(alone):
    import numpy as np

    import nkern as nk
    from nkern.cpu.runtime import threads
    from tests.support.checking import noise

    def chain(x, weight):
        for _ in range(20):  # Each product needs all of the last one's columns, and between them is a small launch.
            x = nk.add(nk.linear(x, weight), 1)
        return x

    x, weight = noise((1, 1100)), (noise((1100, 1100), seed=1) - noise((1100, 1100), seed=2)) / 100
    with nk.capture("cpu") as graph:
        y = chain(x, weight)
    if alone:
        threads._pool.acquire()  # As another thread's call would.
    for seed in range(10):
        x[...] = noise(x.shape, seed=seed)
        wanted = x.astype(np.float64)
        for _ in range(20):
            wanted = wanted @ weight.T + 1
        graph.replay()
        assert np.allclose(y, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())
        assert np.array_equal(y, chain(x, weight))


@pytest.mark.parametrize("alone", [False, True])
def test_stages_keep_their_order_with_more_threads_than_cores_or_with_one(device, alone):
    children.run(replay_a_chain, alone, NUMBA_NUM_THREADS=7)
