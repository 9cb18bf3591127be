project:
  type: website
  # The notebooks that export modules are not pages
  render: [index.ipynb, tutorials/*.ipynb, reference/*.ipynb, benchmarks.ipynb, changelog.md, design.ipynb]

format:
  html:
    theme: default # with MathML, the site loads nothing from a CDN
    html-math-method: mathml
    css: styles.css
    toc: true
    toc-depth: 3
    toc-location: right-body # styles.css shows the one in the body only where there is no margin
    lightbox: true
    code-overflow: wrap
    grid:
      sidebar-width: 270px
      body-width: 850px
      margin-width: 270px

website:
  navbar:
    background: primary
    search: true
    right:
      - text: Version 0.2.0
        href: changelog.md
  sidebar:
    style: floating
    collapse-level: 2

filters: [site.lua]

metadata-files: [nbdev.yml, sidebar.yml]
