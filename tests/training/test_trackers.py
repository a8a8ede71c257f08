import numba

from offrl.training.trackers import announce_compiling


def jitted(module):
    def double(x):
        return 2 * x

    double.__module__ = module
    return numba.njit(double)


def test_compiling_is_announced_once_and_only_when_offrl_compiles():
    said, compiled_before = [], jitted("offrl.pointers")
    compiled_before(1)
    with announce_compiling(said.append):
        assert (compiled_before(2), jitted(__name__)(2), said) == (4, 4, [])
        assert (jitted("offrl.pointers")(1), jitted("offrl.pointers")(2)) == (2, 4)
    assert said == ["Compiling code for this machine. Later runs reuse it."]
