"""One row of the speed table: hopmm beside a peer."""

from statistics import median
from typing import Any

from benchmarking import answering, training
from benchmarking.gpu_report.fitting import check_fit, setting_for, training_bytes
from benchmarking.gpu_report.plan import Note
from hopmm.analysis.hollow import build_hollow

_TOKENS = 16


def measure(
    note: Note,
    tiny: bool,
    config: str,
    peer: str,
    frames: int = 1,
    questions: int = 1,
    batch_size: int | None = None,
    rounds: int = 3,
    compile: bool = False,
) -> None:
    work = dict(frames=frames, questions=questions, batch_size=batch_size or questions)
    setting = setting_for(config, tiny, **work, tokens=_TOKENS, rounds=1 if tiny else rounds)
    if compile:
        setting.cfg.compile = True
    hollow, size = build_hollow(setting.model_cfg()), setting.dtype.itemsize
    answers = peer == 'generate'
    if answers:  # the peer shares the LLM, and has a tower of its own
        estimate: float = size * (_count(hollow) + _count(hollow.encoder))
    elif peer == 'unquantized':
        estimate = 2 * size * _count(hollow)
    else:  # the questions share their clip's prefill
        estimate = training_bytes(setting, hollow, setting.clip(0)[0], 1)
    if not check_fit(note, setting.device, estimate):
        return
    if answers:
        results = answering.against_transformers(setting)
    elif peer == 'unquantized':
        results = answering.against_unquantized(setting)
    else:
        results = training.against_a_trainer(setting, peer)
    theirs, ours = results.values()
    note(peer_seconds=median(theirs.seconds), seconds=median(ours.seconds))
    note(least=min(ours.seconds), most=max(ours.seconds))
    if answers:
        note(
            token_bytes=size * weights_read_per_token(hollow.llm.lm.model),
            token_seconds=ours.stage('decoding') / (_TOKENS - 1),
            peer_token_seconds=theirs.stage('decoding') / (_TOKENS - 1),
        )


def weights_read_per_token(lm: Any) -> int:
    """Counts the weights read in a decoding step. Input embeddings count only if they are tied."""
    embeddings = lm.get_input_embeddings().weight
    return _count(lm) - (0 if lm.config.tie_word_embeddings else embeddings.numel())


def _count(module: Any) -> int:
    return sum(weight.numel() for weight in module.parameters())
