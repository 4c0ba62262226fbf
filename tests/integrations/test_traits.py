"""What we read or probe in each family, against what the family then does."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GenerationConfig

from mhc import adapters
from mhc.adapters.pretrained import StockObjective
from mhc.data.tokenizer_config import read_declared
from mhc.errors import UsageError
from mhc.integrations.transformers import add_hyper_connections, traits, upcycle_model
from tests.integrations import survey, tiny


def tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def far(got, wanted):
    return bool((got - wanted).norm() > 1e-4 * wanted.norm())


@torch.no_grad()
def sees_the_future(model):
    ids = survey.tokens()
    other = torch.cat([ids[:, :6], survey.tokens(seed=2)[:, 6:]], 1)
    return far(*(model(row, use_cache=False).logits[:, :6] for row in (ids, other)))


@pytest.mark.parametrize("family", survey.cases("bert", "gpt2", "marian", "qwen3_moe"))
def test_a_family_that_sees_the_future_is_refused(family):
    model = survey.model(family)
    model.config.get_text_config().router_aux_loss_coef = 0.0
    try:
        StockObjective(model).check(survey.tokens(1, 8), survey.VOCAB, False)
        refused = False
    except UsageError as error:
        refused = "sees the tokens" in str(error)
    assert refused == sees_the_future(model)
    assert refused or family != "bert"


@pytest.mark.parametrize("family", survey.cases("bloom", "deepseek_v4", "gpt2", "jamba", "llama", "qwen3_moe"))
def test_documents_are_masked_exactly_where_we_say_so(family):
    model, ids = survey.model(family), survey.tokens(2, 24)
    lengths = [(9, 5, 10), (3, 13, 8)]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    with torch.no_grad():
        documents = [part[None] for row, sizes in zip(ids, lengths, strict=True) for part in row.split(sizes)]
        alone = torch.cat([model(document, use_cache=False).logits[0] for document in documents])
        packed = model(ids, position_ids=positions, use_cache=False).logits.flatten(0, 1)
    masked = not far(packed, alone)
    assert traits.masks_documents(model) == masked
    if family in ("bloom", "gpt2", "jamba", "llama"):
        assert masked == (family in ("gpt2", "llama"))


def test_the_probe_reaches_past_a_span_of_128_tokens():
    layers = {"layer_types": ["sliding_attention", "heavily_compressed_attention"]}
    assert not traits.masks_documents(tiny.model("deepseek_v4", **layers))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_leaves_no_trace(dtype):
    model = add_hyper_connections(upcycle_model(tiny.model("gpt2", n_positions=16, resid_pdrop=0.5), 4, 2))
    model.to(dtype).train().transformer.h[0].eval()
    modes, random = [module.training for module in model.modules()], torch.get_rng_state()
    with torch.no_grad():
        assert traits.masks_documents(model)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random)
    assert all(parameter.grad is None for parameter in model.parameters())


def assert_cast_as_loaded(model, folder, dtype):
    model.save_pretrained(folder)
    loaded = type(model).from_pretrained(folder, dtype=dtype)
    wanted = {name: dtype if t.dtype == torch.bfloat16 else t.dtype for name, t in tensors(loaded).items()}
    wanted |= {name: torch.float32 for name in wanted if name.endswith(survey.SELECTION_BIASES)}
    before = {name: tensor.clone() for name, tensor in tensors(model).items()}
    adapters.from_model_config({"pretrained": model.config.to_dict()}).cast(model, dtype)
    assert {name: tensor.dtype for name, tensor in tensors(model).items()} == wanted
    assert_close(tensors(model), {name: tensor.to(wanted[name]) for name, tensor in before.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("family", survey.cases("deepseek_v3", "deepseek_v4", "gemma3_text", "minimax_m2"))
def test_fp32_tensors_are_those_that_stock_loading_keeps(tmp_path, family, dtype):
    assert_cast_as_loaded(survey.model(family), tmp_path, dtype)


def test_our_own_layers_keep_theirs_also_on_the_meta_device(tmp_path):
    model = add_hyper_connections(upcycle_model(tiny.model("llama"), 4, 2))
    with torch.device("meta"):
        names = traits.fp32_names(AutoModelForCausalLM.from_config(model.config), torch.bfloat16)
    assert {"model.layers.1.mlp.router.bias", "model.layers.0.attn_hc.weight", "model.rotary_emb.inv_freq"} < names
    assert_cast_as_loaded(model, tmp_path, torch.bfloat16)
    assert names == {name for name, tensor in tensors(model).items() if tensor.dtype == torch.float32}


@pytest.mark.parametrize("family", survey.cases("gemma3", "llama"))
def test_stop_tokens_are_those_at_which_generate_stops(tmp_path, family):
    """From the model's config alone, then from a generation config beside it."""
    model = survey.model(family)
    for generation in (None, GenerationConfig(eos_token_id=[9, 7])):
        model.save_pretrained(tmp_path)
        (tmp_path / "generation_config.json").unlink(missing_ok=True)
        if generation:
            generation.save_pretrained(tmp_path)
        stops = type(model).from_pretrained(tmp_path).generation_config.eos_token_id
        wanted = [] if stops is None else [stops] if isinstance(stops, int) else stops
        assert read_declared(tmp_path).ids("eos_token_id") == wanted
