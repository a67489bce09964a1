"""Code that people lift into their own programs leaves those programs as it found them."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from launcher import metrics
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

import common
import gpt2_pretrain
import grad_cache
import t5_span


def test_the_hosts_random_stream_goes_on_after_cached_backward():
    encoder = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
    chunks = torch.ones(6, 4).split(2)
    torch.manual_seed(1)
    torch.randint(2**62, (len(chunks),))  # the chunks' seeds are all that it may take
    expected = torch.rand(5)
    torch.manual_seed(1)
    grad_cache.cached_backward(encoder, chunks, lambda embeddings: (embeddings.sum(), embeddings))
    assert torch.rand(5).equal(expected) and torch.initial_seed() == 1


def test_info_nce_leaves_its_inputs_alone_and_needs_no_grad_mode():
    queries, passages = torch.randn(2, 5, 3)
    with torch.no_grad():
        _, d_queries, _ = grad_cache.info_nce(queries, passages, [[index] for index in range(5)], 1.0)
    assert d_queries.all() and not passages.requires_grad and passages.grad is None


def built(trainer, name, assets, world, **flags):
    cfg = trainer.Config(model_name_or_path=str(assets / name), **flags)
    return trainer.build_model(cfg, common.load_config(cfg), world).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_building_models_leaves_the_stock_attention_and_masks(dtype, assets, world):
    world = world._replace(dtype=dtype)
    torch.backends.cuda.enable_cudnn_sdp(True)  # another test may have run a main() in this process
    built(grad_cache, "bert", assets, world)
    built(t5_span, "t5", assets, world)
    built(gpt2_pretrain, "gpt2", assets, world, block_size=16)
    assert ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is hf.masking_utils.sdpa_mask
    assert ALL_MASK_ATTENTION_FUNCTIONS["eager"] is hf.masking_utils.eager_mask
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_built_gpt2_honours_an_attention_mask(dtype, assets, world):
    gpt2 = built(gpt2_pretrain, "gpt2", assets, world._replace(dtype=dtype), block_size=16)
    stock = hf.AutoModelForCausalLM.from_pretrained(assets / "gpt2")
    stock.load_state_dict(gpt2.state_dict())
    tokens, mask = torch.randint(1, 300, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    got, expected = (model(tokens, attention_mask=mask).logits[:, 4:] for model in (gpt2, stock))
    torch.testing.assert_close(got, expected)
    assert not torch.allclose(got, gpt2(tokens).logits[:, 4:], atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_knows_only_stock_attention_keeps_it(dtype, world):
    config = hf.MPNetConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    common.pick_attention(common.Flags(), config, world._replace(dtype=dtype), None)
    assert hf.AutoModel.from_config(config).config._attn_implementation == "eager"


def test_the_log_leaves_a_process_group_that_is_not_ours(world, tmp_path):
    common.Log(common.Flags(output_dir=str(tmp_path)), world, 0, 1).close(finished=False)
    assert dist.is_initialized()


def test_a_second_backward_through_the_head_loss_says_why_not():
    hidden, head = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4)
    loss = common.HeadLoss.apply(hidden, head, torch.arange(3), torch.ones(3), torch.float32)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="for a second backward, run it again"):
        loss.backward()


@pytest.fixture
def gpt2(assets):
    return hf.AutoModelForCausalLM.from_pretrained(assets / "gpt2", attn_pdrop=0).train()


def test_the_adversary_suits_a_mean_loss_with_nothing_set(gpt2):
    generator = next(iter(gpt2_pretrain.install_adversary(gpt2, 0.1))).generator
    torch.nn.init.normal_(generator.mlp[-1].weight)  # with equal logits the entropy would have no gradient
    told, tokens = copy.deepcopy(gpt2), torch.randint(300, (3, 10))
    told.transformer.drop.generator.token_weight = torch.tensor(1 / 30)
    for model in (gpt2, told):
        torch.manual_seed(0)
        model(tokens).logits.square().mean().backward()
    torch.testing.assert_close(generator.mlp[-1].weight.grad, told.transformer.drop.generator.mlp[-1].weight.grad)


def test_the_adversary_at_rate_zero_drops_nothing(gpt2):
    gpt2_pretrain.install_adversary(gpt2, 0.0)
    tokens = torch.randint(300, (2, 10))
    torch.testing.assert_close(gpt2(tokens).logits, gpt2.eval()(tokens).logits)


def test_the_adversary_takes_rows_of_features():
    dropout = gpt2_pretrain.AdversarialDropout(gpt2_pretrain.Generator(64, 1), 64, 0.25)
    output = dropout(torch.rand(200, 64) + 1)
    output.mean().backward()
    torch.testing.assert_close(dropout.dropped, (output == 0).float().mean(1))
    assert dropout.dropped.mean() == pytest.approx(0.25, abs=0.02) and dropout.generator.mlp[-1].weight.grad.any()


@pytest.mark.parametrize("frozen", [False, True])
def test_an_ordinary_loss_with_a_learned_temperature_and_a_tower_that_may_be_frozen(frozen):
    towers, scale = [torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)], torch.nn.Parameter(torch.tensor(2.0))
    towers[1].requires_grad_(not frozen)
    chunks = [(tower, rows) for tower in towers for rows in torch.randn(6, 4).split(2)]
    trained = [p for p in (scale, towers[0].weight, towers[1].weight) if p.requires_grad]

    def loss_of(embeddings):
        return torch.nn.functional.cross_entropy(scale * embeddings[:6] @ embeddings[6:].T, torch.arange(6))

    expected = loss_of(torch.cat([tower(rows) for tower, rows in chunks]))
    loss = grad_cache.cached_backward(lambda chunk: chunk[0](chunk[1]), chunks, grad_cache.with_gradient(loss_of))
    torch.testing.assert_close([loss, *(p.grad for p in trained)], [expected, *torch.autograd.grad(expected, trained)])


def test_tensors_are_logged_as_numbers(world, tmp_path):
    log = common.Log(common.Flags(output_dir=str(tmp_path), global_batch_size=1), world, 0, 1)
    log.train(1, loss=torch.tensor(0.5, requires_grad=True), rate=np.float32(0.25))
    log.evaluation(1, {"hits": torch.tensor(3)})
    log.close(finished=False)
    assert metrics(tmp_path, "step") == [{"step": 1, "loss": 0.5, "rate": 0.25}, {"step": 1, "hits": 3}]
