"""Training benchmarks. A round is one step on a new clip's questions, read from files."""

import gc
import json
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import transformers
from mmengine.hooks import Hook
from PIL import Image
from torch.utils.data import DataLoader

from benchmarking.peers import Peer
from benchmarking.setting import Setting, fill_randomly, stages_of
from benchmarking.timing import Stages, Timings
from hopmm.config.components import build
from hopmm.datasets import QADataset
from hopmm.engine import HoPRunner
from hopmm.errors import UserError
from hopmm.models.llms import FRAME
from hopmm.models.llms.int4 import without_parameters
from hopmm.models.runtime import build_model
from hopmm.registry import MODELS
from hopmm.utils.compat.glibc_malloc import release_freed_memory
from hopmm.utils.extras import import_extra

_SMALL = 2**18  # such weights are initialised as usual: norms, and those that mmcv sets by value


def against_a_trainer(setting: Setting, name: str) -> dict[str, Timings]:
    """Trains the same parts in both, with fused AdamW. hopmm's micro-batch is the whole clip."""
    if any(setting.cfg.model.llm.get(key) for key in ('freeze', 'lora', 'quantize')):
        raise UserError('the peers train the whole LLM; name a config that does, or --peer none')
    with TemporaryDirectory() as folder:
        table = _write_table(setting, Path(folder))
        ours, model = _train_hopmm(setting, table)
        peer, recomputes = Peer(setting, model, torch.float32), model.llm.recompute
        trains_embeddings = model.llm.lm.model.get_input_embeddings().weight.requires_grad
        for layer in (peer.model.get_input_embeddings(), peer.model.get_output_embeddings()):
            layer.requires_grad_(trains_embeddings)
        del model
        gc.collect()
        release_freed_memory()
        train = _train_xtuner if name == 'xtuner' else _train_transformers
        return {f'{name}, no hints': train(setting, table, peer, recomputes), 'hopmm': ours}


def alone(setting: Setting) -> dict[str, Timings]:
    """For recipes that no peer has, such as a LoRA's."""
    with TemporaryDirectory() as folder:
        return {'hopmm': _train_hopmm(setting, _write_table(setting, Path(folder)))[0]}


def build_runner(setting: Setting, table: Path, loader: dict, **changes: Any) -> HoPRunner:
    """A runner that only trains, on `table`. `loader` and `changes` hold keys of its config."""
    cfg = setting.cfg.copy()
    cfg.update(
        dict.fromkeys(
            f'{a}_{b}' for a in ('val', 'test') for b in ('cfg', 'dataloader', 'evaluator')
        )
    )
    cfg.update(
        model=setting.model_cfg(),
        precision=setting.precision,
        work_dir=str(table.parent),
        load_from=None,
        log_level='WARNING',
        **changes,
    )
    cfg.train_dataloader = {
        'num_workers': setting.loader_workers,
        'dataset': {'type': 'QADataset', 'ann_file': str(table)},
        **loader,
    }
    builder = partial(_build_randomly, setting.dtype) if setting.random else build_model
    with patch('hopmm.engine.runner.build_model', builder):
        return HoPRunner.from_cfg(cfg)


def _build_randomly(dtype: torch.dtype, model_cfg: Any, *args: Any, **kwargs: Any) -> Any:
    """`build_model` without transformers' initialisation, which takes minutes for 7B."""
    with without_parameters(above=_SMALL):
        model = build(MODELS, model_cfg, 'model')
    trains = any(weight.requires_grad for weight in model.llm.parameters())
    fill_randomly(model, {} if trains else {'llm.': dtype})
    return build_model(model, *args, **kwargs)


def _write_table(setting: Setting, folder: Path) -> Path:
    rows = []
    for number in range(setting.rounds + 1):
        samples = setting.clip(number)
        images = [f'{number}-{place}.jpg' for place in range(setting.frames)]
        for name, frame in zip(images, samples[0].frames, strict=True):
            Image.fromarray(frame.pixels).save(folder / name)
        rows += [dict(images=images, question=s.question, answer=s.references[0]) for s in samples]
    (folder / 'table.jsonl').write_text('\n'.join(map(json.dumps, rows)))
    return folder / 'table.jsonl'


class _Stopwatch(Hook):
    def __init__(self, timings: Timings) -> None:
        self.timings = timings

    def before_train_epoch(self, runner: Any) -> None:
        self.timings.begin()

    def after_train_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        self.timings.end()
        self.timings.begin()


def _train_hopmm(setting: Setting, table: Path) -> tuple[Timings, Any]:
    timings = Timings(setting.device)
    runner = build_runner(
        setting,
        table,
        {'batch_size': setting.questions, 'sampler': {'type': 'ClipBatchSampler'}},
        train_cfg={'max_epochs': 1, 'global_batch_size': setting.questions},
        default_hooks={'checkpoint': None},
    )
    runner.register_hook(_Stopwatch(timings), 'LOWEST')
    with timings.watching({**stages_of(runner.model), 'backward': [(torch.autograd, 'backward')]}):
        runner.train()
    timings.stages.pop()
    runner.model.zero_grad()
    runner.optim_wrapper.optimizer.state.clear()
    return timings, runner.model


def _train_transformers(setting: Setting, table: Path, peer: Peer, recomputes: bool) -> Timings:
    import_extra('accelerate', 'lora', "transformers' Trainer")
    timings = Timings(setting.device)

    class Stopwatch(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            timings.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timings.end()
            timings.begin()

    arguments = transformers.TrainingArguments(
        str(table.parent),
        per_device_train_batch_size=setting.batch_size,
        gradient_accumulation_steps=setting.questions // setting.batch_size,
        num_train_epochs=1,
        bf16=setting.precision == 'bf16',
        use_cpu=setting.device.type == 'cpu',
        optim='adamw_torch_fused',
        gradient_checkpointing=recomputes,
        dataloader_num_workers=setting.loader_workers,
        remove_unused_columns=False,
        save_strategy='no',
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        peer.model,
        arguments,
        partial(peer.inputs, with_answers=True),
        QADataset(table),
        callbacks=[Stopwatch()],
    )
    with timings.watching(_training_stages(setting, peer)):
        trainer.train()
    timings.stages.pop()
    return timings


def _training_stages(setting: Setting, peer: Peer) -> Stages:
    stages = {**peer.stages, 'backward': [(torch.autograd, 'backward')]}
    if setting.loader_workers:  # workers cannot report their time or synchronise with a GPU
        del stages['images']
    return stages


def _train_xtuner(setting: Setting, table: Path, peer: Peer, recomputes: bool) -> Timings:
    """Trains xtuner's `LLaVAModel` with mmengine's usual step: autocast, clipping and AdamW."""
    llava = import_extra('xtuner.model', 'xtuner', 'this peer').LLaVAModel
    model = llava(
        peer.llm, peer.tower, freeze_visual_encoder=True, use_activation_checkpointing=recomputes
    ).to(setting.device)
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, timings = torch.optim.AdamW(weights, 2e-5, fused=True), Timings(setting.device)
    dataset, peer.frame_tokens, peer.image_id = QADataset(table), 1, FRAME  # xtuner's mark too
    loader: DataLoader = DataLoader(
        dataset,
        setting.batch_size,
        num_workers=setting.loader_workers,
        collate_fn=partial(peer.inputs, with_answers=True),
        pin_memory=setting.device.type == 'cuda',
    )
    with timings.watching(_training_stages(setting, peer)):
        batches = iter(loader)
        for _ in range(len(dataset) // setting.questions):
            timings.begin()
            for batch in islice(batches, setting.questions // setting.batch_size):
                data = {key: value.to(setting.device) for key, value in batch.items()}
                with torch.autocast(
                    setting.device.type, torch.bfloat16, setting.precision == 'bf16'
                ):
                    loss = model(data, mode='loss')['loss']
                loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            timings.end()
    return timings
