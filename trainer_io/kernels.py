"""Choose the kernels that a Hugging Face model runs: its kind of attention, its precision, and torch.compile."""

import functools
import sys
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

from common import World


def pick_attention(config: Any, world: World, from_scratch: bool, length: int | None = None) -> None:
    """Before the model is built: set the fastest attention for causal rows of one `length`, or else for padded rows.

    It goes under a name of our own, so that other models in the process keep the stock masks.
    """
    if length is None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it stalls to make a plan for each new shape
    if config._attn_implementation or type(config) not in transformers.MODEL_MAPPING:
        return  # the user has chosen, or the model will be refused
    model_class = transformers.MODEL_MAPPING[type(config)]
    code = vars(sys.modules[model_class.__module__])
    # On short rows a CPU's fused bf16 kernel takes two or three times as long as eager attention. But that rounds its
    # scores to bf16, and those of a trained GPT-2 exceed 128, where bf16 goes in steps of 1.
    is_trained_decoder = not from_scratch and (length or config.model_type == "gpt2")
    needs_precision = is_trained_decoder or getattr(config, "reorder_and_upcast_attn", False)
    eager = (
        world.device.type == "cpu" and world.dtype == torch.bfloat16 and not needs_precision and (length or 0) <= 600
    )
    if not {"ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"} <= code.keys() or not model_class._supports_sdpa:
        config._attn_implementation = "eager" if eager else None  # such a model knows only the stock names
        return
    name = config._attn_implementation = f"eager_bf16_{config.model_type}" if eager else "sdpa_unchecked"
    transformers.AttentionInterface.register(name, code["eager_attention_forward"] if eager else _sdpa)
    transformers.AttentionMaskInterface.register(name, functools.partial(_unchecked_mask, eager))


def _sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Only flash attention takes grouped queries. In fp32 or before Ampere, torch would take its quadratic kernel."""
    groups = query.shape[1] // key.shape[1]  # with a mask or other sizes of heads, transformers repeats the keys itself
    if groups > 1 and query.is_cuda and attention_mask is None and key.shape[-1] == value.shape[-1] <= 256:
        is_half = torch.is_autocast_enabled() or query.dtype != torch.float32
        if not is_half or torch.cuda.get_device_properties(query.device).major < 8:
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _unchecked_mask(eager: bool, **options: Any) -> Any:
    """Trainers pass a mask only where they have padded, so the host need not wait to see whether it is all ones."""
    if options["attention_mask"] is not None:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return eager_mask(**options | {"dtype": torch.bfloat16}) if eager else sdpa_mask(**options)


def skip_needless_masks(model: Any) -> None:
    """GPT-2 waits for the device to see whether its positions restart. Where it is given none, they cannot."""

    def choose(body: Any, inputs: tuple, options: dict[str, Any]) -> None:
        given = [*inputs[1:], *map(options.get, ("attention_mask", "position_ids", "past_key_values"))]
        is_plain = all(value is None for value in given)
        body.config._attn_implementation = "sdpa_unmasked" if is_plain else "sdpa_unchecked"

    if model.config.model_type == "gpt2" and model.config._attn_implementation == "sdpa_unchecked":
        transformers.AttentionInterface.register("sdpa_unmasked", _sdpa)  # with no mask function, it gets no mask
        model.base_model.register_forward_pre_hook(choose, with_kwargs=True)


def keep_in_fp32(layer: nn.Module, device: torch.device) -> None:
    """Take one layer out of autocast."""
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    layer.forward = torch.autocast(device.type, enabled=False)(layer.forward)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def compile_blocks(model: nn.Module, dynamic: bool | None = None) -> None:
    """Compile in place, block by block: equal blocks share one graph, and the weights keep their names."""
    # Training or not, padded or not, one row or more: each needs a graph, and past the limit of 8 none is compiled.
    torch._dynamo.config.recompile_limit = 64
    # DDP would cut a block's graph at the edges of its buckets. Its sums still overlap the blocks that come after.
    torch._dynamo.config.optimize_ddp = False
    for block in blocks_of(model) or [model]:
        # torch's own random numbers: two compiled graphs need not draw the same dropout, and a replay depends on it.
        block.compile(dynamic=dynamic, options={"fallback_random": True})
