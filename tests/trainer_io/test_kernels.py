import pytest
import torch
import transformers as hf
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from trainer_io.kernels import pick_attention


def test_a_trained_gpt2_keeps_its_large_attention_scores_in_bf16(world):
    config = hf.GPT2Config(vocab_size=50, n_layer=1, n_embd=16, n_head=1, initializer_range=0.4)
    pick_attention(config, world._replace(dtype=torch.bfloat16), from_scratch=False, length=32)
    torch.manual_seed(0)
    model, tokens = hf.AutoModel.from_config(config).eval().requires_grad_(False), torch.randint(50, (4, 32))
    projection = model.h[0].attn.c_attn
    projection.weight[:, [0, 16]] = 0
    expected = model(tokens).last_hidden_state
    projection.bias[[0, 16]] = 32  # a query's and a key's first feature: 256 on every score, which softmax ignores
    with torch.autocast("cpu", torch.bfloat16):
        assert (model(tokens).last_hidden_state - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_knows_only_stock_attention_keeps_it(dtype, world):
    config = hf.MPNetConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    pick_attention(config, world._replace(dtype=dtype), from_scratch=False)
    assert hf.AutoModel.from_config(config).config._attn_implementation == "eager"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_models_keep_the_stock_masks(dtype, world):
    for config in (hf.BertConfig(), hf.T5Config(), hf.GPT2Config()):
        pick_attention(config, world._replace(dtype=dtype), from_scratch=True)
    assert ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is hf.masking_utils.sdpa_mask
    assert ALL_MASK_ATTENTION_FUNCTIONS["eager"] is hf.masking_utils.eager_mask
