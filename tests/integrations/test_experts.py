import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.integrations.moe import use_experts_implementation

import mhc
from mhc import reference
from mhc.integrations.transformers.gates import swiglu_form
from tests.compare import assert_near, relative_error
from tests.integrations import tiny

FAMILIES = ["mixtral", "qwen3_moe", "olmoe", "gpt_oss", "deepseek_v4"]
EXPERTS, DIM, HIDDEN = 3, 8, 12


def build(implementation="mhc", gate=None, **flags):
    """Experts with transformers' flags, whose eager forward takes one slot at a time."""

    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.first = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"
            for name, shape in {
                self.first: (HIDDEN * (1 + flags.get("has_gate", True)), DIM),
                "down_proj": (DIM, HIDDEN),
            }.items():
                weight = torch.randn(EXPERTS, *shape[:: -1 if flags.get("is_transposed") else 1])
                self.register_parameter(name, nn.Parameter(weight))
                if flags.get("has_bias"):
                    self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, shape[0])))
            if flags.get("has_post_expert_norm"):
                self.gain = nn.Parameter(torch.randn(EXPERTS, DIM))
            self.act_fn, self.limit = nn.SiLU(), 2.0

        def _apply_post_expert_norm(self, rows, expert_ids):
            return nn.functional.rms_norm(rows, (DIM,), eps=1e-6) * self.gain[expert_ids]

        def project(self, row, name, expert):
            weight = getattr(self, name)[expert]
            row = row @ (weight if self.is_transposed else weight.T)
            return row + getattr(self, f"{name}_bias")[expert] if self.has_bias else row

        def slot(self, row, expert):
            row = self.project(row, self.first, expert)
            row = self.project(self._apply_gate(row) if self.has_gate else self.act_fn(row), "down_proj", expert)
            return self._apply_post_expert_norm(row, expert) if self.has_post_expert_norm else row

        def forward(self, x, ids, weights):
            out = 0 * x
            for t, j in (ids < EXPERTS).nonzero():
                out[t] += weights[t, j] * self.slot(x[t], ids[t, j])
            return out

    if gate is not None:
        Experts._apply_gate = lambda self, pre: gate(self, *pre.chunk(2, -1))
    torch.manual_seed(0)
    return Experts(types.SimpleNamespace(_experts_implementation=implementation)).double()


def inputs():
    torch.manual_seed(1)
    ids = torch.tensor([[0, 1], [2, EXPERTS], [EXPERTS, EXPERTS], [1, 2], [EXPERTS, 0]])  # With sentinels.
    return torch.randn(5, DIM).double().requires_grad_(), ids, torch.rand(5, 2).double().requires_grad_()


def results(experts, x, ids, weights):
    out = experts(x, ids, weights)
    upstream = torch.arange(out.numel()).view_as(out).to(out).cos()
    return out, torch.autograd.grad(out, [x, weights, *experts.parameters()], upstream)


def clamped(self, gate, up):
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


@pytest.mark.parametrize("family", FAMILIES)
def test_families_equal_eager_and_keep_less_than_grouped_mm(family):
    model, kept, got = tiny.model(family), {}, {}
    for name in ("eager", "grouped_mm", "mhc", "mhc_int8"):
        model.set_experts_implementation(name)
        mhc.backends.clear_used()
        got[name] = tiny.logits_and_gradients(model)
        assert ("dispatch" in mhc.backends.used()) == name.startswith("mhc")
        assert ("swiglu" in mhc.backends.used()) == (name.startswith("mhc") and family != "gpt_oss")
        kept[name] = tiny.kept_bytes(model, lambda: model(tiny.tokens()))
    assert_close(got["mhc"], got["eager"], atol=2e-5, rtol=1e-4)
    assert 1e-5 < (got["mhc_int8"][0] - got["eager"][0]).abs().median() < 0.03
    assert kept["mhc_int8"] <= kept["mhc"] < kept["grouped_mm"]


FLAGS = [
    {},
    {"gate": clamped},
    {"gate": lambda self, gate, up: nn.functional.gelu(gate) * up},
    {"has_gate": False},
    {"has_bias": True},
    {"is_transposed": True},
    {"has_post_expert_norm": True},
    {"has_gate": False, "has_bias": True, "is_transposed": True, "has_post_expert_norm": True},
]


@pytest.mark.parametrize("flags", FLAGS, ids="+".join)
def test_flags_and_sentinels(flags):
    assert_close(results(build(**flags), *inputs()), results(build("eager", **flags), *inputs()))


@pytest.mark.parametrize("flags", [{}, {"has_bias": True}], ids=["fused", "in steps"])
def test_int8_is_eager_on_rounded_tokens(flags):
    x, ids, weights = inputs()
    step = x.abs().amax(-1, keepdim=True) / 127
    rounded = ((x / step).round() * step).detach().requires_grad_()
    expected = results(build("eager", **flags), rounded, ids, weights)
    assert_close(results(build("mhc_int8", **flags), x, ids, weights), expected)


@pytest.mark.parametrize("flags", [{}, {"has_bias": True}], ids=["fused", "in steps"])
def test_no_tokens(flags):
    out, gradients = results(build(**flags), *(tensor[:0] for tensor in inputs()))
    assert out.shape == (0, DIM)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("gate", "fused"),
    [
        (None, True),
        (clamped, True),
        (lambda self, gate, up: (self.act_fn(gate.float()) * up.float()).to(gate.dtype), True),
        (lambda self, gate, up: self.act_fn(gate).clamp(max=7) * up.clamp(-7, 7), False),
        (lambda self, gate, up: self.act_fn(gate.clamp(max=1000)) * up, False),
        (lambda self, gate, up: self.act_fn(gate.clamp(max=7)) * up.clamp(max=7), False),
        (lambda self, gate, up: self.act_fn(up) * gate, False),
        (lambda self, gate, up: self.act_fn(gate) * up.flip(-1), False),
        (lambda self, gate, up: 0 * up, False),
    ],
)
def test_only_our_swiglu_is_fused(gate, fused):
    assert swiglu_form(build(gate=gate))[0] == fused


def test_a_changed_gate_is_noticed():
    experts = build(gate=clamped)
    assert swiglu_form(experts) == (True, 2.0)
    experts.limit = 0.7
    assert swiglu_form(experts) == (True, 0.7)
    experts.act_fn = nn.GELU()
    assert not swiglu_form(experts)[0]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_under_checkpointing(family, autocast):
    model = tiny.model(family).train()
    expected = model(tiny.tokens()).logits
    model.to(torch.float32 if autocast else torch.bfloat16).set_experts_implementation("mhc")
    model.gradient_checkpointing_enable()
    with torch.autocast("cpu", enabled=autocast):
        logits, gradients = tiny.logits_and_gradients(model)
    assert (logits - expected).abs().median() < 0.05
    assert all(0 < gradient.norm() < torch.inf for name, gradient in gradients.items() if "experts" in name)


def test_chosen_at_load_and_used_by_generate(tmp_path):
    model = tiny.model("qwen3_moe")
    model.save_pretrained(tmp_path)
    expected = model.generate(tiny.tokens(), max_new_tokens=4, do_sample=False)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="mhc")
    assert torch.equal(loaded.generate(tiny.tokens(), max_new_tokens=4, do_sample=False), expected)
    assert "dispatch" in mhc.backends.used()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_compiles_whole(family):
    model = tiny.model(family)
    expected = model(tiny.tokens()).logits
    model.set_experts_implementation("mhc")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(tiny.tokens(), use_cache=False).logits, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("quant", ["int8", "fp8"])
@pytest.mark.parametrize("flags", [{}, {"has_bias": True, "is_transposed": True}], ids="+".join)
def test_quantised_matmuls_follow_the_reference(quant, flags):
    ours, eager = build(f"mhc_{quant}_matmul", **flags).float(), build("eager", **flags).float()
    x, ids, weights = (
        part.detach().float().requires_grad_() if part.is_floating_point() else part for part in inputs()
    )
    unquantised = results(eager, x, ids, weights)

    def project(row, name, expert):
        weight = getattr(eager, name)[expert]
        row = reference.linear(row[None], weight.T if flags else weight, quant)[0]
        return row + getattr(eager, f"{name}_bias")[expert] if flags else row

    eager.project = project
    (got, got_grads), (want, want_grads) = results(ours, x, ids, weights), results(eager, x, ids, weights)
    assert_near(got, want)
    assert_near(got_grads[0], want_grads[0], 1e-3)
    assert_near(got_grads, want_grads, {"int8": 0.02, "fp8": 0.08}[quant])  # The reference's x is not rounded for dw.
    assert relative_error(got, unquantised[0]) > 1e-3
