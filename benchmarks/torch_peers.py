"""PyTorch's and GemLite's products. They need their own process, as CUPTI takes one subscriber."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import runner
import torch
from product_cases import WEIGHTS, Case
from runner import Timers

type Product = Callable[[], Callable[[], Any]]  # Makes a call on a fresh copy of the weight.

_FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


class Weight(NamedTuple):
    """Codes (N, K), with a scale and an offset for each group along K."""

    codes: Any
    scale: Any
    offset: Any
    values: Any


def prepare(case: Case) -> Timers:
    torch.manual_seed(0)
    x = torch.randn(case.m, case.k, device="cuda", dtype=torch.bfloat16)
    weight, both = _weight(case), " x " in case.work
    peers: dict[str, list[Product]] = {}
    if "alone" in case.work:
        x = (20 * x).to(weight.codes.dtype)
        peers["PyTorch"] = [_eight_bit(x, weight.codes, case.work)]
    elif case.work.startswith("int4"):
        peers["PyTorch"] = [_tinygemm(x, weight)]
    if "alone" not in case.work and runner.has("gemlite"):
        peers["GemLite"] = runner.attempt(lambda: _gemlite(case.work, x, weight))
    reference = x.float() @ (weight.codes.float() if "alone" in case.work else weight.values).T
    size = case.k * case.n // (1 if case.work.startswith(("int8", "fp8")) else 2)
    # A peer that rounds x by itself is held to the product of the x that it was given.
    tolerance = 5e-2 if both and "alone" not in case.work else 2e-2
    torch.cuda.empty_cache()  # The other jobs need the memory.
    return {
        name: functools.partial(_fastest, products, reference, tolerance, size)
        for name, products in peers.items()
        if products
    }


def _weight(case: Case) -> Weight:
    group = (WEIGHTS[case.work].block or (None,))[0] or case.k
    scale = torch.rand(case.n, case.k // group, device="cuda") + 0.5
    if "blocks" in case.work:
        scale = scale[::128].repeat_interleave(128, 0)
    offset = torch.zeros_like(scale)
    if case.work.startswith(("int8", "fp8")):
        dtype = torch.int8 if case.work.startswith("int8") else torch.float8_e4m3fn
        codes = (20 * torch.randn(case.n, case.k, device="cuda")).to(dtype)
        levels = codes.float()
    else:
        codes = torch.randint(0, 16, (case.n, case.k), device="cuda", dtype=torch.uint8)
        if case.work.endswith("fp4"):
            scale = scale.to(torch.float8_e8m0fnu if group == 32 else torch.float8_e4m3fn)
            levels = torch.tensor(_FP4, device="cuda")[codes.int()]
        else:
            offset = torch.randint_like(scale, 6, 10) if "affine" in case.work else offset + 8
            scale, offset, levels = scale.bfloat16(), offset.bfloat16(), codes.float()
    scales, offsets = (v.float().repeat_interleave(group, 1) for v in (scale, offset))
    return Weight(codes, scale, offset, (levels - offsets) * scales)


def _tinygemm(x: Any, weight: Weight) -> Product:
    codes, scale, offset, _ = weight
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    parameters = torch.stack([scale.T, ((8 - offset) * scale).T], -1).contiguous()
    group = codes.shape[1] // scale.shape[1]

    def make() -> Callable[[], Any]:
        own, own_parameters = packed.clone(), parameters.clone()
        return lambda: torch._weight_int4pack_mm(x, own, group, own_parameters)

    return make


def _gemlite(work: str, x: Any, weight: Weight) -> list[Product]:
    """Each way that GemLite has to do this work. It sums fp8 with fast accumulation only."""
    import gemlite
    from gemlite import helper

    gemlite.set_autotune("fast")
    dtype, arguments, scale = torch.bfloat16, {}, weight.scale
    if work.startswith("int4"):
        builders, arguments = [helper.A16W4_HQQ_INT(dtype=dtype)], {"zeros": weight.offset}
    elif work == "mxfp4":
        builders = [helper.A16W4_MXFP(dtype=dtype)]
    elif work == "nvfp4":  # Its scale for the whole tensor would be 0 otherwise.
        builders, arguments = [helper.A16W4_NVFP(dtype=dtype)], {"meta_scale": torch.ones(())}
    elif work in ("int8", "fp8"):
        builders = [helper.A16W8(dtype=dtype, post_scale=late) for late in (False, True)]
    elif work == "int8 x int8":
        builders = [helper.A8W8_int8_dynamic(dtype=dtype)]
    elif work == "fp8 x fp8 fast":
        builders = [helper.A8W8_fp8_dynamic(dtype=dtype)]
    elif work == "fp8 x fp8 in blocks":
        builders, scale = [helper.A8W8_fp8_dynamic(dtype=dtype, block_quant=True)], scale[::128]
    else:
        return []

    def make(builder: Any) -> Callable[[], Any]:
        # A layer keeps 8-bit codes as they are given, and all its copies would share them in L2.
        layer = builder.from_weights(weight.codes.clone(), scales=scale.clone(), **arguments)
        return lambda: layer(x)

    for builder in builders:
        make(builder)()  # Compiles and tunes now, beside the other jobs.
    return [functools.partial(make, builder) for builder in builders]


def _eight_bit(a: Any, b: Any, work: str) -> Product:
    """`_int_mm` applies no scales. `_scaled_mm` uses fast accumulation where we do."""
    scales = torch.ones(len(a), 1, device="cuda"), torch.ones(1, len(b), device="cuda")
    if "blocks" in work:
        groups = a.shape[1] // 128
        shapes = (groups, len(a)), (len(b) // 128, groups)
        scales = tuple(torch.ones(shape, device="cuda").T for shape in shapes)

    def make() -> Callable[[], Any]:
        own = b.clone().T
        if a.dtype == torch.int8:
            return lambda: torch._int_mm(a, own)
        return lambda: torch._scaled_mm(
            a, own, *scales, out_dtype=torch.bfloat16, use_fast_accum="fast" in work
        )

    return make


def _fastest(products: list[Product], reference: Any, tolerance: float, size: int) -> float:
    def measure(product: Product) -> float:
        calls = [product() for _ in range(math.ceil(200e6 / size))]
        error = (calls[0]().float() - reference).norm() / reference.norm()
        if not error < tolerance:
            raise AssertionError(f"The peer's relative error is {error:.3g}.")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for call in calls * 9:
                call()
            torch.cuda.synchronize()
        kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        times = [e.device_time for e in sorted(kernels, key=lambda e: e.time_range.start)]
        rounds = torch.tensor(times).tensor_split(9)
        return statistics.median(float(each.sum()) for each in rounds) / len(calls)

    return min(map(measure, products))
