# Build with: mkdocs build --strict -f .mkdocs.yml
site_name: mlreg
site_description: Maximum-likelihood regression from formulas
docs_dir: docs
theme:
  name: readthedocs
  highlightjs: false
extra_css:
  - style.css
nav:
  - index.md
  - Getting started:
      - from-r.md
      - from-statsmodels.md
  - Fitting:
      - models.md
      - formulas.md
      - data.md
      - likelihoods.md
  - After the fit:
      - results.md
      - inference.md
      - covariances.md
      - effects.md
      - diagnostics.md
      - tables.md
      - plots.md
      - saving.md
  - Large data:
      - performance.md
      - scaling.md
  - Reference:
      - reference/models.md
      - reference/results.md
      - reference/utilities.md
  - About:
      - architecture.md
      - numerics.md
      - changelog.md
markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_options:
              # A model class describes the options that it takes as keywords.
              warn_unknown_params: false
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_attribute_values: false
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
