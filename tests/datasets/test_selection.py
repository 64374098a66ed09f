import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopmm import UserError
from hopmm.datasets import ClipDataset, QADataset
from hopmm.datasets.selection import draw_share


@given(st.lists(st.integers(0, 30), min_size=1), st.floats(0.01, 1), st.integers(0, 9))
def test_a_share_is_whole_clips_and_lies_within_a_larger_one(clips, share, seed):
    rows = draw_share(clips, share, seed)
    drawn = {clips[row] for row in rows}
    assert rows == [row for row, clip in enumerate(clips) if clip in drawn]
    assert len(drawn) == max(round(share * len(set(clips))), 1)
    assert set(draw_share(clips, share / 2, seed)) <= set(rows)


def test_a_data_sets_share_depends_on_its_seed_alone(toy_table):
    def ids(**options):
        return [sample.id for sample in QADataset(toy_table, share=0.5, **options)]

    assert len(ids()) == 6 and ids() == ids(share_seed=0) != ids(share_seed=3)
    with pytest.raises(UserError, match='share must be a number above 0 and up to 1, not 25'):
        QADataset(toy_table, share=25)


def test_a_misspelt_drive_is_refused(toy_root):
    table = toy_root / 'camvid' / 'qa_train.jsonl'
    assert len(ClipDataset(table)) == 4
    with pytest.raises(UserError, match='has no drive 0006RO; it has 0001TP, 0006R0'):
        QADataset(table, without_drives=['0006RO'])
