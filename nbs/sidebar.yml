website:
  sidebar:
    contents:
      - index.ipynb
      - section: Guides
        collapsed: false
        contents:
          - tutorials/strategy.ipynb
          - report.ipynb
          - tutorials/time_series.ipynb
          - tutorials/own_model.ipynb
          - tutorials/plain_pytorch.ipynb
          - tutorials/long_recordings.ipynb
          - tutorials/dicts_and_tokens.ipynb
          - tutorials/ragged_images.ipynb
          - tutorials/recommenders.ipynb
          - tutorials/own_loader.ipynb
          - tutorials/several_gpus.ipynb
          - benchmarks.ipynb
          - tutorials/limits.ipynb
      - section: Data
        contents:
          - blocks.ipynb
          - data.ipynb
          - targets.ipynb
          - labels.ipynb
          - frames.ipynb
          - missing.ipynb
          - splitters.ipynb
          - ragged.ipynb
          - store.ipynb
          - core.ipynb
      - section: Loaders
        contents:
          - load.ipynb
          - plan.ipynb
          - widths.ipynb
          - tune.ipynb
          - planned.ipynb
          - sequence_dl.ipynb
          - testing.ipynb
      - section: Transforms
        contents:
          - transforms.ipynb
          - augment.ipynb
          - masks.ipynb
          - normalize.ipynb
      - section: Dicts and jagged batches
        contents:
          - structured.ipynb
          - dicts.ipynb
          - dictbatch.ipynb
          - forms.ipynb
      - section: Models
        contents:
          - learner.ipynb
          - models.ipynb
          - layers.ipynb
          - pooling.ipynb
          - losses.ipynb
          - ctc.ipynb
          - metrics.ipynb
          - callback.ipynb
          - feed.ipynb
          - distributed.ipynb
      - section: Audio
        contents:
          - audio/block.ipynb
          - audio/data.ipynb
          - audio/loader.ipynb
          - audio/predict.ipynb
          - audio/plots.ipynb
          - audio/files.ipynb
          - audio/read.ipynb
          - audio/mel.ipynb
          - audio/windows.ipynb
          - audio/cache.ipynb
          - audio/sampling.ipynb
          - audio/tables.ipynb
          - audio/core.ipynb
          - audio/source.ipynb
          - audio/expand.ipynb
          - audio/decoder.ipynb
      - section: Recommenders
        contents:
          - collab/data.ipynb
          - collab/learner.ipynb
          - collab/interactions.ipynb
          - collab/sampler.ipynb
          - collab/load.ipynb
          - collab/evaluation.ipynb
          - collab/history.ipynb
          - collab/metrics.ipynb
          - collab/models.ipynb
          - collab/tables.ipynb
          - collab/ids.ipynb
          - collab/rows.ipynb
      - section: Building blocks
        contents:
          - agreement.ipynb
          - all.ipynb
          - arguments.ipynb
          - batch_plots.ipynb
          - batch_stats.ipynb
          - batchwise.ipynb
          - columns.ipynb
          - datasets.ipynb
          - demo.ipynb
          - dictshow.ipynb
          - drawing.ipynb
          - draws.ipynb
          - entries.ipynb
          - extras.ipynb
          - fields.ipynb
          - gather.ipynb
          - lengths.ipynb
          - masking.ipynb
          - packing.ipynb
          - progress.ipynb
          - ranks.ipynb
          - restore.ipynb
          - routing.ipynb
          - rows.ipynb
          - seqlist.ipynb
          - shaping.ipynb
          - shards.ipynb
          - show.ipynb
          - sources.ipynb
          - survey.ipynb
          - task.ipynb
