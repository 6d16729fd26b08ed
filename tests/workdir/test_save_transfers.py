"""How a save takes its arrays from the devices."""

import jax
from etils import epath
from orbax.checkpoint._src.serialization import replica_slices
from support import TOY, random_state

from jaxmem.config import load_config
from jaxmem.step.builder import Step
from jaxmem.workdir.checkpointer import Checkpoints


def test_each_array_is_taken_whole_from_one_replica(tmp_path, monkeypatch):
    """Slicing it on every replica would run programs on arrays that may be offloaded."""
    taken, transfer = [], replica_slices.transfer_arrays_to_host

    def noting(*arrays, **options):
        assert not options["enable_pinned_host_transfer"]
        results = transfer(*arrays, **options)
        taken.extend(results)
        return results

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", noting)
    step = Step(load_config(TOY), jax.devices()[:2])
    checkpoints = Checkpoints(epath.Path(tmp_path))
    checkpoints.save(1, random_state(step))
    checkpoints.wait()
    assert {len(array.replica_slices) for array in taken} == {1}
