"""Makes a small model of any architecture of transformers from its default config, and finds an input for it."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 80_000_000
# The first of these that has the architecture gives its class. Models with a head have the most keys to convert.
HEADS = (
    *("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"),
    *("OBJECT_DETECTION", "IMAGE_CLASSIFICATION"),
)
WIDTHS = (
    *("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "dim", "emb_dim", "projection_dim"),
    *("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "n_inner", "d_inner", "hidden_dim"),
    *("moe_intermediate_size", "shared_expert_intermediate_size", "ffn_hidden_size", "expert_ffn_hidden_size"),
    *("shared_intermediate_size", "intermediate_size_mlp", "out_hidden_size", "word_embed_proj_dim"),
)
HEAD_COUNTS = (
    *("num_attention_heads", "num_key_value_heads", "n_head", "n_heads", "num_heads"),
    *("encoder_attention_heads", "decoder_attention_heads"),
)
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "encoder_layers", "decoder_layers")
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "moe_num_experts": 4, "n_group": 1}
EXPERTS |= {"topk_group": 1, "num_experts_per_tok": 2, "moe_topk": 2, "moe_k": 2, "first_k_dense_replace": 1}
VOCABULARY = {"vocab_size": 512, "vocab_size_per_layer_input": 512}
# What default configs leave open, and models need.
UNSET = EXPERTS | {"vocab_size": 512, "num_key_value_heads": 2, "n_shared_experts": 1, "prediction_length": 2}
UNSET |= {"vocabulary_map": {"<image>": 4, "<|extra_200|>": 5}}
SHALLOW = dict.fromkeys(DEPTHS, 2)
NARROW = dict.fromkeys(WIDTHS, 64) | dict.fromkeys(HEAD_COUNTS, 2) | EXPERTS
# Settings depend on each other in ways that no config states, so these limits are tried in turn.
LIMITS = [
    SHALLOW | NARROW | VOCABULARY | {"head_dim": 32},
    SHALLOW | dict.fromkeys(WIDTHS, 256) | dict.fromkeys(HEAD_COUNTS, 2) | EXPERTS | VOCABULARY,
    NARROW | VOCABULARY | {"head_dim": 32},
    SHALLOW | dict.fromkeys(WIDTHS, 128) | EXPERTS | VOCABULARY,
    SHALLOW | NARROW,
    SHALLOW | VOCABULARY,
    {},
]


def classes():
    """By model type, the name of one class."""
    found = {}
    for mapping in (*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS), "MODEL_MAPPING_NAMES"):
        for model_type, names in getattr(modeling_auto, mapping).items():
            found.setdefault(model_type, names if isinstance(names, str) else names[0])
    return dict(sorted(found.items()))


def _shrunk(settings, limits):
    depths = {settings[key] for key in DEPTHS if key in limits and type(settings.get(key)) is int}
    small = {}
    for key, value in settings.items():
        if key == "per_layer_config" and value and depths:
            value = {layer: one for layer, one in value.items() if int(layer) < 2}
        elif isinstance(value, dict):
            value = _shrunk(value, limits)
        elif type(value) is int and key in limits:
            value = min(value, limits[key])
        elif value is None and key in UNSET:
            value = UNSET[key]
        elif type(value) is int and str(key).endswith(("token_id", "token_index")) and "vocab_size" in limits:
            value = value if value < 512 else 256 + value % 256
        elif isinstance(value, list) and len(value) in depths and (len(value) > 6 or "layer" in str(key)):
            value = [value[0], next((one for one in value if one != value[0]), value[0])]
        small[key] = value
    return small


def _setting(config, names, default):
    """The first of these numbers that the config has, or one of the configs in it."""
    configs = [config, *(one for one in vars(config).values() if isinstance(one, transformers.PretrainedConfig))]
    found = (getattr(one, name, None) for one in configs for name in names.split())
    return next((value for value in found if type(value) is int), default)


def _inputs_for(model):
    config = model.config
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    size = tuple(size) if isinstance(size, (list, tuple)) else (size, size)
    tokens = torch.arange(3, 11)[None]

    def ramp(*shape):
        return torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape).to(model.dtype)

    text, decoder = {"input_ids": tokens}, {"decoder_input_ids": tokens}
    image = {"pixel_values": ramp(1, getattr(vision, "num_channels", 3), *size)} if size[0] <= 1024 else {}
    sound = {"input_values": ramp(1, 2000)}
    features = {"input_features": ramp(1, getattr(config, "num_mel_bins", 80), 3000)}
    tried = [text, text | decoder, image, text | image, sound, sound | decoder, features, features | decoder]

    bins = _setting(
        config, "num_mel_bins input_feat_size input_feat_per_channel feature_size feature_projection_input_dim", 80
    )
    for frames in (ramp(1, 64, bins), ramp(1, bins, 100), ramp(1, bins, 3000)):
        plain = {"input_features": frames}
        tried += [plain, plain | decoder, plain | {"attention_mask": torch.ones(frames.shape[:2], dtype=torch.long)}]
        tried += [plain | {"input_features_mask": torch.ones(1, frames.shape[2], dtype=torch.long)}]
    tried += [{"input_values": ramp(1, _setting(config, "audio_channels", 1), 3840)}]
    tried += [{"input_values": ramp(1, _setting(config, "max_length", 64), bins)}]

    patch = _setting(config, "patch_size", 16)
    patches = ramp(16, 3 * _setting(config, "temporal_patch_size", 1) * patch * patch)
    grid = torch.tensor([[1, 4, 4]])
    for one in (patches, patches.view(16, -1, patch, patch)):
        tried += [{name: one, "grid_thw": grid} for name in ("hidden_states", "pixel_values")]
    shapes = {"spatial_shapes": grid[:, 1:], "pixel_attention_mask": torch.ones(1, 16, dtype=torch.long)}
    tried += [{"pixel_values": patches[None]} | shapes]
    if size[0] <= 256:
        video = ramp(1, _setting(config, "num_frames", 2), 3, *size)
        tried += [{"pixel_values": video}, {"pixel_values_videos": video}]
    # Detectors choose among more places than a small image has.
    large = {"pixel_values": ramp(1, 3, 320, 320)}
    tried += [large, text | large]

    series = ramp(1, _setting(config, "context_length", 32), _setting(config, "num_input_channels", 1))
    boxes = {"bbox": torch.zeros(1, 8, 4, dtype=torch.long)}
    tried += [{"past_values": series}, {"past_values": series[..., 0]}, text | boxes, text | decoder | boxes]
    tried += [text | {"use_cache": False}, {"inputs_embeds": ramp(1, 8, _setting(config, "hidden_size", 64))}]
    taken = inspect.signature(model.forward).parameters.keys()
    return [inputs for inputs in tried if inputs and inputs.keys() <= taken]


def outputs_of(model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        output = model(**inputs)
    values = output.values() if hasattr(output, "values") and not torch.is_tensor(output) else output
    return [value for value in ([output] if torch.is_tensor(output) else values) if torch.is_tensor(value)]


def _working_input(model):
    for inputs in _inputs_for(model):
        try:
            if outputs_of(model, inputs):
                return inputs
        except Exception:
            continue
    return None


def small_model(class_name):
    """The model and an input, or None for the input if none of the usual ones works. Raises if there is no model."""
    model_class = getattr(transformers, class_name)
    config_class = model_class.config_class
    fallback, failure = None, None
    for limits in LIMITS:
        try:
            config = config_class.from_dict(_shrunk(config_class().to_dict(), limits))
            with torch.device("meta"):
                size = sum(parameter.numel() for parameter in model_class(config).parameters())
            if not 0 < size <= MOST_PARAMETERS:
                raise ValueError(f"it has {size} parameters")
            model = model_class(config).eval()
        except Exception as error:
            failure = failure or error
            continue
        if (inputs := _working_input(model)) is not None:
            return model, inputs
        if fallback is not None or not _inputs_for(model):
            return fallback or model, None
        fallback = model
    if fallback is None:
        raise failure
    return fallback, None
