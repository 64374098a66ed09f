"""The GPU report's figures as Markdown. Every job has a row, whatever became of it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from benchmarking.gpu_jobs import CARD, COMPILED_DECODING, DECODING, Figures, Job

BUSY_GOAL = 0.9
BANDWIDTH_GOAL = 0.7

_Columns = Mapping[str, Callable[[Figures], str]]
_Rows = Mapping[Job, Figures]

_SPEED = """Median seconds of a round, after one that warms up. The peer has no hints, and answers \
have 16 tokens. SmolVLM is left out, since its peer needs a download."""
_DECODING = f"""One sequence. A token's time is that of a whole decoding step, which reads each \
weight once; the KV cache is not counted. The goal is {BANDWIDTH_GOAL:.0%} of the bandwidth."""
_TRAINING = f"""Whole steps on new 1080p JPEG frames, with the recipe's loader workers. A step has \
at most two passes, so the optimizer weighs more than in most real runs. Busy is the union of the \
kernels' intervals, over the longer of the plain and the profiled step; the goal is \
{BUSY_GOAL:.0%}. FLOPs are those executed in the plain step's time, with recomputation, and with \
causal attention counted in full."""
_MEMORY = """Peaks of one process in GB, from loading through those steps, without CUDA's context. \
The estimate is the dry run's and includes the allocator's gaps, so it is set against the reserved \
peak."""

_SPEED_COLUMNS: _Columns = {
    'Peer': lambda f: f'`{f["peer"]}`',
    'Peer (s)': lambda f: f'{f["peer_seconds"]:.3f}',
    'hopmm (s)': lambda f: f'{f["seconds"]:.3f}',
    'Least to most': lambda f: f'{f["least"]:.3f} to {f["most"]:.3f}',
    'Speed': lambda f: f'{f["peer_seconds"] / f["seconds"]:.2f}x',
}
_DECODING_COLUMNS: _Columns = {
    'Peer (ms a token)': lambda f: f'{1e3 * f["peer_token_seconds"]:.2f}',
    'hopmm (ms a token)': lambda f: f'{1e3 * f["token_seconds"]:.2f}',
    'GB/s': lambda f: f'{f["token_bytes"] / f["token_seconds"] / 1e9:,.1f}',
    'Of the bandwidth': lambda f: f'{_bandwidth_share(f):.1%}',
    'Goal': lambda f: _verdict(f, _bandwidth_share(f) >= BANDWIDTH_GOAL),
}
_TRAINING_COLUMNS: _Columns = {
    'Samples x frames': lambda f: f'{f["samples"]} x {f["frames"]}',
    'Step (s)': lambda f: f'{f["step_seconds"]:.3f}',
    'Profiled (s)': lambda f: f'{f["profiled_seconds"]:.3f}',
    'Busy': lambda f: f'{_busy_share(f):.1%}',
    'Goal': lambda f: _verdict(f, _busy_share(f) >= BUSY_GOAL),
    'TFLOP/s': lambda f: f'{f["flops"] / f["step_seconds"] / 1e12:.3g}',
    'Of the matmul peak': lambda f: f'{f["flops"] / f["step_seconds"] / f["matmul_peak"]:.1%}',
}
_MEMORY_COLUMNS: _Columns = {
    'Micro-batch x frames': lambda f: f'{f["batch_size"]} x {f["frames"]}',
    'Estimate': lambda f: f'{f["estimate"] / 1e9:.2f}',
    'Allocated': lambda f: f'{f["allocated"] / 1e9:.2f}',
    'Reserved': lambda f: f'{f["reserved"] / 1e9:.2f}',
    'Against the estimate': lambda f: f'{f["reserved"] / f["estimate"] - 1:+.0%}',
}


def render(jobs: Sequence[Job], results: _Rows, tiny: bool, seconds: float) -> str:
    card = results.get(CARD, {})
    rows = {job: results.get(job, {'skipped': 'not reached'}) for job in jobs}

    def section(title: str, text: str, columns: _Columns, own: Sequence[Job]) -> str:
        known = {j: {**card, **j.arguments, **rows[j], 'tiny': tiny} for j in own if j in rows}
        cells = [[j.title, *_cells(columns, f), _reason(rows[j])] for j, f in known.items()]
        return f'## {title}\n\n{text}\n\n{_table(["", *columns, "Note"], cells)}'

    speeds, recipes, tests = (
        [job for job in jobs if job.kind == kind] for kind in ('speed', 'recipe', 'cuda_tests')
    )
    on_cpu = ' On a CPU, all figures are of the whole process.' * (card.get('device') == 'cpu')
    failed = {job: figures for job, figures in rows.items() if 'failed' in figures}
    skipped = sum('skipped' in figures for figures in results.values())
    size = (
        '**A rehearsal with tiny models: its figures say nothing of hopmm on a GPU.**'
        if tiny
        else 'The models have their true size, and random weights.'
    )
    parts = [
        '# hopmm on one GPU',
        f'{size} {len(results)} of {len(jobs)} jobs ended in {seconds:.0f} s: '
        f'{len(failed)} failed, {skipped} skipped.',
        _card(card),
        *(_tests(rows[job]) for job in tests),
        section('Speed against the peers', _SPEED, _SPEED_COLUMNS, speeds),
        section('7B decoding', _DECODING, _DECODING_COLUMNS, [DECODING, COMPILED_DECODING]),
        section('Training', _TRAINING, _TRAINING_COLUMNS, recipes),
        section('Memory', _MEMORY + on_cpu, _MEMORY_COLUMNS, recipes),
        *(['## Failures'] if failed else []),
        *(_failure(job, figures) for job, figures in failed.items()),
    ]
    return '\n\n'.join(parts) + '\n'


def _bandwidth_share(f: Figures) -> float:
    return f['token_bytes'] / f['token_seconds'] / f['bandwidth']


def _busy_share(f: Figures) -> float:
    # While the profiler starts, the loader's queue refills, and may hide a wait for data.
    return f['busy_seconds'] / max(f['step_seconds'], f['profiled_seconds'])


def _verdict(f: Figures, is_met: bool) -> str:
    return 'not judged' if f['tiny'] else 'met' if is_met else '**missed**'


def _card(f: Figures) -> str:
    peaks: _Columns = {
        'Memory bandwidth, measured': lambda f: f'{f["bandwidth"] / 1e9:,.0f} GB/s',
        'Matmul peak, measured': lambda f: f'{f["matmul_peak"] / 1e12:.3g} TFLOP/s',
    }
    rows = [*f.get('facts', {}).items(), *zip(peaks, _cells(peaks, f), strict=True)]
    return f'## The card\n\n{_table(["", ""], rows)}\n\n{_reason(f)}'.strip()


def _tests(f: Figures) -> str:
    outcomes = f.get('tests', {})
    counts = ', '.join(f'{n} {outcome}' for outcome, n in Counter(outcomes.values()).items())
    others = [(f'`{name}`', outcome) for name, outcome in outcomes.items() if outcome != 'passed']
    parts = [
        '## CUDA tests',
        counts and f'{counts}. Tests that need two GPUs are not run.',
        _reason(f),
        _table(['Test', 'Outcome'], others) if others else '',
    ]
    return '\n\n'.join(filter(None, parts))


def _failure(job: Job, f: Figures) -> str:
    log = f'\n\n````text\n{f["log"]}\n````' if f.get('log') else ''
    return f'### {job.title}\n\n{f["failed"]}{log}'


def _reason(f: Figures) -> str:
    if 'failed' in f:
        return f'**Failed**: {f["failed"]}'
    return f'Not run: {f["skipped"]}' if 'skipped' in f else ''


def _cells(columns: _Columns, f: Figures) -> list[str]:
    cells = []
    for describe in columns.values():
        try:
            cells.append(describe(f))
        except (KeyError, ZeroDivisionError):  # the job did not get that far
            cells.append('-')
    return cells


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ['---'] * len(header), *rows]
    escaped = ([cell.replace('|', r'\|') for cell in line] for line in lines)
    return '\n'.join(f'| {" | ".join(line)} |' for line in escaped)
