"""Generate questions from the label maps of CamVid's training drives, in no written wording."""

import json
import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from hopmm.apis.questions import generate_questions
from hopmm.cli import run_command
from hopmm.datasets import CamVidDataset
from hopmm.utils.files import make_folder, write_text

FIELD_OF_VIEW = 71  # degrees; assumed, as the label maps come with no calibration


def run(args: Namespace) -> str:
    frames = CamVidDataset(str(args.camvid.absolute()), 'train', pipeline=[]).load_data_list()
    # CamVid's own folder names no classes, and may be read-only.
    make_folder(labels := args.out / 'labels')
    write_text(labels / 'classes.txt', '\n'.join([*CamVidDataset.METAINFO['classes'], 'void']))
    rows = []
    for frame in frames:
        name = Path(
            shutil.copyfile(frame['seg_map_path'], labels / Path(frame['seg_map_path']).name)
        )
        row = dict(images=[frame['img_path']], drive=name.stem.partition('_')[0])
        rows.append(json.dumps({**row, 'findings': f'labels/{name.name}'}))
    write_text(table := args.out / 'frames.jsonl', '\n'.join(rows))
    written = sorted(args.camvid.glob('qa*.jsonl'))
    out = args.out / 'qa_generated.jsonl'
    return str(generate_questions(table, out, avoid=written, field_of_view=FIELD_OF_VIEW))


if __name__ == '__main__':
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('camvid', type=Path, help="the folder with CamVid's train/ and trainannot/")
    parser.add_argument('--out', type=Path, default=Path('work_dirs/camvid_generated'))
    parser.set_defaults(run=run)
    sys.exit(run_command(parser.parse_args()))
