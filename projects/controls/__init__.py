from projects.controls.noise import NoiseHint
from projects.controls.oracle import LoadLabelAreas, OracleHint

__all__ = ['LoadLabelAreas', 'NoiseHint', 'OracleHint']
