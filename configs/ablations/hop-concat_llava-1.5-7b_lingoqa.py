# Fusion by concatenation.
# Five frames would take about 5,940 of Vicuna's 4,096 positions,
# so both grids are pooled to 18 x 18.
_base_ = '../hop/hop_llava-1.5-7b_lingoqa.py'

model = dict(
    hints=dict(affinity=dict(pool_to=18)),
    fusion=dict(type='Concatenation'),
    adapter=dict(pool_to=18))
