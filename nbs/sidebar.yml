website:
  sidebar:
    contents:
      - section: Start
        contents:
          - text: Overview
            href: index.ipynb
          - tutorials/quick_start.ipynb
          - tutorials/strategy.ipynb
      - section: Guides
        contents:
          - tutorials/own_model.ipynb
          - tutorials/time_series.ipynb
          - tutorials/long_recordings.ipynb
          - tutorials/hugging_face.ipynb
          - tutorials/dicts_and_tokens.ipynb
          - tutorials/ragged_images.ipynb
          - tutorials/recommenders.ipynb
          - tutorials/plain_pytorch.ipynb
          - tutorials/large_data.ipynb
          - tutorials/several_gpus.ipynb
          - tutorials/deployment.ipynb
          - tutorials/own_loader.ipynb
      - section: Reference
        contents:
          - section: Data
            contents:
              - reference/sequences.ipynb
              - reference/blocks.ipynb
              - reference/splits.ipynb
              - reference/text.ipynb
              - reference/dicts.ipynb
              - reference/stores.ipynb
          - section: Batching
            contents:
              - reference/loaders.ipynb
              - reference/padding.ipynb
              - reference/augmentation.ipynb
              - reference/batches.ipynb
              - reference/planning.ipynb
              - reference/tools.ipynb
          - section: Training
            contents:
              - reference/learner.ipynb
              - reference/packed.ipynb
              - reference/models.ipynb
              - reference/layers.ipynb
              - reference/losses.ipynb
          - section: Audio
            contents:
              - reference/audio_loaders.ipynb
              - reference/audio_transforms.ipynb
              - reference/audio_scores.ipynb
          - section: Recommenders
            contents:
              - reference/recommenders.ipynb
              - reference/recommender_parts.ipynb
      - section: About
        contents:
          - benchmarks.ipynb
          - tutorials/limits.ipynb
          - changelog.md
          - design.ipynb
