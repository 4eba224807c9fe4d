"""The hyper-parameter `weights`: a file with a network's first weights, as other programs save one.

Each tensor of the network must be in the file, and each tensor of the file must be used or known to be spare.
"""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from domainbed_sharp.errors import UserError
from domainbed_sharp.state.weights import read_safely
from domainbed_sharp.store.warnings import listed

_NOT_LOADED = ("num_batches_tracked", "quick_gelu")
# Classifiers, what only pretraining uses, and tables and sizes that a network works out for itself.
_SPARE = re.compile(
    r"(fc|classifier|last_linear|aux_?logits|(\w+_)?head(s|_dist)?|decoder\w*)\..*|mask_token|decoder_pos_embed"
    r"|(.*\.)?(num_batches_tracked|quick_gelu|position_ids|relative_position_index|relative_coords_table|attn_mask)"
    r"|input_resolution|context_length|vocab_size",
    re.IGNORECASE,
)
# Beside the network: the state of its training, a head, or the other parts of one of DomainBed's algorithms.
_BESIDE = re.compile(
    r"(.*\.)?(\w*(optim|schedul|scaler|rng|loss|criterion|head)\w*|opt|fc|classifier|model_dict)(\..*)?", re.IGNORECASE
)


def file_and_part(weights: str) -> tuple[Path, str]:
    """`FILE#PART` names one of several networks in a file."""
    file, mark, part = weights.rpartition("#")
    return (Path(file), part) if mark and not Path(weights).is_file() else (Path(weights), "")


def read_weights(weights: str) -> dict[str, Tensor]:
    """The file's tensors. The keys of the dictionaries that they lie in are put before their names."""
    path, part = file_and_part(weights)
    if not path.is_file():
        raise UserError(f"The hyper-parameter weights names {path}, and there is no such file.")
    tensors = dict(_flattened(_read(path)))
    if not tensors:
        raise UserError(f"{path} holds no state dict. Write it with torch.save(model.state_dict(), ...).")
    chosen = {name: value for name, value in tensors.items() if not part or name.startswith(f"{part}.")}
    if not chosen:
        parts = dict.fromkeys(name.partition(".")[0] for name in tensors)
        raise UserError(f"{path} has no part {part!r:.80}. Its parts are {listed(parts)}.")
    return chosen


def _read(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        is_script = zipfile.is_zipfile(path) and _has_code(path)
    except Exception as error:
        raise UserError(f"{path} is damaged, or not what its name says. Copy it again.") from error
    if is_script:
        raise UserError(
            f"{path} is a TorchScript program, and loading it would run its code. If you trust it, write its weights "
            "to another file with torch.save(torch.jit.load(FILE).state_dict(), ...)."
        )
    return read_safely(path)


def _has_code(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _flattened(value: object, name: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and name:
        yield re.sub(r"(?<![^.])(module|_orig_mod)\.", "", name[:-1]), value
    elif isinstance(value, Mapping) and depth:
        for key, inner in value.items():
            yield from _flattened(inner, f"{name}{key}.", depth - 1)


@torch.no_grad()
def load_into(network: nn.Module, state: dict[str, Tensor], n_classes: int = 0) -> dict[str, Tensor]:
    """Load the tensors, whose names may share a prefix such as "visual.". Returns those that are not the network's."""
    own = {name: value for name, value in network.state_dict().items() if not name.endswith(_NOT_LOADED)}
    prefix, *copies = _prefixes(own, state)
    given = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    wide = [name for name, value in state.items() if name.endswith(".weight") and value.shape[:-1] == (n_classes,)]
    heads = tuple(name.removesuffix("weight") for name in wide if name.removeprefix(prefix).count(".") == 1)
    extra = [name for name in given if not (name in own or _SPARE.fullmatch(name) or (prefix + name).startswith(heads))]
    if missing := [name for name in own if name not in given]:
        instead = f", and has {listed(extra, most=3)}" if extra else ""
        raise UserError(
            f"The weights file lacks {listed(missing, most=3)}{instead}. Name the `backbone` that it was saved from."
        )
    if extra:
        raise UserError(
            f"The weights file has {listed(extra, most=3)}, which this `backbone` lacks, so it would be another "
            "network. Name the file's own backbone, or take out of the file what plays no part in its features."
        )
    known = (prefix, *copies, *(name.removesuffix("weight") for name in wide))
    beside = [name for name, value in state.items() if value.ndim and not name.startswith(known)]
    has_text_tower = any(name.endswith("logit_scale") for name in state)
    if (unused := [name for name in beside if not _BESIDE.fullmatch(name)]) and not has_text_tower:
        raise UserError(
            f"Beside the network, the weights file has {listed(unused, most=3)}, which would be left out. If that is "
            f'right, name the network\'s part after the path, as in "FILE#{prefix[:-1]}".'
        )
    if "pos_embed" in own:
        given["pos_embed"] = _for_this_size(given["pos_embed"], network)
    if odd := [name for name, value in own.items() if given[name].shape != value.shape]:
        shapes = f"{tuple(given[odd[0]].shape)}, where the network has {tuple(own[odd[0]].shape)}"
        raise UserError(
            f"In the weights file {odd[0]} has the shape {shapes}. Check the backbone, image_size and the classes."
        )
    for name, value in own.items():
        value.copy_(given[name])
    return {name: value for name, value in state.items() if name.removeprefix(prefix) not in own}


def _prefixes(own: dict[str, Tensor], state: dict[str, Tensor]) -> list[str]:
    """Find the prefix behind which the file has most of the network. Several that have all of it must be copies."""
    last = next(reversed(own), "")
    ends = {next(iter(own), ""), last}
    found = sorted({name.removesuffix(end) for end in ends for name in state if f".{name}".endswith(f".{end}")})
    counts = {prefix: sum(prefix + name in state for name in own) for prefix in sorted(found, key=len)}
    whole = [prefix for prefix, count in counts.items() if count == len(own)]
    for other in whole[1:]:
        if not all(state[whole[0] + name].equal(state[other + name]) for name in own):
            parts = [prefix.rstrip(".") or "its top level" for prefix in whole]
            raise UserError(
                f"The weights file holds several such networks: {listed(parts)}. Choose one by adding it to the "
                f'path, as in "FILE#{parts[-1]}".'
            )
    return whole or [max(counts, key=counts.__getitem__, default="")]


def _for_this_size(positions: Tensor, network: nn.Module) -> Tensor:
    """A timm transformer's position embedding, resampled to its size as timm does for its own checkpoints."""
    from timm.layers import resample_abs_pos_embed
    from timm.models import VisionTransformer

    if not isinstance(network, VisionTransformer) or positions.ndim != 3:
        return positions
    leading = 0 if network.no_embed_class else network.num_prefix_tokens
    count, grid = positions.shape[1] - leading, network.patch_embed.grid_size
    if count == math.prod(grid) or math.isqrt(count) ** 2 != count:
        return positions
    return resample_abs_pos_embed(positions, list(grid), num_prefix_tokens=leading, antialias=True)
