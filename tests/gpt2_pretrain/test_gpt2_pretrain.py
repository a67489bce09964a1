import copy
import math
import random

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from causal_models import rows_of, tokens_of, windows_of
from launcher import checkpoint, gradient, metrics
from tiny import Job
from transformers import AutoModelForCausalLM, AutoTokenizer

import common
import gpt2_pretrain as trainer
from trainer_io.fields import Columns


@pytest.fixture
def gpt2(assets):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(assets / "gpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).train()


@pytest.fixture
def tokenizer(assets):
    return AutoTokenizer.from_pretrained(assets / "gpt2")


def built(assets, world, **flags):
    """The trainer's loss module, around the model that it builds."""
    cfg = trainer.Config(str(assets / "gpt2"), block_size=20, **flags)
    source = trainer.open_source(cfg)
    return trainer.build_model(cfg, source, world)


def test_loss_and_gradient_equal_hugging_faces(gpt2, assets, world, monkeypatch):
    monkeypatch.setitem(common.TILE_LOGITS, "cpu", 3000)
    windows = torch.randint(gpt2.config.vocab_size, (3, 21))
    expected = gpt2(windows[:2], labels=windows[:2]).loss
    expected.backward()
    ours = built(assets, world, dropout_mode="none")
    loss = ours(trainer.Batch(windows, torch.tensor([1.0, 1.0, 0.0])))[0] / 40
    loss.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, gpt2)), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.3, 0.5])
def test_the_budget_holds_for_any_logits(rate):
    torch.manual_seed(0)
    extremes = (torch.rand(500, 256) > torch.rand(500, 1)) * 2.0 - 1
    logits = trainer.LOGIT_LIMIT * torch.cat([extremes, (torch.randn(500, 256) * torch.rand(500, 1) * 5).tanh()])
    assert ((-trainer.within_budget(logits, rate)).sigmoid().mean(1) - rate).abs().max() < 0.015
    mask = trainer.AdversarialMask.apply(logits, trainer.logistic_noise(logits), rate, torch.ones(()))
    assert mask.unique().tolist() == [0, 1] and 1 - mask.mean() == pytest.approx(rate, abs=0.005)


def test_the_masks_gradient_is_that_of_the_generators_objective():
    torch.manual_seed(0)
    logits, noise, upstream = torch.randn(3, 2, 5, 16, dtype=torch.float64).unbind()
    logits.requires_grad_()
    shift = torch.zeros(2, 5, 1, dtype=torch.float64)
    for _ in range(200):  # a slow solver, which autograd differentiates
        shift = shift + 4 * (0.8 - (logits + shift).sigmoid().mean(-1, keepdim=True))
    entropy = torch.distributions.Bernoulli(logits=logits + shift).entropy().sum()
    objective = 0.2 * (upstream * (logits + shift + noise).sigmoid()).sum() + 0.03 * entropy
    mask = trainer.AdversarialMask.apply(logits, noise, 0.2, torch.tensor(0.03, dtype=torch.float64))
    torch.testing.assert_close(torch.autograd.grad(mask, logits, upstream), torch.autograd.grad(-objective, logits))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_keeps_only_its_input_and_gives_the_gradient_of_one_that_keeps_all(dtype, monkeypatch):
    torch.manual_seed(0)
    site = trainer.AdversarialDropout(trainer.Generator(32, 1), 32, 0.3)
    torch.nn.init.normal_(site.generator.mlp[-1].weight)
    x = torch.randn(4, 50, 32, dtype=dtype, requires_grad=True)

    def run():
        kept = []
        site.priors.zero_()
        torch.manual_seed(1)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t)
        with hooks, torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            output = site(x)
        site.observe(*torch.rand(2, 8, 32))  # the backward pass must not see this
        return sum(kept), output, torch.autograd.grad(output.square().sum(), [x, *site.parameters()])

    size, *lean = run()
    assert size == x.numel()
    monkeypatch.setattr(trainer, "checkpoint", lambda function, *inputs, **_: function(*inputs))
    size, *plain = run()
    assert size > 5 * x.numel()
    torch.testing.assert_close(lean, plain, rtol=0, atol=0)


def test_no_mask_depends_on_a_later_token(gpt2):
    sites, masks = trainer.install_adversary(gpt2, 0.3), []
    assert len(sites) == 5
    torch.nn.init.normal_(next(iter(sites)).generator.mlp[-1].weight)
    for site in sites:
        site.register_forward_hook(lambda _, __, output: masks.append(output == 0))
    tokens = torch.randint(300, (1, 30))
    for changed in (tokens, torch.cat([tokens[:, :12], tokens[:, 12:] + 1], dim=1)):
        torch.manual_seed(1)
        gpt2(changed)
    for before, after in zip(masks[:5], masks[5:], strict=True):
        assert before[:, :12].equal(after[:, :12]) and not before[:, 12:].equal(after[:, 12:])


def test_a_trained_adversary_costs_more_than_random_masks_of_the_same_rate(gpt2, world):
    windows = (torch.arange(17) * 3 + torch.arange(8)[:, None]) % 40

    def run(parameters, steps):
        optimizer, losses = torch.optim.Adam(parameters, 3e-3), []
        for _ in range(steps):
            optimizer.zero_grad()
            losses.append(trainer.NextTokenLoss(gpt2, world, None, 0)(trainer.Batch(windows, torch.ones(8)))[0] / 128)
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    run(gpt2.parameters(), 80)
    gpt2.requires_grad_(False)
    sites = list(trainer.install_adversary(gpt2, 0.1))
    for module in gpt2.modules():
        if isinstance(module, torch.nn.Dropout):
            assert module.p == 0  # nothing else drops
    at_random = run([torch.zeros(1, requires_grad=True)], 10).mean()  # an untrained generator's logits are all equal
    adversarial = run(torch.nn.ModuleList(sites).parameters(), 100)[-10:].mean()
    assert adversarial > 1.2 * at_random
    assert torch.stack([site.dropped for site in sites]).mean() == pytest.approx(0.1, abs=0.02)


def test_agd_has_one_gradient_on_any_ranks_with_the_noise_held_fixed(assets, tmp_path):
    fixed = "import torch\ntorch.rand_like = lambda x: ((torch.arange(x[0].numel()) * 0.618 + 0.1) % 1).view_as(x[0])"
    for ranks, micro in ((1, 7), (3, 2)):
        flags = f"--dropout_mode agd --gen_steps 1 --max_steps 2 --micro_batch_size {micro}"
        Job("gpt2", assets).run(tmp_path / str(ranks), flags, ranks=ranks, prelude=fixed)
    for one, three in zip(*(checkpoint(tmp_path / name)["optimizers"] for name in "13"), strict=True):
        one, three = (torch.cat([state["exp_avg"].flatten() for state in part.values()]) for part in (one, three))
        assert one.any() and (one - three).norm() < 1e-3 * one.norm()


def test_the_variants_share_weights_and_batches_and_export_a_plain_gpt2(assets, tmp_path):
    for mode in ("none", "random", "agd"):
        rate = "1e-9" if mode == "random" else "1e-7"
        out = Job("gpt2", assets).run(tmp_path / mode, f"--dropout_mode {mode} --dropout {rate} --max_steps 1").out
        assert "from random weights" in out
        _, report = AutoModelForCausalLM.from_pretrained(tmp_path / mode / "final", output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
    plain = gradient(tmp_path / "none")
    for mode in ("random", "agd"):
        assert metrics(tmp_path / mode, "valid_loss")[0].items() >= metrics(tmp_path / "none", "valid_loss")[0].items()
        torch.testing.assert_close(gradient(tmp_path / mode)[: len(plain)], plain)


def test_the_logged_drop_rate_is_real_and_the_priors_are_saved(assets, tmp_path):
    Job("gpt2", assets).run(tmp_path, "--dropout_mode agd --dropout 0.2 --gen_lr 1e-2 --max_steps 20")
    rates = [row["drop_rate"] for row in metrics(tmp_path)]
    assert len(set(rates)) > 10 and all(abs(rate - 0.2) < 0.02 for rate in rates)
    weights = checkpoint(tmp_path)["model"]
    magnitudes, gradients = weights["transformer.h.1.mlp.dropout.priors"]
    torch.testing.assert_close(magnitudes, weights["transformer.h.1.mlp.c_proj.weight"].abs().mean(0))
    assert gradients.min() > 0


def test_residual_projections_start_scaled_by_depth_and_attention_is_never_dropped(assets, world):
    block = built(assets, world, from_scratch=True, config_overrides="n_layer=8,n_embd=64").model.transformer.h[3]
    assert block.mlp.c_proj.weight.std().item() == pytest.approx(0.02 / 4, rel=0.05)
    assert (block.attn.attn_dropout.p, block.attn.resid_dropout.p) == (0, 0.1)


@pytest.mark.parametrize("seed", range(20))
def test_pieces_have_the_ids_of_the_whole_text(seed, tokenizer, tmp_path):
    text = "a" + "".join(
        random.Random(seed).choices([*tiny.WORDS, *" \n" * 9, "\t", "\u3000", "'s", "\x1f", "."], k=400)
    )
    (tmp_path / "a.txt").write_text(text, "utf-8")
    pieces = list(trainer.text_pieces(tmp_path / "a.txt", Columns([], "utf-8"), size=3))
    assert len(pieces) > 5 and pieces.pop() is None
    assert [i for piece in pieces for i in tokenizer.encode(piece)] == tokenizer.encode(text)


def test_a_text_whose_lines_end_in_tabs_is_cut_too(tmp_path):
    (tmp_path / "a.txt").write_text(text := "a cat sees a dog\t\n" * 100_000)
    *pieces, _ = trainer.text_pieces(tmp_path / "a.txt", Columns([], "utf-8"))
    assert "".join(pieces) == text and max(map(len, pieces)) <= 500_000


def test_documents_end_in_the_end_of_text_token_and_windows_share_no_target(assets, tokenizer, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "a cat\n\nsees"}, {"text": "the dog"}])
    windows = windows_of(rows, assets / "gpt2", 2)
    tokens, targets = tokens_of(windows), rows_of(windows)[:, 1:].flatten().tolist()
    assert tokenizer.decode(tokens) == "a cat\n\nsees<|endoftext|>the dog<|endoftext|>"
    assert targets == tokens[1 : 1 + len(targets)] and len(tokens) - len(targets) <= 2


def test_perplexity_and_lambada_equal_a_plain_computation(assets, tokenizer, tmp_path):
    job = Job("gpt2", assets)
    texts = ["the red cat sees a river", "a dog chases the bird", "small fish finds a stone", "a dog chases the zebra"]
    (tmp_path / "train.txt").write_text("\n".join(texts[:3] * 20))
    lambada = tiny.write_rows(tmp_path / "lambada.jsonl", [{"text": text} for text in texts])
    job.run(
        tmp_path, "--max_steps 60 --lr 1e-2 --train_data", tmp_path / "train.txt", "--lambada_data", lambada, ranks=2
    )
    model, scores = AutoModelForCausalLM.from_pretrained(tmp_path / "final"), metrics(tmp_path, "perplexity")[-1]
    windows = torch.tensor([*tokenizer.encode(job.valid.read_text()), 0]).unfold(0, 17, 16)
    assert scores["perplexity"] == pytest.approx(model(windows, labels=windows).loss.exp().item(), rel=1e-4)
    losses, hits = [], []
    for text in texts:
        ids, count = torch.tensor(tokenizer.encode(text)), len(tokenizer.encode(" " + text.split()[-1]))
        logits = model(ids[None]).logits[0, -count - 1 : -1]
        losses.append(F.cross_entropy(logits, ids[-count:], reduction="sum").item())
        hits.append(logits.argmax(-1).equal(ids[-count:]))
    assert 0 < scores["lambada_accuracy"] == np.mean(hits) < 1
    assert scores["lambada_perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-3)


def test_the_adversarys_edge_starts_at_zero_grows_and_alters_nothing(assets, tmp_path):
    job = Job("gpt2", assets)
    (text := tmp_path / "a.txt").write_text("the red cat sees a small dog near the river " * 30)
    data = ["--train_data", text, "--valid_data", text]
    job.run(tmp_path / "base", "--dropout_mode none --max_steps 40 --lr 1e-2", *data)
    flags = "--dropout_mode agd --from_scratch false --lr 0 --gen_lr 1e-2 --max_steps 30 --model_name_or_path"
    for name, more in (("bold", [0, "--eval_steps", 10]), ("quiet", [0]), ("timid", [1000])):
        job.run(tmp_path / name, flags, tmp_path / "base/final", *data, "--gen_entropy", *more)
    (first, *_, bold), (_, timid) = (
        [r["adversary_edge"] for r in metrics(tmp_path / n, "valid_loss")] for n in ("bold", "timid")
    )
    assert first == 0 and bold > 0.01 and bold > 5 * abs(timid)
    assert metrics(tmp_path / "bold") == metrics(tmp_path / "quiet")


def test_the_adversary_suits_a_mean_loss_with_nothing_set(gpt2):
    generator = next(iter(trainer.install_adversary(gpt2, 0.1))).generator
    torch.nn.init.normal_(generator.mlp[-1].weight)  # with equal logits the entropy would have no gradient
    told, tokens = copy.deepcopy(gpt2), torch.randint(300, (3, 10))
    told.transformer.drop.generator.token_weight = torch.tensor(1 / 30)
    for model in (gpt2, told):
        torch.manual_seed(0)
        model(tokens).logits.square().mean().backward()
    torch.testing.assert_close(generator.mlp[-1].weight.grad, told.transformer.drop.generator.mlp[-1].weight.grad)


def test_the_adversary_at_rate_zero_drops_nothing(gpt2):
    trainer.install_adversary(gpt2, 0.0)
    tokens = torch.randint(300, (2, 10))
    torch.testing.assert_close(gpt2(tokens).logits, gpt2.eval()(tokens).logits)


def test_the_adversary_takes_rows_of_features():
    dropout = trainer.AdversarialDropout(trainer.Generator(64, 1), 64, 0.25)
    output = dropout(torch.rand(200, 64) + 1)
    output.mean().backward()
    torch.testing.assert_close(dropout.dropped, (output == 0).float().mean(1))
    assert dropout.dropped.mean() == pytest.approx(0.25, abs=0.02) and dropout.generator.mlp[-1].weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long()},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]] * 2)},
    ],
    ids=["mask", "positions"],
)
def test_the_built_gpt2_takes_a_mask_or_positions_as_the_stock_one_does(options, dtype, assets, world):
    ours = built(assets, world._replace(dtype=dtype), from_scratch=True).model.eval()
    stock = AutoModelForCausalLM.from_pretrained(assets / "gpt2")
    stock.load_state_dict(ours.state_dict())
    tokens = torch.randint(1, 300, (2, 9))
    plain = ours(tokens, use_cache=False).logits[:, 4:]
    got, expected = (model(tokens, use_cache=False, **options).logits[:, 4:] for model in (ours, stock))
    torch.testing.assert_close(got, expected)
    assert not torch.allclose(got, plain, atol=1e-3)
    tokens[1, :4] += 1  # what is masked, or an earlier document
    assert ours(tokens, use_cache=False, **options).logits[:, 4:].equal(got)


def test_a_gpt2_that_gets_only_ids_does_not_look_for_packed_documents(assets, world, monkeypatch):
    """On a GPU, that would make the host wait in every micro-batch."""
    module = built(assets, world)
    monkeypatch.delattr("transformers.masking_utils.find_packed_sequence_indices")
    module(trainer.Batch(torch.randint(300, (2, 9)), torch.ones(2)))
