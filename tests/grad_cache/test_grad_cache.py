import json
import math
import random

import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F
from launcher import CONTEXT, assert_same_bits, metrics
from tiny import KILL, Job, at_step
from transformers import AutoModel, AutoTokenizer

import common
import grad_cache

ROWS = [  # one positive a row, and every negative is drawn, so the reference needs no random numbers
    {"query": "the cat", "pos": ["a red cat near the river"], "neg": ["a dog", "the small blue fish sees a stone"]},
    {"query": "the cat", "pos": ["cat"], "neg": ["a red cat near the river"]},  # another row's positive for it
    {"query": "a bird sees", "pos": ["a red cat near the river"], "neg": []},  # a repeated passage
    {"query": "fish", "pos": ["the small blue fish sees a stone"], "neg": ["a dog"]},
    {"query": "large house under a tree", "pos": ["house"], "neg": ["tree", "stone house"]},
    {"query": "dog", "pos": ["a dog"], "neg": ["a dog", "the large dog chases the small cat under the tree"]},
    {"query": "dog", "pos": ["a dog"], "neg": []},
]


def config(assets, **flags):
    return grad_cache.Config(str(assets / "bert"), cache_dir=str(assets / "cache"), **{"q_len": 8, "d_len": 16} | flags)


def load(assets, path, **flags):
    tokenizer = AutoTokenizer.from_pretrained(assets / "bert")
    return grad_cache.load_data([str(path)], "--train_data", tokenizer, config(assets, **flags))


def plain_vector(model, tokenizer, text, pooling):
    states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
    return F.normalize({"mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling], dim=0)


def cached_gradients(rank, size, assets, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    world, results = common.World(rank, size, torch.device("cpu"), torch.float32), {}
    for chunks, pooling in (([1], "mean"), ([3, 2], "cls"), ([-1], "last")):
        cfg = config(assets, global_batch_size=7, num_negatives=2, chunk_sizes=chunks, pooling=pooling)
        model = grad_cache.build_model(cfg, common.load_config(cfg), world).double().eval()
        model.pooler = None
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        batch = grad_cache.training_batch(load(assets, folder / "rows.jsonl"), 1, cfg)
        loss = grad_cache.batch_backward(model, batch, cfg, world, torch.amp.GradScaler(enabled=False))
        results[pooling] = torch.cat([loss[None], *(p.grad.flatten() for p in model.parameters())])
        dist.all_reduce(results[pooling])
    torch.save(results, folder / f"{rank}.pt")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_cached_gradient_equals_direct_gradient_in_fp64(ranks, assets, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    processes = [CONTEXT.Process(target=cached_gradients, args=(r, ranks, assets, tmp_path)) for r in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    tokenizer = AutoTokenizer.from_pretrained(assets / "bert")
    for pooling, got in torch.load(tmp_path / "0.pt").items():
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
    if compiled:
        common.compile_blocks(model, dynamic=True)
    chunk = grad_cache.Chunk(None, torch.randint(5, 20, (3, 9)), torch.tensor([9, 7, 4]))

    def encode(chunk):
        outputs.append(grad_cache.embed(model, "mean", dtype, chunk))
        return outputs[-1]

    grad_cache.cached_backward(encode, [chunk, chunk], lambda e: (e.sum(), torch.randn_like(e)))
    torch.testing.assert_close(outputs[:2], outputs[2:], rtol=0, atol=1e-6 * compiled)  # two graphs round differently
    assert not torch.allclose(outputs[0], outputs[1], atol=1e-3)
    assert all(p.grad is not None and p.grad.any() for p in model.parameters() if p.ndim == 2)


@pytest.mark.parametrize("seed", range(10))
def test_tiled_loss_equals_the_whole_matrix(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, passages = (torch.randn(rng.randint(3, 30), 5, dtype=torch.float64, requires_grad=True) for _ in "qp")
    positives = [rng.sample(range(len(passages)), rng.randint(1, 3)) for _ in queries]
    mask = torch.tensor([[p in found[1:] for p in range(len(passages))] for found in positives])
    scores = (queries @ passages.T / 0.3).masked_fill(mask, -math.inf)
    loss = F.cross_entropy(scores, torch.tensor([found[0] for found in positives]), reduction="sum")
    got = grad_cache.info_nce(queries.detach(), passages.detach(), positives, 0.3, tile=rng.randint(1, 9))
    torch.testing.assert_close(got, (loss, *torch.autograd.grad(loss, (queries, passages))))


def test_draws_vary_with_the_step_and_undrawn_positives_are_not_negatives(assets, tmp_path):
    rows = [{"query": "cat", "pos": ["red", "blue"], "neg": ["tree", "stone", "river"]}, {"query": "dog", "pos": "red"}]
    data, cfg = load(assets, tiny.write_rows(tmp_path / "a.jsonl", rows)), config(assets, global_batch_size=2)
    tokenizer, seen = AutoTokenizer.from_pretrained(assets / "bert"), set()
    for step in range(1, 60):
        batch = grad_cache.training_batch(data, step, cfg)
        queries, passages = ([tokenizer.decode(ids[1:-1]) for ids in texts] for texts in batch[:2])
        answers = [passages[place] for place in batch.positives[queries.index("cat")]]
        assert answers in (["red"], ["blue", "red"])
        seen.add((answers[0], *set(passages) - set(answers)))
    assert seen == {(positive, negative) for positive in rows[0]["pos"] for negative in rows[0]["neg"]}


def test_chunks_keep_to_the_budget_and_hardly_pad(assets, world):
    rng = np.random.default_rng(0)
    queries, passages = ([np.ones(n, int) for n in rng.integers(3, most, 500)] for most in (33, 257))
    cfg = config(assets, q_len=32, d_len=256, chunk_sizes=[8, 4])
    chunks = grad_cache.make_chunks(grad_cache.Batch(queries, passages, []), cfg, world, 0)
    assert sorted(torch.cat([chunk.places for chunk in chunks]).tolist()) == list(range(1000))
    assert all(chunk.ids.numel() <= (8 * 32 if chunk.places[0] < 500 else 4 * 256) for chunk in chunks)
    assert sum(chunk.ids.numel() for chunk in chunks) < 1.1 * sum(map(len, queries + passages))


def test_scores_of_a_known_ranking():
    scores = np.arange(20.0)[::-1].copy()
    _, recall1, recall10, mrr, ndcg = grad_cache.query_scores(scores, [1, 4, 15])
    assert (recall1, recall10, mrr) == (0, 2 / 3, 1 / 2)
    assert ndcg == pytest.approx((1 / math.log2(3) + 1 / math.log2(6)) / (1 + 1 / math.log2(3) + 1 / 2))
    assert grad_cache.query_scores(scores, [0, 1])[1:] == [0.5, 1, 1, 1]
    assert grad_cache.query_scores(np.zeros(20), [0]) == pytest.approx([math.log(20), 0, 0, 0, 0])  # ties are no hits


def test_a_prime_sized_data_set_runs_50_epochs_on_3_ranks(assets, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.retrieval_rows(13, 0))
    flags = f"--global_batch_size 0 --batch_size 4 --max_steps {math.ceil(50 * 13 / 12)} --train_data"
    Job("grad_cache", assets).run(tmp_path, flags, rows, ranks=3)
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
        flags = {"global_batch_size": 7, "num_negatives": 2, "chunk_sizes": [1], "q_len": 8, "d_len": 16}
        cfg = grad_cache.Config(str(assets / "bert"), dropout=0.3, **flags, **settings)
        model = grad_cache.build_model(cfg, common.load_config(cfg), world).double()
        parameters = [p for p in model.parameters() if p.requires_grad]
        for parameter in (p for p in parameters if not p.any()):
            torch.nn.init.normal_(parameter)  # half of an adapter starts at zero, and the other would get no gradient
        batch = grad_cache.training_batch(load(assets, folder / "rows.jsonl"), 1, cfg)
        cached = grad_cache._gradient_buffer(parameters)
        torch.manual_seed(rank)
        grad_cache.batch_backward(model, batch, cfg, world, torch.amp.GradScaler(enabled=False))
        dist.all_reduce(cached)

        vectors = {}
        for other in range(size):
            chunks = grad_cache.make_chunks(batch, cfg, world._replace(rank=other), 0)
            torch.manual_seed(other)
            for chunk, seed in zip(chunks, torch.randint(2**62, (len(chunks),)).tolist(), strict=True):
                torch.manual_seed(seed)
                vectors.update(
                    zip(chunk.places.tolist(), grad_cache.embed(model, "mean", world.dtype, chunk), strict=True)
                )
        table, losses = torch.stack([vectors[place] for place in sorted(vectors)]), []
        for width in [16, *cfg.matryoshka_dims]:
            for query, (target, *others) in zip(table, batch.positives, strict=False):
                scores = F.cosine_similarity(query[:width], table[7:, :width], dim=-1) / 0.05
                losses.append(scores[[p for p in range(len(scores)) if p not in others]].logsumexp(0) - scores[target])
        plain = torch.autograd.grad(torch.stack(losses).mean(), parameters)
        results.append((cached, torch.cat([part.to_dense().flatten() for part in plain])))
    torch.save(results, folder / f"{rank}.pt")


@pytest.mark.parametrize("ranks", [1, 3])
def test_gradients_equal_plain_autograds_with_dropout_replayed(ranks, assets, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    processes = [
        CONTEXT.Process(target=gradients_with_dropout, args=(r, ranks, assets, tmp_path)) for r in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    for cached, plain in torch.load(tmp_path / "0.pt"):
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
