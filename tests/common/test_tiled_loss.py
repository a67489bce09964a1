"""The tiled loss against whole logits and plain autograd."""

import pytest
import torch
import torch.nn.functional as F

import common


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")


# Each edit depends on something that a shortcut could lose: the logits' level, the padding, or a target.
LOSSES = {
    "plain": cross_entropy,
    "z-loss": lambda logits, targets: cross_entropy(logits, targets) + 0.01 * logits.logsumexp(dim=1).square(),
    "smoothed": lambda logits, targets: F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.3),
    "masked": lambda logits, targets: cross_entropy(logits, targets) * (targets % 2),
}


@pytest.fixture
def inputs(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(common.TILE_LOGITS, "cpu", 1000)
    monkeypatch.setitem(common.SLICE_LOGITS, "cpu", 300)
    return torch.randn(50, 16), torch.randn(70, 16), torch.randint(70, (50,)), torch.rand(50)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("spread", [0.3, 10])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradients_on_logits_far_from_zero(name, spread, dtype, error, inputs):
    hidden, head, targets, weights = inputs
    head *= spread
    hidden[:, 0], head[:, 0] = 10, -10  # as in GPT-2
    leaves, tiled = (hidden.requires_grad_(), head.requires_grad_()), common.TiledLoss(LOSSES[name], dtype, False)
    losses = LOSSES[name](hidden @ head.T, targets)
    expected, got = losses @ weights, tiled(hidden, head, targets, weights)
    assert got.item() == pytest.approx(expected.item(), rel=error / 10)
    for ours, theirs in zip(*(torch.autograd.grad(3 * loss, leaves) for loss in (got, expected)), strict=True):
        assert (ours - theirs).norm() < 2 * error * theirs.norm()
    with torch.no_grad():
        row_losses, likeliest = tiled.scores(hidden, head, targets)
        assert tiled(hidden, head, targets, weights).item() == pytest.approx(got.item(), rel=1e-5)
    assert (row_losses - losses).norm() < error * losses.norm()
    assert (likeliest == (hidden @ head.T).argmax(1)).float().mean() >= (1 if dtype == torch.float32 else 0.95)


def test_the_loss_sees_only_slices_in_fp32(inputs):
    seen = []

    def noting(logits, targets):
        seen.append(logits)
        return cross_entropy(logits, targets)

    common.TiledLoss(noting, torch.bfloat16, False)(*inputs)
    assert {(logits.dtype, logits.shape[1]) for logits in seen} == {(torch.float32, 70)}
    assert sum(map(len, seen)) == 50 and max(map(len, seen)) <= 5


def test_a_second_backward_pass_fails_and_gives_no_wrong_gradient(inputs):
    loss = common.TiledLoss(cross_entropy, torch.float32, False)(inputs[0].requires_grad_(), *inputs[1:])
    (2 * loss).backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
