project:
  type: website

format:
  html:
    theme: default # with MathML, the site loads nothing from a CDN
    html-math-method: mathml
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1000px
      margin-width: 200px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1

filters: [site.lua]

metadata-files: [nbdev.yml, sidebar.yml]
