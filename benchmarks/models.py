"""The models that benchmarks/lowering.py measures. Their weights are random, and no two norms are alike."""

import dataclasses
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn
from torchvision.models import resnet, swin_transformer
from transformers.activations import gelu_new

from benchmarks.yolo import Yolo
from fx2trt import InputTensorSpec
from fx2trt.generation.steps import Decoder
from tests.models.cases import perturbed

BATCH, LENGTH = 2, 128


@dataclasses.dataclass
class Subject:
    model: nn.Module
    inputs: list[Tensor]
    attentions: int = 0
    specs: list[InputTensorSpec] = dataclasses.field(default_factory=list)
    written: int = 0
    """How many of the last inputs the model writes to. An ONNX graph has to return them instead."""

    def to(self, dtype: torch.dtype) -> "Subject":
        inputs = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in self.inputs]
        pairs = zip(self.specs or InputTensorSpec.from_tensors(inputs), inputs, strict=True)
        specs = [spec._replace(dtype=tensor.dtype) for spec, tensor in pairs]
        return dataclasses.replace(self, model=self.model.to(dtype), inputs=inputs, specs=specs)


class FirstOutput(nn.Module):
    """A model of transformers, without the cache objects that the exporters to ONNX can't return."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        model.config.use_cache = False

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class Denoiser(nn.Module):
    """A model of diffusers, called with tensors alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, latents: Tensor, timesteps: Tensor, condition: Tensor) -> Any:
        return self.model(latents, timesteps, condition, return_dict=False)[0]


class DecodeStep(nn.Module):
    """The step that `lower_for_generation` lowers, with the cache as separate arguments."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.step = Decoder(model)

    def forward(self, tokens: Tensor, mask: Tensor, start: Tensor, positions: Tensor, *cache: Tensor) -> Any:
        return self.step(tokens, mask, start, torch.tensor([0]), list(cache), positions)


def _images() -> list[Tensor]:
    return [torch.randn(BATCH, 3, 224, 224)]


def _tokens() -> list[Tensor]:
    mask = torch.ones(BATCH, LENGTH, dtype=torch.int64)
    mask[-1, LENGTH // 2 :] = 0  # Without padding, a trace of the values would leave the mask out.
    return [torch.randint(1000, (BATCH, LENGTH)), mask]


def resnet50(small: bool) -> Subject:
    return Subject(resnet.ResNet(resnet.Bottleneck, [1] * 4 if small else [3, 4, 6, 3]), _images())


def mobilenet(small: bool) -> Subject:
    return Subject(torchvision.models.mobilenet_v3_large(), _images())


def vit(small: bool) -> Subject:
    layers = 2 if small else 12
    return Subject(torchvision.models.VisionTransformer(224, 16, layers, 12, 768, 3072), _images(), layers)


def swin(small: bool) -> Subject:
    depths = [2, 2] if small else [2, 2, 6, 2]
    model = swin_transformer.SwinTransformer([4, 4], 96, depths, [3, 6, 12, 24], [7, 7])
    return Subject(model, _images(), sum(depths))


def bert(small: bool) -> Subject:
    config = transformers.BertConfig(**({"num_hidden_layers": 2, "vocab_size": 1000} if small else {}))
    spec = InputTensorSpec.from_ranges([((1, 1), (BATCH, LENGTH), (8, 512))], torch.int64)
    model = FirstOutput(transformers.BertModel(config, add_pooling_layer=False))
    return Subject(model, _tokens(), config.num_hidden_layers, [spec, spec])


def _decoder(model: nn.Module) -> Subject:
    return Subject(FirstOutput(model), _tokens(), model.config.num_hidden_layers)


def gpt2(small: bool) -> Subject:
    tiny = {"n_layer": 2, "vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
    return _decoder(transformers.GPT2LMHeadModel(transformers.GPT2Config(**(tiny if small else {}))))


def _llama_sizes(small: bool) -> dict[str, int]:
    return {
        "vocab_size": 1000 if small else 32000,
        "hidden_size": 512,
        "num_hidden_layers": 2 if small else 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    }


def _llama(small: bool) -> nn.Module:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_llama_sizes(small), intermediate_size=1376))


def llama(small: bool) -> Subject:
    return _decoder(_llama(small))


def mixtral(small: bool) -> Subject:
    config = transformers.MixtralConfig(**_llama_sizes(small), intermediate_size=256)
    return _decoder(transformers.MixtralForCausalLM(config))


def decode_step(small: bool) -> Subject:
    model, capacity, start = _llama(small), 1024, 5
    layers = model.config.num_hidden_layers
    cache = [torch.randn(1, 2, capacity, 64) for _ in range(2 * layers)]
    inputs = [torch.tensor([[1]]), torch.arange(capacity)[None] > 0, torch.tensor(start), torch.tensor([[start]])]
    return Subject(DecodeStep(model), inputs + cache, layers, written=len(cache))


def yolo(small: bool) -> Subject:
    side = 128 if small else 640
    return Subject(Yolo(side), [torch.rand(1, 3, side, side)])


def _latents() -> list[Tensor]:
    return [torch.randn(BATCH, 4, 32, 32), torch.randint(1000, (BATCH,))]


def dit(small: bool) -> Subject:
    layers = 2 if small else 12
    model = diffusers.DiTTransformer2DModel(12, 64, out_channels=8, num_layers=layers)
    return Subject(Denoiser(model), [*_latents(), torch.randint(1000, (BATCH,))], layers)


def unet(small: bool) -> Subject:
    widths = (64, 128) if small else (64, 128, 256, 256)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=widths,
        down_block_types=("CrossAttnDownBlock2D",) * (len(widths) - 1) + ("DownBlock2D",),
        up_block_types=("UpBlock2D",) + ("CrossAttnUpBlock2D",) * (len(widths) - 1),
        layers_per_block=1 if small else 2,
        cross_attention_dim=768,
        attention_head_dim=2,  # diffusers reads this as the number of heads.
    )
    attentions = sum(isinstance(module, diffusers.models.attention.Attention) for module in model.modules())
    return Subject(Denoiser(model), [*_latents(), torch.randn(BATCH, 77, 768)], attentions)


def lstm(small: bool) -> Subject:
    return Subject(nn.LSTM(256, 512, num_layers=2, batch_first=True), [torch.randn(BATCH, 32, 256)])


MODELS: dict[str, Callable[[bool], Subject]] = {
    "ResNet-50": resnet50,
    "MobileNetV3": mobilenet,
    "ViT-B/16": vit,
    "Swin-T": swin,
    "BERT-base": bert,
    "GPT-2": gpt2,
    "Llama": llama,
    "LSTM": lstm,
    "YOLO": yolo,
    "DiT-B/2": dit,
    "SD UNet": unet,
    "Mixtral": mixtral,
    "Decode step": decode_step,
}


def make(name: str, dtype: torch.dtype, *, small: bool) -> Subject:
    """With `small`, the model has few layers and a short vocabulary."""
    torch.manual_seed(0)
    subject = MODELS[name](small)
    perturbed(subject.model, subject.inputs)
    return subject.to(dtype)


class Block(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.linear, self.activation = nn.Linear(32, 32), activation

    def forward(self, x: Tensor) -> Tensor:
        return x + self.activation(self.linear(x))


def stack(count: int) -> Subject:
    """Small residual blocks. Every fifth has a tanh, at which the model can be split."""
    blocks = [Block(nn.Tanh() if index % 5 == 2 else nn.ReLU()) for index in range(count)]
    return Subject(perturbed(nn.Sequential(*blocks)), [torch.randn(BATCH, 32)]).to(torch.float32)


def warm_up() -> Subject:
    """A tiny model with a dynamic batch and the usual ops."""
    layers = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    spec = InputTensorSpec.from_ranges([((1, 4, 8), (BATCH, 4, 8), (4, 4, 8))], torch.float32)
    return Subject(nn.Sequential(*layers).eval(), [torch.randn(BATCH, 4, 8)], specs=[spec])


class Written(nn.Module):
    """`function(x, three linear layers)`."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(nn.Linear(256, 256) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.layers)


def _written(function: Callable[..., Tensor]) -> Callable[[], Subject]:
    return lambda: Subject(Written(function).eval(), [torch.randn(8, 512, 256)])


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(2, (4, 64)).transpose(1, 2)


def _masked(x: Tensor, *layers: nn.Module) -> Tensor:
    positions = torch.arange(x.shape[1])
    return F.scaled_dot_product_attention(*(_heads(layer(x)) for layer in layers), positions[:, None] >= positions)


def _narrow_dit() -> Subject:
    model = diffusers.DiTTransformer2DModel(4, 64, out_channels=8, num_layers=6)
    return Subject(Denoiser(model).eval(), [*_latents(), torch.randint(1000, (BATCH,))])


FOR_PASSES: dict[str, tuple[str, Callable[[], Subject]]] = {
    "fold_constants": ("Swin, 4 blocks", lambda: make("Swin-T", torch.float32, small=True)),
    "fold_batch_norms": ("ResNet, 4 blocks", lambda: make("ResNet-50", torch.float32, small=True)),
    "fuse_qkv_projections": ("BERT, 2 layers", lambda: make("BERT-base", torch.float32, small=True)),
    "drop_constant_masks": ("One causal attention", _written(_masked)),
    "shrink_masks": ("BERT, 2 layers", lambda: make("BERT-base", torch.float32, small=True)),
    "delay_transposes": ("Swin, 4 blocks", lambda: make("Swin-T", torch.float32, small=True)),
    "batch_linears": ("DiT, 6 blocks", _narrow_dit),
    "fuse_gelus": (
        "GPT-2's GELU between matmuls",
        _written(lambda x, a, b, _: b(gelu_new(a(x)))),
    ),
    "merge_reshape_chains": (
        "Heads split and merged again",
        _written(lambda x, a, b, _: b(_heads(a(x)).transpose(1, 2).flatten(2).relu())),
    ),
    "eliminate_common_subexpressions": (
        "One matmul written twice",
        _written(lambda x, a, b, c: b(a(x).relu()) + c(a(x).relu())),
    ),
}
