# mim looks for the index here.
Import:
  - configs/model-index.yml
