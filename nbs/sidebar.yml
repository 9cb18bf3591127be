# A section lists its folder. Pages with an `order` in their title cell come first, and the inner parts follow.
website:
  sidebar:
    contents:
      - index.ipynb
      - section: Guides
        collapsed: false
        contents: "tutorials/*.ipynb"
      - benchmarks.ipynb
      - section: Blocks and factories
        contents: "datablock/*.ipynb"
      - section: Training
        contents: "training/*.ipynb"
      - section: Models and losses
        contents: "nn/*.ipynb"
      - section: Loaders
        contents: "loaders/*.ipynb"
      - section: Transforms
        contents: "tfms/*.ipynb"
      - section: Tools
        contents: "tools/*.ipynb"
      - section: Audio
        contents: "audio/*.ipynb"
      - section: Recommenders
        contents: "collab/*.ipynb"
      - section: Items and stores
        contents: "items/*.ipynb"
      - section: Batches
        contents: "batch/*.ipynb"
      - section: Planning
        contents: "planning/*.ipynb"
      - section: Checks and tables
        contents: "base/*.ipynb"
      - section: Internals
        contents:
          - design.ipynb
          - all.ipynb
          - demo.ipynb
          - moved.ipynb
