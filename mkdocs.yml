# `make docs` builds the manual as a site, and fails on any broken link.
site_name: warmfs
site_description: Cloud storage that reads like RAM
site_dir: build/site
strict: true
use_directory_urls: false # So that the site can be read from disk, with no server.
watch: [README.md, CONTRIBUTING.md, warmfs]

theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another host.
  titles_only: true

hooks: [docs/site_layout.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
  - toc:
      permalink: true
      # The same anchors as a repository browser makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 2
            show_root_heading: true
            show_root_members_full_path: true
            show_if_no_docstring: true
            show_source: false
            show_bases: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            docstring_style: null
            filters: ["!^_"]

nav:
  - README.md
  - Guides:
      - docs/guides/train-from-a-bucket.md
      - docs/guides/load-save-resume.md
      - docs/guides/switch-from-gcsfs.md
  - Reference:
      - docs/promises.md
      - docs/settings.md
      - docs/writing.md
      - docs/data-loading.md
      - docs/models.md
      - docs/checkpoints.md
      - docs/libraries.md
      - docs/migrating.md
      - docs/gfile.md
      - docs/cli.md
      - docs/observing.md
      - docs/transport.md
      - docs/installing.md
      - docs/api.md
  - Stores:
      - docs/gcs.md
      - docs/s3.md
      - docs/azure.md
      - docs/http.md
      - docs/hugging-face.md
      - docs/local-files.md
  - Evidence:
      - docs/benchmarks.md
      - docs/protocols.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/plugins.md
      - docs/testing.md
