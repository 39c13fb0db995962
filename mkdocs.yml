site_name: jaxquant
site_dir: build/site
exclude_docs: "*.py*"
watch: [jaxquant]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Models:
      - recipes.md
      - models.md
      - any-model.md
      - decoding.md
      - reports.md
      - training.md
      - optimizers.md
      - sharding.md
      - files.md
      - importing.md
      - exporting.md
  - Tensors:
      - tensors.md
      - gradients.md
      - numerics.md
      - testing.md
  - Speed:
      - kernels.md
      - speed.md
      - Measurements:
          - measured/products.md
          - measured/widths.md
          - measured/tokens.md
          - measured/elementwise.md
          - measured/decoding.md
          - measured/models.md
          - measured/training.md
          - measured/optimizers.md
          - measured/experts.md
          - measured/fused.md
          - measured/methods.md
  - migrating.md
  - sharp-edges.md
  - reference.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
