"""`pause_gc` restores the garbage collector's previous state."""

import gc

import pytest

import stereotax as sx
from stereotax_schemas.gc_pause import pause_gc


def test_the_collector_runs_again_after_a_sweep_that_fails():
    gc_states = []
    with pytest.raises(sx.InvalidSpec):
        sx.sweep(lambda dose: gc_states.append(gc.isenabled()), dose=[1])
    assert (gc_states, gc.isenabled()) == ([False], True)


def test_an_inner_pause_leaves_the_collector_off():
    with pause_gc():
        sx.sweep(lambda dose: [], dose=[1])
        assert not gc.isenabled()
    assert gc.isenabled()
