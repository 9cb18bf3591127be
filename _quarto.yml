project:
  type: website

format:
  html:
    theme: default # with MathML, the site loads nothing from a CDN
    html-math-method: mathml
    css: styles.css
    toc: true
  commonmark: default

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
