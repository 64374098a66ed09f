from projects.controls.label_maps import NameLabelMap
from projects.controls.noise import NoiseHint, NoiseWords
from projects.controls.oracle import LoadLabelAreas, OracleHint, OracleWords

__all__ = ['LoadLabelAreas', 'NameLabelMap', 'NoiseHint', 'NoiseWords', 'OracleHint', 'OracleWords']
