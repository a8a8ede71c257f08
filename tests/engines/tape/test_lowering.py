"""Each operation, traced on one input and replayed on others, against PyTorch."""

import math
import os
import zlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from offrl import OffrlError
from offrl.engines.choose import choose_engine
from offrl.engines.eager import Eager
from offrl.engines.engine import Job, UnsupportedError
from offrl.engines.tape import lowering
from offrl.engines.tape.machine.instruction_set import Op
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
    return eval(f"lambda a, b: {expression}", {"torch": torch, "F": F, "math": math, "D": torch.distributions})


def with_gradients(function, *weights):
    """Join a function's result to the gradients of a weighted sum of it."""

    def both(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        result = function(*inputs).flatten()
        loss = (result * torch.linspace(-1, 2, len(result))).sum()
        gradients = torch.autograd.grad(loss, [*inputs, *weights], materialize_grads=True)
        return torch.cat([result, *(part.flatten() for part in gradients)])

    return both


def in_random_layouts(expression, seed=0):
    """Return a step and its inputs, where `a` and `b` have one random shape of three axes, but strides of their own."""
    rng = np.random.default_rng([zlib.crc32(expression.encode()), seed])
    shape = rng.permutation([rng.integers(3, 6), rng.integers(3, 9), rng.choice([3, 7, 16, 19, 35])])
    layouts = [(rng.permutation(3), rng.integers(1, 3, 3)) for _ in "ab"]

    def laid_out(values, order, gaps):
        spread = values[: math.prod(shape * gaps)].view(*(shape * gaps)[order]).permute(*order.argsort())
        return spread[:: gaps[0], :: gaps[1], :: gaps[2]]

    def step(a, b):
        return with_gradients(function_of(expression))(laid_out(a, *layouts[0]), laid_out(b, *layouts[1]))

    return step, *rng.standard_normal((2, 2, 8 * math.prod(shape)), np.float32)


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
    a.floor(); a.ceil(); a.round(); a.round(decimals=1); a.trunc(); a.frac(); a % b; a.fmod(b); a // b
    a.div(b, rounding_mode="floor"); a.div(b, rounding_mode="trunc"); a.nan_to_num(); a.nan_to_num(1, 2, 3)
    a.sin(); a.cos(); a.tan(); a.asin(); a.acos(); a.atan(); a.atan2(b); a.sinh(); a.cosh(); a.asinh(); a.acosh()
    a.atanh(); a.erfc(); a.erfinv(); a.log2(); a.log10(); a.exp2(); a.lgamma(); a.digamma(); a.isinf(); a.isfinite()
    a.logaddexp(b); a.xlogy(b); a.logit(); F.silu(a); F.mish(a); F.logsigmoid(a); F.hardtanh(a); a.tril(); a.triu(1)
""")
ALONG_ROWS = operations("""
    a.sum(1); a.mean(1); a.amax(1); a.amin(1); a.max(1).indices; a.min(1).indices; a.argmax(1); a.norm(dim=1)
    a.logsumexp(1); a.softmax(1); a.log_softmax(1); a.gather(1, b.argmax(1, keepdim=True))
    a.scatter(1, b.argmax(1, keepdim=True), 7.0); a.scatter_add(1, b.argmax(1, keepdim=True), b[:, :1])
    a.argmin(1); a.any(1); (a > 0).all(1); a.sort(1).values; a.argsort(dim=0, stable=True, descending=True)
    a.topk(1).values; a.median(1).values; a.median(); a.cumsum(1); a.cumprod(1); a.logcumsumexp(1); a.prod(1)
    a.norm(p=1, dim=1); a.norm(p=0, dim=1); torch.bucketize(a, torch.linspace(-2, 1, 4), right=True)
""")
SMOOTH = operations("""
    a.lerp(b, 0.3); a.relu() * b.tanh(); a.sigmoid(); F.gelu(a); F.silu(a); F.elu(a); F.threshold(a, 0.5, 0.0)
    a.sum(); a.mean(0, keepdim=True); a.var(); a.var(1, correction=0); a.std(0); a.max(); a.min(0).values
    a.logsumexp(1); a.softmax(0); a.log_softmax(-1); a.gather(0, b.argmax(0, keepdim=True))
    a[1:, ::2] * b[-1, ::2]; a[:, 2] + b[0, 0]; torch.cat([a, b[:2]]); torch.stack([a, b], -1); a.T.reshape(-1)
    a @ b.T; a.T @ b; a[:1] @ b.T; a @ b[:1].T; a[:, :1] @ b[:1]; a[::2, ::2] @ b[:, ::2].T; a[:, :1].T @ b
    a[0].expand(4, -1) @ b.T; F.linear(a, b, b[:, 0]); F.linear(a[:1], b, b[:, 0]); F.linear(a, b[:1], b[0, :1])
    F.layer_norm(a, [12], b[0], b[1]); F.layer_norm(a.view(5, 2, 6), [6]) * b[:2, :6]
    a.addcmul(b, a[0]) + b[0].addcmul(a, b, value=-2); F.layer_norm(a, [5, 12]) * b
    F.mse_loss(a, b); F.mse_loss(a, b, reduction="sum"); F.huber_loss(a, b, delta=0.5); F.smooth_l1_loss(a, b)
    F.huber_loss(a, b, reduction="none"); F.l1_loss(a, b)
    F.embedding(b.argmax(0), a); F.embedding(b.argmax(0).view(3, 4).T, a, padding_idx=2).transpose(0, 2) * b[0, :4]
    F.embedding(b.argmax(1)[::2], a.T, padding_idx=-1); F.embedding(b.argmax(0), a[:, :1]).sum()
""")
LAYOUTS = operations("""
    a.add_(b); a.T.mul_(b[:, 0]); a[:, ::3].sub_(1).add(a.sum()); a.mul_(a); a.sigmoid_(); a.clamp_(-1, 1)
    (a * 9).long() // 2; (a * 9).long() % (b.argsort() + 1); a.cumsum_(1); a.T.tril_(); torch.logspace(0, 1, 12) * a
    a.long().index_fill(1, b.argmax(1), 1.7) + a.long().masked_fill(b > 0, 2.5) + a.long().fill_(0.5)
    torch.addcmul(a.long(), (3 * a).long(), (3 * b).long(), value=1.5)
    torch.searchsorted(a.sort().values, b); (a * 1e7).sin(); a.T.index_add_(0, b.argmax(0), b.T)
    a.copy_(b[0]); a[0].zero_() + a; a[:, 1].fill_(2) + a.T; a.clone().t_().unsqueeze_(0).squeeze_(0) * 2
    a.addmm_(b[:, :5], b); a[:1].addmm_(b[:1], b.T @ b); a[:0].sum() + b; (a * 3).long(); a.T.max(0).values
    a.view(5, 3, 4).permute(2, 0, 1) + b[:, :3]; a.view(5, 3, 4).sum((0, 2)); a.view(5, 2, 3, 2).transpose(1, 3) + 1
    torch.zeros(12) + torch.ones(12) + torch.full([12], 2) + torch.arange(12) + torch.eye(5, 12) + a
    torch.zeros_like(a).add_(b) + torch.ones_like(a); a.new_zeros(1) + a.new_ones(1) + a.new_full([1], 3) + a
    torch.empty(5, 12).copy_(a) + torch.empty_like(a).copy_(b) + a.new_empty(12).copy_(b[0])
    torch.empty_strided([5, 12], [1, 5]).copy_(a) + a.new_empty_strided([5, 12], [1, 5]).copy_(b)
    torch.where(a > 0, 1.0, b); torch.stack(torch._foreach_norm(torch._foreach_mul([a, b], a[0, 0])))
""")
ANY_SHAPE = operations("""
    a @ b.mT; a.mT @ b; a @ b[0].T; a[0] @ b[0, 0]; a[0, 0] @ b[0, 0]; a[:, :1] @ b.mT; a @ b[:, :1].mT
    a[:, None] @ b.mT; torch.baddbmm(b[:, :1, :1], a, b.mT).relu() @ b; (a @ b.mT).baddbmm(a, b.mT, beta=2, alpha=3)
    torch.einsum("nij,nkj,nk->ni", a, b, b[..., 0]); a.sum(1) * b.mean(1); a.sum((0, 2)); a.amax(1)
    F.scaled_dot_product_attention(a[None].contiguous(), b[None].contiguous(), a[None].contiguous(), is_causal=True)
    F.scaled_dot_product_attention(*[x.contiguous()[:, None] for x in (a, b, a)], b[0] @ a[0].T > 1, scale=0.3)
    F.scaled_dot_product_attention(a, b, a, a @ b.mT, dropout_p=0.3); a.softmax(1) * b.softmax(2); F.dropout(a)
    F.gelu(3 * a) * F.gelu(b, approximate="tanh"); F.softplus(a, 2, 1) * F.mish(b); F.logsigmoid(a) * F.hardtanh(b)
    a.sin() * b.cos() + (a / 4).tan() + a.atan2(b) + a.atan(); a.sinh() + b.cosh() + a.asinh() + (b * b + 2).acosh()
    (a / 6).atanh() + (b / 6).asin() + (a / 6).acos() + (b / 6).erfinv() + a.erfc(); a % 0.7 + b.floor() * a
    a.exp().lgamma() + (b.abs() + 1).digamma() + a.exp2() + b.abs().log2(); (a.sigmoid() / 2 - 3.8).digamma()
    a.tril(-1) + b.triu(); a.roll((1, -2), (0, 2)) + b.roll(5); a.flip(0, 2) + b.flip(1); a.repeat(2, 1, 2, 1)
    F.pad(a, (1, 2, -1, 1), value=3); F.pad(a, (2, 1), "reflect") + F.pad(b, (1, 2), "replicate"); a.diagonal()
    a.repeat_interleave(2, 1); a.unfold(1, 2, 1); a.nan_to_num(); F.glu(a[:, :2], 1); a.unbind(1)[1]; a.diag_embed()
    a[torch.arange(len(a)), b[:, :, 0].argmax(1)]; a[:, b[0].argmax(0) - 2]; a[b[:, 0].argmax(0)[:, None], :, [0, -1]]
    a[:, b[0].argmax(0)[:, None], b[0].argmax(1)]; a.index_put((b[:, 0].argmax(0),), b[0], accumulate=True)
    a.index_put((b[:, 0, 0].argsort(), b[:, :, 0].argmax(1)), b[:, 0]); a.index_put((b[..., 0] > 0,), torch.tensor(2.0))
    a.index_select(1, b[0].argmax(0)); a.index_add(0, b[:, :3, 0].argmax(0), b[:3], alpha=2)
    a.index_copy(2, b[0, 0].argsort()[:2], b[..., :2]); a.index_fill(1, b[0].argmax(0)[:2] - 1, 5.0)
    a.gather(1, b.argsort(1)[1:, :2]); a.scatter(0, b.argsort(0)[:2], b[:2]); a.scatter_add(2, b.argsort(2) // 2, b)
    a.take_along_dim(b.argmax(0, keepdim=True), 0); F.one_hot(b.argmax(1), b.shape[1]) * a.mT
    a.sort(1).values * b.argsort(1, descending=True); a.topk(2).values * b.topk(2, largest=False).indices
    a.kthvalue(2, 0).values * b.kthvalue(3, 0).indices; a.median(1).values * b.median(1).indices + a.median()
    a.cumsum(0) + b.cumprod(1) + a.logcumsumexp(2); a.prod(1) + b[0, :2, :2].prod()
    torch.stack([*torch.var_mean(a, 1), *torch.std_mean(b, 1)]); F.normalize(a) + F.normalize(b, 3, 2)
    a.norm(1, 1) + b.norm(math.inf, 1) + a.norm(-math.inf, 1); F.cosine_similarity(a, b)
    torch.cdist(a, b) + torch.cdist(a, b, 1); torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist")
    F.cross_entropy(a, b.argmax(1), label_smoothing=0.1) + F.cross_entropy(a[0], b[0].softmax(1))
    F.nll_loss(a[0], b[0].argmax(1), ignore_index=1); F.kl_div(a, b.softmax(1), reduction="batchmean")
    F.binary_cross_entropy(a.sigmoid(), b.sigmoid().detach()) + F.binary_cross_entropy_with_logits(a, b.sigmoid())
    F.group_norm(a, 1, b[0, :, 0], b[1, :, 0]); F.rms_norm(a, a.shape[2:], b[0, 0]); F.gumbel_softmax(a, hard=True)
    D.Normal(a, b.exp()).log_prob(D.Normal(b, 1.0).rsample()); D.Categorical(logits=a).log_prob(b.argmax(2))
    F.conv1d(a, b[..., :2], b[:, 0, 0], padding=1); F.conv2d(a[None], b[None, :, :2, :3], stride=2, dilation=(2, 1))
    F.conv2d(a[:, None], b[:, None, :3, :2], b[:, 0, 0], stride=(1, 3), padding=2)
    F.conv1d(a, b[..., :2], padding="same")
    F.conv3d(a[None, None], b[None, None, :2, :2, :3], padding=(0, 1, 0)); F.conv_transpose1d(a, b.transpose(0, 1))
    F.conv_transpose2d(a[None], b[:, None, :2, :3], b[0, 0, :1], stride=2, padding=1, output_padding=1, dilation=2)
    F.max_pool2d(a, 2); F.max_pool2d(a.relu()[None], 3, 2, 1, ceil_mode=True); F.max_pool1d(a, 2, 1, 1, 2)
    F.max_pool2d(a.round(), (2, 3), 1, 1, return_indices=True)[1] * b[0, 0, 0]; F.adaptive_max_pool2d(a, (2, 4))
    F.avg_pool2d(a, 2); F.avg_pool2d(a[None], 3, 2, 1, True) + F.avg_pool2d(b[None], 3, 2, 1, True, False)
    F.avg_pool2d(a, (1, 2), divisor_override=5); F.avg_pool1d(a, 3, 1); F.adaptive_avg_pool2d(a, (2, 5))
    D.Beta(a.exp(), b.exp()).entropy(); a * D.Categorical(logits=b).sample()[..., None]
""")


@pytest.mark.parametrize("expression", ANY_SHAPE)
def test_value_and_gradients_agree_on_random_shapes_and_strides(expression):
    for seed in range(int(os.environ.get("TAPE_SEEDS", 1))):
        assert_replays(*in_random_layouts(expression, seed), rtol=1e-3, atol=3e-4)


LATER = torch.ones(5, 5, dtype=torch.bool).triu(1)
LAYERS = {
    "attention": (lambda: nn.MultiheadAttention(12, 2, 0.2, batch_first=True), lambda m, x: m(x, x, x)[0]),
    "encoder": (lambda: nn.TransformerEncoderLayer(12, 2, 8, batch_first=True), lambda m, x: m(x, LATER)),
    "gru cell": (lambda: nn.GRUCell(12, 12), lambda m, x: m(x[0], x[1])),
    "lstm cell": (lambda: nn.LSTMCell(12, 12), lambda m, x: m(x[0], (x[1], x[0]))[0]),
    "gru": (lambda: nn.GRU(12, 4, bidirectional=True), lambda m, x: m(x)[0]),
    "lstm": (lambda: nn.LSTM(12, 4, num_layers=2, dropout=0.2), lambda m, x: m(x)[0]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_agrees_in_training_and_on_its_fast_path(name):
    torch.manual_seed(0)
    make, call = LAYERS[name]
    layer = make()
    assert_replays(with_gradients(lambda a, b: call(layer, a), *layer.parameters()), *noise(2, 5, 12), atol=1e-4)
    assert_replays(torch.no_grad()(lambda a, b: call(layer.eval(), a)), *noise(2, 5, 12))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("rows", "channels", "side"), [(1, 5, 9), (6, 16, 23), (7, 72, 19), (2, 33, 40)])
def test_convolutions_agree_over_many_panels_and_groups_of_images(rows, channels, side, layout):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, channels, 4, 2, 1), nn.Tanh(), nn.Conv2d(channels, 18, 3, bias=False))
    step = with_gradients(lambda a, b: layers(a.contiguous(memory_format=layout)), *layers.parameters())
    assert_replays(step, *noise(rows, 3, side, side + 1), rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("wrong", [-3, 2, 1 << 40])
@pytest.mark.parametrize(
    "expression",
    operations("""
        a[b]; a[0, b] > 0; F.embedding(b, a); a.gather(1, b[None]); a.scatter(0, b[None], 1.0); F.one_hot(b, 2)
        a.index_put((b, b), a[0], True); a.index_add(1, b, a); D.Categorical(logits=a).log_prob(b)
    """),
)
def test_index_out_of_range_raises_and_names_the_line(expression, wrong):
    tables = np.ones((2, 2, 2), np.float32)
    tape = Tape(job_for(function_of(expression), tables, np.zeros((2, 2), np.int64)))
    with pytest.raises(OffrlError, match=r"(out of range|does not allow).*\(<string>, line 1\)"):
        tape.run({"a": tables, "b": np.int64([[0, 1], [1, wrong]])}, [None, None])


def only_forwards(a, b):
    return torch.cdist(a, b, 3)


def through_a_decomposition(a, b):
    return torch.special.bessel_j0(a)


@pytest.mark.parametrize(
    ("function", "named"), [(only_forwards, "gradient of cdist"), (through_a_decomposition, "bessel_j0")]
)
def test_fallback_names_the_operation_and_the_line_that_wrote_it(function, named):
    _, reason = choose_engine("auto", job_for(gradient(function), *noise(5, 12)[:, :2]), torch.device("cpu"))
    assert named in reason
    assert reason.endswith(f"({__file__}, line {function.__code__.co_firstlineno + 1})")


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


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "expm1", "sin", "cos", "softplus"])
def test_small_results_keep_their_relative_accuracy(name):
    sizes = np.geomspace(1e-20, 60, 4000, dtype=np.float32)
    values = np.stack([sizes, -sizes])
    assert_replays(lambda a, b: getattr(F if name == "softplus" else torch, name)(a), values, values, rtol=1e-6, atol=0)


def test_inputs_may_be_in_fortran_order():
    a, b = noise(5, 12)
    assert_replays(lambda a, b: a @ b, a, b.transpose(0, 2, 1))


def test_these_cases_reach_every_rule_and_instruction(monkeypatch):
    rules, ops, emit = set(), set(), Program.emit
    monkeypatch.setattr(Program, "emit", lambda self, op, *a, **k: ops.add(op) or emit(self, op, *a, **k))
    for name, rule in lowering.RULES.items():
        monkeypatch.setitem(lowering.RULES, name, lambda *a, _n=name, _r=rule, **k: rules.add(_n) or _r(*a, **k))
    for expression in ELEMENTWISE + ALONG_ROWS + LAYOUTS:
        Tape(job_for(function_of(expression), *noise(5, 12)))
    for expression in SMOOTH:
        Tape(job_for(gradient(function_of(expression)), *noise(5, 12)))
    for expression in ANY_SHAPE:
        Tape(job_for(*in_random_layouts(expression)))
    assert lowering.RULES.keys() - rules == {"_fused_adam"}  # see test_dqn.py
    assert set(Op) - ops == {Op.ADAM, Op.PAIR, Op.WIDEN}  # see test_bfloat16.py and test_passes.py


@pytest.mark.parametrize(
    "expression",
    operations("""
        a.double() + 1; a.long() & 3; a.cummax(0).values; a[a > 0]; F.one_hot(a.argmax(0)); torch.ones(3).set_(a) + 1
        (a + 1).view(torch.uint8) + 1; a.view(torch.uint8) + 1; (a + 1).resize_(99).zero_(); a[:, :0] @ b[:0]
        a.clone().view(torch.uint8) * 1; a.exp() + a.exp().view(torch.int32)
        a[:0].mean(1); a.to_sparse().to_dense(); torch.linspace(a[0, 0], 1, 3)
        a.index_put((b[:, 0] > b[:, 0].median(),), b[:2]); a.sum(dtype=torch.long); (a > 0).sum(dtype=torch.bool)
    """),
)
def test_what_the_machine_cannot_do_safely_is_refused(expression):
    with pytest.raises(UnsupportedError):
        Tape(job_for(function_of(expression), *noise(5, 12)))
