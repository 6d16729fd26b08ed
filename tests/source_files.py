"""Makes data files. Sources never decode, so an image here is just the bytes of its name."""

import io
import tarfile

from jaxmem.data.opening import open_source
from jaxmem.data.source import BadRecord


def write(root, contents):
    """Writes a dict from relative path to text or bytes."""
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def tar(members, **options):
    """Returns an archive of (name, content) pairs. A name alone is its own content."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, **{"mode": "w", **options}) as archive:
        for member in members:
            name, text = (member, member) if isinstance(member, str) else member
            info = tarfile.TarInfo(name)
            info.size = len(data := text.encode() if isinstance(text, str) else text)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def shard(keys):
    return tar(f"{key}.{field}" for key in keys for field in ("jpg", "txt"))


def pairs(source):
    """Returns (image, caption) for each record, or the reason that it is refused."""
    return [
        x.reason if isinstance(x, BadRecord) else (x["image"].decode(), x.get("caption"))
        for x in source.read(range(len(source)))
    ]


def pairs_at(path, **keys):
    return pairs(open_source(dict(path=str(path), **keys)))
