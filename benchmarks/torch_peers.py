"""The PyTorch side of the comparisons. Each function runs in a process without JAX."""

import functools
import importlib.util
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from timing import Run, with_peak


def open_clip_losses(rank: int, store: str, examples: int, width: int) -> dict[str, Run]:
    """Returns each variant with its gradient, for one of two processes with a thread each."""
    import torch

    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    package = importlib.util.find_spec("open_clip")  # Importing all of it would need torchvision.
    if not (package and package.origin):
        raise SystemExit("Run: pip install --no-deps open_clip_torch")
    spec: Any = importlib.util.spec_from_file_location(
        "loss", Path(package.origin).with_name("loss.py")
    )
    theirs = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(theirs)

    x, noise = torch.randn(2, examples, width)
    inputs = [torch.nn.functional.normalize(z).requires_grad_() for z in (x, x + noise)]
    inputs += [torch.tensor(value, requires_grad=True) for value in (10.0, -10.0)]

    def run(loss: Any, count: int) -> None:
        torch.autograd.grad(loss(*inputs[:count]), inputs[:count])

    world = dict(rank=rank, world_size=2)
    runs: dict[str, Run] = {}
    for way in "bidir", "shift", "reduce", "gather":
        runs[f"SigLipLoss {way}"] = functools.partial(
            run, theirs.SigLipLoss(dist_impl=way, **world), 4
        )
    for local in True, False:
        loss = theirs.ClipLoss(local, gather_with_grad=True, **world)
        runs[f"ClipLoss local_loss={local}"] = functools.partial(run, loss, 3)
    return runs


def siglip_kernel_loss(zimg: np.ndarray, ztxt: np.ndarray) -> dict[str, Run]:
    """Returns siglip-kernel's loss with its gradients, at a temperature of 10 and a bias of -10."""
    import siglip_kernel
    import torch

    inputs = [torch.tensor(z, dtype=torch.bfloat16, device="cuda") for z in (zimg, ztxt)]
    inputs += [torch.tensor(value, device="cuda") for value in (math.log(10), -10.0)]
    for tensor in inputs:
        tensor.requires_grad_()

    def run() -> float:
        loss = siglip_kernel.fused_siglip_loss(*inputs)
        torch.autograd.grad(loss, inputs)
        return loss.item()  # This waits for the GPU.

    return {"loss": run}


def siglip_step(
    variant: tuple[int, int, int, int], res: int, batch: int, count: int = 1, compile_for: str = ""
) -> dict[str, Run]:
    """Returns steps of `transformers`' SigLIP with SDPA, clipping and PyTorch's fused AdamW.

    Args:
        variant: The width, depth, MLP width and heads of both towers.
        res: The side of an image.
        batch: The number of pairs.
        count: The steps in one run, which waits for the device only after the last.
        compile_for: The device on which to run it under `torch.compile`, with bfloat16 autocast.
            By default it runs eagerly on the CPU, in float32.
    """
    import torch
    import transformers

    names = "hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads"
    sizes, device = dict(zip(names, variant, strict=True)), torch.device(compile_for or "cpu")
    text = dict(sizes, max_position_embeddings=16, bos_token_id=None, eos_token_id=1)
    config: Any = dict(text_config=text, vision_config=dict(sizes, image_size=res))
    config["attn_implementation"] = "sdpa"
    model: Any = transformers.SiglipModel(transformers.SiglipConfig(**config))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)
    images = torch.randint(256, (batch, 3, res, res), dtype=torch.uint8, device=device)
    tokens = torch.randint(32_000, (batch, 16), device=device)

    def forward() -> Any:
        with torch.autocast(device.type, torch.bfloat16, enabled=bool(compile_for)):
            return model(input_ids=tokens, pixel_values=images / 127.5 - 1, return_loss=True).loss

    loss = torch.compile(forward, disable=not compile_for)

    def steps() -> None:
        for _ in range(count):
            loss().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.get_device_module(device).synchronize()

    return with_peak(steps) | {"weights": model.num_parameters}
