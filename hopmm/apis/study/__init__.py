"""Studies, which compare variants of a model over several seeds."""

from hopmm.apis.study.running import run_study

__all__ = ['run_study']
