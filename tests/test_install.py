import shutil
import sys
import zipfile

import pytest

from tests.helpers import HOP, ROOT, run_program


@pytest.mark.slow
def test_a_wheel_finds_its_configs_by_name(tmp_path):
    ignored = shutil.ignore_patterns('.*', 'work_dirs', 'data', 'build', '*.egg-info')
    source = shutil.copytree(ROOT, tmp_path / 'source', ignore=ignored)
    built = run_program(sys.executable, '-m', 'pip', 'wheel', '--no-deps', '-w', tmp_path, source)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob('*.whl'))).extractall(tmp_path / 'site')
    code = f'from hopmm.config.loading import load_config; print(load_config({HOP!r}).filename)'
    done = run_program(sys.executable, '-c', code, cwd=tmp_path / 'site')
    assert done.stdout.startswith(str(tmp_path / 'site' / 'hopmm' / '.mim')), done.stderr
