# .ci/docs builds this site. Any warning, such as a broken link or anchor, fails the build.
site_name: samebits
site_description: Deterministic, batch-invariant kernels for tensor-parallel language models
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site can be read from disk

nav:
  - Home: index.md
  - Guarantees: laws.md
  - Guides:
      - vLLM: vllm.md
      - SGLang: sglang.md
      - Verifying a server: verifying.md
      - Finding a difference: tracing.md
      - Models: models.md
      - FP8 models: fp8-models.md
      - Mixture of experts: experts.md
      - Linear attention: linear-attention.md
      - Training: training.md
      - Reproducible training: reproducible-training.md
      - Sampling: sampling.md
      - PyTorch: pytorch.md
      - Attention: attention.md
      - FP8 and MXFP8: quantization.md
      - Collectives: collectives.md
      - Tensor-parallel layers: layers.md
  - Reference:
      - Python API: api.md
      - C++ library: cpp.md
      - Command line: command.md
      - Arithmetic: arithmetic.md
      - Performance: performance.md
      - Glossary: glossary.md
  - Development:
      - Building and testing: building.md
      - Architecture: architecture.md
      - Contributing: contributing.md

not_in_nav: /source/
exclude_docs: |
  /hooks.py
  /requirements.txt
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/hooks.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # Headings get the anchors that git hosts give them, so one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # read the source, since importing it needs a build
            docstring_style: null
            filters: ["!^_", "!^extra_repr$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
