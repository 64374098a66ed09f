"""Builds HoP in bf16 from a true-size LLaVA-1.5-7B of random weights, and measures peak memory.

It needs 20 GB of memory, and 15 GB of disk in FOLDER, where the checkpoint is kept.
"""

import json
from argparse import ArgumentParser
from pathlib import Path
from time import perf_counter

import torch
from safetensors.torch import save_file
from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig

from benchmarking.processes import host_bytes, in_new_process
from benchmarking.true_size import shipped_architectures, without_weights
from hopmm import HoPInferencer
from hopmm.analysis.hollow import build_hollow
from hopmm.config.loading import load_config
from hopmm.models.llms.templates import build_byte_tokenizer
from hopmm.models.pretrained.hub import LLAVA

CONFIG = 'hop_llava-1.5-7b_lingoqa'
SHARD_BYTES = 5e9  # as on the hub
PREFIXES = {
    'encoder.tower.model': 'vision_tower.',
    'adapter.projector.model': 'multi_modal_projector.',
    'llm.lm.model': 'language_model.',
}


def write_checkpoint(folder: Path) -> None:
    model, noise = (
        build_hollow(without_weights(load_config(CONFIG).model)),
        (0.02 * torch.randn(2**28)).half(),
    )
    shards: list[dict[str, torch.Tensor]] = [{}]
    for path, prefix in PREFIXES.items():
        for name, weight in model.get_submodule(path).state_dict().items():
            if sum(tensor.nbytes for tensor in shards[-1].values()) > SHARD_BYTES:
                shards.append({})
            start = int(torch.randint(len(noise) - weight.numel(), ()))
            values = noise[start : start + weight.numel()].view(weight.shape)
            shards[-1][prefix + name] = (
                values + 1 if 'norm' in name and 'weight' in name else values
            )
    parts = shipped_architectures()[LLAVA]
    tower, text = (parts[kind]['architecture'] for kind in ('encoder', 'llm'))
    config = LlavaConfig(vision_config=CLIPVisionConfig(**tower), text_config=LlamaConfig(**text))
    config.save_pretrained(folder)
    build_byte_tokenizer().save_pretrained(folder)
    files = {}
    for number, shard in enumerate(shards):
        files.update(dict.fromkeys(shard, f'model-{number}.safetensors'))
        save_file({k: v.clone() for k, v in shard.items()}, folder / f'model-{number}.safetensors')
    (folder / 'model.safetensors.index.json').write_text(json.dumps({'weight_map': files}))


def measure(folder: Path) -> None:
    cfg = load_config(CONFIG, {'precision': 'bf16'})
    cfg.model = without_weights(cfg.model)
    for part in ('encoder', 'adapter', 'llm'):
        cfg.model[part] = {'type': cfg.model[part].type, 'pretrained': str(folder)}
    imports, start = host_bytes() / 1e9, perf_counter()
    weights = 2 * sum(weight.numel() for weight in HoPInferencer(cfg).model.parameters()) / 1e9
    peak = host_bytes() / 1e9
    print(f'Built in {perf_counter() - start:.0f} s. Weights in bf16: {weights:.2f} GB.')
    print(f'Peak: {peak:.2f} GB, {peak / weights:.3f} times that (imports: {imports:.2f})')


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('folder', type=Path)
    folder = parser.parse_args().folder
    if not (folder / 'model.safetensors.index.json').is_file():
        in_new_process(write_checkpoint, folder)
    measure(folder)
