"""The peak memory and CPU time of importing large checkpoints, each in a fresh process, on Linux.

python benchmarks/imports.py --gigabytes 0.5 2
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import numpy as np
from safetensors.numpy import save_file

import jaxquant as jq

OUT, IN, GROUP = 14336, 4096, 128  # The largest layer of an 8B Llama.
GGUF_KINDS = ["Q4_0", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
METHODS = ["gptq", "awq", "compressed-tensors", "bitsandbytes"]


class Cost(NamedTuple):
    """`peak` is the most that the process held beyond what it had before, in bytes."""

    result: int
    peak: int
    seconds: float


def _random(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    # Bytes below 64 make finite floats, wherever a block has those.
    size = (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize)
    return np.random.default_rng(0).integers(64, size=size, dtype=np.uint8).view(dtype)


def _layer(method: str) -> dict[str, np.ndarray]:
    groups = IN // GROUP
    if method == "compressed-tensors":
        return {
            "weight_packed": _random((OUT, IN // 8), np.int32),
            "weight_scale": _random((OUT, groups), np.float16),
            "weight_shape": np.array([OUT, IN]),
        }
    if method == "bitsandbytes":
        state = {"shape": [OUT, IN], "dtype": "bfloat16", "blocksize": 64}
        state |= {"nested_blocksize": 256, "nested_offset": 0.1}
        return {
            "weight": _random((OUT * IN // 2, 1), np.uint8),
            "weight.absmax": _random((OUT * IN // 64,), np.uint8),
            "weight.quant_map": np.linspace(-1, 1, 16, dtype=np.float32),
            "weight.nested_absmax": np.ones(OUT * IN // 64 // 256, np.float32),
            "weight.nested_quant_map": np.linspace(-1, 1, 256, dtype=np.float32),
            "weight.quant_state.bitsandbytes__nf4": np.array(bytearray(json.dumps(state), "ascii")),
        }
    return {
        "qweight": _random((IN // 8, OUT) if method == "gptq" else (IN, OUT // 8), np.int32),
        "qzeros": _random((groups, OUT // 8), np.int32),
        "scales": _random((groups, OUT), np.float16),
    }


def write(folder: Path, kind: str, size: float) -> Path:
    """A checkpoint of about `size` bytes. Returns its one file of weights."""
    if kind in METHODS:
        layer = _layer(kind)
        count = round(size / sum(array.nbytes for array in layer.values()))
        tensors = {f"{i}.{name}": array for i in range(count) for name, array in layer.items()}
        save_file(tensors, path := folder / "model.safetensors")
        group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}
        config = {"quant_method": kind, "bits": 4, "group_size": GROUP, "config_groups": {0: group}}
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        return path
    number = gguf.GGMLQuantizationType[kind]
    data = _random(gguf.quant_shape_to_byte_shape((OUT, IN), number), np.uint8)
    writer = gguf.GGUFWriter(path := folder / "model.gguf", "llama")
    for index in range(round(size / data.nbytes)):
        writer.add_tensor(str(index), data, raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _memory(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _load(path: Path) -> Cost:
    interop = jq.interop
    jax.numpy.ones(1).block_until_ready()  # What any JAX program holds is not the import's.
    before, start = _memory("VmRSS"), time.process_time()
    is_gguf = path.suffix == ".gguf"
    tensors = interop.load_gguf(path) if is_gguf else interop.load_huggingface(path.parent)
    result = sum(tensor.nbytes for tensor in jax.block_until_ready(tensors).values())
    return Cost(result, _memory("VmHWM") - before, time.process_time() - start)


def measure(kind: str, size: float) -> tuple[int, Cost]:
    """The size of the file, and what importing it costs."""
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder), kind, size)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return path.stat().st_size, pool.submit(_load, path).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", nargs="+", type=float, default=[2.0])
    kinds = GGUF_KINDS + METHODS
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    args = parser.parse_args()
    print("| Format | File, GB | Result / file | Peak / file | CPU, s | s / GB |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind in args.kinds:
        for gigabytes in args.gigabytes:
            size, (result, peak, seconds) = measure(kind, gigabytes * 1e9)
            cells = f"{size / 1e9:.2f} | {result / size:.2f} | {peak / size:.2f} | {seconds:.1f}"
            print(f"| {kind} | {cells} | {seconds / size * 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
