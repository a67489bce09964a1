"""The nanoGPT-style and nanochat-style models that the benchmarks compare with."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

from bench.experiments import nano_baseline, nanochat_baseline


def test_the_baseline_is_a_gpt2_without_biases():
    torch.manual_seed(0)
    ours = nano_baseline.build_model(65).double()
    config = GPT2Config(vocab_size=65, n_positions=64, n_embd=128, n_layer=4, n_head=4, activation_function="gelu")
    theirs = GPT2LMHeadModel(config).double().eval()
    weights = [ours.tokens.weight, ours.positions.weight]
    for block in ours.blocks:
        weights += [block.attention_norm.weight, block.qkv.weight.T, block.out.weight.T]
        weights += [block.mlp_norm.weight, block.up.weight.T, block.down.weight.T]
    targets = [weight for name, weight in theirs.named_parameters() if name.endswith("weight")]
    for target, weight in zip(targets, [*weights, ours.norm.weight], strict=True):
        target.data = weight.detach()
    ids = torch.randint(65, (64 * 13 + 9,))  # a full batch, a short one, and a rest that fills no window
    windows = ids.unfold(0, 65, 64)
    expected = F.cross_entropy(theirs(windows[:, :-1]).logits.mT, windows[:, 1:])
    assert nano_baseline.valid_loss(ours, ids) == pytest.approx(expected.item(), rel=1e-9)


def test_the_nanochat_baseline_starts_at_a_uniform_guess_and_learns():
    torch.manual_seed(0)
    settings, ids = nanochat_baseline.Settings(steps=12), torch.arange(2000) % 7
    model = nanochat_baseline.NanoChat(7, settings)
    assert nano_baseline.valid_loss(model, ids) == pytest.approx(math.log(7))
    assert len(list(nanochat_baseline.train(model, ids, settings))) == 12
    assert nano_baseline.valid_loss(model, ids) < 0.1
