"""Quantizes a model's LLM to 4 bits, and exports it."""

import os
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import kl_div
from tqdm import tqdm

from hopmm.apis.export.drafts import check_new_folder
from hopmm.apis.export.native import write_checked
from hopmm.apis.model_loading import load_model
from hopmm.datasets import QADataset
from hopmm.datasets.dataset import use_sampling
from hopmm.errors import UserError, import_extra, require_positive_int
from hopmm.models.llms.awq import group_for, linear_layers, quantize_layers, recording_inputs
from hopmm.models.llms.memory_saving import make_plain
from hopmm.models.llms.transformers_lm import TransformersLM
from hopmm.utils.files import locked_output

_TOKENS = 512  # calibration tokens for each layer's AWQ search


@torch.no_grad()
def quantize(
    model: Any,
    data: str | os.PathLike,
    out: str | os.PathLike,
    weights: str | os.PathLike | None = None,
    samples: int = 32,
    group_size: int = 64,
    method: str = 'awq',
    device: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Writes an export whose LLM has 4-bit linear layers, as `hopmm quantize` does.

    Args:
        model: A config name, config, checkpoint or export, as for `HoPInferencer`.
        data: A table of questions with answers, for calibration.
        out: The folder to write. It must be new or empty.
        weights: A checkpoint to load, if `model` is a config.
        samples: How many rows to calibrate on. A quarter as many other rows measure the error.
        group_size: How many weights of a row share a scale: 32, 64, 128 or 256.
        method: `awq`, or `rounding` for an uncalibrated baseline.
        device: The device to run on. Defaults to a GPU, if there is one.
        **reading: Arguments of `QADataset` for reading `data`, such as `media_root`.

    Returns:
        A dict with `layers`, the number of quantized layers for each group size, and `kl`, the mean
            KL divergence from the source model per answer token, in nats.

    Examples:
        ```python
        from hopmm.apis.quantize import quantize

        result = quantize('work_dirs/hop_smolvlm-256m_camvid', 'train.jsonl', 'exports/hop-4bit')
        print(result['kl'])
        ```
    """
    require_positive_int('samples', samples)
    if group_size not in (32, 64, 128, 256) or method not in ('awq', 'rounding'):
        raise UserError('the group size is 32, 64, 128 or 256, and the method awq or rounding')
    import_extra('torchao', 'quantize', 'quantizing')
    with locked_output(Path(out)):
        check_new_folder(Path(out))
        dataset = QADataset(data, **reading)
        if len(dataset) < 2:
            raise UserError(
                f'{data} needs two rows at least: one to calibrate on, and one to check'
            )
        held_out = max(min(samples, len(dataset)) // 4, 1)
        rows = random.Random(0).sample(range(len(dataset)), min(samples + held_out, len(dataset)))
        source, config = load_model(model, weights, device)
        if not isinstance(source.llm, TransformersLM):
            raise UserError(f'cannot quantize a {type(source.llm).__name__}')
        make_plain(source.llm.lm.model)
        groups = Counter(
            group_for(*layer, group_size) for layer in linear_layers(source.llm).items()
        )
        use_sampling(dataset, source.video)
        checks = [dataset[row] for row in rows[:held_out]]
        before, inputs = _log_probabilities(source, checks), None

        if method == 'awq':
            with recording_inputs(source.llm, max(_TOKENS // len(rows[held_out:]), 2)) as inputs:
                for row in tqdm(rows[held_out:], 'Calibrating', unit='sample', disable=None):
                    source([dataset[row]])
        quantize_layers(source.llm, group_size, inputs)
        divergence = kl_div(
            _log_probabilities(source, checks), before, reduction='batchmean', log_target=True
        )
        held, source = [source], None
        write_checked(held, config, Path(out), checks[0], device, tolerance=5e-2)
    return {'layers': dict(groups), 'kl': float(divergence)}


def _log_probabilities(model: Any, samples: Sequence) -> torch.Tensor:
    return torch.cat([model([sample]).float().log_softmax(-1).cpu() for sample in samples])
