"""The segmentation backbone, from `transformers`' ResNetModel."""

import re

from jaxmem import trees
from jaxmem.errors import UserError
from jaxmem.trainer import Variables
from jaxmem.weights import Repo, kind, names, read_run

_FIXED = dict(
    model_type="resnet",
    layer_type="bottleneck",
    hidden_act="relu",
    downsample_in_first_stage=False,
    downsample_in_bottleneck=False,
)


def _links(params: trees.Tree) -> list[names.Link]:
    links = []
    for name in trees.flatten(params):
        if not name.endswith("/conv/kernel"):
            continue
        ours = name.removesuffix("/conv/kernel")
        theirs = re.sub(r"stage(\d+)/block(\d+)/", r"encoder.stages.\1.layers.\2.", ours)
        theirs = re.sub(r"layer(\d)", r"layer.\1", theirs).replace("stem", "embedder.embedder")
        links += names.conv(f"params/{ours}/conv", f"{theirs}.convolution", bias=False)
        links += names.norm(f"params/{ours}/norm", f"{theirs}.normalization")
        for leaf in "mean", "var":
            links.append(
                names.Link(f"state/{ours}/norm/{leaf}", f"{theirs}.normalization.running_{leaf}")
            )
    return links


def load(variables: Variables, source: object) -> Variables:
    """Starts the backbone from a Hugging Face model, or everything from a run or its .npz."""
    if not isinstance(source, str):
        raise UserError(f"model_init of segmentation is one name, not {source!r}.")
    if kind(source) != "hf":
        return read_run(source, variables)
    repo = Repo(source)
    config = repo.json()
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise UserError(
                f"{source} has {key}={config[key]!r}, not {value!r}. The backbone is a ResNet of "
                "bottleneck blocks, such as microsoft/resnet-50."
            )
    tensors = names.trimmed(repo.tensors(), ["resnet."], unused=["classifier."])
    like = dict(params=variables.params["backbone"], state=variables.state["backbone"])
    found = names.fill(like, names.read(_links(like["params"]), tensors), source)
    return variables._replace(
        params=variables.params | {"backbone": found["params"]},
        state=variables.state | {"backbone": found["state"]},
    )
