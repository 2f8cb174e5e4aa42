"""Models of transformers and diffusers, called with keywords and their default caches."""

import diffusers
import torch
import transformers
from torch import nn

from tests.models.cases import Case, case, perturbed

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TINY_PAIR = {
    "d_model": 32,
    **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in (("layers", 1), ("ffn_dim", 48))},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
}
WORDS = {"vocab_size": 200}
SIZES = [(2, 9), (1, 1), (3, 14)]


def tokens(batch, length, prefix=""):
    """The last row is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return {f"{prefix}input_ids": torch.randint(5, 200, (batch, length)), f"{prefix}attention_mask": mask}


def text_calls(config):
    return [tokens(*sizes) for sizes in SIZES], "batch, length"


def translation_calls(config):
    return [{**tokens(n, t), **tokens(n, t // 2 + 1, "decoder_")} for n, t in SIZES], "batch, both lengths"


def image_calls(config):
    return [{"pixel_values": torch.randn(n, 3, config.image_size, config.image_size)} for n, _ in SIZES], "batch"


def images_of(*shapes):
    return lambda config: ([{"pixel_values": torch.randn(n, 3, h, w)} for n, h, w in shapes], "batch, resolution")


def clip_calls(config):
    pictures = image_calls(config.vision_config)[0]
    return [{**tokens(n + 1, t), **each} for (n, t), each in zip(SIZES, pictures, strict=True)], "both batches, length"


def whisper_calls(config):
    shape = config.num_mel_bins, 2 * config.max_source_positions
    calls = [
        {"input_features": torch.randn(n, *shape), "decoder_input_ids": tokens(n, t)["input_ids"]} for n, t in SIZES
    ]
    return calls, "batch, length"


def audio_calls(config):
    return [{"input_values": torch.randn(n, t)} for n, t in [(2, 4000), (1, 2500), (3, 6400)]], "batch, length"


def register(name, class_name, pretrained, make_calls, small, large=None):
    @case(f"transformers {name}")
    def make(full):
        kind = getattr(transformers, class_name)
        if full and pretrained:
            model = kind.from_pretrained(pretrained, dtype=torch.float32).eval()
        else:
            model = perturbed(kind(kind.config_class(**((large or {}) if full else small))))
        return Case(model, *make_calls(model.config), pretrained if full else "")


DECODER = {**TINY, **WORDS, "num_key_value_heads": 2}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, **WORDS}
QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
SPEECH = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

register("BERT", "BertModel", "google-bert/bert-base-uncased", text_calls, {**TINY, **WORDS})
register("RoBERTa", "RobertaForMaskedLM", "FacebookAI/roberta-base", text_calls, {**TINY, **WORDS})
register(
    "DistilBERT",
    "DistilBertForSequenceClassification",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    text_calls,
    {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, **WORDS},
)
register("MiniLM", "BertModel", "sentence-transformers/all-MiniLM-L6-v2", text_calls, {**TINY, "num_hidden_layers": 1})
register("GPT-2", "GPT2LMHeadModel", "openai-community/gpt2", text_calls, {"n_embd": 32, "n_layer": 2, "n_head": 4})
register("Llama", "LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", text_calls, DECODER)
register("Qwen2", "Qwen2Model", "", text_calls, DECODER, {**QWEN, **WORDS, "num_key_value_heads": 2})
register("T5 encoder", "T5EncoderModel", "google-t5/t5-small", text_calls, T5)
register("T5 with decoder", "T5ForConditionalGeneration", "google-t5/t5-small", translation_calls, T5)
register("BART", "BartModel", "facebook/bart-large-cnn", translation_calls, {**TINY_PAIR, **WORDS})
register("ViT", "ViTForImageClassification", "google/vit-base-patch16-224", image_calls, {**TINY, "image_size": 48})
register(
    "DINOv2",
    "Dinov2Model",
    "facebook/dinov2-small",
    images_of((2, 56, 70), (1, 42, 98), (3, 84, 112)),
    {**TINY, "image_size": 56, "patch_size": 14},
)
register("CLIP", "CLIPModel", "", clip_calls, {"text_config": TINY, "vision_config": {**TINY, "image_size": 64}})
register(
    "DETR",
    "DetrForObjectDetection",
    "facebook/detr-resnet-50",
    images_of((2, 96, 128), (1, 64, 96), (3, 128, 160)),
    {**TINY_PAIR, "num_queries": 5, "backbone_config": RESNET},
)
register(
    "Whisper",
    "WhisperForConditionalGeneration",
    "openai/whisper-tiny",
    whisper_calls,
    {**TINY_PAIR, **WORDS, **SPEECH, "max_source_positions": 20},
)
register(
    "wav2vec2",
    "Wav2Vec2ForCTC",
    "facebook/wav2vec2-base-960h",
    audio_calls,
    {**TINY, "conv_dim": [16] * 7, "num_conv_pos_embeddings": 16},
)

LATENTS = [(2, 4, 16, 16), (1, 4, 8, 16), (3, 4, 24, 32)]


@case("diffusers UNet")
def unet(full):
    levels = 4 if full else 2
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128, 256, 256) if full else (32, 32),
        down_block_types=("CrossAttnDownBlock2D",) * (levels - 1) + ("DownBlock2D",),
        up_block_types=("UpBlock2D",) + ("CrossAttnUpBlock2D" if full else "UpBlock2D",) * (levels - 1),
        layers_per_block=2 if full else 1,
        cross_attention_dim=48,
    )
    calls = [
        {
            "sample": torch.randn(n, c, h * 2, w * 2),
            "timestep": torch.randint(1000, (n,)),
            "encoder_hidden_states": torch.randn(n, 4 + n, 48),
        }
        for n, c, h, w in LATENTS
    ]
    return Case(perturbed(model), calls, "batch, resolution, length")


class Decoding(nn.Module):
    def __init__(self, autoencoder):
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, latents):
        return self.autoencoder.decode(latents)


@case("diffusers VAE decoder")
def vae_decoder(full):
    widths = (128, 256, 512, 512) if full else (32, 32)
    autoencoder = diffusers.AutoencoderKL(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        layers_per_block=2 if full else 1,
    )
    shapes = [(n, c, h // 2, w // 2) for n, c, h, w in LATENTS]
    return Case(perturbed(Decoding(autoencoder)), [(torch.randn(shape),) for shape in shapes], "batch, resolution")
