"""Benchmark hopmm against a peer on the same work, and print times, speed-up and memory."""

import sys
from argparse import ArgumentParser, Namespace

from hopmm.cli import run_command
from hopmm.cli.options import add_config_arguments, read_config
from hopmm.errors import UserError, require_positive_int

_DEFAULT = 'hop_llava-1.5-7b_lingoqa'


def run(args: Namespace) -> str:
    import torch

    from benchmarking import answering, training
    from benchmarking.setting import Setting
    from benchmarking.timing import matmul_peak, report
    from hopmm.utils.compat.cpu import keep_freed_memory

    batch = args.batch_size or args.questions
    work = dict(frames=args.frames, questions=args.questions, tokens=args.tokens)
    work.update(batch_size=batch, rounds=args.rounds)
    for name, number in work.items():
        require_positive_int(f'--{name.replace("_", "-")}', number)
    if args.questions % batch:
        raise UserError('--batch-size must divide --questions')
    of_the_model = args.config != _DEFAULT or args.tiny or args.cfg_options or args.reducer
    if args.paper and (of_the_model or args.peer != 'generate' or args.questions > 1):
        raise UserError(
            '--paper has its own models and no peer; give it --frames, --tokens or --rounds'
        )
    if args.reducer and args.peer != 'generate':
        raise UserError('--reducer needs --peer generate')
    setting = Setting(read_config(args), args.random, **work)
    keep_freed_memory()  # for both sides
    if args.paper:
        results = answering.the_papers_table(setting)
    elif args.peer == 'generate':
        results = answering.against_transformers(setting, args.reducer)
    elif args.peer == 'unquantized':
        results = answering.against_unquantized(setting)
    else:
        results = training.against_a_trainer(setting, args.peer)
    threads = f'{torch.get_num_threads()} CPU threads'
    where = torch.cuda.get_device_name() if setting.device.type == 'cuda' else threads
    peak = matmul_peak(setting.device, setting.dtype) / 1e12
    machine = f'{where}, {setting.precision}; a large product reaches {peak:.2f} TFLOP/s'
    return f'{report(results)}\n{machine}'


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    add_config_arguments(parser, default=_DEFAULT)
    peers = ['generate', 'Trainer', 'xtuner', 'unquantized', 'none']
    parser.add_argument(
        '--peer',
        choices=peers,
        default='generate',
        help="what to compare with; none times hopmm's training alone (default: generate)",
    )
    parser.add_argument('--paper', action='store_true', help="time the paper's models instead")
    parser.add_argument('--random', action='store_true', help='use random weights of the true size')
    parser.add_argument('--reducer', metavar='TYPE', help='also run with this reducer')
    parser.add_argument('--frames', type=int, default=1, help='frames in a clip')
    parser.add_argument('--questions', type=int, default=1, help='questions about each clip')
    parser.add_argument('--tokens', type=int, default=16, help='tokens in each generated answer')
    parser.add_argument('--batch-size', type=int, help='questions in a batch (default: all)')
    parser.add_argument('--rounds', type=int, default=5, help='timed rounds, after one warm-up')
    parser.set_defaults(run=run, work_dir=None)
    sys.exit(run_command(parser.parse_args()))
