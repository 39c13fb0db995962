"""The method "mxfp4", in which gpt-oss stores its stacks of experts."""

from collections.abc import Iterator

from jaxquant.interop._hf import float_codes
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.sharded_files import Shards, StoredWeight


def weights(config: Config, shards: Shards) -> Iterator[StoredWeight]:
    """Find the stacks, whose codes are (experts, out, groups, 16). `config` says nothing more."""
    for codes in [name for name in shards.files if name.endswith("_blocks")]:
        if (shape := shards.describe(codes).shape)[3:] != (16,):
            raise shards.error(
                codes, f"has shape {shape}, and should be (experts, out, groups, 16)"
            )
        name = codes.removesuffix("_blocks")
        yield float_codes.stored_weight(
            shards,
            name,
            bits=4,
            block=(1, 32),
            scale=f"{name}_scales",
            scale_dtypes=float_codes.POWERS_OF_TWO,
            codes=codes,
        )
