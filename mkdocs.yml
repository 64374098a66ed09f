site_name: hopmm
# `make docs` copies the pages here, with the files outside docs/ that they link to.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a folder

strict: true
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # or each page would load fonts from Google
  features: [content.code.copy, navigation.sections]

extra_css: [docs/site/style.css]
extra_javascript: [docs/site/search.js]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ['!^_', '^__call__$']
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

exclude_docs: |
  __pycache__/
  *.html
not_in_nav: |
  /configs/
  /projects/

nav:
  - Overview: README.md
  - Get started:
      - docs/install.md
      - docs/tour.md
      - docs/finetune.md
      - docs/from-annotations.md
      - docs/write-a-hint.md
  - User guides:
      - docs/data.md
      - docs/benchmarks.md
      - docs/hints.md
      - docs/models.md
      - docs/training.md
      - docs/evaluation.md
      - docs/labelling.md
      - docs/explain.md
      - docs/serving.md
      - docs/deploy.md
  - Advanced guides:
      - docs/plugins.md
      - docs/studies.md
      - docs/efficient-hop.md
      - docs/export.md
      - docs/performance.md
      - docs/architecture.md
      - CONTRIBUTING.md
  - Reference:
      - docs/components.md
      - docs/results.md
      - docs/tested.md
      - CHANGELOG.md
      - Python API:
          - docs/api/inference.md
          - docs/api/training.md
          - docs/api/models.md
          - docs/api/structures.md
          - docs/api/data.md
