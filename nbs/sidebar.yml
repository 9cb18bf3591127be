website:
  sidebar:
    contents:
      - index.ipynb
      - section: Guides
        collapsed: false
        contents:
          - tutorials/strategy.ipynb
          - report.ipynb
          - tutorials/plain_pytorch.ipynb
          - benchmarks.ipynb
      - section: Data
        contents:
          - blocks.ipynb
          - data.ipynb
          - targets.ipynb
          - labels.ipynb
          - frames.ipynb
          - missing.ipynb
          - ragged.ipynb
          - core.ipynb
      - section: Loaders
        contents:
          - load.ipynb
          - plan.ipynb
          - planned.ipynb
          - sequence_dl.ipynb
          - testing.ipynb
      - section: Transforms
        contents:
          - transforms.ipynb
          - augment.ipynb
          - normalize.ipynb
      - section: Dicts and jagged batches
        contents:
          - structured.ipynb
          - dicts.ipynb
          - forms.ipynb
      - section: Models
        contents:
          - learner.ipynb
          - models.ipynb
          - layers.ipynb
          - pooling.ipynb
          - losses.ipynb
          - metrics.ipynb
          - callback.ipynb
          - feed.ipynb
      - section: Audio
        contents:
          - audio/block.ipynb
          - audio/core.ipynb
          - audio/decoder.ipynb
          - audio/files.ipynb
          - audio/mel.ipynb
          - audio/read.ipynb
      - section: Building blocks
        contents:
          - all.ipynb
          - arguments.ipynb
          - batch_plots.ipynb
          - batch_stats.ipynb
          - batchwise.ipynb
          - columns.ipynb
          - ctc.ipynb
          - datasets.ipynb
          - demo.ipynb
          - dictbatch.ipynb
          - dictshow.ipynb
          - drawing.ipynb
          - draws.ipynb
          - entries.ipynb
          - extras.ipynb
          - fields.ipynb
          - gather.ipynb
          - lengths.ipynb
          - masking.ipynb
          - masks.ipynb
          - packing.ipynb
          - progress.ipynb
          - routing.ipynb
          - rows.ipynb
          - seqlist.ipynb
          - shaping.ipynb
          - show.ipynb
          - sources.ipynb
          - store.ipynb
          - survey.ipynb
          - task.ipynb
