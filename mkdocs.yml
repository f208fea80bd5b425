site_name: pnode
site_description: Differential-equation layers for PyTorch with exact gradients, on PETSc's TSAdjoint
use_directory_urls: false # The links then also work when site/ is opened without a server.

theme:
  name: material
  font: false # Do not load fonts from the network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

nav:
  - Home: index.md
  - Getting started:
      - install.md
      - tutorial.md
      - torchdiffeq.md
      - petsc-users.md
  - User guide:
      - solving.md
      - gradients.md
      - methods.md
      - stiff.md
      - matrices.md
      - delays.md
      - sde-cde.md
      - events.md
      - batches.md
      - derivatives.md
      - memory.md
      - clusters.md
      - gpus.md
      - compile.md
  - Reference:
      - reference.md
      - petsc-options.md
      - errors.md
  - Results:
      - benchmarks.md
      - paper.md
  - Development:
      - architecture.md
      - algorithms.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # Parse the source; never import pnode, torch or PETSc.
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: true
            show_source: false
