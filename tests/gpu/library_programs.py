"""Programs in PyTorch, JAX and Numba. Each imports its library itself, as a user's cell would."""

import os
from importlib.util import find_spec

import numpy as np
import pytest

MiB = 2**20


def needs(*libraries):
    missing = [name for name in libraries if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def numba_cuda():
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it; NumPy 2.5 dropped it.
    from numba import config, cuda

    config.CUDA_LOW_OCCUPANCY_WARNINGS = False
    return cuda


def jax_on_a_shared_card(**settings):
    os.environ.update({"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **settings})
    import jax

    return jax


def resnet_training(steps=6):
    import torch
    from torchvision.models import resnet18

    model = resnet18(num_classes=10).cuda()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(steps):
        images = torch.randn(128, 3, 224, 224, device="cuda")
        labels = torch.randint(10, (128,), device="cuda")
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)  # <- forward
        loss.backward()  # <- backward
        optimiser.step()
    return model, optimiser, loss


def transformer_training(steps=6):
    import torch

    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(steps):
        tokens = torch.randn(64, 512, 512, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens).square().mean()  # <- forward
        loss.backward()  # <- backward
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    return model, optimiser, losses


def checkpointed_training(steps=4):
    """Gradients add up over the steps, and each backward pass runs others inside it."""
    import torch
    from torch.utils.checkpoint import checkpoint

    layers = [torch.nn.Linear(2048, 2048).cuda() for _ in range(8)]
    for _ in range(steps):
        values = torch.randn(4096, 2048, device="cuda", requires_grad=True)
        for layer in layers:
            values = checkpoint(layer, values, use_reentrant=True).relu()  # <- forward
        values.mean().backward()  # <- backward
    return layers


def inference(steps=8):
    import torch
    from torchvision.models import resnet18

    model, scores = resnet18().cuda().eval(), []
    with torch.no_grad():
        for _ in range(steps):
            images = torch.randn(256, 3, 224, 224, device="cuda")
            scores.append(model(images).argmax(1))  # <- forward
    return model, torch.cat(scores)


def unrolled_network(steps=3):
    """One forward pass keeps the activations of many rounds, and needs them all."""
    import torch

    cell = torch.nn.GRUCell(1024, 1024).cuda()
    for _ in range(steps):
        state = torch.zeros(2048, 1024, device="cuda")
        for token in torch.randn(24, 2048, 1024, device="cuda"):
            state = cell(token, state)  # <- forward
        state.mean().backward()  # <- backward
    return cell


def one_pass_of_each_model():
    """Each output still has its graph at the end, and the optimiser has made its state once."""
    import torch
    from torch import nn
    from torchvision.models import resnet50

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.attention = nn.LayerNorm(256), nn.MultiheadAttention(256, 4)
            self.up, self.down = nn.Linear(256, 1024), nn.Linear(1024, 256)

        def forward(self, values):
            normed = self.norm(values)
            values = values + self.attention(normed, normed, normed)[0]
            return values + self.down(nn.functional.gelu(self.up(values)))

    blocks = nn.Sequential(*(Block() for _ in range(12))).cuda()
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, batch_first=True), 12).cuda()
    network, tokens = resnet50().cuda(), torch.randn(128, 32, 256, device="cuda")
    optimiser = torch.optim.Adam(network.parameters())
    network(torch.randn(8, 3, 224, 224, device="cuda")).mean().backward()
    optimiser.step()
    first = blocks(tokens)
    second = encoder(tokens)
    third = network(torch.randn(8, 3, 224, 224, device="cuda"))
    return optimiser, first, second, third


def training_after_a_search(steps=6):
    """cuDNN tries each layer's algorithms in the first step, and PyTorch empties its cache."""
    import torch

    torch.backends.cudnn.benchmark = True
    layers = (torch.nn.Conv2d(16 * n, 16 * (n + 1), 3, stride=2) for n in range(1, 5))
    model = torch.nn.Sequential(*layers).cuda()
    for _ in range(steps):
        loss = model(torch.randn(32, 16, 128, 128, device="cuda")).mean()  # <- forward
        loss.backward()  # <- backward
    return model


def _validation(fixed, batches):
    import torch

    model = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).cuda()
    losses = []
    for _ in range(batches):
        loss = model(torch.randn(16, 256, 256, device="cuda")).square().mean()  # <- alloc
        losses.append(loss.item() if fixed else loss)
    return losses


def graphs_kept(fixed=False):
    return _validation(fixed, 12)


def graphs_kept_under_a_limit(fixed=False):
    import torch

    torch.cuda.set_per_process_memory_fraction(1024 * MiB / torch.cuda.mem_get_info()[1])
    return _validation(fixed, 40)


def loss_added_up(fixed=False):
    import torch

    model = torch.nn.Sequential(
        *(each for _ in range(3) for each in (torch.nn.Linear(1024, 1024), torch.nn.GELU()))
    ).cuda()
    total = 0
    for _ in range(10):
        loss = model(torch.randn(2048, 1024, device="cuda")).mean()  # <- alloc
        total += loss.detach() if fixed else loss
    return total


def outputs_kept_in_training(fixed=False):
    import torch

    model = torch.nn.Linear(1024, 4096).cuda()
    optimiser, outputs = torch.optim.Adam(model.parameters()), []
    for _ in range(10):
        logits = model(torch.randn(1024, 1024, device="cuda"))  # <- alloc
        logits.square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        outputs.append(logits.argmax(1) if fixed else logits.detach())
    # As a trainer does when it ends.
    torch._C._cuda_clearCublasWorkspaces()
    return outputs


def cupy_beside_torch():
    import cupy as cp
    import torch

    frames = cp.ones((64, 1024, 1024), cp.float32)  # <- cupy
    shared = torch.from_dlpack(frames)
    doubled = shared * 2  # <- torch
    return frames, doubled, cp.from_dlpack(doubled).sum()


def jax_states_kept():
    jnp = jax_on_a_shared_card().numpy
    state, states = jnp.ones(16 * MiB, jnp.float32), []
    for _ in range(10):
        state = (state * 1.5).block_until_ready()
        states.append(state)
    return states


def numba_arrays_kept():
    cuda, results = numba_cuda(), []
    source = cuda.to_device(np.ones((1024, 1024), np.float32))
    for _ in range(12):
        scratch = cuda.device_array_like(source)
        scratch.copy_to_device(source)
        result = cuda.device_array((1024, 1024), np.float32)  # <- alloc
        result.copy_to_device(scratch)
        results.append(result)
    return results
