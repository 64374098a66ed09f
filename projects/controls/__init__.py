from projects.controls.noise import NoiseHint, NoiseWords
from projects.controls.oracle import LoadLabelAreas, OracleHint, OracleWords

__all__ = ['LoadLabelAreas', 'NoiseHint', 'NoiseWords', 'OracleHint', 'OracleWords']
