from collections import Counter

import numpy as np
import pandas as pd
import pytest

from fastai_varlen.all import GroupSplitter
from fastai_varlen.datablock.splits import Split


def test_each_class_gets_its_share_to_within_one_item_and_so_does_the_whole():
    rng = np.random.default_rng(0)
    for seed in range(20):
        labels = np.repeat(np.arange(30), rng.choice([1, 2, 3, 7, 20, 33], 30))
        splits = GroupSplitter(label=int, valid_pct=0.15, test_pct=0.15, seed=seed)(labels)
        assert sorted(sum(splits, [])) == list(range(len(labels))) and set(labels[splits[0]]) == set(labels)
        for split, share in zip(splits, (0.7, 0.15, 0.15)):
            assert (abs(np.bincount(labels[split], minlength=30) - share * np.bincount(labels)) < 1).all()
            assert abs(len(split) - share * len(labels)) < 3


def test_classes_of_two_items_still_fill_the_validation_set():
    train, valid = GroupSplitter(label=lambda at: at // 2, seed=0)(range(100))
    assert len(valid) == 20 and len({at // 2 for at in train}) == 50


def test_uneven_sites_with_several_labels_are_never_shared_and_stay_near_their_share():
    rng = np.random.default_rng(0)
    for seed in range(10):
        table = pd.DataFrame({"site": np.repeat(np.arange(40), rng.integers(1, 30, 40))})
        table["birds"] = [set(rng.zipf(2, rng.integers(3)).clip(max=12)) for _ in table.site]
        train, valid = GroupSplitter("site", label="birds", seed=seed)(table)
        assert not set(table.site[train]) & set(table.site[valid]) and 0.12 < len(valid) / len(table) < 0.28
        assert set().union(*table.birds[train]) == set().union(*table.birds)


def test_the_seed_fixes_the_split_whatever_the_order_of_the_items():
    def valid(names, seed):
        return {names[at] for at in GroupSplitter(str, label=len, seed=seed)(names)[1]}

    names = [str(n) for n in range(70, 130)]
    assert valid(names, 0) == valid(names[::-1], 0) != valid(names, 1)


def test_few_groups():
    splits = GroupSplitter(lambda at: at // 4, valid_pct=0.15, test_pct=0.15)(range(12))
    assert Counter(map(len, splits)) == {4: 3}
    for kwargs in ({"group": lambda _: "one site"}, {"label": str}):
        with pytest.raises(ValueError, match="`valid_pct=0`"):
            GroupSplitter(**kwargs)(range(3))
        assert GroupSplitter(**kwargs, valid_pct=0)(range(3)) == ([0, 1, 2], [])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="valid_pct=15"):
        GroupSplitter(valid_pct=15)
    with pytest.raises(KeyError, match="site"):
        GroupSplitter("site")([1, 2])
    with pytest.raises(ValueError, match="Item 1 has no group"):
        GroupSplitter("site")(pd.DataFrame({"site": ["a", None]}))


def test_folds_even_out_rare_labels_among_uneven_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), rng.integers(1, 9, 60))
    labels = np.where(groups % 6, "well", "ill")
    folds = [Split(n_folds=5, fold=fold, groups=groups, stratify=True)(labels, labels)[1] for fold in range(5)]
    assert sorted(np.concatenate(folds)) == list(range(len(groups)))
    assert sum(len(set(groups[fold])) for fold in folds) == 60
    assert np.ptp([len(fold) for fold in folds]) <= 4 and np.ptp([(labels[fold] == "ill").sum() for fold in folds]) <= 4
