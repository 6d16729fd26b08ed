from jaxmem.runtime import plugins

BUILDER = """
import tensorflow_datasets as tfds

def build():
    class Shelves(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

    return Shelves
"""


def test_tfds_finds_the_code_of_a_data_set_in_a_users_folder(tmp_path):
    file = tmp_path / "shelves.py"
    file.write_text(BUILDER)
    assert str(plugins.load(file, "build").build().code_path) == str(file)
