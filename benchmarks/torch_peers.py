"""PyTorch's and GemLite's products. They need their own process, as CUPTI takes one subscriber."""

import math
from collections.abc import Callable
from typing import Any

import runner
import torch
from product_cases import Case
from runner import Timers

type Product = Callable[[], Callable[[], Any]]  # Makes a call on a fresh copy of the weight.


def prepare(case: Case) -> Timers:
    torch.manual_seed(0)
    x = torch.randn(case.m, case.k, device="cuda", dtype=torch.bfloat16)
    if case.work == "int4":
        codes = torch.randint(0, 16, (case.n, case.k), device="cuda", dtype=torch.uint8)
        scale = (torch.rand(case.n, case.k // 128, device="cuda") + 0.5).bfloat16()
        reference = x.float() @ ((codes - 8.0) * scale.float().repeat_interleave(128, 1)).T
        peers = {"PyTorch": _tinygemm(x, codes, scale)}
        if runner.has("gemlite"):
            peers["GemLite"] = _gemlite(x, codes, scale)
    elif case.work.endswith("alone"):
        dtype = torch.int8 if "int8" in case.work else torch.float8_e4m3fn
        a, b = ((20 * v).to(dtype) for v in (x, torch.randn(case.n, case.k, device="cuda")))
        reference = a.float() @ b.float().T
        peers = {"PyTorch": _eight_bit(a, b, "fast" in case.work)}
    else:
        return {}
    size = case.k * case.n // (2 if case.work == "int4" else 1)
    return {name: _timer(product, reference, size) for name, product in peers.items()}


def _tinygemm(x: Any, codes: Any, scale: Any) -> Product:
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    parameters = torch.stack([scale.T, torch.zeros_like(scale.T)], -1).contiguous()

    def make() -> Callable[[], Any]:
        own, own_parameters = packed.clone(), parameters.clone()
        return lambda: torch._weight_int4pack_mm(x, own, 128, own_parameters)

    return make


def _gemlite(x: Any, codes: Any, scale: Any) -> Product:
    import gemlite

    gemlite.set_autotune("fast")

    def make() -> Callable[[], Any]:
        builder = gemlite.helper.A16Wn_HQQ_INT(dtype=torch.bfloat16, W_nbits=4)
        layer = builder.from_weights(
            codes, scale.view(-1, 1), torch.full_like(scale, 8).view(-1, 1)
        )
        return lambda: layer(x)

    make()()  # Compiles and tunes now, beside the other jobs.
    return make


def _eight_bit(a: Any, b: Any, fast: bool) -> Product:
    """`_int_mm` applies no scales. `_scaled_mm` uses fast accumulation where we do."""
    scales = torch.ones(len(a), 1, device="cuda"), torch.ones(1, len(b), device="cuda")

    def make() -> Callable[[], Any]:
        own = b.clone().T
        if a.dtype == torch.int8:
            return lambda: torch._int_mm(a, own)
        return lambda: torch._scaled_mm(
            a, own, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast
        )

    return make


def _timer(product: Product, reference: Any, size: int) -> Callable[[], float]:
    def measure() -> float:
        calls = [product() for _ in range(math.ceil(200e6 / size))]
        error = (calls[0]().float() - reference).norm() / reference.norm()
        if not error < 2e-2:
            raise AssertionError(f"The peer's relative error is {error:.3g}.")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for call in calls * 9:
                call()
            torch.cuda.synchronize()
        return sum(event.device_time_total for event in profile.key_averages()) / (9 * len(calls))

    return measure
