site_name: popshift
site_description: A distributed trainer for recommenders that hold up when item popularity shifts
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Getting started:
      - About: readme.md
      - install.md
      - first-model.md
      - nightly.md
  - Your data: [data.md, recipes.md, catalog.md, datasets.md]
  - Training: [training.md, robust.md, tuning.md, checkpoints.md]
  - Judging: [evaluation.md, backtest.md, report.md]
  - Serving: [serving.md, shop.md, export.md, api.md]
  - Speed and scale: [performance.md, gpu.md, cluster.md, scaling.md]
  - Research: [methods.md, backbones.md, results.md, adding-a-method.md, architecture.md]
  - Look-up: [reference.md, changelog.md]
