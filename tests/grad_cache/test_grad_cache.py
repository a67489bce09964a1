"""The gradient cache, the loss and the loop, against plain autograd."""

import json
import math
import os
import random
import tracemalloc

import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F
from launcher import CONTEXT, ROOT, Ranks, assert_same_bits, finish, metrics, shell
from retrievers import load, opened
from tiny import KILL, Job, at_step
from transformers import AutoModel, AutoTokenizer, BertConfig

import common
import grad_cache
from trainer_io import kernels

ROWS = [  # one positive a row, and every negative is drawn, so the reference needs no random numbers
    {"query": "the cat", "pos": ["a red cat near the river"], "neg": ["a dog", "the small blue fish sees a stone"]},
    {"query": "the cat", "pos": ["cat"], "neg": ["a red cat near the river"]},  # another row's positive for it
    {"query": "a bird sees", "pos": ["a red cat near the river"], "neg": []},  # a repeated passage
    {"query": "fish", "pos": ["the small blue fish sees a stone"], "neg": ["a dog"]},
    {"query": "large house under a tree", "pos": ["house"], "neg": ["tree", "stone house"]},
    {"query": "dog", "pos": ["a dog"], "neg": ["a dog", "the large dog chases the small cat under the tree"]},
    {"query": "dog", "pos": ["a dog"], "neg": []},
]


def built(assets, world, **flags):
    """The flags, and the model in fp64."""
    cfg, source = opened(assets / "bert", q_len=8, d_len=16, global_batch_size=7, num_negatives=2, **flags)
    return cfg, grad_cache.build_model(cfg, source, world).double()


def backward(model, batch, cfg, world):
    chunks = grad_cache.make_chunks(batch, cfg, world, model.config)
    return grad_cache.batch_backward(model, batch, chunks, cfg, world, torch.amp.GradScaler(enabled=False))


def on_ranks(function, ranks, assets, folder):
    """What rank 0 saved."""
    tiny.write_rows(folder / "rows.jsonl", ROWS)
    processes = [CONTEXT.Process(target=function, args=(rank, ranks, assets, folder)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return torch.load(folder / "0.pt")


def plain_vector(model, tokenizer, text, pooling):
    states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
    return F.normalize({"mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling], dim=0)


def cached_gradients(rank, size, assets, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    world, results = common.World(rank, size, torch.device("cpu"), torch.float32), {}
    for chunks, pooling in (([1], "mean"), ([3, 2], "cls"), ([-1], "last")):
        cfg, model = built(assets, world, chunk_sizes=chunks, pooling=pooling)
        gradient = grad_cache.gradient_buffer([p for p in model.parameters() if p.requires_grad])
        batch = grad_cache.training_batch(load(assets, folder / "rows.jsonl"), 1, cfg)
        loss = backward(model.eval(), batch, cfg, world)
        dist.all_reduce(gradient)
        results[pooling] = torch.cat([loss[None], gradient])
    torch.save(results, folder / f"{rank}.pt")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_cached_gradient_equals_direct_gradient_in_fp64(ranks, assets, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(assets / "bert")
    for pooling, got in on_ranks(cached_gradients, ranks, assets, tmp_path).items():
        model = AutoModel.from_pretrained(assets / "bert", dtype=torch.float64, add_pooling_layer=False)
        passages = {text: plain_vector(model, tokenizer, text, pooling) for r in ROWS for text in r["pos"] + r["neg"]}
        loss = 0
        for row in ROWS:
            answers = {other["pos"][0] for other in ROWS if other["query"] == row["query"]}
            candidates = torch.stack([passages[text] for text in row["pos"] + sorted(set(passages) - answers)])
            scores = candidates @ plain_vector(model, tokenizer, row["query"], pooling) / 0.05
            loss = loss + F.cross_entropy(scores, torch.tensor(0)) / len(ROWS)
        expected = [loss[None], *(g.flatten() for g in torch.autograd.grad(loss, list(model.parameters())))]
        torch.testing.assert_close(got, torch.cat(expected).detach(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "compiled"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_the_replay_repeats_dropout_bit_for_bit(dtype, compiled, assets):
    model, outputs = AutoModel.from_pretrained(assets / "bert", add_pooling_layer=False).train(), []
    model.dense_layers, model.sees_ahead = torch.nn.Sequential(), True
    if compiled:
        kernels.compile_blocks(model, dynamic=True)
    chunk = grad_cache.Chunk(None, torch.randint(5, 20, (3, 9)), torch.tensor([9, 7, 4]))

    def encode(chunk):
        outputs.append(F.normalize(grad_cache.embed(model, "mean", dtype, chunk)))
        return outputs[-1]

    grad_cache.cached_backward(encode, [chunk, chunk], lambda e: (e.sum(), torch.randn_like(e)))
    torch.testing.assert_close(outputs[:2], outputs[2:], rtol=0, atol=1e-6 * compiled)  # two graphs round differently
    assert not torch.allclose(outputs[0], outputs[1], atol=1e-3)
    assert all(p.grad is not None and p.grad.any() for p in model.parameters() if p.ndim == 2)


@pytest.mark.parametrize("seed", range(10))
def test_tiled_loss_equals_the_whole_matrix(seed, world, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    Q, P = rng.randint(3, 30), rng.randint(3, 30)
    table = torch.randn(Q + P + 1, 5, dtype=torch.float64, requires_grad=True)
    positives = [rng.sample(range(P), rng.randint(1, 3)) for _ in range(Q)]
    targets = [found[0] for found in positives]
    mask = torch.tensor([[p in found[1:] for p in range(P)] for found in positives])
    scores = F.cosine_similarity(table[:Q, None], table[Q:-1], dim=2) / 0.3
    loss = F.cross_entropy(scores.masked_fill(mask, -math.inf), torch.tensor(targets))
    monkeypatch.setattr(grad_cache, "TILE_QUERIES", rng.randint(1, 9))
    batch = grad_cache.Batch([None] * Q, [None] * P, list(map(set, positives)), targets)
    got = grad_cache.tiled_loss(table.detach(), batch, grad_cache.Config(temperature=0.3), world)
    torch.testing.assert_close(got, (loss, *torch.autograd.grad(loss, table)))


@pytest.mark.parametrize("chunk_sizes", [[2], [-1]])
def test_an_edited_loss_is_the_one_that_runs(chunk_sizes, assets, tmp_path, world, monkeypatch):
    cfg, model = built(assets, world, chunk_sizes=chunk_sizes, dropout=0.0)
    data = load(assets, tiny.write_rows(tmp_path / "rows.jsonl", ROWS))
    gradient = grad_cache.gradient_buffer([p for p in model.parameters() if p.requires_grad])

    def results():
        gradient.zero_()
        loss = backward(model, grad_cache.training_batch(data, 1, cfg), cfg, world)
        return torch.cat(
            [gradient, torch.tensor([loss, grad_cache.evaluate(model, {"": data}, cfg, world)["valid_loss"]])]
        )

    before, plain = results(), grad_cache.contrastive_loss
    monkeypatch.setattr(grad_cache, "contrastive_loss", lambda scores, targets: 3 * plain(scores, targets))
    torch.testing.assert_close(results(), 3 * before)


def test_draws_vary_with_the_step_and_undrawn_positives_are_not_negatives(assets, tmp_path):
    rows = [{"query": "cat", "pos": ["red", "blue"], "neg": ["tree", "stone", "river"]}, {"query": "dog", "pos": "red"}]
    data, cfg = load(assets, tiny.write_rows(tmp_path / "a.jsonl", rows)), grad_cache.Config(global_batch_size=2)
    tokenizer, seen = AutoTokenizer.from_pretrained(assets / "bert"), set()
    for step in range(1, 60):
        batch = grad_cache.training_batch(data, step, cfg)
        queries, passages = ([tokenizer.decode(ids[1:-1]) for ids in texts] for texts in batch[:2])
        target, positives = batch.targets[queries.index("cat")], batch.positives[queries.index("cat")]
        answers = [passages[index] for index in (target, *positives - {target})]
        assert answers in (["red"], ["blue", "red"])
        seen.add((answers[0], *set(passages) - set(answers)))
    assert seen == {(positive, negative) for positive in rows[0]["pos"] for negative in rows[0]["neg"]}


def test_chunks_keep_to_the_budget_and_hardly_pad(world):
    rng = np.random.default_rng(0)
    queries, passages = ([np.ones(n, int) for n in rng.integers(3, most, 500)] for most in (33, 257))
    cfg = grad_cache.Config(q_len=32, d_len=256, chunk_sizes=[8, 4])
    chunks = grad_cache.make_chunks(grad_cache.Batch(queries, passages, [], []), cfg, world, BertConfig())
    assert sorted(torch.cat([chunk.indices for chunk in chunks]).tolist()) == list(range(1000))
    assert all(chunk.ids.numel() <= (8 * 32 if chunk.indices[0] < 500 else 4 * 256) for chunk in chunks)
    assert sum(chunk.ids.numel() for chunk in chunks) < 1.1 * sum(map(len, queries + passages))


def test_scores_of_a_known_ranking():
    def query_scores(scores, positives):
        return list(grad_cache.query_metrics(scores, positives).values())

    scores = np.arange(20.0)[::-1].copy()
    loss, recall1, recall10, mrr, ndcg = query_scores(scores, [1, 4, 15])
    wrong = np.exp(np.delete(scores, [1, 4, 15])).sum()
    assert loss == pytest.approx(np.log1p(wrong / np.exp(scores[[1, 4, 15]])).mean())
    assert (recall1, recall10, mrr) == (0, 2 / 3, 1 / 2)
    assert ndcg == pytest.approx((1 / math.log2(3) + 1 / math.log2(6)) / (1 + 1 / math.log2(3) + 1 / 2))
    assert query_scores(scores, [0, 1])[1:] == [0.5, 1, 1, 1]
    assert query_scores(np.zeros(20), [0]) == pytest.approx([math.log(20), 0, 0, 0, 0])  # ties are no hits


def without(job, *names):
    for name in names:
        index = job.flags.index(name)
        del job.flags[index : index + 2]
    return job


def test_the_default_length_is_three_epochs_and_a_resume_keeps_it(assets, tmp_path):
    job = without(Job("grad_cache", assets, valid=False), "--global_batch_size", "--max_steps")
    job.start(tmp_path, "--batch_size 8 --save_steps 2", ranks=2, prelude=at_step(4, KILL)).is_killed()
    Ranks("grad_cache.py", ["--output_dir", tmp_path, "--resume", "--cache_dir", assets / "cache"]).succeeds()
    assert len(metrics(tmp_path)) == math.ceil(3 * 37 / 16)
    assert json.loads((tmp_path / "run.json").read_text())["flags"]["max_steps"] is None


@pytest.mark.parametrize(
    ("flags", "rows", "steps"),
    [
        ({"train_data": ["a"]}, 150, 2),
        ({"train_data": ["a"]}, 10**7, 10_000),
        ({}, 150, 10_000),
        ({"train_data": ["a"], "max_epochs": 1}, 256 * 20_000, 20_000),
        ({"max_epochs": 1, "max_steps": 9}, 150, 9),
    ],
)
def test_the_length_of_a_run(flags, rows, steps):
    assert grad_cache.count_steps(grad_cache.Config(global_batch_size=256, **flags), range(rows)) == steps


@pytest.mark.parametrize(
    ("flags", "has_begun", "steps"),
    [
        ("--train_data a", False, 10_000),
        ("--resume", False, 10_000),
        ("--resume", True, None),
        ("--max_steps 5", False, 5),
        ("--max_epochs 2", False, None),
    ],
)
def test_the_recipe_keeps_its_length_on_any_data(flags, has_begun, steps, tmp_path):
    (tmp_path / "torchrun").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "torchrun").chmod(0o755)
    if has_begun:
        (tmp_path / "metrics.jsonl").touch()
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "EXP_DIR": tmp_path}
    out = finish(shell(["bash", ROOT / "run/grad_cache.sh", "1gpu_256_64", *flags.split()], env))
    assert common.parse_flags(grad_cache.Config, "", out.partition("grad_cache.py")[2].split()).max_steps == steps


def test_a_prime_sized_data_set_runs_50_epochs_on_3_ranks(assets, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.retrieval_rows(13, 0))
    job = without(Job("grad_cache", assets), "--global_batch_size", "--max_steps")
    job.run(tmp_path, "--batch_size 4 --max_epochs 50 --train_data", rows, ranks=3)
    losses = [row["loss"] for row in metrics(tmp_path)]
    assert len(losses) == 55 and np.mean(losses[-5:]) < np.mean(losses[:5])


@pytest.mark.parametrize(("name", "pooling"), [("bert", "mean"), ("bert", "cls"), ("gpt2", "last"), ("t5", "mean")])
def test_the_export_gives_the_same_vectors_and_scores_elsewhere(name, pooling, assets, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    job = Job("grad_cache", assets)
    prefixes = ["--query_prefix", "red ", "--document_prefix", "blue "]
    job.run(tmp_path, f"--pooling {pooling} --q_len 99 --d_len 99 --model_name_or_path", assets / name, *prefixes)
    theirs = SentenceTransformer(str(tmp_path / "final"), device="cpu")
    if name != "t5":  # AutoModel would add a decoder
        model, tokenizer = (kind.from_pretrained(tmp_path / "final") for kind in (AutoModel, AutoTokenizer))
        expected = torch.stack(
            [plain_vector(model, tokenizer, f"red {text}", pooling) for text in ("cat", "a big dog")]
        )
        torch.testing.assert_close(theirs.encode_query(["cat", "a big dog"], convert_to_tensor=True), expected)
    rows = [json.loads(line) for line in job.valid.read_text().splitlines()]
    answers = {
        row["query"]: {p for other in rows if other["query"] == row["query"] for p in other["pos"]} for row in rows
    }
    corpus = {text: text for row in rows for text in row["pos"] + row["neg"]}
    scores = InformationRetrievalEvaluator({query: query for query in answers}, corpus, answers)(theirs)
    ours = metrics(tmp_path, "ndcg@10")[-1]
    for measure in ("recall@1", "recall@10", "mrr@10", "ndcg@10"):
        assert ours[measure] == pytest.approx(scores[f"cosine_{measure}"])


def test_lengths_beyond_the_model_are_refused(assets, tmp_path):
    Job("grad_cache", assets).start(tmp_path, "--d_len 513").refuses("--d_len", 512)


SETTINGS = [{"lora_rank": 2}, {"matryoshka_dims": [4, 8]}]


def gradients_with_dropout(rank, size, assets, folder):
    """The cached gradient, and plain autograd's through the same chunks with the same dropout, all graphs at once."""
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    world, results = common.World(rank, size, torch.device("cpu"), torch.float32), []
    for settings in SETTINGS:
        cfg, model = built(assets, world, chunk_sizes=[1], dropout=0.3, **settings)
        parameters = [p for p in model.parameters() if p.requires_grad]
        for parameter in (p for p in parameters if not p.any()):
            torch.nn.init.normal_(parameter)  # half of an adapter starts at zero, and the other would get no gradient
        batch = grad_cache.training_batch(load(assets, folder / "rows.jsonl"), 1, cfg)
        cached = grad_cache.gradient_buffer(parameters)
        torch.manual_seed(rank)
        backward(model, batch, cfg, world)
        dist.all_reduce(cached)

        vectors = {}
        for other in range(size):
            chunks = grad_cache.make_chunks(batch, cfg, world._replace(rank=other), model.config)
            torch.manual_seed(other)
            for chunk, seed in zip(chunks, torch.randint(2**62, (len(chunks),)).tolist(), strict=True):
                torch.manual_seed(seed)
                vectors.update(
                    zip(chunk.indices.tolist(), grad_cache.embed(model, "mean", world.dtype, chunk), strict=True)
                )
        table, losses = torch.stack([vectors[index] for index in sorted(vectors)]), []
        for width in [16, *cfg.matryoshka_dims]:
            for query, target, positives in zip(table, batch.targets, batch.positives, strict=False):
                others = positives - {target}
                scores = F.cosine_similarity(query[:width], table[7:, :width], dim=-1) / 0.05
                losses.append(scores[[p for p in range(len(scores)) if p not in others]].logsumexp(0) - scores[target])
        plain = torch.autograd.grad(torch.stack(losses).mean(), parameters)
        results.append((cached, torch.cat([part.to_dense().flatten() for part in plain])))
    torch.save(results, folder / f"{rank}.pt")


@pytest.mark.parametrize("ranks", [1, 3])
def test_gradients_equal_plain_autograds_with_dropout_replayed(ranks, assets, tmp_path):
    for cached, plain in on_ranks(gradients_with_dropout, ranks, assets, tmp_path):
        assert plain.norm() > 0.1
        torch.testing.assert_close(cached, plain, rtol=1e-8, atol=1e-11)


def test_each_prefix_gets_a_score_and_the_run_resumes_exactly(assets, tmp_path):
    job, flags = Job("grad_cache", assets), "--matryoshka_dims 8 16 4 --save_steps 2 --resume"
    job.run(tmp_path / "whole", flags, ranks=2)
    job.start(tmp_path / "broken", flags, ranks=2, prelude=at_step(4, KILL)).is_killed()
    job.run(tmp_path / "broken", flags, ranks=2)
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    scores = metrics(tmp_path / "whole", "ndcg@10")[-1]
    assert len({scores[name] for name in ("ndcg@10", "ndcg@10_dim4", "ndcg@10_dim8")}) == 3
    job.start(tmp_path / "wide", "--matryoshka_dims 17").refuses("--matryoshka_dims", 16)


def test_rows_with_one_query_take_linear_memory_and_mask_each_other(assets, tmp_path, world):
    rows = [{"query": "cat", "positive": f"dog {number}"} for number in range(1000)]
    data, peaks = (
        load(assets, tiny.write_rows(tmp_path / "a.jsonl", [*rows, {"query": "fish", "positive": "a tree"}])),
        [],
    )
    for size in (100, 1001):
        tracemalloc.start()
        batch = grad_cache.training_batch(data, 1, cfg := grad_cache.Config(global_batch_size=size))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 15 * peaks[0]
    loss, _ = grad_cache.tiled_loss(torch.ones(2003, 1), batch, cfg, world)
    assert 1001 * loss.item() == pytest.approx(1000 * np.log(2) + np.log(1001), rel=1e-4)
    assert sorted(batch.targets) == list(range(1001))


def test_the_hosts_random_stream_goes_on_after_cached_backward():
    encoder = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
    chunks = torch.ones(6, 4).split(2)
    torch.manual_seed(1)
    torch.randint(2**62, (len(chunks),))  # the chunks' seeds are all that it may take
    expected = torch.rand(5)
    torch.manual_seed(1)
    grad_cache.cached_backward(encoder, chunks, lambda embeddings: (embeddings.sum(), embeddings))
    assert torch.rand(5).equal(expected) and torch.initial_seed() == 1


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
