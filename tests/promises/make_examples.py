"""Write an example of each stored format into a new folder, with what later releases must read
from it. Run it when a format's version rises, and never change a folder that it has written.

    python tests/promises/make_examples.py tests/promises/stored/2
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import clicks
import samples
from promises.examples import JOBS, findings

import forerun


def write_inputs():
    samples.write_documents(Path("text.txt"), documents := samples.make_documents(16, 0, 4))
    samples.write_vocabulary(Path("vocab.txt"))
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    config = samples.SMALL_BERT | shape | {"max_position_embeddings": 16}
    Path("config.json").write_text(json.dumps(config))
    Path("modern.json").write_text(json.dumps(config | {"model_type": "modernbert"}))
    rows = [f"{each[0]},{int('red' in each[0])}\n" for each in documents]
    Path("labelled.csv").write_text("text,label\n" + "".join(rows))
    clicks.write_small_log(Path("clicks.csv"), 40)


def write_examples():
    samples.prepare("text.txt", "store", vocab_file="vocab.txt")
    forerun.profile(forerun.ProfileSettings(output="profile.json", seconds=0.05, precision="fp32"))
    for name, (command, flags) in JOBS.items():
        samples.call(command, flags, output_dir=name)
    for file in (*Path().glob("*/report.html"), *Path().rglob("*.lock")):
        file.unlink()
    for folder in Path().glob("*/logs"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_inputs()
        write_examples()
        shutil.copytree(scratch, target)
        expected = {name: find() for name, find in findings().items()}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
