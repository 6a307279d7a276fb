import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from holistic_jax.data.labels import normalise_labels
from holistic_jax.errors import HolisticError

INDICATORS = [[1, 0, 0], [0, 1, 1], [0, 0, 0]]
MATRIX_CONTAINERS = {
    "lists": list,
    "array": np.array,
    "bool": lambda rows: np.array(rows, bool),
    "floats": lambda rows: np.array(rows, float),
    "text": lambda rows: np.array(rows, str),
    "signs": lambda rows: 2 * np.array(rows) - 1,
    "jax": jnp.array,
    "rows of jax": lambda rows: map(jnp.array, rows),
    "sparse matrix": sparse.csr_matrix,
    "sparse array": sparse.coo_array,
    "frame": pd.DataFrame,
    "series of lists": pd.Series,
}
VECTOR_CONTAINERS = {
    "jax": jnp.array,
    "jax scalars": lambda labels: list(jnp.array(labels)),
    "one column": lambda labels: np.array(labels)[:, None],
    "series": lambda labels: pd.Series(labels, index=[7, 5, 6]),
    "nullable": lambda labels: pd.Series(labels, dtype="Int64"),
    "categorical": pd.Categorical,
    "frame": lambda labels: pd.DataFrame({"label": labels}),
}


@pytest.mark.parametrize("container", MATRIX_CONTAINERS)
def test_indicator_matrix_has_one_column_per_class(container):
    assert normalise_labels(MATRIX_CONTAINERS[container](INDICATORS), 3) == [[0], [1, 2], []]


@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=2), min_size=1))
def test_two_column_indicators_match_scikit_learn(rows):
    expected = MultiLabelBinarizer().fit([[0, 1]]).inverse_transform(np.array(rows))
    assert normalise_labels(rows, len(rows)) == list(map(list, expected))


def test_data_frame_columns_are_class_names():
    assert normalise_labels(pd.get_dummies(["sky", "sea", "sky"]), 3) == [["sky"], ["sea"], ["sky"]]


@pytest.mark.parametrize("labels", [[[0, 1], [1, 2]], [[0, 1], [1]], [["a", "b"], ["b", "c"]]])
def test_non_indicator_lists_are_label_lists(labels):
    assert normalise_labels(labels, 2) == labels


@pytest.mark.parametrize("container", VECTOR_CONTAINERS)
def test_label_vector_yields_builtin_integers(container):
    lists = normalise_labels(VECTOR_CONTAINERS[container]([1, 0, 1]), 3)
    assert lists == [[1], [0], [1]]
    assert type(lists[0][0]) is int


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[0, 2, 0], [1, 0, 0]], "only zeros and ones"),
        ([[0.9, 0.1], [0.2, 0.8]], "the label 0.9"),
        (pd.Series(["a", None], dtype="string"), "image 1 has the label"),
        ({"a.jpg": "cat", "b.jpg": "dog"}, "must be a list"),
        (jnp.array(1), "must be a list"),
    ],
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises(HolisticError, match=message):
        normalise_labels(labels, 2)


def test_score_accepts_an_indicator_data_frame(tiny_model, tiny_unseen):
    images, labels = tiny_unseen
    assert tiny_model.score(images, pd.get_dummies(labels)) == tiny_model.score(images, labels)
