# The manual's site, which scripts/docs builds. Paths in `nav` start at the repository's root; see scripts/docs_site.py.
site_name: tensord
site_dir: build/docs/site
use_directory_urls: false
hooks: [scripts/docs_site.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as a code host gives the Markdown.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client/python]
          options:
            allow_inspection: false
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: README.md
  - Getting started:
      - docs/getting-started/installing.md
      - docs/getting-started/first-steps.md
      - docs/getting-started/upgrading.md
  - Guides:
      - docs/guides/names.md
      - docs/guides/cache.md
      - docs/guides/persistence.md
      - docs/guides/arrays.md
      - docs/guides/objects.md
      - docs/guides/channels.md
      - docs/guides/serving.md
      - docs/guides/passing.md
      - docs/guides/writing.md
      - docs/guides/models.md
      - docs/guides/quantising.md
      - docs/guides/training.md
      - docs/guides/adapters.md
      - docs/guides/many-models.md
      - docs/guides/model-libraries.md
      - docs/guides/onnx.md
      - docs/guides/triton.md
      - docs/guides/vllm.md
      - docs/guides/cpp.md
      - docs/guides/cuda.md
      - docs/guides/dma-buf.md
      - docs/guides/images.md
      - docs/guides/gstreamer.md
      - docs/guides/ray.md
      - docs/guides/nixl.md
      - docs/guides/service.md
      - docs/guides/restarts.md
      - docs/guides/containers.md
      - docs/guides/plasma.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/clients.md
      - docs/reference/cli.md
      - docs/reference/configuration.md
      - docs/reference/memory.md
      - docs/reference/disk-format.md
      - docs/reference/pack-format.md
      - docs/reference/limits.md
      - docs/reference/metrics.md
      - docs/reference/security.md
      - docs/reference/performance.md
  - Internals:
      - docs/architecture.md
      - docs/internals/glossary.md
      - docs/internals/broker.md
      - docs/internals/clients.md
      - docs/internals/buffers.md
      - docs/internals/channels.md
      - docs/internals/recovery.md
      - docs/internals/disk.md
      - docs/internals/source.md
      - docs/internals/walkthrough.md
      - docs/internals/testing.md
      - CONTRIBUTING.md
