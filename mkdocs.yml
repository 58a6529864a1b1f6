# The manual's site. `make docs` builds it into site/, whose pages open straight from the disk.
# They load nothing from another host: formulas and diagrams are drawn by the build.
site_name: Longrein
site_description: Train the model behind an agent without touching the agent
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes, navigation.sections, navigation.top, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [assets/manual.css]

validation:
  omitted_files: info
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/manual/hooks.py]
watch: [longrein]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

markdown_extensions:
  - admonition
  - attr_list
  - tables
  - toc:
      permalink: true
  - pymdownx.arithmatex:
      generic: true
      inline_syntax: [dollar]
      block_syntax: [dollar]
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: dot
          class: dot
          format: !!python/name:pymdownx.superfences.fence_div_format

nav:
  - index.md
  - Getting started: [quickstart.md, install.md, config.md, runs.md, python.md]
  - Tasks and rewards:
      [tasks.md, rows.md, rewards.md, evaluation.md, environments.md, swebench.md, terminal-bench.md, kernelbench.md]
  - Agents: [harnesses.md, own-harness.md, sandboxes.md, gateway.md, protocols.md, settings.md, tokens.md, models.md]
  - Training: [algorithms.md, write-a-loss.md, trainer.md, megatron.md, offline.md, online.md, policies.md, tinker.md]
  - Operating:
      - engines.md
      - weight-sync.md
      - cluster.md
      - scaling.md
      - doctor.md
      - tuning.md
      - watching.md
      - viewer.md
      - telemetry.md
      - out-of-memory.md
      - debugging.md
      - faults.md
      - security.md
  - Inside: [architecture.md, extending.md, write-a-backend.md, write-a-sandbox-provider.md, benchmarks.md, development.md]
  - Reference:
      - reference/index.md
      - reference/config.md
      - reference/commands.md
      - reference/python.md
      - reference/routes.md
      - reference/metrics.md
      - reference/variables.md
