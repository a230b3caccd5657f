import copy

import pytest
import torch
from torch.testing import assert_close

from daod.engine.ema import ModelEMA
from daod.engine.optimizer import Optimizer, OptimizerConfig
from daod.engine.train_module import TrainModule


class Layer(torch.nn.Conv2d):
    get_parameter_role = TrainModule.get_parameter_role


def run_step(optimizer, loss):
    optimizer.backward(loss)
    return optimizer.step(loss.detach(), 0.1)


def build_optimizer(kind, scale_loss=False):
    torch.manual_seed(0)
    module = Layer(3, 5, 3).to(memory_format=torch.channels_last)
    config = OptimizerConfig(kind=kind, lr=0.1, weight_decay=0.01, clip=2.0)
    return module, Optimizer(module=module, config=config, scale_loss=scale_loss)


@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_optimizer_matches_torch_with_clipping(kind, scale_loss):
    module, optimizer = build_optimizer(kind, scale_loss)
    reference_module = copy.deepcopy(module)
    groups = [
        {"params": reference_module.weight, "weight_decay": 0.01},
        {"params": reference_module.bias},
    ]
    if kind == "sgd":
        reference_optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    else:
        reference_optimizer = torch.optim.AdamW(groups, lr=0.1, weight_decay=0)
    for loss_weight in (0.01, 100, 0.1, 10):
        images = torch.randn(2, 3, 6, 6)
        norm = run_step(optimizer, loss_weight * module(images).square().mean())
        reference_optimizer.zero_grad()
        (loss_weight * reference_module(images).square().mean()).backward()
        assert_close(norm, torch.nn.utils.clip_grad_norm_(reference_module.parameters(), 2.0))
        reference_optimizer.step()
        assert_close(module.state_dict(), reference_module.state_dict())


@pytest.mark.parametrize("fault", ["loss", "gradient"])
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_optimizer_skips_nonfinite_step(kind, fault):
    module, optimizer = build_optimizer(kind)
    expected_state = copy.deepcopy((module.state_dict(), optimizer.state_dict()))
    output = module(torch.randn(1, 3, 4, 4)).sum()
    loss = output + torch.inf if fault == "loss" else (output * 0).sqrt()
    assert not run_step(optimizer, loss).isfinite()
    assert_close((module.state_dict(), optimizer.state_dict()), expected_state, atol=0, rtol=0)


def test_loss_scale_halves_on_overflow():
    module, optimizer = build_optimizer("sgd", scale_loss=True)
    run_step(optimizer, module.bias.sum() * torch.inf)
    assert optimizer.loss_scale == 512


def test_learning_rate_has_warmup_and_cosine_decay():
    config = OptimizerConfig(kind="sgd", lr=2, weight_decay=0, warmup=0.1)
    assert [config.get_learning_rate(step, 100) for step in (0, 50, 100)] == pytest.approx(
        [0.2, 1, 0]
    )


def test_ema_with_full_window_equals_mean():
    module = torch.nn.Linear(1, 1)
    ema = ModelEMA(module=module, window_fraction=1.0)
    for step, value in enumerate([3.0, 5.0, 10.0]):
        module.weight.data.fill_(value)
        ema.update(step)
    ema.copy_to_module()
    assert module.weight.item() == pytest.approx(6)
