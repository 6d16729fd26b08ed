"""Points the real gcsfs or s3fs at a loopback store, and shortens every wait."""

import asyncio
import contextlib
import itertools
import threading

import fsspec
import gcs_server
import pytest
import s3_server
from etils.epath import backend

from jaxmem.data.storage import clients, outages

SERVERS = {"gs": gcs_server.Bucket, "s3": s3_server.Bucket}
FAULTS = ("drop", "cut", "short", 429, 500, 503)


@contextlib.contextmanager
def serving(scheme, folder):
    with SERVERS[scheme]() as server, pytest.MonkeyPatch.context() as patch:
        settings = {"XDG_CACHE_HOME": str(folder / "cache"), "AWS_MAX_ATTEMPTS": "1"}
        for name, value in (server.environment(folder) | settings).items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})  # Read when it was imported.
        forget_clients(scheme)
        hurry(patch, scheme)
        try:
            yield server
        finally:
            reset(server)  # Or a copy made ahead of need would outlive these settings.
            forget_clients(scheme)
            server.shutdown()


def reset(server):
    """Lets jaxmem's own threads finish, and then empties the store and its account."""
    in_turn(server)
    for thread in threading.enumerate():
        if getattr(getattr(thread, "_target", None), "__module__", "").startswith("jaxmem."):
            thread.join()
    outages._hopeless_until = 0.0
    server.objects.clear()
    server.requests, server.sent, server.page_size = [], 0, 1000


def hurry(patch, scheme, patience=20.0):
    """The clients' own retries take up to half a minute. They still run, without their pauses."""
    patch.setattr(outages, "_FIRST_PAUSE_SECONDS", 0.001)
    patch.setattr(outages, "_PATIENCE_SECONDS", patience)
    patch.setattr(clients, "_SILENCE_SECONDS", 5.0)
    patch.setattr({"gs": "gcsfs.retry.asyncio", "s3": "s3fs.core.asyncio"}[scheme], _Sleepless())


def fill(server, contents):
    """Stores a dict from name to text or bytes."""
    for name, content in contents.items():
        server.put(name, content.encode() if isinstance(content, str) else content)


def unreliable(server):
    """Fails or delays every third request, and gives each kind of fault its turn."""
    faults = itertools.cycle(x for fault in (*FAULTS, 0.02) for x in (fault, None, None))
    server.before = lambda method, name: next(faults)


def in_turn(server, *faults):
    """Answers the next requests with these faults."""
    coming = iter(faults)
    server.before = lambda method, name: next(coming, None)


class _Sleepless:
    def __getattr__(self, name):
        return (lambda _: asyncio.sleep(0)) if name == "sleep" else getattr(asyncio, name)


def forget_clients(scheme):
    clients._client.cache_clear()
    backend.fsspec_backend._get_filesystem.cache_clear()
    fsspec.get_filesystem_class(scheme).clear_instance_cache()
