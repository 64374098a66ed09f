import pytest

from hopmm.datasets.toy import write_toy_table


@pytest.fixture(scope='session')
def toy_table(tmp_path_factory):
    """12 questions on 4 scenes."""
    return write_toy_table(tmp_path_factory.mktemp('toy'), 'toy', scenes=4)
