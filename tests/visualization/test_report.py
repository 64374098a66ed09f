import json

import pytest

from hopmm.datasets.toy import write_toy_table
from tests.browsing import DESKTOP, PHONE, chromium, fits_the_width, opened
from tests.helpers import output_of, read_rows, write_rows

pytestmark = pytest.mark.slow
WRONG = {'toy-0000-car', 'toy-0002-car', 'toy-0002-light', 'toy-0003-light'}


def test_the_report_filters_and_enlarges_at_both_widths(tmp_path, capsys):
    table, report = write_toy_table(tmp_path, 'toy', scenes=4), tmp_path / 'r.html'
    table.write_text(table.read_text().replace('"car"}', '"car\\"] </style>"}'))
    rows = list(map(json.loads, table.read_text().splitlines()))
    answers = [{'id': r['id'], 'answer': '?' if r['id'] in WRONG else r['answer']} for r in rows]
    (predictions := tmp_path / 'p.json').write_text(json.dumps(answers))
    output_of(capsys, 'score', predictions, '--references', table, '--report', report)
    with chromium() as browser:
        for viewport in (DESKTOP, PHONE):
            with opened(browser, report.as_uri(), viewport) as page:
                shown, names = map(page.locator, ('[data-tags]:visible', 'figcaption:visible'))
                assert shown.count() == 12 and fits_the_width(page)
                page.get_by_label('Tag').select_option(label='car"] </style> (2 of 4 wrong)')
                assert shown.count() == 4
                page.get_by_label('wrong by exact match (4 in all)').check()
                assert shown.count() == 2
                assert names.all_inner_texts() == ['toy-0000.png', 'toy-0002.png']
                page.get_by_label('Tag').select_option(label='all')
                assert (shown.count(), names.count()) == (4, 3)

                picture = page.get_by_alt_text('Frame 1').first
                small = picture.bounding_box()['width']
                picture.click()
                assert picture.bounding_box()['width'] > 2 * small and fits_the_width(page)


@pytest.mark.parametrize('frames', [1, 2, 6])
def test_sentences_have_room_and_headings_fit_their_columns(frames, tmp_path, capsys):
    rows = read_rows(write_toy_table(tmp_path, 'toy', scenes=2))
    sentence = 'The car slows down, because a pedestrian is crossing the road ahead of it.'
    rows = [row | {'images': row['images'] * frames, 'answer': sentence} for row in rows]
    table, report = write_rows(tmp_path / 't.jsonl', rows), tmp_path / 'r.html'
    output_of(capsys, 'score', table, '--references', table, '--report', report)
    with chromium() as browser, opened(browser, report.as_uri()) as page:
        for width in (1500, 1000, 760):
            page.set_viewport_size({'width': width, 'height': 900})
            headings = page.locator('section th')
            assert headings.evaluate_all('all => all.every(th => th.scrollWidth <= th.clientWidth)')
            answer, main = (page.locator(x).first for x in ('[data-column=Answer]', 'main'))
            assert answer.bounding_box()['width'] > 0.2 * main.bounding_box()['width']
