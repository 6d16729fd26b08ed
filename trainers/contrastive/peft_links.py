"""Tells `--format peft` which layer of `transformers` each kernel is."""

from jaxmem.weights import Repo, names

from . import hf


def hf_links(export: Repo) -> list[names.Link]:
    """Links the arrays of a folder that `export_hf` wrote."""
    return hf.links(hf.model_of(export.json()))
