"""I-JEPA's encoder in the layout of `transformers`' IJepaModel, in and out."""

import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxmem import model_keys, trees
from jaxmem.config import plain
from jaxmem.errors import UserError
from jaxmem.trainer import Variables
from jaxmem.weights import (
    Repo,
    hf_towers,
    image_pp,
    inference_pp,
    kind,
    names,
    read_run,
    write_json,
    write_processor,
    write_tensors,
)

_UNUSED = ("pooler.", "classifier.", "embeddings.mask_token")


def _links(keys: dict[str, Any]) -> list[names.Link]:
    positions = "embeddings.position_embeddings"
    return [
        names.Link("positions", positions, lambda x: x[0], lambda x: x[None]),
        *hf_towers.vit_links(keys, "encoder/"),
    ]


def _image_keys(repo: Repo) -> dict[str, Any]:
    """Returns `model.image`, from a config.json."""
    config = repo.json()
    if config.get("model_type") != "ijepa" or config.get("hidden_act", "gelu") != "gelu":
        raise UserError(f"{repo.source} is not a model of type ijepa with hidden_act gelu.")
    keys = hf_towers.vit_keys(config)
    del keys["activation"]  # There is only one, so it is no key.
    return keys


def describe(source: str) -> dict[str, Any]:
    """Returns the config values of the encoder and its processor, with masks that suit any grid."""
    repo = Repo(source)
    return dict(
        model=dict(image=_image_keys(repo), predictor=dict(num_heads=1)),
        mask=dict(pred_mask_scale=(0.25, 0.25), aspect_ratio=(1, 1), min_keep=0, reach_edges=True),
        input=dict(pp=image_pp(repo)),
    )


def load(model: ConfigDict, variables: Variables, source: object) -> Variables:
    """Starts both encoders from a Hugging Face model, or everything from a run or its .npz."""
    if not isinstance(source, str):
        raise UserError(f"model_init of I-JEPA is one name, not {source!r}.")
    if kind(source) != "hf":
        run = read_run(source, variables)
        return run._replace(state=run.state | {"overflows": variables.state["overflows"]})
    repo = Repo(source)
    keys = _image_keys(repo)
    if keys["epsilon"] != model.image.epsilon:
        logging.getLogger(__name__).warning(
            "%s was saved with model.image.epsilon=%g, not %g.",
            source,
            keys["epsilon"],
            model.image.epsilon,
        )
    arrays = names.read(_links(keys), names.trimmed(repo.tensors(), ["ijepa."], _UNUSED))
    found = names.fill(_target_encoder(variables), arrays, source)
    return Variables(
        variables.params | {"encoder": found["encoder"]},
        variables.state | {"encoder": found["encoder"]},
        variables.frozen | {"encoder_positions": found["positions"]},
    )


def _target_encoder(variables: Variables) -> trees.Tree:
    return {
        "encoder": variables.state["encoder"],
        "positions": variables.frozen["encoder_positions"],
    }


def write(config: ConfigDict, variables: Variables, folder: Path) -> None:
    """Writes the EMA encoder, its config and its image processor."""
    model = config.model
    keys = hf_towers.image_sizes(model) | dict(activation="gelu", epsilon=model.image.epsilon)
    settings = hf_towers.tower_config(keys, hf_towers.IMAGE_KEYS, clip=False)
    settings |= dict(model_type="ijepa", architectures=["IJepaModel"])
    write_json(folder / "config.json", settings)
    write_processor(inference_pp(plain(config)), model_keys.resolution(model), folder)
    arrays = trees.flatten(_target_encoder(variables))
    write_tensors(folder / "model.safetensors", names.write(_links(keys), arrays))
