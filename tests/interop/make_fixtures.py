"""Has each tool write a tiny checkpoint, with its own dequantized weights in `expected.npz`.

    python tests/interop/make_fixtures.py FOLDER [TOOL ...]

It needs PyTorch, transformers and the tools. `fixtures/` came from compressed-tensors 0.21.0
(0.17.0 for the padded one), bitsandbytes 0.50.2, auto-gptq 0.7.1, autoawq 0.2.7 (install these two
with --no-deps), and the llama-quantize of llama.cpp 3c585b3 with gguf 0.19.0.
"""

import importlib
import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

OUT, IN, GROUP = 32, 64, 32


def write(folder, config, tensors, expected):
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": config}, indent=1) + "\n"
    )
    save_file(
        {k: v.detach().contiguous() for k, v in tensors.items()}, folder / "model.safetensors"
    )
    expected = {f"{k}.weight": v.detach().float().numpy() for k, v in expected.items()}
    np.savez_compressed(folder / "expected.npz", **expected)


def compress(model, config):
    """Calibrates and compresses `model` in place, and returns the compressor."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    apply_quantization_config(model, config)
    for layer in model.modules():
        if not hasattr(layer, "weight_scale"):
            continue
        args, shape = layer.quantization_scheme.weights, layer.weight_scale.shape
        rows, columns = shape if len(shape) == 2 else (1, 1)
        blocks = layer.weight.data.reshape(rows, len(layer.weight) // rows, columns, -1)
        low, high, top = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            top = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scale, zero = calculate_qparams(low, high, args, global_scale=top)
        layer.weight_scale.data = scale.reshape(shape).to(layer.weight.dtype)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero.reshape(shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.25)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def compressed_tensors(folder):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import (
        QuantizationConfig,
        dequantize,
        preset_name_to_scheme,
    )

    grouped = {"strategy": "group", "group_size": GROUP}
    int8 = {"input_activations": {"strategy": "token", "dynamic": True}}
    fp8 = {"input_activations": {"type": "float", "strategy": "tensor"}}
    tiles = {"type": "float", "strategy": "block", "block_structure": [16, 32]}
    groups = {
        "int4": {"weights": {"num_bits": 4, **grouped}, "targets": ["Linear"]},
        "int4_affine": {"weights": {"num_bits": 4, "symmetric": False, **grouped}},
        "int4_bfloat16": {"weights": {"num_bits": 4, "strategy": "channel"}},
        "int3_affine": {"weights": {"num_bits": 3, "symmetric": False, **grouped}},
        "int8_packed": {"weights": {"strategy": "channel"}, "targets": ["re:.*8_packed$"]},
        "int8": {"weights": {"strategy": "channel"}, **int8},
        "int8_affine": {"weights": {"strategy": "tensor", "symmetric": False}, **int8},
        "fp8": {"weights": {"type": "float", "strategy": "channel"}, **fp8},
        "fp8_tensor": {"weights": {"type": "float", "strategy": "tensor"}, **fp8},
        "fp8_tiles": {"weights": tiles},
        "embed": {"weights": {"num_bits": 8, **grouped}, "targets": ["Embedding"]},
    }
    groups = {name: {"targets": [name], **group} for name, group in groups.items()}
    groups |= {name: preset_name_to_scheme(f"{name}A16", [name]) for name in ("nvfp4", "mxfp4")}
    model = torch.nn.ModuleDict({name: torch.nn.Linear(IN, OUT, bias=False) for name in groups})
    model.update({"embed": torch.nn.Embedding(OUT, IN), "head": torch.nn.Linear(IN, 2)})
    model["int4_bfloat16"].bfloat16()
    compressor = compress(model, QuantizationConfig(config_groups=groups, ignore=["head"]))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (folder / "config.json").write_text("{}")
    compressor.update_config(folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    expected = {name: layer.weight for name, layer in model.items()}
    # Decompressing rounds NVFP4's scales to bfloat16. These are the same steps in float32.
    expected["nvfp4"] = dequantize(
        unpack_fp4_from_uint8(tensors["nvfp4.weight_packed"], OUT, IN, torch.float32),
        tensors["nvfp4.weight_scale"].float(),
        args=groups["nvfp4"].weights,
        global_scale=tensors["nvfp4.weight_global_scale"],
    )
    write(folder, config, tensors, expected)


def compressed_alone(folder, groups):
    """Writes a layer for each of `groups`."""
    from compressed_tensors.quantization import QuantizationConfig

    model = torch.nn.ModuleDict({name: torch.nn.Linear(IN, OUT, bias=False) for name in groups})
    compressor = compress(model, QuantizationConfig(config_groups=groups))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (folder / "config.json").write_text("{}")
    compressor.update_config(folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    write(folder, config, tensors, {name: layer.weight for name, layer in model.items()})


def compressed_tensors_mxfp8(folder):
    from compressed_tensors.quantization import preset_name_to_scheme

    compressed_alone(folder, {"mxfp8": preset_name_to_scheme("MXFP8A16", ["mxfp8"])})


def compressed_tensors_padded(folder):
    """Run this one under a version before 0.18, which ends each word in spare bits."""
    grouped = {"strategy": "group", "group_size": GROUP}
    weights = {f"int{n}": {"num_bits": n, "symmetric": n > 5, **grouped} for n in (3, 5, 6, 7)}
    compressed_alone(folder, {k: {"targets": [k], "weights": w} for k, w in weights.items()})


def bitsandbytes(folder):
    import bitsandbytes as bnb
    from transformers import BitsAndBytesConfig

    nf4 = {"quant_type": "nf4", "compress_statistics": False, "blocksize": 64}
    layers = {
        "nf4": ((OUT, IN), torch.float32, nf4),
        # More than 256 scales, so that they fill more than one block of their own.
        "nf4_nested": (
            (136, IN),
            torch.float32,
            nf4 | {"compress_statistics": True, "blocksize": 32},
        ),
        "nf4_bfloat16": ((OUT, IN), torch.bfloat16, nf4 | {"quant_storage": torch.bfloat16}),
        "nf4_across_rows": ((OUT, IN), torch.float32, nf4 | {"blocksize": 128}),
        "nf4_odd": ((7, 33), torch.float32, nf4),
        "fp4": ((OUT, IN), torch.float32, nf4 | {"quant_type": "fp4"}),
    }
    model, expected = torch.nn.ModuleDict(), {}
    for name, (shape, dtype, options) in layers.items():
        layer = model[name] = bnb.nn.Linear4bit(*shape[::-1], bias=False)
        weight = torch.randn(shape, dtype=dtype)
        layer.weight = bnb.nn.Params4bit(weight, requires_grad=False, **options).to("cpu")
        expected[name] = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    layer = bnb.nn.Linear8bitLt(IN, OUT, bias=False, has_fp16_weights=False).to("cpu")
    model["int8"] = layer
    expected["int8"] = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    write(folder, config, model.state_dict(), expected)


def floats(folder):
    """The float checkpoint that the manual quantizes."""
    (folder / "config.json").write_text("{}\n")
    names = "attention.o_proj.weight", "mlp.up_proj.weight"
    save_file(
        {name: torch.randn(OUT, 128).bfloat16() for name in names}, folder / "model.safetensors"
    )


def packer(name):
    """A module without its packages' `__init__`, which need a GPU or an old transformers."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        spec = importlib.util.find_spec(package := ".".join(parts[:end]))
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def rounded_layer(bits, groups, lowest_zero):
    """A Linear that lies on its grid, with scales and zero points of shape (out, groups)."""
    shape = OUT, int(groups.max()) + 1
    scales = (0.01 + 0.01 * torch.rand(shape)).half().float()
    zeros = torch.randint(lowest_zero, 2**bits, shape).float()
    layer = torch.nn.Linear(IN, OUT, bias=False)
    layer.weight.data = scales[:, groups] * (torch.randint(2**bits, (OUT, IN)) - zeros[:, groups])
    return layer, scales, zeros


def gptq(folder):
    module = packer("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layers = {f"int{bits}": (bits, GROUP) for bits in (2, 3, 4, 8)}
    layers |= {"int4_ordered": (4, GROUP), "int4_channel": (4, -1), "int4_ragged": (4, 48)}
    tensors, expected = {}, {}
    for name, (bits, size) in layers.items():
        groups = torch.arange(IN, dtype=torch.int32) // (size if size > 0 else IN)
        if name in ("int4_ordered", "int4_ragged"):
            groups = groups[torch.randperm(IN)]
        packed = module.QuantLinear(bits, size, IN, OUT, bias=False, weight_dtype=torch.float32)
        packed.pack(*rounded_layer(bits, groups, lowest_zero=1), groups)
        expected[name] = packed(torch.eye(IN)).T
        tensors |= packed.state_dict(prefix=f"{name}.")
    # The form in which GPTQModel records layers that differ from the rest.
    dynamic = {
        f"+:{k}$": {"bits": b, "group_size": g} for k, (b, g) in layers.items() if k != "int4"
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
    write(folder, config | {"desc_act": True, "dynamic": dynamic}, tensors, expected)


def awq(folder):
    module = packer("awq.utils.packing_utils") and packer("awq.modules.linear.gemm")
    layer, scales, zeros = rounded_layer(4, torch.arange(IN) // GROUP, lowest_zero=0)
    packed = module.WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    weight = module.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP)
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    write(
        folder, config | {"zero_point": True}, packed.state_dict(prefix="int4."), {"int4": weight.T}
    )


def gguf(folder):
    """One tensor of each type that only llama.cpp can make. The tests dequantize it with gguf."""
    import gguf

    types = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(source := Path(scratch, "float.gguf"), "llama")
        writer.add_block_count(len(types))
        writer.add_context_length(64)
        writer.add_embedding_length(512)
        writer.add_head_count(4)
        writer.add_layer_norm_rms_eps(1e-5)
        for index in range(len(types)):
            weight = torch.randn(4, 512) * torch.rand(4, 16).repeat_interleave(32, 1)
            weight[0, :32], weight[1, :32], weight[2, :256] = 0, -0.5, 0  # Scales of zero.
            writer.add_tensor(f"blk.{index}.ffn_up.weight", weight.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        options = [w for i, name in enumerate(types) for w in ("--tensor-type", f"blk.{i}={name}")]
        subprocess.run(
            ["llama-quantize", *options, source, folder / "model.gguf", "Q8_0"], check=True
        )


if __name__ == "__main__":
    tools = {tool.__name__: tool for tool in (compressed_tensors, bitsandbytes, gptq, awq, gguf)}
    tools |= {
        tool.__name__: tool
        for tool in (compressed_tensors_mxfp8, compressed_tensors_padded, floats)
    }
    for name in sys.argv[2:] or tools:
        torch.manual_seed(0)
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        tools[name](folder)
