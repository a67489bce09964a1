"""Other people's models: what goes in comes back, and what cannot work is refused at the start."""

import json
import random
import shutil

import pytest
import sentencepiece
import tiny
import torch
import transformers as hf
from launcher import checkpoint, metrics
from tiny import KILL, Job, at_step
from tokenizers.processors import TemplateProcessing

import common
import gpt2_pretrain
import grad_cache
import t5_span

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


def read(path):
    return json.loads(path.read_text())


def encoder(name, folder, assets, **settings):
    model_class, tokenizer, shape = ENCODERS[name]
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = model_class.config_class(vocab_size=len(tokenizer), initializer_range=0.2, **shape | settings)
    tiny.save(folder, model_class, config, tokenizer)
    return folder


def sentence_model(base, folder, pooling="cls", dense=(), normalize=True, old=False, length=40, lower=False, **options):
    """Saved by sentence-transformers itself, and with `old` rewritten as its releases before 5.4 saved."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(base), max_seq_length=length), modules.Pooling(16, pooling)]
    parts += [modules.Dense(*sizes) for sizes in zip((16, *dense), dense, strict=False)]
    parts += [modules.Normalize()] if normalize else []
    SentenceTransformer(modules=parts, device="cpu", **options).save(str(folder), False, create_model_card=False)
    if old:
        listed = read(folder / "modules.json")
        for module in listed:
            module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "sentence_bert_config.json").write_text(
            json.dumps({"max_seq_length": length, "do_lower_case": lower})
        )
        switches = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken", "max": "max_tokens"}
        settings = {f"pooling_mode_{switch}": name == pooling for name, switch in switches.items()}
        (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 16} | settings))
        for file in folder.glob("*_Dense/model.safetensors"):
            torch.save(hf.modeling_utils.load_state_dict(str(file)), file.with_name("pytorch_model.bin"))
            file.unlink()
    return folder


def vectors(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return [encode(TEXTS, convert_to_tensor=True) for encode in (model.encode_query, model.encode_document)]


def retriever(assets, valid=False):
    job = Job("grad_cache", assets, valid)
    del job.flags[job.flags.index("--q_len") : job.flags.index("--num_negatives")]
    return job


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
    cfg = grad_cache.Config(str(tmp_path / "run/final"), cache_dir=str(tmp_path / "cache"))
    config, tokenizer = grad_cache.adopt_model(cfg)
    model = grad_cache.build_model(cfg, config, world).eval()
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"query": text, "positive": text} for text in TEXTS])
    batch = grad_cache.evaluation_batch(grad_cache.load_data([str(rows)], "--train_data", tokenizer, cfg))
    chunks = grad_cache.make_chunks(batch, cfg, world, config.pad_token_id or 0)
    ours = torch.cat([grad_cache.embed(model, cfg.pooling, torch.float32, chunk) for chunk in chunks])
    ours = ours[torch.cat([chunk.places for chunk in chunks]).argsort()]
    torch.testing.assert_close(ours, torch.nn.functional.normalize(torch.cat(expected)), rtol=0, atol=1e-5)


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
        ("modules.json", "LayerNorm", "LayerNorm", ""),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(file, change, word, cure, assets, tmp_path):
    source = sentence_model(assets / "bert", tmp_path / "source", dense=(8,), prompts={"query": "red "})
    if isinstance(change, dict):
        common.update_json(source / file, change)
    else:
        (source / file).write_text((source / file).read_text().replace("Normalize", change))
    retriever(assets).start(tmp_path / "run", "--model_name_or_path", source).refuses(word)
    if cure:
        retriever(assets).run(tmp_path / "run", f"{cure} --max_steps 0 --model_name_or_path", source)


def test_the_export_has_the_sources_dropout_length_and_tokenizer(job, tmp_path):
    job.run(tmp_path, "--dropout 0 --max_steps 1")
    was, now = read(job.model / "config.json"), read(tmp_path / "final/config.json")
    kept = [name for name in was if "drop" in name or name == "use_cache"]
    assert 0.1 in map(was.get, kept) and [now[name] for name in kept] == [was[name] for name in kept]
    if job.name != "pixels":
        assert (tmp_path / "final/tokenizer.json").read_bytes() == (job.model / "tokenizer.json").read_bytes()
    if job.name == "grad_cache":
        assert read(tmp_path / "final/sentence_bert_config.json")["max_seq_length"] == 512  # and not --d_len 24


def test_transposed_weights_train_as_contiguous_ones(job, tmp_path):
    shutil.copytree(job.model, tmp_path / "model")
    weights = hf.modeling_utils.load_state_dict(str(job.model / "model.safetensors"))
    torch.save({k: w.t().contiguous().t() for k, w in weights.items()}, tmp_path / "model/pytorch_model.bin")
    (tmp_path / "model/model.safetensors").unlink()
    flags = "--from_scratch false --max_steps 2" + " --strategy fsdp" * (job.name == "t5")
    job.run(tmp_path / "plain", flags)
    job.run(tmp_path / "transposed", flags, "--model_name_or_path", tmp_path / "model")
    torch.testing.assert_close(
        *(checkpoint(tmp_path / name)["model"] for name in ("plain", "transposed")), rtol=0, atol=0
    )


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


def build_t5(kind, folder, assets):
    """With a config.json as transformers 4 wrote it."""
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / ("mt5" if kind == "mt5" else "t5"))
    tokenizer = hf.ByT5Tokenizer() if kind == "byt5" else tokenizer
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    shape |= {} if kind == "v1.0" else {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    model_class = hf.MT5ForConditionalGeneration if kind == "mt5" else hf.T5ForConditionalGeneration
    model = model_class(model_class.config_class(vocab_size=len(tokenizer), **shape))
    if kind != "v1.0":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.to(torch.bfloat16 if kind == "flan" else torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    config = read(folder / "config.json") | {"tie_word_embeddings": kind == "v1.0"}
    config.pop("scale_decoder_outputs", None)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("kind", ["v1.0", "v1.1", "flan", "mt5", "byt5"])
def test_a_t5_comes_back(kind, assets, tmp_path):
    source, job = build_t5(kind, tmp_path / "source", assets), Job("t5", assets, valid=False)
    job.run(tmp_path / "1", "--max_steps 0 --model_name", source)
    job.run(tmp_path / "2", "--max_steps 0 --model_name", tmp_path / "1/final")
    results = []
    for folder in (source, tmp_path / "2/final"):
        inputs = hf.AutoTokenizer.from_pretrained(folder)("a cat <extra_id_0> sees", return_tensors="pt")
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
        results.append(model(**inputs, labels=inputs["input_ids"]).logits)
        assert read(folder / "config.json")["tie_word_embeddings"] == (kind == "v1.0")
    assert results[0].equal(results[1])
    assert (tmp_path / "2/final/tokenizer_config.json").read_bytes() == (source / "tokenizer_config.json").read_bytes()


def corpus(folder, text, tmp_path):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    cfg = t5_span.Config(str(folder), cache_dir=str(tmp_path / "cache"))
    return t5_span.Corpus(
        [str(tmp_path / "a.txt")], "--train_data", common.load_tokenizer(cfg, common.load_config(cfg)), cfg
    )


def test_byt5s_sentinels_count_down_from_258(assets, tmp_path):
    source, _ = corpus(build_t5("byt5", tmp_path / "byt5", assets), "a cat sees a dog " * 9, tmp_path).pair(0, ())
    assert [token for token in source if token > 130][:3] == [258, 257, 256]


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_folder_with_spiece_model_alone_gives_sentencepieces_ids(byte_fallback, assets, tmp_path):
    shutil.copytree(assets / "mt5", folder := tmp_path / "mt5", ignore=shutil.ignore_patterns("token*"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*tiny.sentences(200, 0), *["1 4 0 x > <"] * 20]),
        model_prefix=folder / "spiece",
        vocab_size=300 if byte_fallback else 44,
        hard_vocab_limit=False,
        byte_fallback=byte_fallback,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    common.update_json(folder / "config.json", {"vocab_size": 512})
    text = "the cat sees 天地 near <0x41> é" if byte_fallback else "the cat sees a dog"
    expected = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model")).encode(text)
    assert corpus(folder, text, tmp_path)[0][1:].tolist() == [*expected, 1] and 2 not in expected


def test_sep_ends_a_document_where_there_is_no_end_of_text_token(assets, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / "bert")
    config = hf.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, tokenizer_class="BertTokenizer")
    tiny.save(tmp_path / "model", hf.GPT2LMHeadModel, config, tokenizer)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "a cat"}, {"text": "the dog"}])
    cfg = gpt2_pretrain.Config(cache_dir=str(tmp_path), block_size=2)
    windows = gpt2_pretrain.Windows([str(rows)], "--train_data", tokenizer, len(tokenizer), cfg)
    assert tokenizer.decode(windows.tokens.tolist()) == "a cat [SEP] the dog [SEP]"
    Job("gpt2", assets).run(tmp_path / "run", "--max_steps 1 --model_name_or_path", tmp_path / "model")


def test_a_resume_knows_the_model_by_its_content(job, tmp_path):
    flags = "--resume --from_scratch false --max_steps 1 --model_name_or_path"
    job.run(tmp_path / "run", flags, shutil.copytree(job.model, tmp_path / "model"))
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert "resumed from" in job.run(tmp_path / "run", flags, moved).out
    moved.rename(tmp_path / "model")
    shutil.copy(tmp_path / "run/final/model.safetensors", tmp_path / "model")
    job.start(tmp_path / "run", flags, tmp_path / "model").refuses("--model_name_or_path has changed")


def test_overrides_reach_the_settings_that_derive_from_them(assets):
    overrides = "feed_forward_proj=gated-silu,tie_word_embeddings=false"
    config = common.load_config(common.Flags(str(assets / "t5"), config_overrides=overrides))
    assert (config.dense_act_fn, config.is_gated_act, t5_span.shares_head(config)) == ("silu", True, False)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gpt2", "attn_pdrop=0.1"),
        ("gpt2", "n_ctx=256"),
        ("gpt2", "n_layer=1,n_layer=2"),
        ("gpt2", "n_embd=16,hidden_size=8"),
        ("t5", "tie_word_embeddings=true"),
        ("pixels", "resid_pdrop=0.3"),
        ("grad_cache", "dtype=bfloat16"),
    ],
)
def test_an_override_that_would_have_no_effect_is_refused(name, overrides, assets, tmp_path):
    job = Job(name, assets)
    common.update_json(shutil.copytree(job.model, tmp_path / "model") / "config.json", {"n_ctx": 1024})
    running = job.start(tmp_path / "run", f"--config_overrides {overrides} --model_name_or_path", tmp_path / "model")
    running.refuses("--config_overrides", overrides.partition("=")[0])


def test_an_unmerged_adapter_is_refused(job, tmp_path):
    (shutil.copytree(job.model, tmp_path / "model") / "adapter_config.json").write_text("{}")
    job.start(tmp_path / "run", "--from_scratch false --model_name_or_path", tmp_path / "model").refuses("adapter")


def test_the_oldest_layouts_length_and_a_default_prompt(assets, tmp_path):
    options = {"prompts": {"cls": "blue "}, "default_prompt_name": "cls"}
    source = sentence_model(assets / "bert", tmp_path, old=True, length=8, **options)
    (source / "sentence_bert_config.json").rename(source / "sentence_roberta_config.json")
    grad_cache.adopt_model(cfg := grad_cache.Config(str(source)))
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
    grad_cache.adopt_model(cfg := grad_cache.Config(str(tmp_path / "final")))
    assert (cfg.query_prefix, cfg.document_prefix) == expected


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
    cfg = grad_cache.Config(str(assets / "gpt2"), pooling="last")
    cfg.begun_in = 1
    assert grad_cache.load_tokenizer(cfg, common.load_config(cfg))(text).input_ids == source(text).input_ids


def test_an_undeclared_first_token_survives_the_added_last_one(assets):
    tokenizer = common.load_tokenizer(cfg := common.Flags(str(assets / "gpt2")), common.load_config(cfg))
    tokenizer.bos_token = None
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("! $A", special_tokens=[("!", 1)])
    before = tokenizer("cat").input_ids
    grad_cache._end_every_text(tokenizer)
    assert before[0] == 1 and tokenizer("cat").input_ids == [*before, tokenizer.eos_token_id]


def test_a_tokenizer_that_closes_its_texts_gets_nothing_appended(assets):
    tokenizer = common.load_tokenizer(cfg := common.Flags(str(assets / "gpt2")), common.load_config(cfg))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A !", special_tokens=[("!", 1)])
    before = tokenizer("cat").input_ids
    grad_cache._end_every_text(tokenizer)
    assert before[-1] == 1 and tokenizer("cat").input_ids == before


def test_code_of_a_models_own_is_named_and_never_run(assets, tmp_path):
    model, job = shutil.copytree(assets / "bert", tmp_path / "model"), Job("grad_cache", assets, valid=False)
    flags = f"--max_steps 0 --model_name_or_path {model}"
    common.update_json(model / "config.json", {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}})
    assert "auto_map names code" in job.run(tmp_path / "run", flags).out
    assert "auto_map" not in read(tmp_path / "run/final/config.json")
    common.update_json(model / "config.json", {"num_hidden_layers": 2})
    job.start(tmp_path / "unfit", flags).refuses("no stock BertModel")
    common.update_json(model / "config.json", {"model_type": "their_own"})
    job.start(tmp_path / "unknown", flags).refuses("does not load")


def test_a_config_with_a_text_config_is_refused(tmp_path, refusal):
    hf.CLIPConfig().save_pretrained(tmp_path)
    assert "text_config" in refusal(common.load_config, common.Flags(str(tmp_path)))


@pytest.mark.parametrize("name", ["grad_cache", "gpt2", "t5"])
def test_an_id_past_the_table_is_refused_only_in_the_data(name, assets, tmp_path):
    job = Job(name, assets, valid=False)
    tokenizer = hf.AutoTokenizer.from_pretrained(model := shutil.copytree(job.model, tmp_path / "model"))
    spare = read(model / "config.json")["vocab_size"] - len(tokenizer)
    tokenizer.add_tokens([*(f"<spare{n}>" for n in range(spare)), "<image>"])
    tokenizer.save_pretrained(model)
    job.run(tmp_path / "run", "--max_steps 1 --model_name_or_path", model)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [dict.fromkeys(("text", "query", "positive"), "a <image> cat")])
    job.start(tmp_path / "other", "--model_name_or_path", model, "--train_data", rows).refuses("<image>")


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
