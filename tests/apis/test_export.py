import json
import shutil

import pytest
import torch
import transformers
from mmengine.config import Config
from safetensors.torch import load_file
from torch.testing import assert_close

from hopmm import HoPInferencer, UserError
from hopmm.apis.export import export
from hopmm.config.loading import load_config
from hopmm.models import HFCausalLM, LLMQuestion
from hopmm.models.checkpoints.folder import save_checkpoint
from hopmm.models.tiny import shrink
from hopmm.structures import Sample
from tests import pretrained
from tests.helpers import (
    HOP,
    PAPER_PARTS,
    SMALL_PARTS,
    build,
    error_of,
    frame,
    needs_lora,
    needs_qwen3_vl,
    output_of,
    read_rows,
    run_options,
    said,
    tiny_model,
    wake_fusion,
)
from tests.models.test_llava_layouts import parts, saved  # noqa: F401

QWEN3_VL_PARTS = dict(
    SMALL_PARTS,
    encoder=dict(type='Qwen3VLEncoder'),
    adapter=dict(type='PatchMergerAdapter'),
    llm=dict(type='Qwen3VLLM'),
)
CLIP = [frame(0).pixels, frame(1, 64, 40).pixels]


def trained(cfg, folder):
    model = wake_fusion(build(cfg))
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.05 * torch.randn_like(weight)
    save_checkpoint(folder, model, {'config': {'model': cfg, 'precision': 'fp32'}})
    return folder


@torch.no_grad()
def answer_by_transformers(folder, inputs, length):
    """As another engine would, with nothing of hopmm's but the inputs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if 'deepstack_visual_embeds' not in inputs:
        lm = transformers.AutoModelForCausalLM.from_pretrained(folder)
        given = {key: inputs[key] for key in ('inputs_embeds', 'attention_mask')}
        ids = lm.generate(**given, max_new_tokens=length)[0]
        return tokenizer.decode(ids, skip_special_tokens=True).strip()
    lm, ids = transformers.AutoModel.from_pretrained(folder), []
    head = load_file(folder / 'model.safetensors').get('lm_head.weight', lm.embed_tokens.weight)
    stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    embeddings, positions = inputs['inputs_embeds'], inputs['position_ids']
    sides = inputs['visual_pos_masks']
    while len(ids) < length and not set(ids) & set(stops):
        states = lm(
            inputs_embeds=embeddings,
            position_ids=positions,
            visual_pos_masks=sides,
            deepstack_visual_embeds=inputs['deepstack_visual_embeds'],
        ).last_hidden_state
        ids.append(int((head @ states[0, -1]).argmax()))
        embeddings = torch.cat([embeddings, lm.embed_tokens(torch.tensor([ids[-1:]]))], dim=1)
        positions = torch.cat([positions, positions[..., -1:] + 1], dim=-1)
        sides = torch.nn.functional.pad(sides, (0, 1))
    return tokenizer.decode(ids, skip_special_tokens=True).strip()


def with_llm(**options):
    return dict(SMALL_PARTS, llm=dict(SMALL_PARTS['llm'], **options))


@pytest.mark.parametrize(
    'family',
    [
        pytest.param(SMALL_PARTS, id='smolvlm'),
        pytest.param(PAPER_PARTS, id='llava'),
        pytest.param(dict(PAPER_PARTS, llm=dict(type='HFCausalLM', template='qwen2')), id='chatml'),
        pytest.param(QWEN3_VL_PARTS, id='qwen3-vl', marks=needs_qwen3_vl),
        pytest.param(with_llm(lora=dict(r=2)), id='lora', marks=needs_lora),
    ],
)
def test_the_llm_folder_with_embed_gives_hopmms_answer(family, tmp_path):
    source = trained(shrink(family), tmp_path / 'run')
    call = dict(images=CLIP, questions=['Why <s>?'], history=[('Go?', 'No.')])
    (expected,) = HoPInferencer(source)(**call, max_new_tokens=12)
    assert export(source, tmp_path / 'out') < 1e-4
    shutil.rmtree(source)
    moved = (tmp_path / 'out').rename(tmp_path / 'moved')
    ask = HoPInferencer(moved)
    assert said(ask(**call, max_new_tokens=12)) == said([expected]) and expected['answer']
    assert answer_by_transformers(moved / 'llm', *ask.embed(**call), 12) == expected['answer']
    assert {path.suffix for path in moved.rglob('*.*')} <= {'.json', '.safetensors', '.jinja'}


@pytest.mark.parametrize(
    'llm', [{}, pytest.param(dict(lora=dict(r=2), quantize='nf4'), marks=needs_lora)]
)
def test_an_export_needs_none_of_the_files_that_its_model_came_from(saved, tmp_path, llm):  # noqa: F811
    sources = shutil.copytree(saved, tmp_path / 'sources')
    source = trained(parts(sources, 'original', **llm), tmp_path / 'run')
    sample = Sample('Why?', [frame(0)], ['A bus.'])
    expected = HoPInferencer(source).model([sample])
    export(source, tmp_path / 'out')
    shutil.rmtree(sources)
    assert_close(HoPInferencer(tmp_path / 'out').model([sample]), expected, atol=1e-3, rtol=1e-3)
    texts = (path.read_text() for path in (tmp_path / 'out').rglob('*.json'))
    assert not any(str(tmp_path) in text for text in texts)


@pytest.mark.slow
def test_the_real_small_model_in_bf16(tmp_path):
    for name in (pretrained.SMOLVLM, pretrained.DINOV2, pretrained.DETR):
        pretrained.downloaded(name)
    assert export(HOP, tmp_path / 'out', dtype='bf16') == 0
    assert 'HuggingFaceTB' not in (tmp_path / 'out' / 'hopmm.json').read_text()
    assert load_file(tmp_path / 'out/llm/model.safetensors')['model.norm.weight'].itemsize == 2


@pytest.fixture(scope='module')
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp('exported')
    export(trained(shrink(load_config(HOP).to_dict()['model']), folder / 'run'), folder / 'out')
    return folder / 'out'


def test_an_export_is_scored_as_its_source_is(exported, toy_table, tmp_path, capsys):
    options = [f'{k}={v}' for k, v in run_options(toy_table, tmp_path).items() if 'model' not in k]
    answers = []
    for name, tiny in (('run', ['--tiny']), ('out', [])):
        test = ['test', HOP, exported.with_name(name), *tiny, '--out', tmp_path / name]
        output_of(capsys, *test, '--cfg-options', *options, 'test_dataloader.dataset.indices=2')
        answers.append([row['answer'] for row in read_rows(tmp_path / name)])
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (dict(format_version=4), 'export format 4'),
        (dict(plugins={'absent.hints': 'hopmm-absent'}), 'needs the plugin hopmm-absent'),
        (dict(model=dict(data_preprocessor=dict(type='json.dumps'))), 'outside the export'),
        (dict(model=dict(encoder=dict(pretrained='some/model'))), 'outside the export'),
        (dict(model=dict(encoder=dict(pretrained='./../run'))), 'outside the export'),
        (dict(model=dict(encoder=dict(architecture='./llm'))), 'outside the export'),
        (dict(model=dict(encoder=dict(pretrained='./parts/gone'))), 'lacks ./parts/gone'),
        (dict(frozen=3), 'is damaged'),
    ],
)
def test_a_changed_manifest_is_refused(exported, tmp_path, change, message):
    copy = shutil.copytree(exported, tmp_path / 'copy')
    manifest = json.loads((copy / 'hopmm.json').read_text())
    (copy / 'hopmm.json').write_text(json.dumps(manifest | change))
    with pytest.raises(UserError, match=message):
        HoPInferencer(copy)


def test_code_in_an_export_does_not_run(exported, tmp_path, monkeypatch):
    copy = shutil.copytree(exported, tmp_path / 'copy')
    (copy / 'stowaway.py').write_text('raise SystemExit')
    manifest = json.loads((copy / 'hopmm.json').read_text())
    (copy / 'hopmm.json').write_text(json.dumps(manifest | {'plugins': {'stowaway': None}}))
    monkeypatch.chdir(copy)
    with pytest.raises(UserError, match=r'stowaway\.py: an export runs no code'):
        HoPInferencer('.')


def test_an_export_that_differs_or_would_overwrite_is_not_written(
    exported, tmp_path, monkeypatch, capsys
):
    command = ['export', '--model', exported.with_name('run'), '--out']
    assert 'exists; name a new folder' in error_of(capsys, *command, exported)
    write = HFCausalLM.export

    def write_wrongly(llm, folder):
        llm.lm.model.model.norm.weight.data *= 1.01
        return write(llm, folder)

    monkeypatch.setattr(HFCausalLM, 'export', write_wrongly)
    assert "differ from the source's by 1.0%" in error_of(capsys, *command, tmp_path / 'out')
    assert not list(tmp_path.iterdir())


def test_a_teacher_that_loads_itself_is_refused(tmp_path):
    class Loose(LLMQuestion):
        def __init__(self, text_width, name):
            super().__init__(text_width)
            self.teacher = transformers.AutoModel.from_pretrained(name)

    tiny_model().llm.lm.model.save_pretrained(tmp_path / 'teacher')
    hints = dict(loose=dict(type=Loose, name=str(tmp_path / 'teacher')))
    cfg = Config(dict(model=shrink(SMALL_PARTS) | {'hints': hints}))
    with pytest.raises(UserError, match=r'model\.hints\.loose reads .*teacher by itself'):
        export(cfg, tmp_path / 'out')


def test_an_export_is_as_readable_as_its_config(exported):
    assert len({path.stat().st_mode for path in exported.rglob('*.*')}) == 1
