"""Loads a float Llama, quantizes it, and exports it for Transformers and vLLM, or for llama.cpp.

python examples/export_llama.py smollm2-w4a16
python examples/export_llama.py smollm2-w8a8 --recipe w8a8 --method rtn
python examples/export_llama.py smollm2-Q4_0.gguf
python examples/export_llama.py smollm2-Q8_0.gguf --recipe Q8_0 --method rtn
"""

import argparse
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import jax
import llama_command as command
import llama_gguf
import numpy as np
from evaluation_text import TextError
from flax import nnx
from llama import Llama
from llama_checkpoint import is_quantized, load_config, load_model
from llama_command import progress
from llama_files import CheckpointError, copy_tokenizer, fetch, read_json, reading

import jaxquant as jq

GGUF_BITS = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}
WINDOW = 512
READS_NO_DATA = ("rtn", "search", "hqq")


def end_globs(tied: bool) -> list[str]:
    """The paths of the table, and of any output layer that is not the table itself."""
    return ["embed_tokens/*"] if tied else ["embed_tokens/*", "lm_head/*"]


def gguf_rules(name: str, method: str, tied: bool) -> Mapping[str, jq.Recipe | None]:
    """The layers get the type `name`, and the table and the output layer get Q8_0."""
    if name.upper() not in GGUF_BITS:
        raise CheckpointError(f"For a GGUF file, --recipe is one of {', '.join(GGUF_BITS)}.")

    def recipe(bits: int, method: str) -> jq.Recipe:
        return jq.Recipe(f"int{bits}", group=32, scale_dtype="float16", method=method)

    ends = dict.fromkeys(end_globs(tied), recipe(8, "rtn"))
    return ends | {"**": recipe(GGUF_BITS[name.upper()], method)}


def windows(args: argparse.Namespace, vocab_size: int, longest: int) -> list[np.ndarray]:
    """Up to `args.tokens` tokens from the end of the text, as batches of one window."""
    text, name = command.text_of(args)
    tokens = command.tokenizer_of(args, vocab_size).encode(text).ids[-args.tokens :]
    if not (length := min(WINDOW, longest, len(tokens))):
        raise TextError(f"{name} is empty. Give a text like the model's real inputs.")
    starts = range(0, len(tokens) - length + 1, length)
    return [np.array([tokens[start : start + length]], np.int32) for start in starts]


def even_out_inputs(model: Llama, data: Sequence[np.ndarray]) -> None:
    """Moves the range of large input channels into the weights, and leaves the results as they are.

    The method "smoothquant" finds a factor for each channel, and keeps it as an input transform,
    which no export holds. Here the norm or the layer that makes that channel takes it over.
    """
    recipe = jq.Recipe.named("w8a8", method="smoothquant")
    fitted: Any = jq.nnx.quantize_model(model, {"layers/*": recipe}, data=data).layers
    block: Any = model.layers
    for source, readers in [
        (block.input_layernorm, ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        (block.post_attention_layernorm, ["mlp.gate_proj", "mlp.up_proj"]),
        (block.mlp.up_proj, ["mlp.down_proj"]),
    ]:
        found = [attrgetter(name)(fitted).kernel[...].input_transform.scale for name in readers]
        factor = np.exp(np.log(found).mean(0))  # Its shape is (layers, inputs, 1).
        changes = [(attrgetter(name)(block).kernel, 1 / factor) for name in readers]
        for own in jax.tree.leaves(nnx.state(source), lambda node: isinstance(node, nnx.Param)):
            changes.append((own, factor.mT if own.ndim == 3 else factor[..., 0]))
        for weight, gain in changes:
            weight[...] = (weight[...] * gain).astype(weight.dtype)


def checkpoint_name(name: str) -> str:
    return name if name.startswith("lm_head.") else f"model.{name}"


def export(args: argparse.Namespace) -> Llama:
    """Writes `args.output`, and returns the quantized model."""
    # Whatever can be refused is read before the weights, which are slow to download.
    if llama_gguf.is_gguf(args.model):
        raise CheckpointError(f"{args.model} is a GGUF file. Give the checkpoint it was made from.")
    config, output = load_config(args.model), Path(args.output).expanduser()
    tokenizer, to_gguf = args.tokenizer or args.model, llama_gguf.is_gguf(output)
    command.tokenizer_of(args, config.vocab_size)
    source = Path(args.model).expanduser()
    if source.exists() and output.exists() and output.samefile(source):
        raise CheckpointError(f"The export would replace {args.model}. Give another place for it.")
    with reading():
        if to_gguf:
            metadata = llama_gguf.metadata_of(tokenizer, config)
            rules = gguf_rules(args.recipe or "Q4_0", args.method, config.tie_word_embeddings)
        else:
            settings = read_json(fetch(args.model, ["config.json"]) / "config.json")
            rules = {"*": jq.Recipe.named(args.recipe or "w4a16", method=args.method)}
    if args.float_table:
        ends = dict.fromkeys(end_globs(config.tie_word_embeddings))
        rules = ends | {glob: recipe for glob, recipe in rules.items() if glob not in ends}
    smooths = args.smooth and any(r and r.activations == "int8" for r in rules.values())
    data = None
    if smooths or args.method not in READS_NO_DATA:
        data = windows(args, config.vocab_size, config.max_position_embeddings)

    progress(f"Loading {args.model}")
    model = load_model(args.model, dtype=command.default_dtype(), scan=True)
    if is_quantized(model):
        command.refuse_recipe(args)
    else:
        if smooths and data:
            progress("Evening out the layers' inputs")
            even_out_inputs(model, data)
        progress(f"Quantizing by {args.method}")
        model = jq.nnx.quantize_model(model, rules, data=data)

    progress(f"Writing {output}")
    with reading():
        if to_gguf:
            jq.interop.save_gguf(output, llama_gguf.tensors_of(model), metadata=metadata)
        else:
            weights = jq.interop.state_dict(model, rename=checkpoint_name, stacked="layers")
            jq.interop.save_huggingface(output, weights, config=settings)
            copy_tokenizer(tokenizer, output)
    return model


def how_to_run(output: str) -> str:
    if llama_gguf.is_gguf(output):
        return f"Wrote {output}. Run it with: llama-cli -m {output}"
    return f"Wrote {output}. Open it with: AutoModelForCausalLM.from_pretrained({output!r})"


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = command.new_parser(__doc__, "calibrate on")
    parser.add_argument("output", help="a folder, or a .gguf file")
    parser.add_argument(
        "--recipe",
        metavar="NAME",
        help=f"a named recipe (default: w4a16), or for GGUF one of {', '.join(GGUF_BITS)} "
        "(default: Q4_0)",
    )
    parser.add_argument(
        "--method",
        type=command.method_name,
        default="gptq",
        metavar="NAME",
        help="how codes are chosen (default: %(default)s)",
    )
    parser.add_argument(
        "--float-table",
        action="store_true",
        help="keep the table and the output layer float, which vLLM needs",
    )
    parser.add_argument(
        "--no-smoothing",
        action="store_false",
        dest="smooth",
        help="for int8 activations, leave the ranges of the layers' inputs as they are",
    )
    command.add_count(parser, "--tokens", "tokens to calibrate on", 4096)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)

    def script() -> str:
        export(args)
        return how_to_run(args.output)

    command.run(script)


if __name__ == "__main__":
    main()
