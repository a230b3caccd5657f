"""One training step, for every method."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from daod.dataloading.batch import Batch
from daod.dataloading.geometric import AUGMENTATIONS
from daod.engine import cuda_graphs
from daod.engine.config import TrainerConfig
from daod.engine.ema import ModelEMA
from daod.engine.optimizer import Optimizer
from daod.engine.train_module import Losses, TrainingContext, TrainModule
from daod.runtime import distributed
from daod.runtime.device import autocast, configure_malloc, disable_tf32


def seed_step(seed: int, *indices: int) -> None:
    """Seed torch from `seed` and a step's `indices`, so that checkpoints need no RNG state."""
    torch.manual_seed(int(np.random.SeedSequence([seed, *indices]).generate_state(1)[0]))


class _ForwardWrapper(nn.Module):
    """Calls a function that uses `module` inside `forward`, as DistributedDataParallel requires."""

    def __init__(self, module: TrainModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute_losses: Callable[[], Losses]) -> Losses:
        return compute_losses()


class Trainer:
    """Trains `module` with its optimizer and EMA. A step never synchronizes with the device."""

    def __init__(self, *, module: TrainModule, config: TrainerConfig, precision: str) -> None:
        self.module = module.train()
        self.config = config
        self.device = next(module.parameters()).device
        if self.device.type == "cpu":
            configure_malloc()
        world_size = distributed.get_world_size()
        self._wrapper: nn.Module = _ForwardWrapper(module)
        if world_size > 1:
            # Newer versions of torch rename the first option, and advise against the second.
            warnings.filterwarnings("ignore", ".*(broadcast_buffers|find_unused_parameters)")
            self._wrapper = DistributedDataParallel(
                self._wrapper,
                broadcast_buffers=False,
                find_unused_parameters=config.accumulate or module.has_unused_parameters,
            )
        self.optimizer = Optimizer(
            module=module, config=config.optimizer, scale_loss=precision == "fp16"
        )
        self.ema = None
        if config.ema:
            steps = None if config.ema_grows else config.steps
            self.ema = ModelEMA(module=module, window_fraction=config.ema, steps=steps)
        module.context = TrainingContext(
            steps=config.steps,
            batch_size=config.batch,
            local_batch_size=config.batch // world_size,
            photometric=AUGMENTATIONS[config.augment].photometric,
            autocast=partial(autocast, self.device, precision),
            get_ema_module=self.get_ema_module,
        )
        self.graphed = None
        is_one_pass = world_size == 1 and not config.accumulate
        if module.is_capturable and is_one_pass and cuda_graphs.is_enabled(self.device):
            parameters = list(self.optimizer.parameters.values())
            self.graphed = cuda_graphs.GraphedForwardBackward(self._forward_backward, parameters)

    def get_ema_module[M: nn.Module](self, submodule: M) -> M:
        """Return a copy of `submodule` that tracks its EMA weights, or itself without an EMA."""
        return self.ema.get_module(submodule) if self.ema else submodule

    def step(self, step: int, batch: Batch) -> dict[str, Tensor]:
        """Train on this rank's float `batch`. Return the ranks' mean losses, and "grad_norm"."""
        config, module = self.config, self.module
        with distributed.use_local_batch_size(module.context.local_batch_size), disable_tf32():
            seed_step(config.seed, module.get_batch_index(step), 1)
            batch = module.prepare_batch(batch, step)
            seed_step(config.seed, step)
            if config.accumulate:
                losses = self._accumulate_gradients(step, batch)
            else:
                losses = (self.graphed or self._forward_backward)(batch)
        mean_losses = distributed.all_reduce_mean(torch.stack(list(losses.values())))
        learning_rate = config.optimizer.get_learning_rate(step, config.steps)
        gradient_norm = self.optimizer.step(mean_losses.sum(), learning_rate)
        if self.ema:
            self.ema.update(step)
        return dict(zip(losses, mean_losses, strict=True)) | {"grad_norm": gradient_norm}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors to checkpoint, by reference."""
        states = {  # the prefixes are stored in checkpoint files
            "objective": self.module.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "average": self.ema.weights if self.ema else {},
        }
        return {
            f"{prefix}.{name}": tensor
            for prefix, state in states.items()
            for name, tensor in state.items()
        }

    def finalize_weights(self) -> None:
        """Replace the module's weights with the EMA, if there is one."""
        if self.ema:
            self.ema.copy_to_module()

    def _forward_backward(self, batch: Batch) -> Losses:
        return self._compute_gradients(partial(self.module, batch), 1)

    def _compute_gradients(self, compute_losses: Callable[[], Losses], weight: float) -> Losses:
        """Backpropagate the losses times `weight`, and return those products detached."""
        with self.module.context.autocast():
            losses = self._wrapper(compute_losses)
        weighted_losses = torch.stack(list(losses.values())) * weight
        self.optimizer.backward(weighted_losses.sum())
        return dict(zip(losses, weighted_losses.detach(), strict=True))

    def _accumulate_gradients(self, step: int, batch: Batch) -> Losses:
        """Backpropagate each micro-batch, seeded by its index over all ranks. Sum their losses."""
        local_batch_size = self.module.context.local_batch_size
        rank_offset = distributed.get_rank() * local_batch_size
        loss_functions = self.module.split_forward(batch)
        totals: Losses = {}
        for index, compute_losses in enumerate(loss_functions):
            domain_index, image_index = divmod(index, local_batch_size)
            seed_step(self.config.seed, step, 2 + domain_index, rank_offset + image_index)
            is_last = index == len(loss_functions) - 1
            with self._defer_gradient_sync(not is_last), distributed.disable_collectives():
                losses = self._compute_gradients(compute_losses, 1 / local_batch_size)
            for name, loss in losses.items():
                totals[name] = totals[name] + loss if name in totals else loss
        return totals

    def _defer_gradient_sync(self, should_defer: bool) -> AbstractContextManager[None]:
        if should_defer and isinstance(self._wrapper, DistributedDataParallel):
            return self._wrapper.no_sync()
        return nullcontext()
