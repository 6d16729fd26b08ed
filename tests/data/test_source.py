"""A user's own examples, made a `Source`."""

import pickle

import numpy as np

from jaxmem.data import open_source, register_source
from jaxmem.data.source import as_source


class Shelf(list):
    class_names = ("cup", "jar")

    def __getitems__(self, indices):
        return [self[index] | {"in_bulk": True} for index in indices]

    def record_name(self, index):
        return f"shelf {index}"

    def record_at(self, seed, position):
        return position % len(self)

    def image_hashes(self):
        return np.array([0, 2**64 - 1, 0], np.uint64)


def test_a_list_gets_every_default():
    source = pickle.loads(pickle.dumps(as_source([{"label": n} for n in range(5)])))
    assert source.read([3, 0]) == [{"label": 3}, {"label": 0}]
    assert sorted(source.record_at(0, position) for position in range(5)) == [0, 1, 2, 3, 4]
    assert (source.record_name(2), source.class_names, source.remote) == ("record 2", (), False)


def test_what_a_registered_object_offers_is_used():
    register_source("shelf")(lambda data: Shelf({"label": n % 2} for n in range(3)))
    whole = open_source(dict(name="shelf"))
    assert [whole.record_at(0, position) for position in range(4)] == [0, 1, 2, 0]
    trained = open_source(dict(name="shelf", holdout=0.5))
    assert trained.read(range(len(trained))) == [{"label": 1, "in_bulk": True}]
    assert (trained.record_name(0), trained.class_names) == ("shelf 1", ("cup", "jar"))
