"""Which preprocessing goes with a run's weights."""

import pytest

from jaxmem.weights import image_processor, inference_pp

SCALED = "value_range(-1,1)"
PLAIN = f"decode()|resize(16)|{SCALED}"
CROPPED = f"decode()|resize_small(20)|central_crop(16)|{SCALED}"
ZOOMED = f"decode()|resize_small(64)|central_crop(16)|{SCALED}"
GREY = f"decode()|resize(16)|grayscale()|{SCALED}"
RANDOM = f"decode|inception_crop(16)|flip_lr|{SCALED}"
UNCROPPED = f"decode()|resize(16,'bilinear',False)|{SCALED}"


def own(pp):
    return dict(pp=pp, data=dict(split="heldout"))


def other(pp):
    return dict(pp=pp, data=dict(path="sketches"))


@pytest.mark.parametrize(
    ("training", "evaluators", "expected"),
    [
        (f"{PLAIN}|flip_lr", [own(ZOOMED), own(GREY)], PLAIN),
        (RANDOM, [own(GREY), own(CROPPED)], CROPPED),
        (RANDOM, [own("decode|resize(16)|value_range(0,1)"), own(RANDOM)], UNCROPPED),
        (RANDOM, [other(ZOOMED), other(ZOOMED), own(CROPPED)], CROPPED),
        (RANDOM, [other(PLAIN), other(CROPPED), other(CROPPED), None], CROPPED),
        (RANDOM, [own(ZOOMED), own(PLAIN)], PLAIN),
        (f"decode|{SCALED}", [other(CROPPED)], CROPPED),
    ],
)
def test_the_names_and_the_order_of_evaluators_decide_nothing(training, evaluators, expected):
    for entries in evaluators, evaluators[::-1]:
        evals = dict(zip("abcd", entries, strict=False))
        config = dict(input=dict(pp=training, data=dict(path="photos")), evals=evals)
        assert inference_pp(config) == expected


def test_texts_are_tokenized_as_in_training():
    short = dict(pp=PLAIN, pp_txt='tokenize(8,"digits")')
    config = dict(input=dict(pp=f'{PLAIN}|tokenize(8,"bytes")'), evals=dict(a=short))
    assert inference_pp(config) == f"{PLAIN}|tokenize(8,'bytes')"


def test_a_crop_before_the_resize_is_exported():
    found = image_processor("decode|central_crop|resize(16,'bicubic',True)", (16, 16))
    assert found["size"] == dict(shortest_edge=16)
    assert (found["do_center_crop"], found["resample"]) == (True, 3)
