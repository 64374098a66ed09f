import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from hopmm.engine import WarmupCosineLR
from hopmm.models import DETRSemantic, DINOv2Affinity, Hint, Mask2FormerSemantic
from hopmm.models.pretrained.modules import load_pretrained
from hopmm.models.tiny import shrink
from hopmm.structures import Context, Frame, Sample, Tokens, View
from tests.helpers import PAPER_PARTS, SMALL_PARTS, build, frame, tiny_model
from tests.pretrained import DETR, DINOV2, downloaded

IMAGENET = dict(image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225])


def run_alone(hint, picture, view=View('stretch', 64, 8)):  # noqa: B008
    load_pretrained(hint)
    context = Context(view, torch.device('cpu'), {'frames': [picture]})
    with torch.no_grad():
        return hint.eval()(hint.extract(context), context).values[0]


def normalised(picture):
    pixels = (picture.pixels / 255 - IMAGENET['image_mean']) / IMAGENET['image_std']
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]


def assert_top_queries(hint, tokens, queries, logits):
    scored = [
        (*row.softmax(0)[:-1].max(0), query) for row, query in zip(logits, queries, strict=True)
    ]
    best = sorted(scored, key=lambda item: -item[0])[: hint.top_k]
    expected = torch.stack([query + hint.label_embedding.weight[label] for _, label, query in best])
    assert_close(tokens, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ('parts', 'cell'),
    # The marker's centre is at (260, 35) of 320 x 180. Padded to 320 x 320, it is at (260, 105).
    [(PAPER_PARTS, (2, 6)), (SMALL_PARTS, (1, 6))],
    ids=['pad', 'stretch'],
)
def test_a_marker_lands_on_one_cell_for_the_encoder_and_the_affinity_teacher(parts, cell):
    plain = np.full((180, 320, 3), 100, np.uint8)
    marked = plain.copy()
    marked[26:44, 245:275] = (255, 0, 0)
    visual, hints = tiny_model(parts).compute_tokens([Sample('?', [Frame(plain), Frame(marked)])])
    for tokens in (visual, hints['affinity']):
        assert tokens.grids == [(8, 8)] * 2
        change = (tokens.values[0] - tokens.values[1]).norm(dim=-1)
        assert divmod(int(change.argmax()), 8) == cell


def test_affinity_is_the_real_dinov2s_patch_tokens():
    folder, picture = downloaded(DINOV2), frame(0, 112, 112)
    tokens = run_alone(DINOv2Affinity(folder, image_size=112), picture)
    peer = transformers.Dinov2Model.from_pretrained(folder)
    processor = transformers.BitImageProcessor.from_pretrained(
        folder, do_resize=False, do_center_crop=False
    )
    inputs = processor(Image.fromarray(picture.pixels), return_tensors='pt')
    assert_close(tokens, peer(**inputs).last_hidden_state[0, 1:], atol=1e-3, rtol=1e-3)


def test_semantic_is_the_real_detrs_most_confident_queries():
    folder, picture = downloaded(DETR), frame(0, 96, 128)
    hint = DETRSemantic(folder, top_k=5, image_size=(96, 500))
    tokens = run_alone(hint, picture)
    config = transformers.DetrConfig.from_pretrained(folder)
    config.use_pretrained_backbone = False
    peer = transformers.DetrForObjectDetection.from_pretrained(folder, config=config)
    output = peer(normalised(picture))
    assert_top_queries(hint, tokens, output.last_hidden_state[0], output.logits[0])


def test_semantic_is_a_saved_mask2formers_most_confident_queries(tmp_path):
    peer = tiny_model(PAPER_PARTS).hints.semantic.teacher.model
    # The published files are older than a norm that transformers 5 builds and never runs.
    tensors = {n: t for n, t in peer.state_dict().items() if 'swin.layernorm' not in n}
    peer.save_pretrained(tmp_path, state_dict=tensors)
    hint, picture = (
        Mask2FormerSemantic(str(tmp_path), top_k=5, image_size=(64, 128)),
        frame(0, 64, 96),
    )
    tokens, output = run_alone(hint, picture), peer(normalised(picture))
    queries = output.transformer_decoder_last_hidden_state[0]
    assert_top_queries(hint, tokens, queries, output.class_queries_logits[0])


def test_question_is_the_llms_embedding_of_its_tokens():
    model = tiny_model()
    samples = [
        Sample('Go?', [frame(0), frame(1)]),
        Sample('No frames'),
        Sample('Or wait?', [frame(2)]),
    ]
    hint = model.compute_tokens(samples)[1]['question']
    table = model.llm.lm.model.get_input_embeddings().weight
    for values, mask, text in zip(hint.values, hint.mask, ['Go?', 'Go?', 'Or wait?'], strict=True):
        assert torch.equal(values[mask], table[model.llm.tokenizer.encode(text)])


class SecretHint(Hint):
    reads = ('fields',)
    out_width = 16

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(2, self.out_width)

    def forward(self, features, context):
        secrets = torch.tensor([[fields['secret']] * 4 for fields in context.fields])
        return Tokens.dense(self.embedding(secrets))


@pytest.mark.parametrize('has_hint', [True, False])
def test_learns_random_answers_that_only_a_hint_carries(has_hint):
    hints = dict(secret=dict(type=SecretHint)) if has_hint else {}
    fusion = dict(type='JointCrossAttention', balance=True)
    llm = dict(type='HFCausalLM', template='plain')
    model = build(shrink({**SMALL_PARTS, 'hints': hints, 'fusion': fusion, 'llm': llm})).train()
    rng, pictures = np.random.default_rng(0), [frame(seed) for seed in range(4)]

    def draw(count):
        secrets, shown = rng.integers(2, size=count), rng.integers(4, size=count)
        return [
            Sample('?', [pictures[index]], ['NY'[secret]], fields={'secret': int(secret)})
            for secret, index in zip(secrets, shown, strict=True)
        ]

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    schedule = WarmupCosineLR(optimizer, end=80, by_epoch=False)
    for _ in range(80):
        model(draw(8), mode='loss')['loss'].backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    unseen = draw(200)
    answers = [prediction.answer for prediction in model.eval()(unseen, mode='predict')]
    score = np.mean([a == s.references[0] for a, s in zip(answers, unseen, strict=True)])
    assert score > 0.98 if has_hint else 0.38 < score < 0.62
