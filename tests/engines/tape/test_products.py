import itertools

import numpy as np
import pytest
import torch

from offrl.engines.engine import Job
from offrl.engines.tape.tape import Tape
from offrl.models.threads import Threads


def product_tape(a, b, bias, flips):
    def step(inputs, variant):
        left, right = (inputs[name].T if flip else inputs[name] for name, flip in zip("ab", flips, strict=True))
        return torch.addmm(inputs["bias"], left, right)

    stored = [matrix.T if flip else matrix for matrix, flip in zip((a, b), flips, strict=True)]
    inputs = {name: np.stack([part, part]) for name, part in zip(("a", "b", "bias"), (*stored, bias), strict=True)}
    return Tape(Job(step, [], inputs, most_steps=2)), inputs


@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)))
def test_products_are_exact_at_every_edge_of_a_tile(flips):
    rng = np.random.default_rng(0)
    for rows, depth, cols in [
        *rng.choice([1, 2, 5, 7, 8, 9, 16, 17, 24, 32, 33, 48, 70], (40, 3)),
        (40, 20, 96),
        (13, 5, 150),
    ]:
        a, b, bias = (rng.integers(-4, 5, shape).astype(np.float32) for shape in [(rows, depth), (depth, cols), cols])
        tape, inputs = product_tape(a, b, bias, flips)
        np.testing.assert_array_equal(tape.run(inputs, [None, None])[1], a @ b + bias)


def test_threads_share_a_batch_of_products():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 2, 200, 40, 40)).astype(np.float32)
    with Threads(3):
        tape = Tape(Job(lambda inputs, _: inputs["a"] @ inputs["b"], [], {"a": a, "b": b}, most_steps=2))
    assert tape.uses_threads
    np.testing.assert_array_equal(tape.run({"a": a, "b": b}, [None, None]), a @ b)


def test_more_threads_give_the_same_bits():
    rng, results = np.random.default_rng(0), []
    a, b, bias = (rng.standard_normal(shape, np.float32) for shape in [(250, 260), (260, 270), 270])
    for threads in (1, 3):
        with Threads(threads):
            tape, inputs = product_tape(a, b, bias, (False, True))
        results += [tape.run(inputs, [None, None]).copy() for _ in range(20)]
    assert tape.uses_threads
    assert all(np.array_equal(result, results[0]) for result in results)
    np.testing.assert_allclose(results[0][1], a @ b + bias, atol=1e-3)
