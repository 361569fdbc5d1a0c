site_name: mapfit
use_directory_urls: false  # so that the links work when site/ is opened from a disk
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]
hooks: [docs/hooks/lessons.py, docs/hooks/mathml.py]
exclude_docs: hooks/
not_in_nav: lessons/data/CREDITS.md
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false  # a distribution documents the parameters of its `dist`
            heading_level: 3
            inherited_members: true
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_"]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Tutorial:  # docs/hooks/lessons.py adds the lessons
      - A first fit: index.md
  - How-to:
      - Priors, fixed values and storing: fitting.md
      - Formulas: regression.md
      - Intervals: intervals.md
      - Tests, means and tables: hypotheses.md
      - Robust errors and surveys: robust.md
      - The bootstrap: bootstrap.md
      - Prediction: prediction.md
      - Plots: plots.md
      - The posterior: posterior.md
      - Bayes factors: evidence.md
      - Coverage: coverage.md
      - Random effects: random-effects.md
      - REML: reml.md
      - Discrete latent variables: discrete.md
      - Extreme values: extremes.md
      - Survival: survival.md
  - Reference:
      - Findings: diagnostics.md
      - Limits: limits.md
      - Coming from other tools: translation.md
      - API: api.md
  - Explanation:
      - Finding the maximum: search.md
      - Sampling: sampler.md
      - Methods: methods.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Formulas in the code: formulas.md
