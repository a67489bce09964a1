"""gpt2_pretrain.py on other causal models than GPT-2, and with an edited loss."""

import shutil

import pytest
import torch
import transformers as hf
from launcher import ROOT, assert_same_bits, checkpoint, metrics
from tiny import KILL, Job, at_step, save

import common
import gpt2_pretrain as trainer

SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {  # the settings of each, and whether HeadLoss suits it
    "llama": (GROUPED | {"attention_dropout": 0.3}, True),
    "qwen3": (GROUPED | {"tie_word_embeddings": True}, True),
    "gpt_neox": ({}, True),
    "mistral": (GROUPED | {"sliding_window": 4}, True),
    "gemma2": (GROUPED | {"final_logit_softcapping": 30.0}, False),
    "phi": ({}, False),  # its head has a bias, which starts at zero
    "granite": ({"logits_scaling": 2.0}, False),
}


def build(family, folder, assets, **settings):
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / "gpt2")
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = hf.AutoConfig.for_model(family, **SHAPE | ids | settings)
    save(folder, hf.AutoModelForCausalLM.from_config, config, tokenizer)
    return folder


def one_batch_job(assets, model, folder):
    """A job whose every step takes the same seven windows, which are also its validation data."""
    job, ids = Job("gpt2", assets), torch.randint(300, (7 * 16 + 1,), generator=torch.Generator().manual_seed(0))
    ids.numpy().astype("<u2").tofile(path := folder / "ids.bin")
    job.flags += ["--model_name_or_path", model, "--train_data", path, "--valid_data", path, "--from_scratch", "false"]
    job.flags += "--max_steps 1 --max_grad_norm 0 --dropout_mode none".split()
    return job, ids.unfold(0, 17, 16)


def assert_first_step_is(loss, model, run):
    """AdamW's first moment is a tenth of the raw gradient."""
    groups = common.decay_groups(model.parameters(), 0)
    expected = torch.autograd.grad(loss, groups[0]["params"] + groups[1]["params"])
    states = checkpoint(run)["optimizers"][0]
    torch.testing.assert_close([10 * states[i]["exp_avg"] for i in sorted(states)], expected, rtol=1e-3, atol=1e-6)
    assert metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics(run, "valid_loss")[0]["valid_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["gpt2", *FAMILIES])
def test_the_first_loss_and_gradient_are_those_of_transformers(family, assets, tmp_path):
    settings, is_fast = FAMILIES.get(family, ({}, True))
    source = assets / "gpt2" if family == "gpt2" else build(family, tmp_path / "model", assets, **settings)
    job, windows = one_batch_job(assets, source, tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(source).eval()
    for ranks in (1,) if family in ("mistral", "granite") else (1, 2):
        out = job.run(tmp_path / str(ranks), ranks=ranks).out
        assert f"{model.num_parameters():,} parameters; the loss is {'HeadLoss' if is_fast else 'plain_loss'}" in out
        assert_first_step_is(model(windows, labels=windows).loss, model, tmp_path / str(ranks))


def test_a_hook_on_the_head_reaches_training_and_validation(assets, tmp_path):
    hook = "lambda _, __, logits: 30 * (logits / 10).tanh()"
    prelude = f"""
import common
def hooked(*arguments, load=common.load_model):
    model = load(*arguments)
    model.lm_head.register_forward_hook({hook})
    return model
common.load_model = hooked
"""
    job, windows = one_batch_job(assets, assets / "gpt2", tmp_path)
    job.run(tmp_path / "run", prelude=prelude)
    model = hf.AutoModelForCausalLM.from_pretrained(assets / "gpt2").eval()
    model.lm_head.register_forward_hook(eval(hook))
    assert_first_step_is(model(windows, labels=windows).loss, model, tmp_path / "run")


def test_an_edit_to_the_plain_loss_is_never_ignored(assets, tmp_path):
    last = "    return (losses * weights[:, None]).sum()\n"
    source = (ROOT / "gpt2_pretrain.py").read_text()
    edited = source.replace(last, "    losses = losses + 1e-4 * logits.logsumexp(-1).square()\n" + last)
    (tmp_path / "gpt2_pretrain.py").write_text(edited)
    shutil.copy(ROOT / "common.py", tmp_path)
    job, windows = one_batch_job(assets, assets / "gpt2", tmp_path)
    job.run(tmp_path / "run", root=tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(assets / "gpt2").eval()
    output = model(windows, labels=windows)
    z_loss = 1e-4 * output.logits[:, :-1].logsumexp(-1).square().mean()
    assert_first_step_is(output.loss + z_loss, model, tmp_path / "run")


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
    assert trainer._load_config(cfg).attention_dropout == rate and cfg.block_size == 1024


@pytest.mark.parametrize(
    ("family", "settings", "flags", "cause"),
    [
        ("llama", {}, "--dropout_mode agd", "not a llama"),
        ("bert", {}, "", "BertLMHeadModel sees later tokens"),
        ("mixtral", GROUPED | {"output_router_logits": True, "router_aux_loss_coef": 0.02}, "", "a loss of its own"),
    ],
)
def test_what_cannot_train_is_refused_by_name(family, settings, flags, cause, assets, tmp_path):
    source = build(family, tmp_path / "model", assets, **settings)
    Job("gpt2", assets).start(tmp_path / "run", flags, "--model_name_or_path", source).refuses(cause)


def test_a_depth_can_be_overridden_where_each_layer_has_a_type(assets, tmp_path):
    config = common.load_config(common.Flags(str(build("qwen3", tmp_path, assets)), True, "num_hidden_layers=3"))
    assert config.layer_types == ["full_attention"] * 3


@pytest.mark.parametrize("masked", ["targets == 0", "torch.arange(targets.shape[1]) >= 32"])
def test_the_trial_notices_masked_targets(masked, assets, monkeypatch):
    def edited(model, windows, weights, dtype):
        targets = windows[:, 1:]
        losses = torch.nn.functional.cross_entropy(model(windows[:, :-1]).logits.mT, targets, reduction="none")
        return (losses.masked_fill(eval(masked, {"torch": torch, "targets": targets}), 0) * weights[:, None]).sum()

    model, tokenizer = (kind.from_pretrained(assets / "gpt2") for kind in (hf.AutoModelForCausalLM, hf.AutoTokenizer))
    assert trainer._head_loss_suits(model, tokenizer, 1024)
    monkeypatch.setattr(trainer, "plain_loss", edited)
    assert not trainer._head_loss_suits(model, tokenizer, 1024)


def test_the_plain_loss_of_large_logits_is_right_in_bf16(assets, tmp_path, world):
    model = hf.AutoModelForCausalLM.from_pretrained(build("gpt_neox", tmp_path, assets))
    model.base_model.final_layer_norm.bias.data[0] = 1000  # as in Pythia, all logits lie near 1,000
    model.get_output_embeddings().weight.data[:, 0] = 1
    model.get_output_embeddings().weight.data[:, 1:] *= 20
    model.save_pretrained(tmp_path)
    cfg, windows = trainer.Config(str(tmp_path), from_scratch=False, block_size=16), torch.arange(17)[None]
    ours = trainer.build_model(cfg, trainer._load_config(cfg), world)
    loss = trainer.plain_loss(ours, windows, torch.ones(1), torch.bfloat16) / 16
    assert loss.item() == pytest.approx(model(windows, labels=windows).loss.item(), abs=0.01)


def test_a_run_that_holds_its_rate_is_extended_without_a_jump(assets, tmp_path):
    job, flags = Job("gpt2", assets, valid=False), "--lr 1e-2 --warmup 2 --min_lr 0 --cooldown"
    job.run(tmp_path / "whole", flags, "0.3", "--max_steps", "10")
    assert [row["lr"] for row in metrics(tmp_path / "whole")] == pytest.approx([5e-3, *[1e-2] * 7, 5e-3, 0])
    job.run(tmp_path / "extended", flags, "0", "--max_steps", "5")
    job.run(tmp_path / "extended", flags, "3", "--max_steps", "10", "--resume")
    assert_same_bits(tmp_path / "whole", tmp_path / "extended")
