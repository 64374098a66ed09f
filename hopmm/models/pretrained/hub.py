"""Reads a Hugging Face model's settings, by hub name or from a local folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, LlamaConfig, LlavaConfig, PretrainedConfig

from hopmm.errors import UserError, first_line
from hopmm.utils.compat.transformers_building import quiet_transformers
from hopmm.utils.compat.transformers_versions import for_this_version

SMOLVLM = 'HuggingFaceTB/SmolVLM-256M-Instruct'
LLAVA = 'llava-hf/llava-1.5-7b-hf'
CLIP = 'openai/clip-vit-large-patch14-336'
QWEN3_VL = 'Qwen/Qwen3-VL-2B-Instruct'

USE_BASE = 'give it as `model.base`, as in: hopmm train custom --cfg-options model.base=NAME'

LORA_CONFIG = 'adapter_config.json'

_VOCABULARIES = ('tokenizer.json', '*.model', 'vocab.*', '*.tiktoken', 'tekken.json')
_WEIGHT_FILES = ('.pth', '.pt', '.bin', '.safetensors')


class DownloadError(UserError):
    """The model is not a local folder, and cannot be downloaded from the Hub."""


def read_config(source: str) -> Any:
    """Reads a model's transformers config.

    The original LLaVA's config is converted to llava-hf's form, and keeps `mm_vision_tower`, which
    names its CLIP.
    """
    if is_weights_file(source):
        raise UserError(
            f'{source} holds weights alone; name the model that they belong to as `architecture`'
        )
    refuse_lora(Path(source))
    with reading(source), quiet_transformers():
        settings, _ = PretrainedConfig.get_config_dict(source)
        if (readable := for_this_version(settings)) != settings:
            return AutoConfig.for_model(**readable)
        if 'LlavaLlamaForCausalLM' not in (settings.get('architectures') or ()):
            return AutoConfig.from_pretrained(source, trust_remote_code=False)
        del settings['model_type'], settings['architectures']
        tower = settings.pop('mm_vision_tower', CLIP)
        return LlavaConfig(text_config=LlamaConfig(**settings), mm_vision_tower=tower)


def refuse_lora(folder: Path) -> None:
    """Refuses a folder that peft saved, where a whole model is needed."""
    if (folder / LORA_CONFIG).is_file() and not (folder / 'config.json').is_file():
        raise UserError(
            f"{folder} is a LoRA, without its base; merge the two with peft's merge_and_unload "
            'and give that folder, or train a config of that base with it as load_from'
        )


def read_tokenizer(source: str, loader: Any = AutoTokenizer) -> Any:
    """Reads a model's tokenizer, or with `AutoProcessor` the processor that holds it."""
    folder = Path(source)
    if not folder.is_dir() or any(any(folder.glob(name)) for name in _VOCABULARIES):
        with reading(source), quiet_transformers():
            loaded = loader.from_pretrained(source, trust_remote_code=False)
        # Without the files, transformers 5 may build a tokenizer of special tokens alone.
        tokenizer = getattr(loaded, 'tokenizer', loaded)
        is_tokenizer = hasattr(tokenizer, 'get_vocab')
        if not is_tokenizer or tokenizer.vocab_size > len(tokenizer.all_special_ids):
            return loaded
    raise UserError(
        f"{source}: the tokenizer's files, such as tokenizer.json, are missing; copy them from "
        'the original model'
    )


def read_architecture(
    source: str | None,
    architecture: Mapping | str | None,
    section: str | None = None,
    families: tuple[str, ...] = ('',),
) -> dict:
    """Reads the settings that a part's transformers config is built from.

    Args:
        source: The Hub id or folder of the weights, whose config is read by default.
        architecture: The settings themselves, or another model whose config is read instead.
        section: The sub-config to take if the config has it, such as `vision_config`.
        families: The `model_type` that is read must start with one of these.

    Returns:
        The settings, as a new dict that the caller may change.
    """
    if architecture is not None and not isinstance(architecture, str):
        return for_this_version(json.loads(json.dumps(architecture)))
    source = architecture or source
    if source is None:
        raise UserError('give `pretrained`, or `architecture` for random weights')
    config = read_config(source)
    if section == 'vision_config' and hasattr(config, 'mm_vision_tower'):
        try:
            config = read_config(config.mm_vision_tower)
        except UserError as error:
            raise type(error)(
                f'{source} has its mm_vision_tower at {config.mm_vision_tower}, which cannot be '
                'read; name that CLIP as `pretrained`, or as `architecture` if these files hold it'
            ) from error
    whole, config = config, getattr(config, section, config) if section else config
    if not config.model_type.startswith(families):
        if section and hasattr(whole, 'image_token_id'):
            raise UserError(f'{source} is a {whole.model_type} model; {USE_BASE}')
        raise UserError(
            f'{source} holds a {config.model_type} model, not {families[0]}; set `pretrained` too '
            '(to swap a type, add _delete_=True)'
        )
    return config.to_dict()


def is_weights_file(source: str) -> bool:
    return source.endswith(_WEIGHT_FILES) and not Path(source).is_dir()


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Turns any error in reading a model's files into a `UserError` that names `source`."""
    if is_weights_file(source) and not Path(source).is_file():
        raise UserError(f'{source}: no such file; download it, and give its path as `pretrained`')
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's HTTP client, and so its errors, vary by version
        if Path(source).exists() or type(error) in (ValueError, KeyError, ImportError):
            raise UserError(f'cannot read the model in {source}: {first_line(error)}') from error
        raise DownloadError(
            f'cannot download {source}, and it is no folder here: check the name and the '
            f'network ({first_line(error)})'
        ) from error
