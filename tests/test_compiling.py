import numba

from offrl.compiling import announce_compiling


def jitted(module):
    def double(x):
        return 2 * x

    double.__module__ = module
    return numba.njit(double)


def test_compiling_is_announced_once_and_only_when_offrl_compiles(capsys):
    compiled_before = jitted("offrl.pointers")
    compiled_before(1)
    with announce_compiling(True):
        assert (compiled_before(2), jitted(__name__)(2), jitted(None)(2), capsys.readouterr().err) == (4, 4, 4, "")
        assert (jitted("offrl.pointers")(1), jitted("offrl.pointers")(2)) == (2, 4)
    assert capsys.readouterr().err == "Compiling code for this machine. Later runs reuse it.\n"
