"""gpt2_pretrain.py on other causal models than GPT-2, and with an edited loss."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from causal_models import FAMILIES, GROUPED, build
from launcher import ROOT, assert_same_bits, checkpoint, metrics
from tiny import KILL, Job, at_step

import common
import gpt2_pretrain as trainer
from trainer_io import models

MIXTURES = {
    "mixtral": GROUPED | {"num_local_experts": 4, "router_aux_loss_coef": 0.5, "output_router_logits": True},
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "ernie4_5_moe": {"num_key_value_heads": 1, "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8},
}
MIXTURES["qwen3_moe"] |= {"router_aux_loss_coef": 0.3}
MIXTURES["ernie4_5_moe"] |= {"moe_layer_start_index": 0}
LLAMA_4 = GROUPED | {"intermediate_size_mlp": 24, "num_local_experts": 2}


def one_batch_job(assets, model, folder):
    """A job whose every step takes the same seven windows, which are also its validation data."""
    job, ids = Job("gpt2", assets), torch.randint(300, (7 * 16 + 1,), generator=torch.Generator().manual_seed(0))
    ids.numpy().astype("<u2").tofile(path := folder / "ids.bin")
    job.flags += ["--model_name_or_path", model, "--train_data", path, "--valid_data", path, "--from_scratch", "false"]
    job.flags += "--max_steps 1 --max_grad_norm 0 --dropout_mode none".split()
    return job, ids.unfold(0, 17, 16)


def assert_first_gradient_is_that_of(loss, model, run):
    """AdamW's first moment is a tenth of the raw gradient."""
    groups = common.decay_groups(model.parameters(), 0)
    expected = torch.autograd.grad(loss, groups[0]["params"] + groups[1]["params"], allow_unused=True)
    got = [10 * state["exp_avg"] for _, state in sorted(checkpoint(run)["optimizers"][0].items())]
    torch.testing.assert_close(got, [part for part in expected if part is not None], rtol=1e-3, atol=1e-6)


def assert_first_loss_is(loss, run):
    assert metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics(run, "valid_loss")[0]["valid_loss"] == pytest.approx(loss.item(), rel=1e-5)


def assert_first_step_is(loss, model, run):
    assert_first_gradient_is_that_of(loss, model, run)
    assert_first_loss_is(loss, run)


def built(source, world, **flags):
    cfg = trainer.Config(str(source), block_size=16, dropout_mode="none", **flags)
    opened = trainer.open_source(cfg)
    return trainer.build_model(cfg, opened, world)


@pytest.mark.parametrize("family", ["gpt2", *FAMILIES, "llama4_text"])
def test_the_first_loss_and_gradient_are_those_of_transformers(family, assets, tmp_path, world):
    settings, is_tiled = (FAMILIES | {"gpt2": ({}, True), "llama4_text": (LLAMA_4, False)})[family]
    source = assets / "gpt2" if family == "gpt2" else build(family, tmp_path / "model", assets, **settings)
    job, windows = one_batch_job(assets, source, tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(source).eval()
    assert bool(built(source, world).tiled) == is_tiled
    out = job.run(tmp_path / "run", ranks=2 if family in ("gpt2", "qwen3", "phi") else 1).out
    assert f"{model.num_parameters():,} parameters, from pretrained weights" in out
    assert_first_step_is(model(windows, labels=windows).loss, model, tmp_path / "run")


# ---------------------------------------------------------------- Edits


def edited(folder, before, after):
    """A copy of the trainer with one edit, for `root`."""
    source = (ROOT / "gpt2_pretrain.py").read_text()
    assert source.count(before) == 1
    (folder / "gpt2_pretrain.py").write_text(source.replace(before, after))
    shutil.copy(ROOT / "common.py", folder)
    shutil.copytree(ROOT / "trainer_io", folder / "trainer_io")
    return folder


def test_a_hook_on_the_head_reaches_training_and_validation(assets, tmp_path):
    hook = "lambda _, __, logits: 30 * (logits / 10).tanh()"
    line = "    model = source.load_model(AutoModelForCausalLM, empty=empty)\n"
    job, windows = one_batch_job(assets, assets / "gpt2", tmp_path)
    job.run(tmp_path / "run", root=edited(tmp_path, line, f"{line}    model.lm_head.register_forward_hook({hook})\n"))
    model = hf.AutoModelForCausalLM.from_pretrained(assets / "gpt2").eval()
    model.lm_head.register_forward_hook(eval(hook))
    assert_first_step_is(model(windows, labels=windows).loss, model, tmp_path / "run")


def test_a_copy_with_an_edited_loss_and_positions_trains_on_those(assets, tmp_path):
    job, windows = one_batch_job(assets, assets / "gpt2", tmp_path)
    edited(tmp_path, "(inputs, use_cache=False,", "(inputs, position_ids=torch.arange(16)[None] % 5, use_cache=False,")
    script, plain = tmp_path / "gpt2_pretrain.py", 'targets, reduction="none")'
    script.write_text(script.read_text().replace(plain, f"{plain} * (targets != {windows[0, 9]})"))
    job.run(tmp_path / "run", root=tmp_path)
    model, targets = hf.AutoModelForCausalLM.from_pretrained(assets / "gpt2").eval(), windows[:, 1:]
    logits = torch.cat([model(document).logits for document in windows[:, :-1].split(5, dim=1)], dim=1)
    loss = F.cross_entropy(logits.mT, targets, ignore_index=windows[0, 9].item(), reduction="sum") / targets.numel()
    assert_first_step_is(loss, model, tmp_path / "run")


EDITS = {  # each gives what it adds to the cross-entropy
    "z-loss": lambda logits, targets, losses: 1e-6 * logits.logsumexp(-1).square(),
    "one id": lambda logits, targets, losses: -losses * (targets == 7),
    "clamp": lambda logits, targets, losses: losses.clamp(max=5.7) - losses,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "phi"], ids=["tiled", "whole"])
@pytest.mark.parametrize("edit", EDITS)
def test_the_loss_that_is_edited_is_the_loss_that_runs(edit, family, dtype, assets, tmp_path, world, monkeypatch):
    source, windows = build(family, tmp_path, assets), torch.arange(34).view(2, 17)
    stock = hf.AutoModelForCausalLM.from_pretrained(source)
    stock.model.get_submodule("norm" if family == "llama" else "final_layernorm").weight.data *= 4
    stock.save_pretrained(source)

    def addition(logits, targets):
        return EDITS[edit](logits, targets, F.cross_entropy(logits, targets, reduction="none"))

    # The addition alone, since in bf16 the rounding of the cross-entropy would hide so small a z-loss.
    monkeypatch.setattr(trainer, "token_losses", addition)
    ours, batch = built(source, world._replace(dtype=dtype)), trainer.Batch(windows, torch.ones(2))
    assert bool(ours.tiled) == (family == "llama")
    losses = ours(batch)[0], addition(stock(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten()).sum()
    got, expected = (
        torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])
        for loss, model in zip(losses, (ours, stock), strict=True)
    )
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    assert losses[1] != 0 and (got - expected).norm() < tolerance * expected.norm()
    with torch.no_grad():
        assert [losses[0].item(), ours(batch)[0].item()] == pytest.approx([losses[1].item()] * 2, rel=tolerance)


# ---------------------------------------------------------------- Mixtures of experts


@pytest.mark.parametrize(
    ("family", "flags", "ranks"),
    [("mixtral", "", 1), ("qwen3_moe", "--gradient_checkpointing", 2), ("ernie4_5_moe", "", 2)],
)
def test_the_routers_loss_is_trained_and_logged_apart(family, flags, ranks, assets, tmp_path):
    source, run = build(family, tmp_path / "model", assets, **MIXTURES[family]), tmp_path / "run"
    job, windows = one_batch_job(assets, source, tmp_path)
    job.run(run, f"--micro_batch_size 1 {flags}", ranks=ranks)  # the router's loss depends on the micro-batch
    model = hf.AutoModelForCausalLM.from_pretrained(source).eval()
    loss = model(windows, labels=windows, output_router_logits=False).loss
    aux_loss = sum(model(row[None, :-1], output_router_logits=True).aux_loss for row in windows) / len(windows)
    assert_first_gradient_is_that_of(loss + model.config.router_aux_loss_coef * aux_loss, model, run)
    assert_first_loss_is(loss, run)
    assert metrics(run)[0]["aux_loss"] == pytest.approx(aux_loss.item(), rel=1e-5)
    assert hf.AutoConfig.from_pretrained(run / "final").output_router_logits == model.config.output_router_logits


def test_weights_that_get_no_gradient_do_not_stop_the_second_step(assets, tmp_path):
    source = build("ernie4_5_moe", tmp_path / "model", assets, **MIXTURES["ernie4_5_moe"])
    flags = "--from_scratch false --max_steps 3 --model_name_or_path"  # loading marks the router's bias as trainable
    Job("gpt2", assets, valid=False).run(tmp_path / "run", flags, source, ranks=2)


def test_an_old_run_goes_on_without_the_routers_loss(assets, releases, tmp_path):
    source = build("qwen3_moe", tmp_path / "model", assets, **MIXTURES["qwen3_moe"])
    job, flags = Job("gpt2", assets, valid=False), f"--max_steps 3 --save_steps 1 --model_name_or_path {source}"
    job.flags.remove("--from_scratch")  # which was the default then
    job.run(tmp_path / "run", flags, root=releases[3])
    old = metrics(tmp_path / "run")
    for name in ("final", "checkpoints/step_000002", "checkpoints/step_000003"):
        shutil.rmtree(tmp_path / "run" / name)
    job.run(tmp_path / "run", flags, "--resume")
    job.run(tmp_path / "new", flags, "--from_scratch", "--balance_experts", "false")
    for name in ("run", "new"):
        assert metrics(tmp_path / name) == [pytest.approx(row, rel=1e-5) for row in old]


# ---------------------------------------------------------------- Settings


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt_neox"])
def test_muon_from_scratch_resumes_exactly_and_an_export_computes_what_went_in(family, assets, tmp_path):
    source = build(family, tmp_path / "model", assets, **FAMILIES[family][0])
    job, flags = Job("gpt2", assets, valid=False), f"--model_name_or_path {source} --optimizer muon --save_steps 3"
    job.run(tmp_path / "whole", flags)
    job.start(tmp_path / "broken", flags, prelude=at_step(5, KILL)).is_killed()
    job.run(tmp_path / "broken", flags, "--resume")
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert len(checkpoint(tmp_path / "whole")["optimizers"][1]) == (4 if family == "gpt_neox" else 7)
    job.run(tmp_path / "copy", flags, "--from_scratch", "false", "--max_steps", "0")
    ids = torch.arange(20)[None]
    old, new = (hf.AutoModelForCausalLM.from_pretrained(path)(ids).logits for path in (source, tmp_path / "copy/final"))
    assert new.equal(old)


@pytest.mark.parametrize(("flags", "rate"), [("", 0.3), ("--dropout 0.1", 0.1), ("--dropout_mode none", 0)])
def test_another_family_keeps_its_dropout_and_gets_a_modest_block(flags, rate, assets, tmp_path):
    source = build("llama", tmp_path, assets, attention_dropout=0.3, max_position_embeddings=131072)
    cfg = common.parse_flags(trainer.Config, "", ["--model_name_or_path", str(source), *flags.split()])
    assert trainer.open_source(cfg).config.attention_dropout == rate and cfg.block_size == 1024


@pytest.mark.parametrize(
    ("family", "settings", "flags", "cause"),
    [
        ("llama", {}, "--dropout_mode agd", "not a llama"),
        ("bert", {}, "", "BertLMHeadModel sees later tokens"),
        ("trocr", {"decoder_layers": 1, "decoder_ffn_dim": 8, "pad_token_id": 1}, "", "a loss of its own"),
        ("llama", {}, "--from_scratch false --config_overrides hidden_size=32", "needs --from_scratch"),
    ],
)
def test_what_cannot_train_is_refused_by_name(family, settings, flags, cause, assets, tmp_path):
    source = build(family, tmp_path / "model", assets, **settings)
    Job("gpt2", assets).start(tmp_path / "run", flags, "--model_name_or_path", source).refuses(cause)


def overridden(folder, overrides, **flags):
    return models.Source(common.Flags(str(folder), config_overrides=overrides, **flags)).config


def test_at_another_depth_the_pattern_of_layer_types_is_cut_or_repeated(assets, tmp_path):
    plain = build("qwen3", tmp_path / "plain", assets)
    assert overridden(plain, "num_hidden_layers=3").layer_types == ["full_attention"] * 3
    pattern = ["conv", "conv", "full_attention", "conv"]
    source = build("lfm2", tmp_path / "lfm2", assets, num_hidden_layers=4, num_key_value_heads=1, layer_types=pattern)
    for depth in (3, 7):
        assert overridden(source, f"num_hidden_layers={depth}").layer_types == (pattern * 2)[:depth]
    assert overridden(source, "num_hidden_layers=3", keep_layer_types=False).layer_types == ["full_attention"] * 3


@pytest.mark.parametrize("name", ["rope_theta", "rope_parameters.rope_theta"])
def test_a_nested_setting_can_be_overridden(name, assets, tmp_path, refusal):
    source = build("llama", tmp_path / "model", assets, initializer_range=0.5)
    job, windows = one_batch_job(assets, source, tmp_path)
    job.run(tmp_path / "run", f"--config_overrides {name}=100")
    rope = {"rope_type": "default", "rope_theta": 100}
    model = hf.AutoModelForCausalLM.from_pretrained(source, rope_parameters=rope)
    assert_first_loss_is(model(windows, labels=windows).loss, tmp_path / "run")
    assert hf.AutoConfig.from_pretrained(tmp_path / "run/final").rope_parameters == rope
    assert "no setting" in refusal(overridden, source, "rope_parameters.theta=1")


@pytest.mark.parametrize("is_tiled", [True, False])
def test_the_loss_of_large_logits_is_right_in_bf16(is_tiled, assets, tmp_path, world):
    model = hf.AutoModelForCausalLM.from_pretrained(build("gpt_neox", tmp_path, assets))
    model.base_model.final_layer_norm.bias.data[0] = 1000  # as in Pythia, all logits lie near 1,000
    model.get_output_embeddings().weight.data[:, 0] = 1
    model.get_output_embeddings().weight.data[:, 1:] *= 20
    model.save_pretrained(tmp_path)
    ours, windows = built(tmp_path, world._replace(dtype=torch.bfloat16)), torch.arange(17)[None]
    ours.tiled = ours.tiled if is_tiled else None
    loss = ours(trainer.Batch(windows, torch.ones(1)))[0] / 16
    assert loss.item() == pytest.approx(model(windows, labels=windows).loss.item(), abs=0.01)


def test_a_run_that_holds_its_rate_is_extended_without_a_jump(assets, tmp_path):
    job, flags = Job("gpt2", assets, valid=False), "--lr 1e-2 --warmup 2 --min_lr 0 --cooldown"
    job.run(tmp_path / "whole", flags, "0.3", "--max_steps", "10")
    assert [row["lr"] for row in metrics(tmp_path / "whole")] == pytest.approx([5e-3, *[1e-2] * 7, 5e-3, 0])
    job.run(tmp_path / "extended", flags, "0", "--max_steps", "5")
    job.run(tmp_path / "extended", flags, "3", "--max_steps", "10", "--resume")
    assert_same_bits(tmp_path / "whole", tmp_path / "extended")


def test_muon_takes_its_momentum_from_the_flag(assets, tmp_path):
    """After one step, the buffer is 1 - momentum times the gradient."""
    buffers = []
    for momentum in (0.5, 0.9):
        run = tmp_path / str(momentum)
        Job("gpt2", assets, valid=False).run(run, f"--optimizer muon --muon_momentum {momentum} --max_steps 1")
        buffers.append(checkpoint(run)["optimizers"][1][0]["momentum_buffer"])
    assert buffers[1].any()
    torch.testing.assert_close(buffers[0], 5 * buffers[1])
