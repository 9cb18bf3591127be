project:
  output-dir: _docs

website:
  title: "fastai_varlen"
  site-url: "/"
  description: "fastai loaders, transforms and models for items that differ in length"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
