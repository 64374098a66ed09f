"""Make the 19-class label maps that the Cityscapes download lacks. Those that exist are kept."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from hopmm.cli import run_command
from hopmm.errors import UserError
from hopmm.media.checks import decoder_errors
from hopmm.utils.files import atomic_path

_SCORED_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_LAST_ID, _IGNORED = 33, 255
_TRAIN_IDS = [_SCORED_IDS.index(n) if n in _SCORED_IDS else _IGNORED for n in range(256)]


def convert_labels(root: Path) -> tuple[int, int]:
    """Writes a `labelTrainIds` file beside each `labelIds` one. Returns (written, all)."""
    sources = sorted(root.glob('gtFine/*/*/[!.]*_gtFine_labelIds.png'))
    if not sources:
        raise UserError(f'{root} has no gtFine/SPLIT/CITY/*_gtFine_labelIds.png; unzip it there')
    pairs = [(p, p.with_name(p.name.replace('labelIds', 'labelTrainIds'))) for p in sources]
    lacking = [(source, target) for source, target in pairs if not target.is_file()]
    for source, target in tqdm(lacking, unit='map', disable=None):
        with atomic_path(target) as draft:
            _read_ids(source).point(_TRAIN_IDS).save(draft, format='PNG')
    return len(lacking), len(sources)


def _read_ids(path: Path) -> Image.Image:
    with decoder_errors(f'cannot read {path}: '), Image.open(path) as image:
        if image.mode in ('L', 'P') and not any(image.histogram()[_LAST_ID + 1 :]):
            return Image.frombytes('L', image.size, image.tobytes())  # whatever the palette
    raise UserError(f'{path} is not one channel of ids from 0 to {_LAST_ID}')


def run(args: Namespace) -> str:
    written, total = convert_labels(args.root)
    return f'Wrote {written} label maps; {total - written} were there'


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('root', type=Path, help='the folder that holds gtFine/ and leftImg8bit/')
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))
