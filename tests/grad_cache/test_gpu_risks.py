"""What would cost the retriever time or memory on a GPU, seen on a CPU."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from retrievers import opened
from torch.utils._python_dispatch import TorchDispatchMode

import grad_cache

IDS, LENGTHS = torch.arange(5, 23).view(2, 9), [9, 6]
CHUNK = grad_cache.Chunk(None, IDS, torch.tensor(LENGTHS))
SHAPE = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def build(config, assets, world, dtype=torch.float32, lora_rank=0):
    cfg, source = opened(assets / "bert", from_scratch=not lora_rank, lora_rank=lora_rank, q_len=9, d_len=9)
    source.config = config
    return grad_cache.build_model(cfg, source, world._replace(dtype=dtype)).eval()


class Casts(TorchDispatchMode):
    """Notes the width and the new type of each activation that is copied."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation is torch.ops.aten._to_copy.default and result.ndim == 3:
            self.made.append((result.shape[-1], result.dtype))
        return result


def casts_of_a_pass(model):
    with Casts() as casts:
        grad_cache.embed(model, "mean", torch.bfloat16, CHUNK)
    return casts.made


def test_an_adapters_input_is_not_copied_to_fp32(assets, world):
    model = build(hf.AutoConfig.from_pretrained(assets / "bert"), assets, world, torch.bfloat16, lora_rank=2)
    assert casts_of_a_pass(model) == [(16, torch.float32)]  # the last states, for pooling


def test_query_key_and_value_share_one_copy_of_their_input(assets, world):
    model = build(hf.BertConfig(**SHAPE), assets, world, torch.bfloat16)
    assert casts_of_a_pass(model).count((16, torch.bfloat16)) == 2  # the other is the feed-forward layer's


@pytest.mark.parametrize(
    ("config", "gets_mask"),
    [
        (hf.Qwen3Config(**SHAPE), False),
        (hf.MistralConfig(**SHAPE, sliding_window=3), True),  # for its window
        (hf.Qwen3Config(**SHAPE, is_causal=False), True),  # its layers still say that they are causal
        (hf.BertConfig(**SHAPE), True),
    ],
    ids=["causal", "sliding window", "decoder made bidirectional", "bidirectional"],
)
def test_attention_gets_a_mask_only_where_the_vectors_need_one(config, gets_mask, assets, world, monkeypatch):
    model = build(config, assets, world)
    alone = torch.cat([model(ids[None, :n]).last_hidden_state.mean(1) for ids, n in zip(IDS, LENGTHS, strict=True)])
    attend, masks = F.scaled_dot_product_attention, []

    def noting(*arguments, **options):
        masks.append(options["attn_mask"] is not None)
        return attend(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    torch.testing.assert_close(grad_cache.embed(model, "mean", torch.float32, CHUNK), alone)
    assert masks == [gets_mask]
