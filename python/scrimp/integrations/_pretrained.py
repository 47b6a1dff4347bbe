"""Loads a model of transformers' straight into offloaded weights, and saves it from them.

transformers still does the loading, so its renamings, conversions, ties and dtypes all apply. It is
given a state dict of tensors that go from their files to the swap when it asks for them.
"""

import contextlib
import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.hub import cached_file

from scrimp import _torch_private
from scrimp._swap.port import Place
from scrimp._swap.tensor import is_offloaded
from scrimp.memory._files import WEIGHT_FILES, File, mapped_weights, shard_names
from scrimp.memory._weights import Offloader

_SMALLEST_SHARD = 64 << 20
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# Each of these places or reads the weights in a way of its own.
_REFUSED = (
    "device_map",
    "distributed_config",
    "gguf_file",
    "offload_folder",
    "quantization_config",
    "state_dict",
    "tp_plan",
)


class _InFile(Tensor):
    """A mapped tensor, whose `to` gives an offloaded copy."""

    offloader: Offloader
    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    def __getitem__(self, index: Any) -> Tensor:
        return self if index is ... else super().__getitem__(index)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        dtype = torch.empty(0, dtype=self.dtype).to(*args, **kwargs).dtype
        return self.offloader.copied(self.as_subclass(Tensor), dtype)


def from_pretrained(
    model_class: Any,
    name: File,
    to: Place,
    device: torch.device | str | None = None,
    **options: Any,
) -> Any:
    """As `offload_weights(model_class.from_pretrained(name), to, device)`, in far less memory.

    The weights pass through memory a few MiB at a time. Only those that transformers merges or
    splits as it loads, such as one layer's experts, are whole for a moment.

    Args:
        model_class: one of transformers', such as `AutoModelForCausalLM`.
        name: a model on the Hub, or a folder.
        to: a directory, or for a GPU "cpu".
        device: where the model computes; by default, the CPU.
        options: for `model_class.from_pretrained`, such as `dtype`.
    """
    if refused := [key for key in _REFUSED if options.get(key) is not None]:
        raise ValueError(f"{refused[0]} cannot be combined with offloaded weights; leave it out")
    offloader = Offloader(to, device)
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    path = _weight_file(
        name, options.pop("variant", None), options.pop("use_safetensors", None), hub
    )
    model_class, config = _class_and_config(model_class, name, hub, options)
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(f"{name} is quantized, and only plain weights can be offloaded")
    if "generation_config" not in options and model_class.can_generate():
        # Without that file, the model makes one from its config.
        with contextlib.suppress(OSError):
            options["generation_config"] = transformers.GenerationConfig.from_pretrained(
                name, **hub
            )
    saved = {key: value.as_subclass(_InFile) for key, value in mapped_weights(path).items()}
    for value in saved.values():
        value.offloader = offloader
    with offloader.following_new_parameters():
        result = model_class.from_pretrained(None, config=config, state_dict=saved, **options)
    model = result[0] if options.get("output_loading_info") else result
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.config is model.config:
            module.name_or_path = model.config.name_or_path = str(name)
    offloader.finish(model)
    return result


def shard_bytes(model: Any) -> int | None:
    """For an offloaded model, the size of the files to save it in. One is resident at a time."""
    params = model.parameters() if isinstance(model, transformers.PreTrainedModel) else ()
    sizes = [param.nbytes for param in params if is_offloaded(param)]
    return max(_SMALLEST_SHARD, *sizes) if sizes else None


def save_shards(model: Any, folder: Any, nbytes: int) -> None:
    # transformers would load an earlier save's single file in preference to the shards.
    for name in WEIGHT_FILES[:2]:
        Path(folder, name).unlink(missing_ok=True)
    model.save_pretrained(folder, max_shard_size=nbytes)


def _weight_file(
    name: File, variant: str | None, use_safetensors: bool | None, hub: dict[str, Any]
) -> Path:
    """Downloads it if need be, and all the shards if it is an index."""
    wanted = [file for file in WEIGHT_FILES if use_safetensors in (None, "safetensors" in file)]
    if variant:
        wanted = [f"{Path(file).stem}.{variant}{Path(file).suffix}" for file in wanted]
    failures = []
    for file in wanted:
        try:
            found = cached_file(name, file, **hub)
        except OSError as error:
            failures.append(error)
            continue
        if found is not None:
            for shard in shard_names(Path(found)) if file.endswith(".json") else ():
                cached_file(name, shard, **hub)
            return Path(found)
    raise FileNotFoundError(
        f"found none of {wanted} in {name}. For an adapter, load its base model and give that to "
        "peft"
    ) from next(iter(failures), None)


def _class_and_config(
    model_class: Any, name: File, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, Any]:
    """Takes from `options` those that the config uses up."""
    is_auto = not issubclass(model_class, transformers.PreTrainedModel)
    trust = {key: options[key] for key in ("trust_remote_code",) if key in options}
    config = options.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        reader = transformers.AutoConfig if is_auto else model_class.config_class
        # A config would take "auto" for its own dtype.
        dtypes = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
        config, unused = reader.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **options
        )
        unused.pop("name_or_path", None)
        options.clear()
        options.update(unused | dtypes)
    if not is_auto:
        return model_class, config
    # An Auto class cannot load a state dict, so it only chooses the class.
    with torch.device("meta"):
        example = model_class.from_config(copy.deepcopy(config), **trust)
    is_text_only = type(example.config) is not type(config)
    return type(example), config.get_text_config() if is_text_only else config
