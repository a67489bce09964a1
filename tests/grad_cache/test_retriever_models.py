"""Other people's retrievers: what goes in comes back, and what cannot be kept is refused at the start."""

import random

import pytest
import tiny
import torch
import transformers as hf
from launcher import checkpoint, metrics
from retrievers import opened, read, retriever, sentence_model
from tiny import KILL, Job, at_step
from tokenizers.processors import TemplateProcessing

import grad_cache
from trainer_io import disk
from trainer_io.splits import Split

TEXTS = ["the Cat sees", "a RED dog chases the small blue fish near the river " * 9, "b"]
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
ENCODERS = {  # name: (model class, tokenizer of, config)
    "bert": (hf.BertModel, "bert", SHAPE),
    "roberta": (hf.RobertaModel, "gpt2", SHAPE | {"max_position_embeddings": 66}),
    "xlm-roberta": (hf.XLMRobertaModel, "t5", SHAPE | {"max_position_embeddings": 66}),
    "mpnet": (hf.MPNetModel, "bert", SHAPE | {"max_position_embeddings": 66}),
    "distilbert": (hf.DistilBertModel, "bert", {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24}),
    "modernbert": (
        hf.ModernBertModel,
        "bert",
        SHAPE | {"num_hidden_layers": 2, "local_attention": 4, "pad_token_id": 0},
    ),
    "t5": (hf.T5EncoderModel, "t5", {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}),
    "llama": (hf.LlamaModel, "gpt2", SHAPE),
}


def encoder(name, folder, assets, **settings):
    model_class, tokenizer, shape = ENCODERS[name]
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = model_class.config_class(vocab_size=len(tokenizer), initializer_range=0.2, **shape | settings)
    tiny.save(folder, model_class, config, tokenizer)
    return folder


def vectors(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return [encode(TEXTS, convert_to_tensor=True) for encode in (model.encode_query, model.encode_document)]


@pytest.mark.parametrize(("number", "name"), list(enumerate([*ENCODERS] * 2)))
def test_a_retriever_comes_back_and_is_trained_as_its_library_computes_it(number, name, assets, tmp_path, world):
    rng, old = random.Random(number), number >= len(ENCODERS)
    source = sentence_model(
        encoder(name, tmp_path / "base", assets),
        tmp_path / "source",
        pooling=("mean", "cls", "lasttoken")[number % 3],
        dense=rng.choice([(), (12,), (12, 8)]),
        normalize=rng.random() < 0.5,
        old=old,
        lower=old and number % 2 == 1,
        prompts=rng.choice([None, {"query": "Red: "}, {"query": "red ", "document": "blue "}]),
    )
    retriever(assets).run(tmp_path / "run", "--max_steps 0 --model_name_or_path", source)
    expected = vectors(source)
    torch.testing.assert_close(vectors(tmp_path / "run/final"), expected, rtol=0, atol=0)

    # The export is the next run's model, and that run's vectors are the library's too.
    cfg, exported = opened(tmp_path / "run/final", cache_dir=str(tmp_path / "cache"))
    model = grad_cache.build_model(cfg, exported, world).eval()
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"query": text, "positive": text} for text in TEXTS])
    batch = grad_cache.evaluation_batch(grad_cache.load_data(Split("--train_data", [[rows]]), exported, cfg))
    chunks = grad_cache.make_chunks(batch, cfg, world, model.config)
    ours = torch.cat([grad_cache.embed(model, cfg.pooling, torch.float32, chunk) for chunk in chunks])
    ours = ours[torch.cat([chunk.indices for chunk in chunks]).argsort()]
    torch.testing.assert_close(*map(torch.nn.functional.normalize, (ours, torch.cat(expected))), rtol=0, atol=1e-5)


def test_a_dense_layer_is_trained_and_flags_override_the_source(assets, tmp_path):
    prompts = {"query": "red ", "passage": "blue "}
    source = sentence_model(assets / "bert", tmp_path / "source", dense=(8,), normalize=False, prompts=prompts)
    job, flags = retriever(assets), "--resume --save_steps 2 --model_name_or_path"
    out = job.start(tmp_path / "run", flags, source, prelude=at_step(3, KILL)).is_killed().out
    assert "pooling 'cls'  query_prefix 'red '  document_prefix 'blue '  q_len 40  d_len 40" in out
    job.run(tmp_path / "run", flags, source)
    before, after = (
        hf.modeling_utils.load_state_dict(f"{f}/2_Dense/model.safetensors") for f in (source, tmp_path / "run/final")
    )
    assert not before["linear.weight"].equal(after["linear.weight"])
    assert after["linear.weight"].equal(checkpoint(tmp_path / "run")["model"]["dense_layers.0.linear.weight"])

    job.run(tmp_path / "other", "--pooling mean --d_len 64 --model_name_or_path", source, "--query_prefix", "")
    final = tmp_path / "other/final"
    assert read(final / "1_Pooling/config.json")["pooling_mode_mean_tokens"]
    assert read(final / "sentence_bert_config.json")["max_seq_length"] == 64
    assert read(final / "config_sentence_transformers.json")["prompts"]["query"] == ""


@pytest.mark.parametrize(
    ("file", "change", "word", "cure"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "max", "--pooling mean"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "cls + mean", "--pooling cls"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt", "--pooling cls"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual", ""),
        ("2_Dense/config.json", {"activation_function": "their.Own"}, "their.Own", ""),
        ("modules.json", "LayerNorm", "LayerNorm", "--plain_encoder"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(file, change, word, cure, assets, tmp_path):
    source = sentence_model(assets / "bert", tmp_path / "source", dense=(8,), prompts={"query": "red "})
    if isinstance(change, dict):
        disk.update_json(source / file, change)
    else:
        (source / file).write_text((source / file).read_text().replace("Normalize", change))
    retriever(assets).start(tmp_path / "run", "--model_name_or_path", source).refuses(word)
    if cure:
        retriever(assets).run(tmp_path / "run", f"{cure} --max_steps 0 --model_name_or_path", source)


def test_the_encoder_of_a_t5_trains_on_from_its_export(assets, tmp_path):
    job = Job("grad_cache", assets)
    job.run(tmp_path / "1", "--max_steps 2 --model_name_or_path", assets / "t5")
    job.run(tmp_path / "2", "--max_steps 1 --model_name_or_path", tmp_path / "1/final")
    assert (
        metrics(tmp_path / "2", "valid_loss")[0]["valid_loss"]
        == metrics(tmp_path / "1", "valid_loss")[-1]["valid_loss"]
    )


@pytest.mark.parametrize("model_class", [hf.DPRContextEncoder, hf.DPRQuestionEncoder])
def test_a_dpr_encoder_is_refused(model_class, assets, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / "bert")
    tiny.save(tmp_path / "dpr", model_class, hf.DPRConfig(vocab_size=len(tokenizer), **SHAPE), tokenizer)
    retriever(assets).start(tmp_path / "run", "--model_name_or_path", tmp_path / "dpr").refuses(tmp_path / "dpr")


@pytest.mark.parametrize(("pad", "limit"), [(1, 512), (3, 510)])
def test_robertas_true_limit(pad, limit, assets, tmp_path):
    folder = encoder("roberta", tmp_path / "roberta", assets, max_position_embeddings=514, pad_token_id=pad)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"query": "cat", "positive": "a dog " * 600}])
    flags = ["--max_steps", 1, "--model_name_or_path", folder, "--train_data", rows, "--d_len"]
    retriever(assets).start(tmp_path / "run", "", *flags, limit + 1).refuses("--d_len", f"to {limit} ")
    retriever(assets).run(tmp_path / "run", "", *flags, limit)


def test_the_oldest_layouts_length_and_a_default_prompt(assets, tmp_path):
    options = {"prompts": {"cls": "blue "}, "default_prompt_name": "cls"}
    source = sentence_model(
        encoder("roberta", tmp_path / "base", assets), tmp_path / "source", old=True, length=8, **options
    )
    (source / "sentence_bert_config.json").rename(source / "sentence_roberta_config.json")
    cfg, _ = opened(source)
    assert (cfg.d_len, cfg.query_prefix, cfg.document_prefix) == (8, "blue ", "blue ")


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        ({"prompts": {"any": "red "}, "default_prompt_name": "any"}, ["--query_prefix", "blue "], ("blue ", "red ")),
        (
            {"prompts": {"any": "red "}, "default_prompt_name": "any"},
            ["--query_prefix=", "--document_prefix="],
            ("", ""),
        ),
        ({"prompts": {"query": "red ", "passage": "blue "}}, ["--document_prefix="], ("red ", "")),
    ],
)
def test_the_next_run_gets_the_prompts_that_were_trained(options, flags, expected, assets, tmp_path):
    source = sentence_model(assets / "bert", tmp_path / "source", **options)
    retriever(assets).run(tmp_path, "--max_steps 0 --model_name_or_path", source, *flags)
    cfg, _ = opened(tmp_path / "final")
    assert (cfg.query_prefix, cfg.document_prefix) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prompts": {"query": "red ", "passage": "blue "}}, ("red ", "blue ")),
        ({"prompts": {"any": "red "}, "default_prompt_name": "any"}, ("red ", "red ")),
    ],
)
def test_an_export_encodes_with_the_prompts_that_were_trained(options, expected, assets, tmp_path):
    from sentence_transformers import SentenceTransformer

    source = sentence_model(assets / "bert", tmp_path / "source", **options)
    retriever(assets).run(tmp_path / "run", "--max_steps 0 --model_name_or_path", source)
    model = SentenceTransformer(str(source), device="cpu")
    trained = [model.encode(TEXTS, prompt=prompt, convert_to_tensor=True) for prompt in expected]
    torch.testing.assert_close(vectors(tmp_path / "run/final"), trained, rtol=0, atol=0)


def test_last_token_pooling_ends_a_plain_decoders_texts_after_truncation(assets, tmp_path):
    out = (
        Job("grad_cache", assets)
        .run(tmp_path, "--pooling last --max_steps 0 --model_name_or_path", assets / "gpt2")
        .out
    )
    source, exported = (hf.AutoTokenizer.from_pretrained(folder) for folder in (assets / "gpt2", tmp_path / "final"))
    text = "the cat sees a dog near the river"
    assert exported(text, truncation=True, max_length=4).input_ids == [*source(text).input_ids[:3], source.eos_token_id]
    assert "<|endoftext|>', positive" in out
    _, plain = opened(assets / "gpt2", pooling="last", plain_encoder=True)
    assert plain.tokenizer(text).input_ids == source(text).input_ids


@pytest.mark.parametrize(("template", "appended"), [("! $A", [0]), ("$A !", [])])
def test_the_end_is_appended_after_an_undeclared_first_token_and_not_after_another_end(template, appended, assets):
    cfg, source = opened(assets / "gpt2")
    source.tokenizer.bos_token, cfg.pooling = None, "last"
    source.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=[("!", 1)])
    before = source.tokenizer.encode("cat")
    grad_cache.fit_tokenizer(source, cfg)
    assert 1 in before and source.tokenizer.encode("cat") == before + appended


def test_plain_encoder_ignores_the_modules(assets, tmp_path):
    source = sentence_model(assets / "bert", tmp_path / "source", dense=(8,), length=6, prompts={"query": "red "})
    retriever(assets).run(tmp_path / "plain", "--max_steps 2 --plain_encoder --model_name_or_path", source)
    retriever(assets).run(tmp_path / "bert", "--max_steps 2 --q_len 6 --d_len 6")  # its tokenizer states the length
    assert metrics(tmp_path / "plain") == metrics(tmp_path / "bert")
    assert not (tmp_path / "plain/final/2_Dense").exists()


def test_the_export_has_the_sources_length(assets, tmp_path):
    Job("grad_cache", assets, valid=False).run(tmp_path, "--max_steps 0")
    assert read(tmp_path / "final/sentence_bert_config.json")["max_seq_length"] == 512  # and not --d_len 24
