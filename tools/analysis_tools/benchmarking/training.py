"""Training benchmarks. A round is one step on a new clip's questions, read from files."""

import gc
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader

from benchmarking.inputs import write_rows
from benchmarking.peers import Peer
from benchmarking.setting import Setting, fill_randomly, visual_stages
from benchmarking.timing import Stages, Timings, wrapping
from hopmm.config.components import build
from hopmm.datasets import QADataset
from hopmm.engine import HoPRunner, QATrainLoop
from hopmm.errors import UserError, import_extra
from hopmm.models.llms import FRAME
from hopmm.models.pretrained.modules import without_parameters
from hopmm.models.runtime import build_model
from hopmm.registry import MODELS

_SMALL = 2**18  # such weights are initialised as usual: norms, and those that mmcv sets by value


def against_a_trainer(setting: Setting, name: str) -> dict[str, Timings]:
    """Trains the same parts in both, with fused AdamW. hopmm's micro-batch is the whole clip.

    The trainer `none` leaves hopmm alone, for recipes that no peer has, such as a LoRA's.
    """
    if name != 'none':
        setting.check_for_a_peer()
        if any(setting.cfg.model.llm.get(key) for key in ('freeze', 'lora', 'quantize')):
            raise UserError(
                'the peers train the whole LLM; name a config that does, or --peer none'
            )
    with TemporaryDirectory() as folder:
        table = _write_table(setting, Path(folder))
        ours, model = _train_hopmm(setting, table)
        if name == 'none':
            return {'hopmm': ours}
        peer, recomputes = Peer(setting, model, torch.float32), model.llm.recompute
        trains_embeddings = model.llm.lm.model.get_input_embeddings().weight.requires_grad
        for layer in (peer.model.get_input_embeddings(), peer.model.get_output_embeddings()):
            layer.requires_grad_(trains_embeddings)
        del model
        gc.collect()
        train_peer = _train_xtuner if name == 'xtuner' else _train_transformers
        return {f'{name}, no hints': train_peer(setting, table, peer, recomputes), 'hopmm': ours}


def build_runner(setting: Setting, table: Path, step_size: int, **loader: Any) -> HoPRunner:
    """A runner that only trains, for one epoch of `table` in steps of `step_size` samples."""
    cfg = setting.cfg.copy()
    for stage in ('val', 'test'):
        cfg.update(dict.fromkeys(f'{stage}_{key}' for key in ('cfg', 'dataloader', 'evaluator')))
    dataset = {'type': 'QADataset', 'ann_file': str(table)}
    cfg.train_dataloader = {'num_workers': setting.loader_workers, 'dataset': dataset, **loader}
    cfg.update(
        model=setting.model_cfg(),
        work_dir=str(table.parent),
        load_from=None,
        log_level='WARNING',
        train_cfg={'max_epochs': 1, 'global_batch_size': step_size},
        # mmengine's logger resets CUDA's peak memory.
        default_hooks={'checkpoint': None, 'logger': None},
    )
    builder = partial(_build_randomly, setting.dtype) if setting.random else build_model
    with patch('hopmm.engine.runner.build_model', builder):
        return HoPRunner.from_cfg(cfg)


def train(runner: HoPRunner, after_step: Callable[[], object]) -> None:
    """Trains until the epoch ends, or `after_step` returns True.

    It is not a hook, since one from outside hopmm makes the loader's workers take a slower route.
    """

    def step(_: str, run: Callable[[], None]) -> None:
        run()
        if after_step():
            runner.train_loop.stop_training = True

    with wrapping({'step': [(QATrainLoop, 'run_iter')]}, step):
        runner.train()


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
    return write_rows(folder / 'table.jsonl', rows)


def _train_hopmm(setting: Setting, table: Path) -> tuple[Timings, Any]:
    size, sampler = setting.questions, {'type': 'ClipBatchSampler'}
    runner = build_runner(setting, table, size, batch_size=size, sampler=sampler)
    model, timings = runner.model, Timings()
    with timings.watching({**visual_stages(model), **_llm_stages(model.llm.lm)}):
        train(runner, timings.next_round)
    model.zero_grad()
    runner.optim_wrapper.optimizer.state.clear()
    return timings, model


def _train_transformers(setting: Setting, table: Path, peer: Peer, recomputes: bool) -> Timings:
    import_extra('accelerate', 'lora', "transformers' Trainer")
    timings = Timings()

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            timings.next_round()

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
    collate = partial(peer.inputs, with_answers=True)
    trainer = transformers.Trainer(peer.model, arguments, collate, QADataset(table))
    trainer.add_callback(Stopwatch())
    with timings.watching(_stages_of_peer(peer)):
        trainer.train()
    return timings


def _train_xtuner(setting: Setting, table: Path, peer: Peer, recomputes: bool) -> Timings:
    """Trains xtuner's `LLaVAModel` with mmengine's usual step: autocast, clipping and AdamW."""
    llava = import_extra('xtuner.model', 'xtuner', 'this peer').LLaVAModel
    model = llava(
        peer.llm, peer.tower, freeze_visual_encoder=True, use_activation_checkpointing=recomputes
    ).to(setting.device)
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, timings = torch.optim.AdamW(weights, 2e-5, fused=True), Timings()
    dataset, peer.frame_tokens, peer.image_id = QADataset(table), 1, FRAME  # xtuner's mark too
    is_bf16 = setting.precision == 'bf16'
    loader: DataLoader = DataLoader(
        dataset,
        setting.batch_size,
        num_workers=setting.loader_workers,
        collate_fn=partial(peer.inputs, with_answers=True),
        pin_memory=setting.device.type == 'cuda',
    )
    with timings.watching(_stages_of_peer(peer)):
        batches = iter(loader)
        for _ in range(len(dataset) // setting.questions):
            for batch in islice(batches, setting.questions // setting.batch_size):
                data = {key: value.to(setting.device) for key, value in batch.items()}
                with torch.autocast(setting.device.type, torch.bfloat16, is_bf16):
                    loss = model(data, mode='loss')['loss']
                loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            timings.next_round()
    return timings


def _llm_stages(llm: Any) -> Stages:
    return {'prefill': [(llm, 'forward')], 'backward': [(torch.autograd, 'backward')]}


def _stages_of_peer(peer: Peer) -> Stages:
    stages = {**peer.visual_stages, **_llm_stages(peer.llm)}
    if peer.setting.loader_workers:  # workers cannot report their time or synchronise with a GPU
        del stages['images']
    return stages
