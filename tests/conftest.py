import chex
import hypothesis
import jaxtyping

chex.set_n_cpu_devices(8)
jaxtyping.install_import_hook(["jaxmem.losses", "jaxmem.models"], "beartype.beartype")
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=10, database=None
)
hypothesis.settings.load_profile("quick")
