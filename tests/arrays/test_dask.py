"""Ops on a Dask cluster, whose processes are on this machine's loopback."""

import pickle

import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import assert_close, noise


def test_every_public_name_pickles_as_itself():
    for name in nk.__all__:
        assert pickle.loads(pickle.dumps(getattr(nk, name))) is getattr(nk, name)


def test_ops_run_on_a_dask_cluster():
    dask_array, distributed = pytest.importorskip("dask.array"), pytest.importorskip("distributed")
    x, weight = noise((12, 200)), noise((20, 200), seed=1)
    blocks = dask_array.from_array(x, chunks=(3, -1))
    options = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        y = dask_array.map_blocks(nk.softmax, blocks).compute()
        products = blocks.map_blocks(nk.linear, weight=weight, chunks=(3, 20), dtype=x.dtype).compute()
    assert_close(y, reference.softmax(x))
    assert_close(products, reference.linear(x, weight))
