"""Saves the logits that Transformers gives for an export. `exports.py` runs this.

It is a program of its own because Transformers and the examples need different `tokenizers`.

python benchmarks/transformers_logits.py FOLDER TOKENS.npy LOGITS.npy [--float-activations]
"""

import sys

import numpy as np
import torch
from compressed_tensors.quantization import disable_quantization
from transformers import AutoModelForCausalLM


def main(folder: str, tokens: str, logits: str, *flags: str) -> None:
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    if any(found.values()):
        sys.exit(f"{folder} did not load whole: {found}")
    if "--float-activations" in flags:
        model.apply(disable_quantization)
    with torch.no_grad():
        np.save(logits, model(torch.from_numpy(np.load(tokens)).long()).logits.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
