"""common.Muon, against torch's."""

import pytest
import torch

import common

SHAPES = [(6, 10), (10, 6), (6, 10), (8, 8), (6, 10), (10, 6)]


def trained(muon, **options):
    """Four steps. One matrix gets no gradient, and one a gradient of zero."""
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in [*SHAPES, (6, 10), (6, 10)]]
    optimizer = muon(weights, lr=0.1, weight_decay=0.2, momentum=0.8, **options)
    for _ in range(4):
        for number, weight in enumerate(weights[:-1]):
            weight.grad = torch.randn_like(weight) * number
        optimizer.step()
    return weights, optimizer.state_dict()["state"]


@pytest.mark.parametrize("stack", [1, 120, 2**22])
@pytest.mark.parametrize("has_bf16", [True, False])
def test_it_takes_the_steps_and_keeps_the_state_of_torchs(stack, has_bf16, monkeypatch):
    monkeypatch.setattr(common.Muon, "STACK", stack)
    monkeypatch.setattr(common, "has_bf16", lambda _: has_bf16)
    ours = trained(common.Muon)
    if not has_bf16:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    theirs = trained(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02 if has_bf16 else 1e-5)  # bf16's kernels round variously
