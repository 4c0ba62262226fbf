import copy
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mhc
from benchmarks.peers import randomised
from mhc.ops.library import CACHE_TAG
from tests.compare import assert_near, forward_backward


def assert_compiles(model, inputs, **options):
    """The same outputs, losses, gradients and load, with no graph break."""
    torch.compiler.reset()
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, **options)
    for x in inputs:
        got = forward_backward(lambda x: (compiled(x), mhc.aux_loss(twin)), x, parameters=twin.parameters())
        assert_near(got, forward_backward(lambda x: (model(x), mhc.aux_loss(model)), x, parameters=model.parameters()))
    for each in (model, twin):
        mhc.update_balance(each)
    assert all(map(torch.equal, model.buffers(), twin.buffers()))


def layers(recompute):
    moe = mhc.MoE(8, 4, 4, 2, quant="int8", shared_experts=1, capacity_factor=1.5)
    branches = [moe, torch.nn.Tanh(), torch.nn.Linear(8, 8), torch.nn.Tanh()]
    return mhc.HyperSequential(*(randomised(mhc.HyperConnection(8, b)) for b in branches), recompute=recompute)


def test_layers_compile(on_cpu):
    assert_compiles(layers(recompute=on_cpu == "cpu"), [torch.randn(2, 5, 4, 8)], backend="aot_eager")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_autocast_the_routers_gradients_are_eagers(backend):
    router, x = mhc.nn.Router(64, 8, 2), torch.randn(2, 9, 64)
    torch.compiler.reset()

    def in_bf16(call):
        return torch.autocast("cpu", torch.bfloat16)(lambda x: (call(x).weights, mhc.aux_loss(router)))

    calls = torch.compile(router, backend=backend, fullgraph=True), router
    assert_near(*(forward_backward(in_bf16(call), x, parameters=[router.weight]) for call in calls), 1e-5)


def test_under_autocast_a_connections_gradients_are_eagers():
    connection = randomised(mhc.HyperConnection(8, torch.sin))
    model = torch.nn.Sequential(connection, randomised(mhc.ReduceStreams(8, 4, learned=True)))
    torch.compiler.reset()
    calls, x = (torch.compile(model, backend="aot_eager", fullgraph=True), model), torch.randn(5, 4, 8)
    in_bf16 = torch.autocast("cpu", torch.bfloat16)
    assert_near(*(forward_backward(in_bf16(call), x, parameters=model.parameters()) for call in calls), 1e-5)


def test_every_op_is_defined_where_the_cache_tag_looks():
    package = Path(mhc.__file__).parent
    defining = [
        path
        for path in package.rglob("*.py")
        if re.search(r"@op\(|\bOp\(|custom_op\(f?.mhc::", path.read_text("utf-8"))
    ]
    assert {path.relative_to(package).parts[0] for path in defining} == {"ops"}


def test_the_transformer_compiles():
    model = mhc.models.Transformer(dim=16, layers=1, heads=2, hidden_dim=8)
    torch.compiler.reset()
    ids, compiled = torch.randint(257, (2, 6)), torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(*(forward_backward(f, ids, parameters=[model.embedding.weight]) for f in (compiled, model)))


@pytest.mark.slow
def test_layers_compile_with_inductor():
    """Inductor builds C++ around the ops, and trusts the shapes and strides that their fakes give."""
    branches = mhc.MoE(8, 4, 4, 2, quant="int8"), torch.nn.Identity()
    stack = mhc.HyperSequential(*(randomised(mhc.HyperConnection(8, branch)) for branch in branches))
    assert_compiles(stack, [torch.randn(5, 4, 8)], backend="inductor")


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_layers_compile_with_inductor_for_any_length(recompute):
    assert_compiles(layers(recompute), [torch.randn(2, length, 4, 8) for length in (5, 7)])


PROGRAM = """
import torch, mhc
torch.manual_seed(0)
x = torch.randn(3, 4, 4, requires_grad=True)
torch.compile(mhc.ops.sinkhorn, fullgraph=True)(x).backward(torch.randn(3, 4, 4))
print(mhc.ops.library.CACHE_TAG, x.grad.abs().sum().item())
"""


@pytest.mark.slow
def test_inductors_cache_cannot_serve_an_old_backward(tmp_path):
    shutil.copytree(Path(mhc.__file__).parent, tmp_path / "mhc")

    def run():
        return subprocess.check_output([sys.executable, "-B", "-c", PROGRAM], cwd=tmp_path, text=True).split()

    before, source = run(), tmp_path / "mhc/ops/library.py"
    source.write_text(source.read_text().replace("found = backward_op(grad,", "found = backward_op(2 * grad,"))
    after = run()
    assert before[0] == CACHE_TAG != after[0]
    assert float(after[1]) == pytest.approx(2 * float(before[1]))


def test_compiling_puts_the_ops_source_into_inductors_cache_key():
    """The key holds the graph's text but no op's code, so this is what keeps an old backward from being served."""
    seen = []

    def backend(graph, _):
        seen.extend([graph.code, torch.compiler.config.cache_key_tag])
        return graph

    torch.compiler.reset()
    with torch.compiler.config.patch(cache_key_tag="theirs"):
        torch.compile(mhc.ops.sinkhorn, backend=backend)(torch.randn(3, 4, 4))
    assert "mhc.sinkhorn.default" in seen[0]
    assert seen[1] == "theirs" + CACHE_TAG


LOAD = "import sys, torch, mhc; print(torch.export.load(sys.argv[1]).module()(torch.ones(3, 4, 8)).sum().item())"


@pytest.mark.slow
def test_an_exported_program_loads_after_the_ops_are_edited(tmp_path):
    model, x = layers(recompute=False).eval(), torch.ones(3, 4, 8)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    shutil.copytree(Path(mhc.__file__).parent, tmp_path / "mhc")
    with (tmp_path / "mhc/ops/moe/routed.py").open("a") as source:
        source.write("# edited\n")
    printed = subprocess.check_output([sys.executable, "-B", "-c", LOAD, "model.pt2"], cwd=tmp_path, text=True)
    assert float(printed) == pytest.approx(model(x).sum().item(), rel=1e-4)
