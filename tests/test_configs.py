import json
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from mmengine.config import Config

from benchmarking.true_size import without_weights
from hopmm import HoPInferencer
from hopmm.analysis.hollow import ProductCounter, build_hollow
from hopmm.analysis.memory import estimate_memory
from hopmm.apis import runs
from hopmm.apis.questions import generate_questions
from hopmm.config.catalog import describe_models
from hopmm.config.loading import load_config
from hopmm.models.feature_cache import MemoryFeatureCache
from hopmm.models.llms import FRAME
from hopmm.models.tiny import shrink
from hopmm.registry import MODELS
from hopmm.structures import Sample
from hopmm.structures.sample import Prompt
from tests.helpers import ROOT, frame, logged, needs_base, needs_lora, needs_qwen3_vl
from tests.layouts import write_toy_coco
from tools.analysis_tools.get_flops import count_costs

SHIPPED = sorted(ROOT.glob('configs/[!_]*/**/*.py'))
CONFIGS = [*SHIPPED, *sorted(ROOT.glob('projects/*/configs/*.py'))]
TRUE_SIZE = [
    path
    for path in CONFIGS
    if 'camvid' not in path.stem and not path.stem.startswith(('affinity', 'semantic'))
]
HOP = 'hop_llava-1.5-7b_lingoqa'


def by_name(paths):
    no_xtuner = pytest.mark.skipif(not find_spec('xtuner'), reason='needs xtuner')
    needs = {'qwen3': needs_qwen3_vl, 'lora': needs_lora, 'xtuner': no_xtuner}
    needs |= {'custom': needs_base}
    marked = [
        pytest.param(path, marks=[needs[word] for word in needs if word in path.stem], id=path.stem)
        for path in paths
    ]
    return pytest.mark.parametrize('path', marked)


@torch.no_grad()
def check_decoding_against_teacher_forcing(ask, fields):
    """The answer, decoded with a KV cache, must be what the training pass finds likeliest."""
    model, llm, batches, tokens = ask.model, ask.model.llm, [], []
    head = llm.lm.model.get_output_embeddings()
    with (
        model.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0])),
        head.register_forward_hook(lambda _, __, logits: tokens.append(int(logits.argmax()))),
    ):
        frames, cameras = [frame(0).pixels] * 2, ['CAM_FRONT', 'CAM_BACK']
        (result,) = ask(frames, 'Go?', max_new_tokens=2, fields=fields, cameras=cameras)
    # The answer is forced as ids, since a random model's bytes need not be valid text.
    full_prompts = llm.full_prompts
    llm.full_prompts = lambda samples, visual, with_answer: [
        Prompt(prompt.ids, tokens) for prompt in full_prompts(samples, visual, with_answer=False)
    ]
    best = model(batches[0], mode='tensor').log_softmax(-1).max(-1)
    assert result['answer'] == llm.tokenizer.decode(best.indices, skip_special_tokens=True).strip()
    assert result['log_prob'] == pytest.approx(float(best.values.sum()), abs=1e-3)


@pytest.fixture(scope='module')
def passed():
    """The tiny models that have trained so far, and the rest of their configs."""
    return set()


@by_name(CONFIGS)
def test_every_config_trains_a_step_and_generates(path, toy_data, tmp_path, passed):
    """Each is loaded and checked. It trains if its tiny model, or all the rest of it, is new."""
    assert 'model' in Config.fromfile(path, import_custom_modules=False)
    options = {'work_dir': str(tmp_path), 'precision': 'fp32', 'load_from': None}
    options |= {'train_cfg.max_iters': 1, 'default_hooks.logger.interval': 1}
    cfg = load_config(path, options)
    cfg.model, answers = shrink(cfg.model), cfg.model.type == 'HoP'
    for loader in filter(None, (cfg.get(f'{k}_dataloader') for k in ('train', 'val', 'test'))):
        loader.num_workers = 0
        if 'ann_file' in loader.dataset and 'drivelm' not in path.stem:
            table = toy_data / 'camvid' / 'qa_train.jsonl'
            loader.dataset.update(ann_file=str(table), split=None, media_root=None)
    if 'train_head' in cfg:
        generate_questions(write_toy_coco(tmp_path), table := tmp_path / 'generated.jsonl')
        cfg.train_dataloader.dataset.ann_file, cfg.train_head.max_iters = str(table), 1
    if answers:
        cfg.val_cfg, cfg.train_cfg.global_batch_size = None, 2
    rest = {key: value for key, value in cfg.items() if key not in ('model', 'work_dir')}
    halves = {repr(cfg.model), repr(rest)}
    if halves <= passed:
        return

    checkpoint = runs.train(cfg)
    assert logged(tmp_path)[0] > 0
    if 'clip_grad' in cfg.optim_wrapper:  # only clipping logs the norm
        assert logged(tmp_path, 'grad_norm')[0] > 0
    if answers:
        fields = {'findings': []} if 'ColumnFindings' in str(cfg.model) else {}
        check_decoding_against_teacher_forcing(HoPInferencer(checkpoint), fields)
    else:
        assert {'mIoU', 'cosine'} & runs.test(cfg, checkpoint).keys()
    passed |= halves


def test_the_model_index_lists_every_config_and_each_folder_has_a_readme():
    listed = {ROOT / 'configs' / entry['Config']: entry for entry in describe_models().values()}
    assert sorted(listed) == SHIPPED
    assert all(
        path.stem == entry['Name'] and entry['Description'] for path, entry in listed.items()
    )
    assert all((path.parent / 'README.md').is_file() for path in SHIPPED)


@cache
def positions_left(model_json, frames):
    model = build_hollow(without_weights(json.loads(model_json)))
    with ProductCounter():
        clip = [replace(frame(0, 1080, 1920), camera='CAM_FRONT_RIGHT')] * frames
        prompt = model.measure(Sample('a' * 20, clip), False, {})
    return model.llm.max_length - prompt.ids.count(FRAME)


@by_name(TRUE_SIZE)
def test_every_true_size_config_leaves_512_positions_for_text(path):
    model = load_config(path).to_dict()['model']
    if model.get('fusion', {}).get('type') != 'Concatenation':  # no other adds a token
        model.update(hints=None, fusion=None)
    frames = model.get('video', {}).get('num_frames', 6 if 'drivelm' in path.stem else 5)
    assert positions_left(json.dumps(model), frames) >= 512


@pytest.mark.parametrize(
    ('name', 'processes', 'card_gb'),
    [
        (HOP, 8, 80),
        pytest.param('hop-qlora_llava-1.5-7b_lingoqa', 1, 24, marks=needs_lora),
        pytest.param('hop-lora_qwen3-vl-2b_custom', 1, 24, marks=needs_lora),
        pytest.param('hop_custom', 1, 24, marks=needs_lora),
    ],
)
@pytest.mark.slow
def test_by_the_dry_runs_estimate_each_recipe_fits_its_card(name, processes, card_gb):
    cfg = load_config(name)
    model = build_hollow(without_weights(cfg.model))
    model.feature_cache = MemoryFeatureCache()
    still = frame(0, 2160, 3840)
    video = [replace(still, time=time) for time in range(model.video.fixed_count)]
    sample = Sample('a' * 20, video, ['a' * 50])
    for stage in filter(lambda stage: cfg.get(f'{stage}_dataloader'), ('train', 'val', 'test')):
        loader = cfg[f'{stage}_dataloader']
        rows = loader.get('batch_size', cfg.train_cfg.global_batch_size)
        options = dict(stage=stage, max_tokens=loader.get('max_tokens'))
        parts = estimate_memory(model, sample, rows, processes, processes > 1, 'bf16', **options)
        print(
            stage,
            round(sum(parts.values()) / 1e9, 1),
            {part: round(size / 1e9, 1) for part, size in parts.items()},
        )
        assert sum(parts.values()) / 1e9 < 0.8 * card_gb


def visual_millions(name):
    with torch.device('meta'):
        model = MODELS.build(without_weights(load_config(name).model))
    sizes = [p.numel() for n, p in model.named_parameters() if not n.startswith(('llm', 'adapter'))]
    return sum(sizes) / 1e6


def test_the_visual_parts_have_the_papers_parameters():
    assert round(visual_millions('llava-1.5-7b_lingoqa'), 1) == 303.5
    assert visual_millions(HOP) == pytest.approx(832.0, rel=0.01)
    assert 303.5 < visual_millions('efficient-' + HOP) <= 385.8


def test_the_papers_fusion_table():
    costs = count_costs(load_config(HOP).model)
    table = {name: (c.parameters / 1e6, c.weight_macs / 1e9) for name, c in costs.fusions.items()}
    for name, paper in {
        'Self-cross': (12.9, 5.0),
        'Parallel': (17.1, 5.0),
        'Parallel, to [P, hint]': (17.1, 8.63),
        'Sequential, to [P, hint]': (17.1, 8.63),
        'Joint': (8.7, 3.8),
    }.items():
        assert table[name] == pytest.approx(paper, abs=0.05)
    assert costs.parts['fusion'] == costs.fusions['Joint']
    llm = costs.parts['llm']
    embeddings = 32064 * 4096
    assert llm.parameters == 6_738_415_616 + 2 * 64 * 4096
    assert llm.weight_macs == pytest.approx(
        (llm.parameters - 2 * embeddings) * costs.positions + embeddings, rel=1e-4
    )


@pytest.mark.parametrize(
    ('name', 'part', 'parameters'),
    [
        ('align_vicuna-7b_llava-558k', 'llm', 6_738_415_616),
        ('qwen2.5-3b_lingoqa', 'llm', 3_085_938_688),
        ('qwen2-0.5b_lingoqa', 'llm', 494_032_768),
        ('smolvlm-256m_camvid', 'llm', 162_974_016),
        ('dinov2_llava-1.5-7b_lingoqa', 'encoder', 304_368_640),
        ('hop_smolvlm-256m_camvid', 'hints.affinity', 22_056_576),
        ('hop-plus_llava-1.5-7b_lingoqa', 'hints.words', 41_524_768),
        ('hop-clip-text_llava-1.5-7b_lingoqa', 'hints.question', 123_060_480),
    ],
)
def test_the_shipped_architectures_have_their_models_sizes(name, part, parameters):
    with torch.device('meta'):
        model = MODELS.build(without_weights(load_config(name).model))
    assert sum(p.numel() for p in model.get_submodule(part).parameters()) == parameters
