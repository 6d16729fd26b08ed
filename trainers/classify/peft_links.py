"""Tells `--format peft` which layer of `transformers` each kernel is."""

from jaxmem.weights import Repo, describe, names

from . import hf


def hf_links(export: Repo) -> list[names.Link]:
    """Links the arrays of a folder that `export_hf` wrote."""
    form = export.json()["model_type"].partition("_")[0]
    return hf.links(form, describe(export.source, "classify")["model"])
