"""Labels folders of videos and images."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from hopmm.apis.model_loading import choose_batch_size, load_model
from hopmm.apis.search import FilePath, Search
from hopmm.engine.processes import launched, on_main_process
from hopmm.errors import UserError, require_positive_int
from hopmm.labelling.inputs import as_questions, find_inputs, read_questions
from hopmm.labelling.job import Author, Settings, Summary, open_job
from hopmm.labelling.plan import Windows
from hopmm.models.remote.client import EngineClient
from hopmm.models.remote.endpoint import Endpoint
from hopmm.readers.choices import as_choices
from hopmm.readers.rows.writing import writer_for
from hopmm.utils.files import check_output


def label(
    footage: FilePath | Sequence[FilePath],
    questions: str | Sequence[str | tuple[str, Sequence[str]]] | Path = (),
    *,
    model: FilePath | Config | None = None,
    out: FilePath,
    choices: Sequence[str] | None = None,
    window: float | None = None,
    stride: float | None = None,
    report: FilePath | None = None,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    workers: int = 2,
    weights: FilePath | None = None,
    device: str | torch.device | None = None,
    processor: Mapping | None = None,
    reading: Mapping[str, Any] | None = None,
    engine_url: str | None = None,
    engine_timeout: float | None = None,
    video: Mapping | None = None,
    max_visual_tokens: int | None = None,
    events: FilePath | None = None,
    corrections: FilePath | Sequence[FilePath] = (),
    threshold: float | None = None,
    gap: float = 0.0,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    endpoint_workers: int | None = None,
) -> Summary:
    """Asks each question about each time window of the footage, as `hopmm label` does.

    The output has one row for each answer. A rerun computes only the answers that are missing.
    Under torchrun, the ranks divide the files between them.

    Args:
        footage: Folders, videos and images; or one table, whose own columns are kept.
        questions: A question, a list of questions or of `(question, choices)` pairs, or the `Path`
            of a file of questions.
        model: A config name, config, checkpoint, export or VLM, as for `HoPInferencer`.
        out: The table to write, as a .csv, .xlsx, .parquet or .jsonl file.
        choices: The possible answers, for the questions that have none of their own.
        window: The length of a window in seconds. Defaults to 4.
        stride: The seconds from one window's start to the next. Defaults to `window`.
        report: An HTML file to write, in which a person reviews windows and sees the events.
        max_new_tokens: The maximum length of an answer, in tokens. Defaults to the config's.
        batch_size: How many questions run in one batch. Defaults to 16. Not for an `endpoint`.
        workers: How many worker processes decode footage for each rank. With 0, this process
            does, and a decoder's crash ends it.
        weights: A checkpoint to load, if `model` is a config.
        device: The device to run on. Defaults to a GPU, if there is one.
        processor: Options of a base's image processor. They replace `model.processor`.
        reading: Options for reading a table: `format`, `media_root`, `split` and `encoding`. See
            `RecordFile`.
        engine_url: The address of a vLLM server that runs this export's LLM.
        engine_timeout: How many seconds to wait for each token from that server. Defaults to 60.
        video: How frames are sampled from a video. It replaces `model.video`.
        max_visual_tokens: The most tokens that a base may make of a clip. It replaces the model's.
        events: A table of events to write. See `hopmm.apis.search.search`, also for the next three.
        corrections: Tables of checked rows, which count in the events and the report.
        threshold: The least confidence of a window in an event.
        gap: The longest stretch of other windows that an event may bridge, in seconds.
        endpoint: The base URL of an OpenAI-compatible API that answers in place of a local model.
        endpoint_model: The model's name at that API, if it lists several.
        endpoint_workers: The number of concurrent requests to it. Defaults to 16.

    Returns:
        A summary with the output's path, its numbers of rows, of new rows and of cut answers, and
            the files or rows that were skipped.

    Examples:
        >>> from hopmm.apis.label import label
        >>> questions = [('Is it raining?', ['Yes.', 'No.'])]
        >>> summary = label('videos', questions, model='work_dirs/hop', out='rain.csv', workers=0)
        >>> print(summary)
        rain.csv: 1 rows, 1 of them new
    """
    paths = [os.fspath(p) for p in ([footage] if isinstance(footage, FilePath) else footage)]
    out, reading = Path(out), dict(reading or {})
    search = Search(events, report, corrections, threshold, gap)
    cutting, default_choices = Windows.of(window, stride), as_choices(choices)
    require_positive_int('--batch-size', 1 if batch_size is None else batch_size)
    if not isinstance(workers, int) or workers < 0:
        raise UserError(f'--workers must be a whole number from 0 up, not {workers!r}')
    require_positive_int('--max-new-tokens', 1 if max_new_tokens is None else max_new_tokens)
    engine = EngineClient.at(engine_url, engine_timeout)
    writer_for(out)
    given = [*paths, str(questions)] if isinstance(questions, Path) else paths
    check_output(out, given)
    search.check(inputs=[*given, out])
    texts: Any = [questions] if isinstance(questions, str) else questions
    if isinstance(questions, Path):
        texts = read_questions(questions, reading.get('encoding'))
    asked, cuts_all = as_questions(texts), (window, stride) != (None, None)

    with launched():
        inputs = on_main_process(find_inputs, paths, asked, default_choices, out, cuts_all, reading)
        served = Endpoint.at(endpoint, endpoint_model, endpoint_workers)
        batch_size = choose_batch_size(batch_size, 16, served)
        with open_job(inputs, Settings(out, cutting, batch_size, workers)) as job:
            with torch.random.fork_rng(devices=[]):
                # A fixed seed gives untrained parts the same weights in every run.
                torch.default_generator.manual_seed(0)
                built, cfg = load_model(
                    model,
                    weights,
                    device,
                    processor=processor,
                    engine=engine,
                    endpoint=served,
                    video=video,
                    max_visual_tokens=max_visual_tokens,
                )
            checkpoint = os.fspath(cfg.get('load_from') or '')
            author = Author(_name_of(model, weights, checkpoint, served), checkpoint, cfg['model'])
            summary = job.run(built, author, max_new_tokens or built.max_new_tokens)
            if (events or report) and summary.rows:
                on_main_process(_write_only, search, out)
            return summary


def _name_of(model: Any, weights: Any, checkpoint: str, served: Endpoint | None) -> str:
    """A checkpoint comes last, where `hopmm score` looks for it to check for leakage."""
    if served:
        name = f'{served.name} at {served.api.url}'
    else:
        name = model.filename or 'a config' if isinstance(model, Config) else os.fspath(model)
    if not checkpoint:
        return name
    return f'{name} with {checkpoint}' if weights or served else checkpoint


def _write_only(search: Search, out: Path) -> None:
    """Drops the events, which would otherwise be sent to every rank."""
    search.run(out)
