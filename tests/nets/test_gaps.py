"""What networks are given for a log's gaps and new labels."""

import numpy as np
import pytest
import torch

from offrl.data.schema.encoding import Encoding, Field
from offrl.nets.networks import Encoder
from offrl.nets.preprocess import Normalizer, Preprocess

NAN = np.nan


def preprocess_for(*fields, frames=1, normalize=False, **options):
    encoding = Encoding(fields, ())
    return Preprocess(encoding.observation_space(np.float32), frames, normalize, encoding, **options)


def test_a_normaliser_leaves_out_gaps_block_by_block():
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((60, 3)) < 0.3, NAN, rng.normal(5, 2, (60, 3)))
    rows[:20, 1] = rows[:, 2] = NAN
    normalizer = Normalizer((3,))
    for block in np.split(rows, 3):
        normalizer.observe(block)
    np.testing.assert_allclose(normalizer.mean, [*np.nanmean(rows[:, :2], axis=0), 0], rtol=1e-6)
    np.testing.assert_allclose(normalizer.scale, [*1 / np.nanstd(rows[:, :2], axis=0), 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [
        (False, [[2, 20, 5, 9, 1, 1, 0], [3, 30, 4, 7, 0, 0, 1]]),
        (True, [[0, 0, 0, 2, 1, 1, 0], [1, 1, -1, 0, 0, 0, 1]]),
    ],
)
def test_a_gap_is_the_mean_and_is_marked_only_where_training_had_gaps(normalize, expected):
    fields = Field("a", has_gaps=True), Field("b"), Field("c", width=2, has_gaps=True)
    preprocess = preprocess_for(*fields, frames=2, normalize=normalize)
    for _, observer in preprocess.observers():
        observer.observe(np.float32([[1, 10, 4, 6], [3, 30, 6, 8]]))
    assert preprocess(torch.tensor([[[NAN, NAN, NAN, 9], [3, 30, 4, NAN]]])).tolist() == [expected]


def test_an_unknown_label_is_missing_if_any_was_and_otherwise_the_average():
    preprocess = preprocess_for(Field("a", labels=("x", "y"), has_gaps=True), Field("b", labels=("u", "v")))
    for _, observer in preprocess.observers():
        observer.observe(np.int16([[0, 0], [1, 1], [-1, 1], [0, 1]]))
    found = preprocess({"labels": torch.tensor([[1, 0], [-1, -1], [2, 7]])})["labels"]
    assert found.tolist() == [[0, 0, 1, 1, 0], [1, 0, 0, 0.25, 0.75], [1, 0, 0, 0.25, 0.75]]


def test_embedded_columns_share_a_table_and_training_hides_some_labels():
    many = tuple("abc")
    fields = Field("a", labels=many), Field("b", labels=("u", "v")), Field("c", labels=many, has_gaps=True)
    preprocess = preprocess_for(*fields, most_one_hot=2)
    found = preprocess({"labels": torch.tensor([[0, 0, 0], [2, 1, 2], [-1, 1, 3]])})["labels"]
    assert found["rows"].tolist() == [[1, 4], [3, 6], [0, 0]]
    assert found["one_hot"].tolist() == [[1, 0], [0, 1], [0, 1]]
    assert [len(table) for table in Encoder(preprocess.example()).parameters()] == [7]

    rows = preprocess({"labels": torch.zeros(32, 3, dtype=torch.int64)}, is_training=True)["labels"]["rows"]
    assert (rows == 0).nonzero().tolist() == [[15, 0], [31, 0]]
