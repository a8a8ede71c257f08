"""Each operation, traced on one input and replayed on others, against PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from offrl.engines.eager import Eager
from offrl.engines.engine import Job, UnsupportedError
from offrl.engines.tape import lowering
from offrl.engines.tape.instruction_set import Op
from offrl.engines.tape.program import Program
from offrl.engines.tape.tape import Tape


def job_for(function, a, b):
    return Job(lambda inputs, _: function(inputs["a"], inputs["b"]), [], {"a": a, "b": b}, most_steps=len(a))


def assert_replays(function, a, b, rtol=1e-4, atol=1e-5):
    job, steps = job_for(function, a, b), [None] * len(a)
    found = Tape(job).run({"a": a, "b": b}, steps)
    expected = Eager(job, torch.device("cpu")).run({"a": a.copy(), "b": b.copy()}, steps)
    np.testing.assert_allclose(found, expected.astype(np.float32), rtol=rtol, atol=atol, strict=True)


def noise(*shape):
    return np.random.default_rng(0).standard_normal((2, 3, *shape), np.float32)


def gradient(function):
    def backward(a, b):
        inputs = [a.clone().requires_grad_(), b.clone().requires_grad_()]
        loss = (function(*inputs) * 1.5).square().sum()
        return torch.cat(torch.autograd.grad(loss, inputs, materialize_grads=True))

    return backward


def operations(text):
    """One expression in `a` and `b` between semicolons, so that a failing case is named by its code."""
    return [part.strip() for line in text.splitlines() for part in line.split(";") if part.strip()]


def function_of(expression):
    return eval(f"lambda a, b: {expression}", {"torch": torch, "F": F, "math": math})


ELEMENTWISE = operations("""
    a + b; a.add(b, alpha=3); a - b; a.sub(b, alpha=3); 2 - a; -a; a * b; a / b; a.reciprocal()
    a ** 1; a ** 2; a ** 3; a.abs() ** b; 2 ** a; a.sqrt(); a.rsqrt(); a.abs(); a.sign(); a.sgn()
    a.exp(); a.expm1(); a.log(); a.log1p(); a.erf(); a.tanh(); a.sigmoid(); a.relu()
    a.maximum(b); a.minimum(b); a.clamp(-1, 0.5); a.clamp(min=b); a.clamp(max=0.1); a.clamp_min(0.2); a.clamp_max(0.2)
    a < b; a <= b; a > b; a >= b; a == b; a != b; a.isnan(); a.bool(); (a > 0) + (b > 0)
    (a > 0) & (b > 0); (a > 0) | (b > 0); (a > 0) ^ (b > 0); ~(a > 0)
    a.logical_and(b); a.logical_or(b); a.logical_xor(b); a.logical_not()
    torch.where(a > 0, a, b); a.masked_fill(b > 0, -math.inf); torch.full_like(a, math.nan)
    F.mse_loss(a, b, reduction="none"); F.leaky_relu(a); F.elu(a); F.softplus(a)
""")
ALONG_ROWS = operations("""
    a.sum(1); a.mean(1); a.amax(1); a.amin(1); a.max(1).indices; a.min(1).indices; a.argmax(1); a.norm(dim=1)
    a.logsumexp(1); a.softmax(1); a.log_softmax(1); a.gather(1, b.argmax(1, keepdim=True))
    a.scatter(1, b.argmax(1, keepdim=True), 7.0); a.scatter_add(1, b.argmax(1, keepdim=True), b[:, :1])
""")
SMOOTH = operations("""
    a.lerp(b, 0.3); a.relu() * b.tanh(); a.sigmoid(); F.gelu(a); F.silu(a); F.elu(a); F.threshold(a, 0.5, 0.0)
    a.sum(); a.mean(0, keepdim=True); a.var(); a.var(1, correction=0); a.std(0); a.max(); a.min(0).values
    a.logsumexp(1); a.softmax(0); a.log_softmax(-1); a.gather(0, b.argmax(0, keepdim=True))
    a[1:, ::2] * b[-1, ::2]; a[:, 2] + b[0, 0]; torch.cat([a, b[:2]]); torch.stack([a, b], -1); a.T.reshape(-1)
    a @ b.T; a.T @ b; a[:1] @ b.T; a @ b[:1].T; a[:, :1] @ b[:1]; a[::2, ::2] @ b[:, ::2].T; a[:, :1].T @ b
    a[0].expand(4, -1) @ b.T; F.linear(a, b, b[:, 0]); F.linear(a[:1], b, b[:, 0]); F.linear(a, b[:1], b[0, :1])
    F.layer_norm(a, [12], b[0], b[1]); F.layer_norm(a, [5, 12]) * b
    F.mse_loss(a, b); F.mse_loss(a, b, reduction="sum"); F.huber_loss(a, b, delta=0.5); F.smooth_l1_loss(a, b)
    F.huber_loss(a, b, reduction="none"); F.l1_loss(a, b)
    F.embedding(b.argmax(0), a); F.embedding(b.argmax(0).view(3, 4).T, a, padding_idx=2).transpose(0, 2) * b[0, :4]
    F.embedding(b.argmax(1)[::2], a.T, padding_idx=-1); F.embedding(b.argmax(0), a[:, :1]).sum()
""")
LAYOUTS = operations("""
    a.add_(b); a.T.mul_(b[:, 0]); a[:, ::3].sub_(1).add(a.sum()); a.mul_(a); a.sigmoid_(); a.clamp_(-1, 1)
    a.copy_(b[0]); a[0].zero_() + a; a[:, 1].fill_(2) + a.T; a.clone().t_().unsqueeze_(0).squeeze_(0) * 2
    a.addmm_(b[:, :5], b); a[:1].addmm_(b[:1], b.T @ b); a[:0].sum() + b; (a * 3).long(); a.T.max(0).values
    a.view(5, 3, 4).permute(2, 0, 1) + b[:, :3]; a.view(5, 3, 4).sum((0, 2)); a.view(5, 2, 3, 2).transpose(1, 3) + 1
    torch.zeros(12) + torch.ones(12) + torch.full([12], 2) + torch.arange(12) + torch.eye(5, 12) + a
    torch.zeros_like(a).add_(b) + torch.ones_like(a); a.new_zeros(1) + a.new_ones(1) + a.new_full([1], 3) + a
    torch.empty(5, 12).copy_(a) + torch.empty_like(a).copy_(b) + a.new_empty(12).copy_(b[0])
    torch.empty_strided([5, 12], [1, 5]).copy_(a) + a.new_empty_strided([5, 12], [1, 5]).copy_(b)
    torch.where(a > 0, 1.0, b); torch.stack(torch._foreach_norm(torch._foreach_mul([a, b], a[0, 0])))
""")


@pytest.mark.parametrize("expression", ELEMENTWISE + ALONG_ROWS + SMOOTH + LAYOUTS)
def test_operation_agrees_with_pytorch(expression):
    assert_replays(function_of(expression), *noise(5, 12))


@pytest.mark.parametrize("expression", SMOOTH)
def test_gradient_agrees_with_pytorch(expression):
    assert_replays(gradient(function_of(expression)), *noise(5, 12), atol=1e-3)


@pytest.mark.parametrize("expression", ELEMENTWISE + ALONG_ROWS)
def test_nan_infinity_and_ties_come_out_as_in_pytorch(expression):
    special = np.float32([math.nan, -math.inf, math.inf, 0, 1, -2])
    pairs = np.stack(np.meshgrid(special, special), axis=-1).reshape(-1, 2)
    assert_replays(function_of(expression), np.stack([np.ones_like(pairs), pairs]), np.stack([pairs, pairs[:, ::-1]]))


@pytest.mark.parametrize("shape", [(1, 1), (1, 513), (1025, 1), (3, 1100), (600, 3)])
def test_broadcasting_holds_across_the_machine_s_segments(shape):
    assert_replays(lambda a, b: a.T.mul_(b[:, 0]).T.lerp(b[:1], b[:, :1]).add_(b[0, 0]), *noise(*shape))


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "expm1"])
def test_small_results_keep_their_relative_accuracy(name):
    sizes = np.geomspace(1e-20, 60, 4000, dtype=np.float32)
    values = np.stack([sizes, -sizes])
    assert_replays(lambda a, b: getattr(a, name)(), values, values, rtol=1e-6, atol=0)


def test_index_outside_an_embedding_gives_nan_and_no_gradient():
    def looked_up(a, b):
        rows = F.embedding(b, a.requires_grad_())
        return torch.cat([rows, *torch.autograd.grad(rows.sum(), a)]).flatten()

    tables = np.float32([[[5], [7]]] * 2)
    tape = Tape(job_for(looked_up, tables, np.zeros((2, 4), np.int64)))
    found = tape.run({"a": tables[:1], "b": np.int64([[-1, 1, 2, 1 << 40]])}, [None])
    np.testing.assert_array_equal(found[0], [math.nan, 7, math.nan, math.nan, 0, 1])


def test_inputs_may_be_in_fortran_order():
    a, b = noise(5, 12)
    assert_replays(lambda a, b: a @ b, a, b.transpose(0, 2, 1))


def test_these_cases_reach_every_rule_and_instruction(monkeypatch):
    rules, ops, emit = set(), set(), Program.emit
    monkeypatch.setattr(Program, "emit", lambda self, op, *rest: ops.add(op) or emit(self, op, *rest))
    for name, rule in lowering.RULES.items():
        monkeypatch.setitem(lowering.RULES, name, lambda *a, _n=name, _r=rule, **k: rules.add(_n) or _r(*a, **k))
    for expression in ELEMENTWISE + ALONG_ROWS + LAYOUTS:
        Tape(job_for(function_of(expression), *noise(5, 12)))
    for expression in SMOOTH:
        Tape(job_for(gradient(function_of(expression)), *noise(5, 12)))
    assert (lowering.RULES.keys() - rules, set(Op) - ops) == ({"_fused_adam"}, {Op.ADAM})  # see test_dqn.py


@pytest.mark.parametrize(
    "expression",
    operations("""
        a.cumsum(0).sort().values; a.double() + 1; a.div(b, rounding_mode="floor"); a.long() & 3; a.norm(p=1)
        a.gather(1, b.argsort(1)); a.scatter(1, b.argmax(1, keepdim=True), b); torch.addmm(a, a[:, :5], b, alpha=2)
        (a + 1).view(torch.uint8) + 1; a.view(torch.uint8) + 1; (a + 1).resize_(99).zero_(); a[:, :0] @ b[:0]
        a[:0].mean(1); a.to_sparse().to_dense(); a[a > 0]; torch.ones(3).set_(a) + 1
        a.gather(1, b.argmax(1, keepdim=True).expand(-1, 2))
    """),
)
def test_what_the_machine_cannot_do_safely_is_refused(expression):
    with pytest.raises(UnsupportedError):
        Tape(job_for(function_of(expression), *noise(5, 12)))
