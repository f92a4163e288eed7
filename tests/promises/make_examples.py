"""Write an example of each stored format into a new folder, with what later releases must read
from it. Run it when a format's version rises, and never change a folder that it has written.

    python tests/promises/make_examples.py tests/promises/stored/3

With `--stores`, only the token stores and a run on their mixture are written, and with
`--clicks` only a DLRM and its branch.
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
from promises.examples import (
    CLICK_FINDINGS,
    FIRST_DAY,
    JOBS,
    MIXED,
    SECOND_DAY,
    STORE_FINDINGS,
    findings,
)

import forerun


def write_inputs():
    samples.write_documents(Path("text.txt"), documents := samples.make_documents(16, 0, 4))
    samples.write_vocabulary(Path("vocab.txt"))
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    config = samples.SMALL_BERT | shape | {"max_position_embeddings": 16}
    Path("config.json").write_text(json.dumps(config))
    Path("modern.json").write_text(json.dumps(config | {"model_type": "modernbert"}))
    Path("notes").mkdir()
    first, *notes = map(" ".join, samples.make_documents(8, 1, 4))
    Path("notes/a.md").write_text(f"# A cat\n\n{first}\n")
    records = (json.dumps({"text": text}) + "\n" for text in [*notes, None])
    Path("notes/b.jsonl").write_text("".join(records))
    Path("notes/yarn.lock").write_text("cat@1\n")
    return documents


def write_stores():
    samples.prepare("text.txt", "store", vocab_file="vocab.txt")
    inputs = {"input_files": ["text.txt", "notes"], "input_weights": [1, 2]}
    forerun.prepare(forerun.PrepareSettings(**inputs, data_dir="mixture", vocab_file="vocab.txt"))
    samples.call("train", MIXED, output_dir="mixed")


def write_clicks():
    for day, job in enumerate((FIRST_DAY, SECOND_DAY), 1):
        log = clicks.write_small_log(Path(job["train_files"]), 40, seed=day)
        header, *rows = log.read_text().splitlines()
        more = (f"2024-05-0{day} {7 * n % 24:02}:00,{1 + n % 3},{n / 8} -0.5" for n in range(40))
        lines = [f"{header},time,sample_weight,image", *map("{},{}".format, rows, more)]
        log.write_text("\n".join(lines) + "\n")
        samples.call("dlrm", job)


def write_others(documents):
    rows = [f"{each[0]},{int('red' in each[0])}\n" for each in documents]
    Path("labelled.csv").write_text("text,label\n" + "".join(rows))
    clicks.write_small_log(Path("clicks.csv"), 40)
    forerun.profile(forerun.ProfileSettings(output="profile.json", seconds=0.05, precision="fp32"))
    for name, (command, flags) in JOBS.items():
        samples.call(command, flags, output_dir=name)


def remove_what_is_no_format():
    for file in (*Path().glob("*/report.html"), *Path().rglob(".*lock")):
        file.unlink()
    for folder in Path().glob("*/logs"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        only_stores, only_clicks = "--stores" in sys.argv, "--clicks" in sys.argv
        if not only_clicks:
            documents = write_inputs()
            write_stores()
        if not only_stores:
            write_clicks()
        if not (only_stores or only_clicks):
            write_others(documents)
        remove_what_is_no_format()
        shutil.copytree(scratch, target)
        wanted = STORE_FINDINGS if only_stores else CLICK_FINDINGS if only_clicks else findings()
        expected = {name: find() for name, find in wanted.items()}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
