import weakref

import numpy as np

from gpugrid.data.recycling import Recycler
from tests.pool import wait_for

SHAPE = 2**12, 2**12


def block_of(array):
    return weakref.ref(array.base.base.obj)


def test_memory_is_reused_only_once_every_view_of_it_is_gone():
    recycler = Recycler(keep_s=600)
    first = recycler.empty(SHAPE, np.float32)
    block, corner = block_of(first), first[:2, :2].T.view(np.int32)[0]
    del first
    assert not np.shares_memory(second := recycler.empty(SHAPE, np.float32), corner)
    del corner
    assert np.shares_memory(recycler.empty(SHAPE, np.int32), block())
    assert (second.shape, second.dtype, second.flags.writeable) == (SHAPE, np.float32, True)


def test_a_spare_block_goes_before_another_is_made():
    recycler = Recycler(keep_s=600)
    block = block_of(recycler.empty(SHAPE, np.float32))
    assert block() is not None
    recycler.empty(SHAPE, np.float64)
    assert block() is None


def test_a_spare_block_goes_by_itself():
    block = block_of(Recycler(keep_s=0.01).empty(SHAPE, np.float32))
    assert wait_for(lambda: block() is None)
