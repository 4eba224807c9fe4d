from contextlib import nullcontext

import pytest
import torch

from domainbed_sharp.train.optimizers import fused_adam


def stepped(context, transposed=False, **options):
    """The weights after some steps on seeded gradients, and whether the fused kernel took any."""
    generator = torch.Generator().manual_seed(0)
    weights, unused = (torch.randn(37, 37, generator=generator, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.Adam([weights, unused], lr=0.01, **options)
    with context, torch.profiler.profile() as profile:
        for _ in range(20):
            gradient = torch.randn(37, 37, generator=generator)
            weights.grad = gradient.T if transposed else gradient
            optimizer.step()
    return torch.cat([weights, unused]), any("fused_adam" in event.name for event in profile.events())


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "betas": (0.5, 0.9)}, {"amsgrad": True}])
def test_the_fused_kernel_takes_adams_steps(options):
    (ours, fused), (plain, fused_afterwards) = stepped(fused_adam(), **options), stepped(nullcontext(), **options)
    assert fused and not fused_afterwards
    torch.testing.assert_close(ours, plain, rtol=0, atol=2e-6)


@pytest.mark.parametrize("options", [{"transposed": True}, {"fused": False}, {"foreach": True}])
def test_other_layouts_and_a_chosen_kernel_are_left_alone(options):
    ours, fused = stepped(fused_adam(), **options)
    assert not fused and torch.equal(ours, stepped(nullcontext(), **options)[0])
