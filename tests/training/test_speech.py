"""Recordings and transcripts, with a blank that is not the last output."""

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import torch.nn.functional as F
import transformers as hf

from fastai_varlen.all import (
    AudioDataLoaders,
    CTCLoss,
    SeqDataLoaders,
    SeqTargetBlock,
    TokenErrorRate,
    WordErrorRate,
    seq_learner,
)
from fastai_varlen.nn.losses import edit_distance
from tests import pretrained_toys as toys
from tests.toys import quiet

VOCAB = ["<pad>", "<s>", "|", "A", "B", "C"]
TEXTS = ["AB|C", "CAB", "A|B|CC", "BA|AB", "C", "AC|B"]
WAVES = [toys.wave(n) / 8 for n in (9, 20, 31, 14, 3, 25)]


def recordings(vocab, labels=TEXTS, **kwargs):
    for at, wave in enumerate(WAVES):
        soundfile.write(f"{at}.wav", wave, 1000, subtype="FLOAT")
    table = pd.DataFrame({"file": [f"{at}.wav" for at in range(6)], "text": labels, "valid": [True] * 4 + [False] * 2})
    kwargs |= {"y_block": SeqTargetBlock(vocab, aligned=False)} if labels is TEXTS else {}
    return AudioDataLoaders.from_df(table, valid_col="valid", budget_secs=4, **kwargs)


def error_rate(found, expected):
    return sum(map(edit_distance, found, expected)) / sum(map(len, expected))


def words(texts):
    return [text.replace("|", " ").split() for text in texts]


@pytest.mark.parametrize("vocab", [VOCAB, {label: VOCAB.index(label) for label in sorted(VOCAB)}], ids=["list", "ids"])
def test_raw_audio_reaches_wav2vec2_and_its_blank_is_used(vocab):
    model = toys.wav2vec2(ctc_loss_reduction="mean").eval()
    items = [{"input_values": x, "labels": list(map(VOCAB.index, text))} for x, text in zip(WAVES[:4], TEXTS)]
    paths = [toys.alone(model, item).logits[0].argmax(-1).unique_consecutive() for item in items]
    heard = [[VOCAB[at] for at in path if at] for path in paths]
    learn = quiet(seq_learner(recordings(vocab), model, metrics=[TokenErrorRate(), WordErrorRate()]))
    expected = [error_rate(heard, TEXTS[:4]), error_rate(words(map("".join, heard)), words(TEXTS[:4]))]
    assert list(learn.validate()) == pytest.approx([toys.mean_loss(model, items).item(), *expected], abs=1e-4)
    assert learn.predict("1.wav")[0] == "".join(heard[1])
    learn.fit(1)

    in_dicts = toys.loaders(lambda at: items[at], lengths=[0, 1, 2, 3, 0, 1], n_valid=4)
    learn = quiet(seq_learner(in_dicts, model, metrics=[TokenErrorRate(), WordErrorRate(separator=2)]))
    from_files = quiet(seq_learner(recordings(vocab), model, metrics=learn.metrics))
    assert list(learn.validate()) == pytest.approx(list(from_files.validate()), abs=1e-4)


def test_recordings_are_classified_as_they_are_alone():
    model = toys.wav2vec2(hf.Wav2Vec2ForSequenceClassification).eval()
    found = quiet(seq_learner(recordings(None, list("ababab")), model)).get_preds()[0]
    expected = [toys.alone(model, {"input_values": wave}).logits[0].softmax(0) for wave in WAVES[:4]]
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("vocab", [VOCAB[1:], None])
def test_a_vocabulary_that_is_not_the_models_is_refused(vocab):
    with pytest.raises(ValueError, match="Output 0 is the blank.*each of the model's 6 outputs"):
        quiet(seq_learner(recordings(vocab), toys.wav2vec2())).validate()


def test_a_new_head_may_have_its_blank_last():
    learn = quiet(seq_learner(recordings(None), toys.wav2vec2(vocab_size=5)))
    assert learn.loss_func.blank is None and np.isfinite(learn.validate()[0])


@pytest.mark.parametrize("blank", [0, 2, -1])
def test_any_output_can_be_the_blank(blank):
    pred, lens = torch.randn(2, 9, 5), torch.tensor([9, 6])
    targ, n_labels = torch.tensor([[1, 3, 3], [3, 1, -100]]), torch.tensor([3, 2])
    expected = F.ctc_loss(pred.log_softmax(-1).transpose(0, 1), targ.clamp(min=0), lens, n_labels, blank % 5)
    torch.testing.assert_close(CTCLoss(blank=blank)(pred, targ, lens), expected)


def test_a_blank_that_is_a_label_or_no_output_is_refused():
    with pytest.raises(ValueError, match="item 1 of the batch holds 0.*0 is the blank"):
        CTCLoss(blank=0)(torch.randn(2, 4, 3), torch.tensor([[1], [0]]), [4, 4])
    with pytest.raises(ValueError, match="not among the model's 3 outputs"):
        CTCLoss(blank=3)(torch.randn(1, 4, 3), torch.tensor([[1]]), [4])


def test_our_models_take_a_vocabulary_that_holds_its_blank():
    dls = SeqDataLoaders.from_arrays(WAVES, TEXTS, y_block=SeqTargetBlock(VOCAB, aligned=False), bs=2, seed=0)
    learn = quiet(seq_learner(dls, config={"channels": (4,)}, loss_func=CTCLoss(blank=0), metrics=WordErrorRate()))
    learn.fit(1)
    text, _, scores = learn.predict(WAVES[0])
    assert scores.shape[-1] == len(VOCAB) and "<pad>" not in text


def test_words_need_a_separator():
    dls = SeqDataLoaders.from_arrays(WAVES, ["ab"] * 6, y_block=SeqTargetBlock(aligned=False), bs=2)
    with pytest.raises(ValueError, match="separator="):
        quiet(seq_learner(dls, config={"channels": (4,)}, metrics=WordErrorRate())).validate()
