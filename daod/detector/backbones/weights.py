"""Locating a backbone's pretrained weights, in a local file or on the Hugging Face hub."""

from pathlib import Path

import msgspec

from daod.detector.backbones.dinov2 import TIMM_NAME
from daod.detector.backbones.timm_registry import TIMM_PREFIX, get_pretrained_config
from daod.utils.errors import UserError

_HUB_FILENAME = "model.safetensors"
_SAFETENSORS_HEADER_OFFSET = 8  # the JSON header follows its 64-bit length


class WeightsSource(msgspec.Struct, frozen=True, kw_only=True):
    """The origin of a backbone's pretrained weights."""

    backbone: str
    weights: str  # the setting: "imagenet", or the path of a local file
    repository: str = ""  # on the hub; empty for a local file
    revision: str = ""  # the commit hash in that repository


def get_timm_name(backbone: str) -> str:
    """Return timm's name for the pretrained model of `backbone`."""
    if backbone.startswith(TIMM_PREFIX):
        return backbone.removeprefix(TIMM_PREFIX)
    return TIMM_NAME if backbone == "dinov2" else f"{backbone}.tv_in1k"


def get_hub_repository(backbone: str) -> str:
    """Return the hub repository with the pretrained weights of `backbone`, or "" if it has none."""
    if backbone.startswith(TIMM_PREFIX):
        return get_pretrained_config(get_timm_name(backbone)).hf_hub_id or ""
    return "" if backbone == "tiny" else f"timm/{get_timm_name(backbone)}"


def is_safetensors_file(path: Path) -> bool:
    """Test the content of `path`, since a blob in the Hugging Face cache has no suffix."""
    with path.open("rb") as file:
        file.seek(_SAFETENSORS_HEADER_OFFSET)
        return file.read(1) == b"{"


def resolve_weights(
    backbone: str, weights: str, *, revision: str = "", option: str = "--weights FILE"
) -> tuple[WeightsSource, Path]:
    """Locate pretrained weights. The hub is contacted only for a file that is not cached.

    Args:
        backbone: a `DetectorConfig.backbone`.
        weights: "imagenet", or the path of a local file.
        revision: the hub commit to use. By default it is the cached one, or else the latest.
        option: how the user passes a local file, for error messages.

    Returns:
        The origin of the weights, and their local file.
    """
    if backbone == "tiny":
        raise UserError("tiny-fpn has no pretrained weights. Pass --weights random.")
    if weights != "imagenet":
        if not Path(weights).is_file():
            raise UserError(
                f"The weights file {weights} does not exist. Pass an existing one as {option}. "
                "--weights also takes imagenet or random."
            )
        return WeightsSource(backbone=backbone, weights=weights), Path(weights)

    import huggingface_hub

    repository = get_hub_repository(backbone)
    if not repository:
        raise UserError(
            f"{backbone} has no pretrained weights on the Hugging Face hub. Pass a local file as "
            f"{option}, or pass --weights random."
        )
    path = huggingface_hub.try_to_load_from_cache(
        repository, _HUB_FILENAME, revision=revision or None
    )
    if not isinstance(path, str):
        try:
            path = huggingface_hub.hf_hub_download(
                repository, _HUB_FILENAME, revision=revision or None
            )
        except Exception as error:  # the hub client and its HTTP library share no error type
            raise UserError(
                f"Could not download the pretrained weights of {backbone} "
                f"({type(error).__name__}), and they are not cached. Download {_HUB_FILENAME} from "
                f"https://huggingface.co/{repository} and pass it as {option}."
            ) from error
    file = Path(path)  # snapshots/COMMIT/FILENAME in the cache
    source = WeightsSource(
        backbone=backbone, weights=weights, repository=repository, revision=file.parent.name
    )
    return source, file
