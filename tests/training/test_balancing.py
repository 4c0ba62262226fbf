"""The `Balancing` callback, on a LightningModule of a user's."""

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import mhc
from mhc.errors import UsageError
from mhc.training import Balancing


class Mine(LightningModule):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.moe, self.loss = mhc.MoE(8, 8, 4, 2, losses=[{"name": "balance", "weight": 1.0}]), loss

    def training_step(self, x):
        return self.loss(self.moe, x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def plain(moe, x):
    return F.mse_loss(moe(x).float(), x)


def adding_it_too(moe, x):
    return plain(moe, x) + mhc.aux_loss(moe)


def only_logging_it(moe, x):
    loss = plain(moe, x)
    assert mhc.aux_loss(moe).item() > 0
    return loss


def with_a_reference_pass(moe, x):
    loss = plain(moe, x)
    with torch.no_grad():
        moe(x + 1)
    return {"loss": loss}


def checkpointed(moe, x):
    return F.mse_loss(checkpoint(moe, x, use_reentrant=False).float(), x)


def reentrant(moe, x):
    return F.mse_loss(checkpoint(moe, x.clone().requires_grad_(), use_reentrant=True).float(), x)


def fit(module, batches, callback, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet, **options).fit(module, iter(batches))


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize(
    "loss", [plain, adding_it_too, only_logging_it, with_a_reference_pass, checkpointed, reentrant]
)
def test_balancing_equals_a_plain_loop_with_accumulation(loss, scale):
    batches, ours, by_hand = list(torch.randn(6, 2, 16, 8)), Mine(loss), Mine(plain)
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))] if scale else []
    fit(ours, batches, Balancing(), accumulate_grad_batches=2, plugins=plugins)
    optimizer = by_hand.configure_optimizers()
    for index, batch in enumerate(batches):
        with torch.autocast("cpu", torch.float16, enabled=bool(scale)):
            total = by_hand.training_step(batch) + mhc.aux_loss(by_hand)
        (total / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            mhc.update_balance(by_hand)
    assert by_hand.moe.router.bias.any()
    torch.testing.assert_close(ours.state_dict(), by_hand.state_dict(), rtol=0, atol=1e-4 if scale else 1e-6)
    assert ours.moe.router.state.loss_scale is None


def test_balancing_moves_no_bias_in_a_step_that_overflows():
    module, scaler = Mine(plain), torch.amp.GradScaler("cpu", 2.0**100)
    fit(module, torch.randn(1, 2, 16, 8), Balancing(), plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert scaler.get_scale() == 2.0**99
    assert not module.moe.router.bias.any()


def test_balancing_refuses_to_guess_under_manual_optimisation():
    module = Mine(plain)
    module.automatic_optimization = False
    with pytest.raises(UsageError, match="aux_loss=False"):
        fit(module, torch.randn(1, 2, 16, 8), Balancing())
