import subprocess
import sys

ABANDONING = """
import asyncio
from jaxmem.workdir.storage_faults import silence_orbax

async def abandon_a_failed_task(file):
    names = {}
    exec(compile("async def read(): raise OSError", file, "exec"), names)
    asyncio.create_task(names["read"]())
    await asyncio.sleep(0)

silence_orbax()
for file in "orbax/serialization.py", "mine.py":
    asyncio.run(abandon_a_failed_task(file))
"""


def test_only_orbaxs_abandoned_reads_go_unreported():
    done = subprocess.run([sys.executable, "-c", ABANDONING], capture_output=True, text=True)
    assert done.stderr.count("Task exception was never retrieved") == 1
    assert "mine.py" in done.stderr
