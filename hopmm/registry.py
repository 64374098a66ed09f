"""The registries in which a config's `type` names are looked up.

A plugin adds a part with a decorator, such as `@HINTS.register_module()`. Encoders go in `MODELS`.
"""

from mmengine import registry as root
from mmengine.registry import Registry


def _own(name: str, location: str) -> Registry:
    # These cannot be children of mmengine's MODELS, which allows one child for each scope.
    return Registry(name, scope='hopmm', locations=[location])


def _child(parent: Registry, location: str = 'hopmm.engine') -> Registry:
    return Registry(parent.name, parent=parent, scope='hopmm', locations=[location])


HINTS = _own('hint', 'hopmm.models')
"""Subclasses of `Hint`, for `model.hints`."""
SOURCES = _own('finding source', 'hopmm.models')
"""Subclasses of `FindingSource`, for the `sources` of `SceneWords`."""
FUSIONS = _own('fusion', 'hopmm.models')
"""Subclasses of `Fusion`, for `model.fusion`."""
ADAPTERS = _own('adapter', 'hopmm.models')
"""Subclasses of `Adapter`, for `model.adapter`."""
REDUCERS = _own('reducer', 'hopmm.models')
"""Subclasses of `Reducer`, for `model.reducer`."""
LLMS = _own('llm', 'hopmm.models')
"""Subclasses of `LLM`, for `model.llm`."""
FAMILIES = _own('family', 'hopmm.models')
"""Subclasses of `Family`, by transformers' `model_type`."""
QA_METRICS = _own('qa metric', 'hopmm.evaluation')
"""Functions that score answers, for `test_evaluator.metrics` and `--metrics`."""
QUESTIONS = _own('kind of question', 'hopmm.apis.questions')
"""Functions that state facts about annotated frames, for `hopmm data generate`."""
MODELS = _child(root.MODELS, 'hopmm.models')
"""Whole models, and subclasses of `Encoder` for `model.encoder`."""

DATASETS = _child(root.DATASETS, 'hopmm.datasets')
DATA_SAMPLERS = _child(root.DATA_SAMPLERS, 'hopmm.datasets')
TRANSFORMS = _child(root.TRANSFORMS, 'hopmm.datasets')

EVALUATOR = _child(root.EVALUATOR)
HOOKS = _child(root.HOOKS)
LOG_PROCESSORS = _child(root.LOG_PROCESSORS)
LOOPS = _child(root.LOOPS)
METRICS = _child(root.METRICS)
MODEL_WRAPPERS = _child(root.MODEL_WRAPPERS)
OPTIMIZERS = _child(root.OPTIMIZERS)
OPTIM_WRAPPERS = _child(root.OPTIM_WRAPPERS)
OPTIM_WRAPPER_CONSTRUCTORS = _child(root.OPTIM_WRAPPER_CONSTRUCTORS)
PARAM_SCHEDULERS = _child(root.PARAM_SCHEDULERS)
RUNNERS = _child(root.RUNNERS)
TASK_UTILS = _child(root.TASK_UTILS)
VISBACKENDS = _child(root.VISBACKENDS)
VISUALIZERS = _child(root.VISUALIZERS)
WEIGHT_INITIALIZERS = _child(root.WEIGHT_INITIALIZERS)
