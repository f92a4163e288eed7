"""Nothing in a run or a model from somebody else is executed."""

import json
import pickle
from pathlib import Path

import pytest
from samples import train

import forerun
from forerun.settings.efficiency import FUNCTIONS


class Payload:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_a_run_that_names_code_wherever_it_can_runs_none(job, tmp_path):
    run, mark = job["output_dir"], tmp_path / "ran"
    train(job, num_train_steps=3)
    for folder in (run, run / "model"):
        (folder / "theirs.py").write_text(f"open({str(mark)!r}, 'w')\ndef f(x): return 1")
        for name in ("pytorch_model.bin", "optimizer.pt", "training_args.bin", ".metadata"):
            (folder / name).write_bytes(pickle.dumps(Payload(mark)))
    for name in ("config.json", "tokenizer_config.json"):
        edit(run / "model" / name, lambda old: old | {"auto_map": {"AutoModel": "theirs.f"}})
    functions = {name: {"a": f"{run}/theirs.py:f"} for name in FUNCTIONS}
    edit(run / "run.json", lambda old: old | {"settings": old["settings"] | functions})

    assert train(job, num_train_steps=3, max_eval_steps=1)["finished"]
    edit(run / "run.json", lambda old: old | {"given": [*old["given"], *functions]})
    train({"resume_from": run, "output_dir": tmp_path / "branch", "num_train_steps": 4})
    train(job, init_checkpoint=str(run), output_dir=tmp_path / "continued", num_train_steps=1)
    forerun.evaluate(forerun.EvalSettings(model=run, eval_files=job["input_files"]))
    forerun.export(forerun.ExportSettings(checkpoint=run, dir=tmp_path / "exported"))
    (run / "model/model.safetensors").write_bytes(pickle.dumps(Payload(mark)))
    with pytest.raises(forerun.UserError, match="damaged"):
        forerun.export(forerun.ExportSettings(checkpoint=run, dir=tmp_path / "other"))
    assert not mark.exists()
