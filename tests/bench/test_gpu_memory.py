"""The estimate of a GPU's memory, against arithmetic and against what a CPU really allocates."""

import pytest
import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

from bench.memory import check
from bench.memory.estimate import by_kind, estimate
from bench.memory.ledger import Ledger
from bench.memory.meta_gpu import meta_gpu

GPT2 = "--config_overrides n_embd=32,n_head=2,n_layer=1,vocab_size=256"
T5 = (
    "--model_name google/mt5-large --source_max_token_len 128 --target_max_token_len 32 --global_batch_size 4"
    " --config_overrides d_model=32,d_ff=64,d_kv=16,num_heads=2,num_layers=1,num_decoder_layers=1,vocab_size=256"
)
TINY = {
    "grad_cache.py": "--config_overrides hidden_size=48,intermediate_size=192,num_hidden_layers=1,vocab_size=256"
    " --batch_size 4 --chunk_sizes 4 --dropout 0 --precision bf16",
    "gpt2_pretrain.py": f"{GPT2} --dropout_mode agd --block_size 256 --global_batch_size 2 --precision fp32",
    "t5_span.py": f"{T5} --micro_batch_size 4 --precision fp32",
    "latent_gpt2.py": f"{GPT2} --max_seq_length 128 --pixels_per_patch 12 --dpi 90 --batch_size 2 --precision fp32",
}


def kept_for_backward(function, *shapes, dtype=torch.bfloat16):
    """The bytes that `function` leaves alive under autocast, its result included."""
    ledger = Ledger()
    with meta_gpu(1) as device:
        inputs = [torch.empty(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
        with ledger.keeping(), torch.autocast(device.type, torch.bfloat16):
            result = function(*inputs)
        assert result.requires_grad
        return sum(block.size for block in ledger.blocks.values())


def test_the_peak_counts_a_storage_once_and_only_while_it_lives():
    ledger = Ledger()
    with ledger.keeping():
        first = torch.empty(100, device="meta")
        view = first[:10]
        del first
        torch.empty(200, device="meta")
        last = torch.empty(150, device="meta")
        torch.empty(1000)  # on the host
    assert sorted(ledger.at_peak().values()) == [400, 800]
    assert sorted(block.size for block in ledger.blocks.values()) == [view.untyped_storage().nbytes(), last.nbytes]


def test_attention_keeps_no_scores_and_dropout_a_byte_a_feature():
    shape, result = (1, 2, 1024, 64), 2 * 1024 * 64 * 2
    kept = kept_for_backward(lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.1), shape, shape, shape)
    assert result < kept < 1.1 * result
    assert kept_for_backward(F.dropout, (1000,)) == 1000 * (2 + 1)


def test_autocast_copies_a_weight_once_and_normalises_in_fp32():
    def twice(x, weight):
        return F.linear(F.linear(x, weight), weight)

    assert kept_for_backward(twice, (8, 64), (64, 64), dtype=torch.float32) == 2 * (64 * 64 + 3 * 8 * 64)
    assert kept_for_backward(lambda x: F.layer_norm(x, (64,)), (8, 64)) == 4 * (2 * 8 * 64 + 2 * 8)


@pytest.mark.parametrize("script", TINY)
def test_the_estimate_is_within_a_tenth_of_what_a_cpu_allocates(script):
    flags = TINY[script].split()
    assert check.estimated(script, flags) == pytest.approx(check.allocated(script, flags), rel=0.1)


def test_each_kind_of_state_has_the_size_that_the_parameters_give_it():
    size = 4 * GPT2LMHeadModel(GPT2Config(n_embd=32, n_head=2, n_layer=1, vocab_size=256)).num_parameters()
    weights, gradients, state, _ = by_kind(estimate("gpt2_pretrain.py", GPT2.split(), ranks=8))
    assert (weights, gradients, state) == pytest.approx((size, size, 2 * size), rel=0.02)


def test_a_sharded_causal_model_is_counted_without_its_twin_on_the_host():
    whole, sharded = (
        by_kind(estimate("gpt2_pretrain.py", f"{GPT2} --strategy {s}".split(), 4)) for s in ("ddp", "fsdp")
    )
    assert (sharded[0], sharded[2]) == pytest.approx((whole[0] / 4, whole[2] / 4), rel=0.02)


def test_sharding_divides_the_optimisers_state():
    replicated, sharded = (
        by_kind(estimate("t5_span.py", f"{T5} --optimizer adamw --strategy {strategy}".split(), ranks=4))
        for strategy in ("ddp", "fsdp")
    )
    assert sharded[2] == pytest.approx(replicated[2] / 4, rel=0.02) and sharded[2] > 0
