"""Has the tools that take a whole model write tiny checkpoints, as `make_fixtures.py` does.

    python tests/interop/make_model_fixtures.py FOLDER [TOOL ...]

`fixtures/` came from transformers 5.27.1, nvidia-modelopt 0.49.0 and auto-round 0.16.1, on a CPU.
`mxfp4` also needs triton, and `gpt_oss_triton_kernels` from huggingface/kernels-community.
"""

import copy
import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "architectures": ["LlamaForCausalLM"]}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).eval()


def keep(source, folder, expected, floats):
    """Keeps a tool's files. Its dequantized weights must be near the `floats` that it was given."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "hf_quant_config.json", "model.safetensors"):
        for path in Path(source).rglob(name):
            shutil.copyfile(path, folder / name)
    for name in expected.keys() & floats.keys():
        assert (expected[name] - floats[name]).norm() < 0.4 * floats[name].norm(), name
    arrays = {name: tensor.detach().float().numpy() for name, tensor in expected.items()}
    np.savez_compressed(folder / "expected.npz", **arrays)


def keep_tensors(folder, config, tensors, expected, floats):
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"dtype": "float32", "quantization_config": config.to_dict()}
        Path(scratch, "config.json").write_text(json.dumps(settings, indent=1) + "\n")
        save_file({k: v.contiguous() for k, v in tensors.items()}, f"{scratch}/model.safetensors")
        keep(scratch, folder, expected, floats)


def fp8(root):
    """The steps that transformers takes when it loads and saves, which as a whole need a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for folder, tile, form in (("fp8", 128, "float"), ("fp8_ue8m0", 16, "ue8m0")):
        config = transformers.FineGrainedFP8Config(weight_block_size=(tile, tile), scale_fmt=form)
        owner = SimpleNamespace(quantization_config=config)
        shapes = {"proj.weight": (2 * tile, 2 * tile)}
        shapes |= {"experts.down_proj": (2, 16, 48)} if tile == 16 else {}
        floats = {}
        for name, (*stack, rows, columns) in shapes.items():
            # Each tile has a size of its own, and few values, which keep the files small.
            sizes = torch.rand(*stack, rows // tile, columns // tile) + 0.1
            sizes = sizes.repeat_interleave(tile, -1).repeat_interleave(tile, -2)
            floats[name] = sizes * torch.randint(-2, 3, sizes.shape)
        tensors, reader = Fp8Quantize(owner).convert(floats), Fp8Dequantize(owner)
        expected = {
            name: reader._dequantize_one(tensors[name], tensors[f"{name}_scale_inv"], torch.float32)
            for name in floats
        }
        keep_tensors(root / folder, config, tensors, expected, floats)


def mxfp4(root):
    """The quantizer and the reader that transformers calls. Its saving of them needs a GPU."""
    import gpt_oss_triton_kernels.numerics_details.mxfp
    from transformers.integrations import mxfp4

    floats = {
        "experts.gate_up_proj": torch.randn(2, 64, 24),
        "experts.down_proj": torch.randn(2, 32, 32),
    }
    tensors, expected = {}, {}
    for name, weight in floats.items():
        codes, scales = (a.mT for a in mxfp4.quantize_to_mxfp4(weight, gpt_oss_triton_kernels))
        codes = codes.reshape(*scales.shape, -1)
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        expected[name] = mxfp4.convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    keep_tensors(root / "mxfp4", transformers.Mxfp4Config(), tensors, expected, floats)


def modelopt(root):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    tiles = copy.deepcopy(mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG)
    for rule in tiles["quant_cfg"]:
        if "block_sizes" in (rule.get("cfg") or {}):
            rule["cfg"]["block_sizes"] = {-1: 16, -2: 16}
    parts = {
        "q_proj": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "k_proj": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "v_proj": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "o_proj": mtq.MXFP8_DEFAULT_CFG,
        "gate_proj": mtq.MXFP4_DEFAULT_CFG,
        "up_proj": mtq.MXFP4_DEFAULT_CFG,
        "down_proj": tiles,
    }
    rules = [{"quantizer_name": "*", "enable": False}] + [
        rule | {"quantizer_name": f"*{layer}.{rule['quantizer_name'][1:]}"}
        for layer, config in parts.items()
        for rule in config["quant_cfg"]
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer")
    ]
    configs = {"fp8": mtq.FP8_DEFAULT_CFG, "nvfp4": mtq.NVFP4_DEFAULT_CFG}
    for kind, config in (configs | {"mixed": {"quant_cfg": rules, "algorithm": "max"}}).items():
        model = tiny_llama()
        floats = copy.deepcopy(model.state_dict())
        mtq.quantize(model, config, lambda model: model(torch.arange(8)[None]))
        expected = {}
        if kind != "nvfp4":  # The layer's own forward pass quantizes its inputs too.
            x = torch.randn(1, 4, 32)
            expected = {"x": x, "y": model.model.layers[0].self_attn.q_proj(x)}
        with tempfile.TemporaryDirectory() as scratch:
            export_hf_checkpoint(model, export_dir=scratch)
            tensors = load_file(f"{scratch}/model.safetensors")
            for name in (name for name in tensors if f"{name}_scale" in tensors):
                expected[name] = modelopt_values(tensors, name, floats[name].shape)
            keep(scratch, root / f"modelopt_{kind}", expected, floats)


def modelopt_values(tensors, name, shape):
    from modelopt.torch.quantization import qtensor

    codes, scale = tensors[name], tensors[f"{name}_scale"]
    kind, options = qtensor.FP8QTensor, {}
    if f"{name}_scale_2" in tensors:
        kind = qtensor.NVFP4QTensor
        options = {"double_scale": tensors[f"{name}_scale_2"], "block_sizes": {-1: 16}}
    elif scale.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
        options = {"block_sizes": {-1: 32}}
        scale = scale.reshape(-1, 1) if codes.dtype == torch.uint8 else scale
    elif scale.ndim == 4:
        scale, options = scale.squeeze(), {"block_sizes": {-1: 16, -2: 16}}
    else:
        scale = scale.reshape(-1, 1)
    return kind(shape, torch.float32, codes).dequantize(torch.float32, scale=scale, **options)


def auto_round(root):
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    widths = {"q_proj": 2, "k_proj": 3, "v_proj": 8, "gate_proj": 5, "up_proj": 6, "down_proj": 7}
    mixed = {"group_size": 32, "layer_config": {k: {"bits": n} for k, n in widths.items()}}
    cases = {
        "gptq": mixed,
        "awq": {"group_size": 32, "sym": False},
        "plain": {"group_size": 32, "sym": False, "bits": 3},
        "mx": {"scheme": "MXFP4", "layer_config": {"down_proj": "MXFP8"}},
        "nvfp4": {
            "scheme": "NVFP4",
            "dataset": [torch.arange(8)[None]],
            "nsamples": 1,
            "seqlen": 8,
        },
    }

    def tool(options):
        settings = {"iters": 0, "disable_opt_rtn": True, "amp": False, **copy.deepcopy(options)}
        return AutoRound(tiny_llama(), tokenizer, **settings)

    for kind, options in cases.items():
        # These are the rounded weights, which a second run then packs.
        rounded = tool(options).quantize()[0].named_modules()
        layers = {f"{n}.weight": m for n, m in rounded if n.endswith("proj")}
        expected = {n: getattr(m, "orig_layer", m).weight for n, m in layers.items()}
        with tempfile.TemporaryDirectory() as scratch:
            tool(options).quantize_and_save(scratch, format="auto_round")
            keep(scratch, root / f"auto_round_{kind}", expected, tiny_llama().state_dict())


if __name__ == "__main__":
    tools = {tool.__name__: tool for tool in (fp8, mxfp4, modelopt, auto_round)}
    for name in sys.argv[2:] or tools:
        torch.manual_seed(0)
        tools[name](Path(sys.argv[1]))
