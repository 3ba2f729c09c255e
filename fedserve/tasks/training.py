"""The local training that the built-in tasks' clients run, and their models' initial weights."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from fedserve.tensors.stepping import note_step

Model = TypeVar("Model", bound=nn.Module)


def train_sgd(
    model: nn.Module,
    inputs: Any,
    targets: Any,
    config: Mapping[str, Any],
    loss: Callable[[Any, Any], torch.Tensor] = nn.functional.cross_entropy,
) -> None:
    """Plain SGD, in place, reshuffling each epoch with torch's global generator.

    `config` holds `learning_rate`, `local_epochs`, `batch_size` and, for FedProx, `prox_mu`.
    """
    rate, batch_size, mu = config["learning_rate"], config["batch_size"], config.get("prox_mu", 0)
    parameters: list[torch.Tensor] = [p for p in model.parameters() if p.requires_grad]
    start = [parameter.detach().clone() for parameter in parameters] if mu else []
    inputs, targets = (torch.as_tensor(x, device=parameters[0].device) for x in (inputs, targets))
    if not len(targets):
        return
    model.train()
    for _ in range(config["local_epochs"]):
        for rows in torch.randperm(len(targets)).split(batch_size):
            batch_loss = loss(model(inputs[rows]), targets[rows])
            gradients = torch.autograd.grad(batch_loss, parameters, materialize_grads=True)
            # torch.optim would add a tenth to a small model's step, and a second to start-up.
            with torch.no_grad():
                if mu:
                    torch._foreach_lerp_(parameters, start, rate * mu)
                torch._foreach_add_(parameters, gradients, alpha=-rate)
            note_step(parameters, rate)
        if not all(parameter.isfinite().all() for parameter in parameters):
            return  # no later step can bring a diverged model back


def glorot(model: Model) -> Model:
    """Gives every convolution and dense layer Glorot-uniform weights and zero biases."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model
