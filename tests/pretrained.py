"""Real weights and data for the tests. `python -m tests.pretrained` downloads the models."""

import os
from pathlib import Path

import pytest

SMOLVLM = 'HuggingFaceTB/SmolVLM-256M-Instruct'
OTHER_SMOLVLMS = [
    'HuggingFaceTB/SmolVLM-500M-Instruct',
    'HuggingFaceTB/SmolVLM2-256M-Video-Instruct',
]
"""Tested where `hf download` has fetched them."""
SMOLLM = 'HuggingFaceTB/SmolLM2-135M-Instruct'
DINOV2 = 'facebook/dinov2-small'
DETR = 'facebook/detr-resnet-50'

_TEXT = ['generation_config', 'special_tokens_map', 'tokenizer', 'tokenizer_config']
_JSON_FILES = {
    SMOLVLM: [*_TEXT, 'added_tokens', 'chat_template', 'preprocessor_config', 'processor_config'],
    SMOLLM: _TEXT,
    DINOV2: ['preprocessor_config'],
    DETR: ['preprocessor_config'],
}


def downloaded(name):
    """The model's local folder. Tests never download."""
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(name, 'model.safetensors')
    if not isinstance(weights, str) and name in OTHER_SMOLVLMS:
        pytest.skip(f'optional; run: hf download {name}')
    if not isinstance(weights, str):
        absent(f'{name} is not downloaded; run: python -m tests.pretrained')
    return str(Path(weights).parent)


def real_data(name):
    folder = Path(os.environ.get('HOPMM_DATA', 'data'), name)
    if not folder.is_dir():
        absent(f'{folder} is absent; set HOPMM_DATA')
    return folder


def absent(reason):
    (pytest.fail if os.environ.get('CI') else pytest.skip)(reason)


if __name__ == '__main__':
    from huggingface_hub import hf_hub_download

    # By name, as hopmm asks for them: a mirror may serve a model's files and not list them.
    for model, names in _JSON_FILES.items():
        for filename in ['model.safetensors', 'config.json', *(f'{name}.json' for name in names)]:
            hf_hub_download(model, filename)
