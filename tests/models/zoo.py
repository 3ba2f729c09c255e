"""Kinds of model that trip up federated-learning tools. Each maps 6 features to 2 classes."""

import threading
from collections import OrderedDict
from types import SimpleNamespace

import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

ZOO = {}


def kind(make):
    ZOO[make.__name__] = make
    return make


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


class Custom(nn.Module):
    """`step(self, x)` runs between two dense layers."""

    def __init__(self, step, buffers=None, **parts):
        super().__init__()
        self.first, self.last, self.step = nn.Linear(6, 6), nn.Linear(6, 2), step
        for name, part in parts.items():
            setattr(self, name, part)
        for name, values in (buffers or {}).items():
            self.register_buffer(name, values)

    def forward(self, x):
        return self.last(self.step(self, self.first(x)).tanh())


@kind
def batch_norm():
    return mlp(nn.BatchNorm1d(6), nn.Dropout(0.1))


@kind
def cumulative_batch_norm():
    return mlp(nn.BatchNorm1d(6, momentum=None))


@kind
def convolution_channels_last():
    image = [
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 2, 1),
        nn.InstanceNorm2d(2, 1e-5, 0.1, True, True),
    ]
    return nn.Sequential(*image, nn.Flatten(), nn.Linear(12, 2)).to(
        memory_format=torch.channels_last
    )


@kind
def hook_that_copies():
    model = mlp()
    model._register_state_dict_hook(
        lambda _, state, *__: OrderedDict((k, v.clone()) for k, v in state.items())
    )
    return model


@kind
def hooks_that_rename_and_transpose():
    def save(module, state, prefix, _):
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight").T.contiguous()

    def load(state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T

    model = mlp()
    model[0]._register_state_dict_hook(save)
    model[0]._register_load_state_dict_pre_hook(load)
    return model


@kind
def hook_that_derives_state_on_load():
    def derive(module, _):
        module.shift = module.offset.clone()

    model = Custom(lambda self, x: x + self.shift, {"offset": torch.randn(6)})
    model.shift = model.offset.clone()
    model.register_load_state_dict_post_hook(derive)
    return model


@kind
def own_state_dict_method():
    class Copies(nn.Sequential):
        def state_dict(self):
            return {name: x.cpu().clone() for name, x in super().state_dict().items()}

    return Copies(*mlp())


@kind
def forward_hook_that_closes_over_the_model():
    model = mlp()
    model.gain = nn.Parameter(torch.ones(2))
    model[-1].register_forward_hook(lambda _, __, outputs: outputs * model.gain + model[-1].bias)
    return model


@kind
def forward_patched_through_closures():
    model = mlp()
    parts = [model[0]]

    def dense(x):
        return nn.functional.linear(x, parts[0].weight, parts[0].bias)

    model[0].forward = lambda x: 2 * dense(x)
    return model


@kind
def hook_that_saves_half_precision():
    model = mlp()
    model._register_state_dict_hook(lambda _, state, *__: {k: v.half() for k, v in state.items()})
    return model


@kind
def weight_averaging_wrapper():
    return torch.optim.swa_utils.AveragedModel(mlp())


@kind
def old_weight_norm():
    return mlp(nn.utils.weight_norm(nn.Linear(6, 6)))


@kind
def old_spectral_norm():
    return mlp(nn.utils.spectral_norm(nn.Linear(6, 6)))


@kind
def parametrized_weight_norm():
    return mlp(parametrizations.weight_norm(nn.Linear(6, 6)))


@kind
def parametrized_spectral_norm():
    return mlp(parametrizations.spectral_norm(nn.Linear(6, 6)))


@kind
def orthogonal():
    return mlp(parametrizations.orthogonal(nn.Linear(6, 6)))


@kind
def pruned():
    return mlp(prune.random_unstructured(nn.Linear(6, 6), "weight", 0.3))


@kind
def scripted():
    return torch.jit.script(batch_norm())


@kind
def traced():
    return torch.jit.trace(mlp(), torch.zeros(2, 6))


@kind
def fx_graph():
    return torch.fx.symbolic_trace(mlp())


@kind
def compiled():
    return torch.compile(mlp(), backend="eager")


@kind
def partly_compiled():
    return mlp(torch.compile(nn.Linear(6, 6), backend="eager"))


@kind
def data_parallel():
    return nn.DataParallel(mlp())


@kind
def activation_checkpointing():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return mlp(checkpoint_wrapper(nn.Linear(6, 6)))


@kind
def tied():
    model = mlp(nn.Tanh(), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    return model


@kind
def one_layer_used_twice():
    layer = nn.Linear(6, 6)
    return mlp(layer, nn.Tanh(), layer)


@kind
def frozen_layer_with_its_own_start():
    return mlp(nn.Linear(6, 6).requires_grad_(False))


def _quantisation_aware(qconfig):
    model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
    model.qconfig = qconfig
    return quantization.prepare_qat(model)


@kind
def quantisation_aware():
    return _quantisation_aware(quantization.default_qat_qconfig)


@kind
def quantisation_aware_by_channel():
    return _quantisation_aware(quantization.get_default_qat_qconfig("fbgemm"))


@kind
def quantisation_aware_and_calibrated():
    model = quantisation_aware_by_channel()
    model(torch.randn(64, 6))
    return model


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@kind
def extra_state_dict():
    layer = WithExtraState(6, 6)
    layer.extra = {"site": "somewhere", "seen": 3, "scale": torch.ones(1)}
    return mlp(layer)


@kind
def extra_state_tensor():
    layer = WithExtraState(6, 6)
    layer.extra = torch.randn(6)
    return Custom(lambda self, x: self.layer(x) + self.layer.extra, layer=layer)


class Casting(nn.Sequential):
    def forward(self, x):
        return super().forward(x.to(self[0].weight.dtype)).float()


@kind
def float16():
    return Casting(*mlp()).half()


@kind
def bfloat16():
    return Casting(*mlp(nn.BatchNorm1d(6))).bfloat16()


@kind
def float64():
    return Casting(*mlp()).double()


@kind
def complex_weights():
    mixing = nn.Parameter(torch.randn(4, dtype=torch.complex64))
    return Custom(lambda self, x: torch.fft.irfft(torch.fft.rfft(x) * self.mixing), mixing=mixing)


@kind
def frozen_float8():
    table = nn.Parameter(torch.randn(6, 6).to(torch.float8_e4m3fn), requires_grad=False)
    return Custom(lambda self, x: x @ self.table.float(), table=table)


@kind
def infinite_mask():
    mask = torch.full((6, 6), -torch.inf).triu(1)
    return Custom(lambda self, x: x @ self.mask.softmax(1), {"mask": mask})


@kind
def sparse_buffer():
    graph = (torch.eye(6) + (torch.rand(6, 6) < 0.2)).to_sparse()
    return Custom(lambda self, x: torch.sparse.mm(self.graph, x.T).T, {"graph": graph})


@kind
def compressed_sparse_buffer():
    return Custom(lambda self, x: (self.graph @ x.T).T, {"graph": torch.eye(6).to_sparse_csr()})


@kind
def scalars_and_empty_tensors():
    buffers = {"nothing": torch.empty(0), "order": torch.randperm(6), "on": torch.tensor(True)}
    gain = nn.Parameter(torch.tensor(1.0))
    return Custom(lambda self, x: x[:, self.order] * self.gain * self.on, buffers, gain=gain)


@kind
def buffer_that_is_replaced():
    def step(self, x):
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        return x - self.centre

    return Custom(step, {"centre": torch.zeros(6)})


@kind
def unused_parameter():
    return Custom(lambda self, x: x, spare=nn.Linear(3, 3))


@kind
def sparse_gradients():
    table = nn.Embedding(2, 6, sparse=True)
    return Custom(lambda self, x: x + self.table((x[:, 0] > 0).long()), table=table)


@kind
def recurrent():
    lstm = nn.LSTM(2, 3, batch_first=True, bidirectional=True)
    return Custom(lambda self, x: self.lstm(x.view(-1, 3, 2))[0][:, -1], lstm=lstm)


@kind
def attention():
    block = nn.TransformerEncoderLayer(2, 2, 8, batch_first=True, norm_first=True)
    return Custom(lambda self, x: self.block(x.view(-1, 3, 2)).flatten(1), block=block)


@kind
def holds_a_lock():
    return Custom(lambda self, x: x, lock=threading.Lock())


@kind
def keeps_its_last_activation():
    def step(self, x):
        self.seen = [x]
        return x

    model = Custom(step)
    model(torch.zeros(1, 6))
    return model


@kind
def wraps_its_logits():
    model = mlp()
    model.register_forward_hook(lambda _, __, outputs: SimpleNamespace(logits=outputs))
    return model


def lazy():
    return nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Tanh(), nn.Linear(6, 2))


@kind
def lazy_layers():
    model = lazy()
    model(torch.randn(4, 6))
    return model


AT_THE_SITES = {"lazy_layers": lazy, "compiled": mlp, "data_parallel": mlp}
"""Where the sites' model is not built as the server's is."""
