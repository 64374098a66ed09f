"""Fine-tune briefly on toy scenes or your own table, and print the accuracy before and after."""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmengine.config import Config

from hopmm.apis.inferencer import HoPInferencer
from hopmm.cli import run_command
from hopmm.config.loading import load_config
from hopmm.datasets.selection import hold_out, shuffled
from hopmm.datasets.toy import write_toy_table
from hopmm.engine import HoPRunner
from hopmm.errors import UserError
from hopmm.evaluation.accuracy import share_of_sentences
from hopmm.media import Footage, VideoSampling
from hopmm.media.decoding import outline_footage
from hopmm.models.pretrained.hub import DownloadError
from hopmm.models.tiny import shrink
from hopmm.readers import Record, read_records
from hopmm.readers.groups import link


@dataclass(frozen=True)
class Budget:
    """The size of a quick start. It counts frames, since they dominate the time on a CPU."""

    train_frames: int
    test_frames: int
    test_questions: int
    steps: int
    lr: float


BUDGETS = {
    'small': Budget(train_frames=16, test_frames=8, test_questions=24, steps=16, lr=1e-4),
    'tiny': Budget(train_frames=160, test_frames=40, test_questions=120, steps=240, lr=1e-3),
}


def quickstart(model: str = 'small', data: Path | None = None, work_dir: Path | None = None) -> str:
    """Tests a model, fine-tunes it briefly, tests it again and asks it one question.

    Args:
        model: `small` for HoP on the pretrained SmolVLM-256M, or `tiny` for a few random layers,
            which need no download.
        data: A table of questions with answers. Defaults to generated toy scenes.
        work_dir: The folder for logs and the checkpoint. Defaults to a new folder in
            `work_dirs/quickstart`.

    Returns:
        A report with the score before and after training, and an example answer.
    """
    budget = BUDGETS[model]
    work_dir = work_dir or Path('work_dirs', 'quickstart', time.strftime('%Y%m%d_%H%M%S'))
    if any(work_dir.glob('iter_*')):
        raise UserError(f'{work_dir} holds an earlier run; give another --work-dir')
    table = data or write_toy_table(
        work_dir / 'scenes', 'toy', budget.train_frames + budget.test_frames
    )
    records = read_records(table)
    train, test = choose_rows(records, budget, is_toy=data is None)

    cfg = _configure(table, records, train, test, budget)
    cfg.work_dir = str(work_dir)
    metric = 'token_f1' if share_of_sentences(records) > 0.5 else 'accuracy'
    cfg.test_evaluator.update(metrics=[metric], block=1)
    if model == 'tiny':
        cfg.model = shrink(cfg.model)
    try:
        before, after = _train_between_tests(cfg, metric)
    except DownloadError as error:
        raise UserError(f'{error}; `make quickstart MODEL=tiny` needs no download') from error

    example = records[test[0]]
    (result,) = HoPInferencer(work_dir)(
        example.footage,
        example.question,
        cfg.model.max_new_tokens,
        example.history,
        example.fields,
    )
    return '\n'.join(
        [
            f'Trained on {len(train)} of the {len(records)} questions in {table}',
            f'{metric} on {len(test)} held-out questions:',
            f'  before: {before:.1f}%',
            f'  after:  {after:.1f}%',
            f'Frames:   {" ".join(example.footage.files)}',
            f'Question: {result["question"]}',
            f'Answer:   {result["answer"]}',
            f'Expected: {example.references[0]}',
            f'Ask your own: .venv/bin/hopmm ask FRAME -q QUESTION --model {work_dir}',
        ]
    )


def choose_rows(
    records: Sequence[Record], budget: Budget, is_toy: bool
) -> tuple[list[int], list[int]]:
    """Returns training rows and held-out test rows, within the budget's frames."""
    share = budget.test_frames / (budget.train_frames + budget.test_frames)
    held, gap = hold_out(records, share, seed=0)
    numbers = link(records, lambda record: [record.clip_key])
    if is_toy:  # each run of eight scenes is balanced
        held = {row for row, number in enumerate(numbers) if number < budget.test_frames}
    if not held:
        raise UserError(f'{records[0].origin}: the table needs more footage, to test on')
    order = {clip: place for place, clip in enumerate(shuffled(numbers, 0))}
    rows = sorted(range(len(records)), key=lambda row: 0 if is_toy else order[numbers[row]])

    def fill(candidates: list[int], most_frames: int) -> list[int]:
        rows: list[int] = []
        frame_counts: dict[Footage, int] = {}
        for row in candidates:
            footage = records[row].footage
            if footage not in frame_counts:
                frame_counts[footage] = _count_frames(footage)
            if rows and sum(frame_counts.values()) > most_frames:
                break
            rows.append(row)
        return rows

    test = fill([row for row in rows if row in held], budget.test_frames)
    others = [row for row in rows if row not in held and row not in gap]
    return fill(others, budget.train_frames), test[: budget.test_questions]


def _count_frames(footage: Footage) -> int:
    return len(outline_footage(footage, VideoSampling()))


def _configure(
    table: Path, records: Sequence[Record], train: list[int], test: list[int], budget: Budget
) -> Config:
    frames_a_question = max(
        1, sum(_count_frames(records[row].footage) for row in train) // len(train)
    )
    batch_size = max(1, 8 // frames_a_question)
    longest_answer = max(len(text.encode()) for row in test for text in records[row].references)
    options = {
        'model.max_new_tokens': min(longest_answer + 1, 64),
        'optim_wrapper.optimizer.lr': budget.lr,
        'train_cfg.max_iters': budget.steps,
        'train_cfg.global_batch_size': batch_size,
        'default_hooks.logger.interval': budget.steps // 8,
        'default_hooks.checkpoint': dict(
            by_epoch=False, interval=budget.steps, save_optimizer=False
        ),
        **dict.fromkeys(('val_cfg', 'val_dataloader', 'val_evaluator')),
    }
    for loader, rows in (('train_dataloader', train), ('test_dataloader', test)):
        dataset = dict(ann_file=str(table), indices=rows)
        options[loader] = dict(batch_size=batch_size, num_workers=0, dataset=dataset)
    return load_config('hop_smolvlm-256m_camvid', options)


def _train_between_tests(cfg: Config, metric: str) -> tuple[float, float]:
    runner = HoPRunner.from_cfg(cfg)  # one runner, so that the second test finds its frames cached
    before = runner.test()[metric]
    runner.train()
    return before, runner.test()[metric]


def run(args: Namespace) -> str:
    return quickstart(args.model, args.data, args.work_dir)


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        '--model',
        choices=['small', 'tiny'],
        default='small',
        help='small is the pretrained SmolVLM-256M; tiny is random and needs no download',
    )
    parser.add_argument('--data', type=Path, metavar='TABLE', help='a JSON Lines table')
    parser.add_argument('--work-dir', type=Path, help='the folder for logs and the checkpoint')
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))
