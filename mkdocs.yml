site_name: mapfit
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false  # a distribution documents the parameters of its `dist`
            inherited_members: true
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_"]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Topics:
      - fitting.md
      - diagnostics.md
      - intervals.md
      - hypotheses.md
      - robust.md
      - bootstrap.md
      - prediction.md
      - posterior.md
      - plots.md
      - coverage.md
      - regression.md
      - extremes.md
      - survival.md
      - random-effects.md
      - reml.md
      - discrete.md
  - Reference:
      - translation.md
      - methods.md
      - limits.md
      - api.md
      - architecture.md
      - formulas.md
      - performance.md
