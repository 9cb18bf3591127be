import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.data.core import TfmdDL

from fastai_varlen.all import BucketDL, Interpolate, PadBatch, PlannedDL, SeqDataLoaders, batch_report
from tests.toys import LENGTHS, flat, toy_block

LENS = np.random.default_rng(0).lognormal(4, 1, 600).astype(int) + 1


def arrays(labels=None, **kwargs):
    labels = np.arange(len(LENS)) % 2 if labels is None else labels
    return SeqDataLoaders.from_arrays([np.ones(n) for n in LENS], labels, valid_pct=0, seed=0, **kwargs)


def advice(dl):
    return " ".join(batch_report(dl).advice)


@pytest.mark.parametrize(
    "settings", [{"bs": 16}, {"budget": 3000}, {"bs": 16, "pad": PadBatch(multiple_of=32, max_len=100)}], ids=str
)
def test_the_figures_are_those_of_real_epochs(settings):
    dl = arrays(**settings).train
    report = batch_report(dl)
    batches = [x for _ in range(5) for x, _ in dl]
    assert report.stats.waste == pytest.approx(1 - sum(int(x.sum()) for x in batches) / sum(x.numel() for x in batches))
    assert report.stats.shapes == len({x.shape for x in batches})
    assert report.stats.largest == max(x.numel() for x in batches)
    assert report.random.waste > report.stats.waste and report.random.repeat < report.stats.repeat


def test_it_says_what_is_dropped_and_cropped():
    report = batch_report(arrays(bs=16, pad=PadBatch(max_len=100)))
    assert report.table.loc["Items dropped each epoch", "This loader"] == "8"
    assert report.facts["Cropped"].startswith(f"{(LENS > 100).sum()} items")
    assert f"max {LENS.max():,}" in report.facts["Lengths"]
    assert batch_report(arrays(pad=Interpolate(9))).stats.waste == 0


def test_no_item_is_loaded_and_the_loader_stays_where_it_was():
    loaded = []
    dls = toy_block(get_x=lambda n: loaded.append(n) or flat(n)).dataloaders(LENGTHS, bs=4, lens=LENGTHS)
    loaded.clear()
    report = batch_report(dls)
    assert "commonest class" in repr(report)
    report.plot()
    assert not loaded and dls.train.epoch == 0


def test_it_tells_when_length_predicts_the_label():
    assert "Length predicts" in advice(arrays(LENS > 55)) and "Length predicts" in advice(arrays(np.log(LENS)))
    assert "Length predicts" not in advice(arrays())
    unlabelled = BucketDL([torch.ones(n) for n in LENS])
    assert "labels=" in batch_report(unlabelled).facts["Length and label"]
    assert batch_report(unlabelled, labels=LENS > 55).signal[0] > 0.9


def test_the_advice_names_a_setting_that_does_what_it_says():
    report = batch_report(arrays(bs=16, mix=1))
    (tip,) = (tip for tip in report.advice if tip.startswith("For less padding"))
    name, value = tip.split("`")[1].split("=")
    assert f"{batch_report(arrays(bs=16, **{name: float(value)})).stats.waste:.1%} waste" in tip
    assert "keep sharing" in advice(arrays(bs=8, mix=0))
    assert advice(BucketDL([torch.ones(3)] * 99, 8, shuffle=True)) == "Nothing to change."


def test_a_stock_loader_is_told_to_bucket():
    dl = TfmdDL([(torch.ones(n), 0) for n in LENS], 16, shuffle=True, before_batch=PadBatch())
    report = batch_report(dl)
    assert report.stats.waste == pytest.approx(report.random.waste, abs=0.03) and "dl_type=BucketDL" in advice(dl)
    with pytest.raises(TypeError, match="PlannedDL"):
        batch_report(PlannedDL([1, 2]))


def test_the_plot_counts_every_item():
    batch_report(arrays(bs=16)).plot()
    assert sum(bar.get_height() for bar in plt.gcf().axes[0].patches) == len(LENS)
