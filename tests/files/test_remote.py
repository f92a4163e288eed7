"""Remote and in-memory input. Every service is a stand-in on loopback."""

import gzip
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import contents, files_in, make_documents, prepare, same_weights, train

import forerun
from forerun import Texts, UserError
from forerun.files import remote, remote_services
from forerun.files.addresses import redacted, split_list

SCHEMES = ["http", "s3", "gs", "hf"]


def text(seed, documents=20):
    return "\n\n".join(map("\n".join, make_documents(documents, seed))).encode() + b"\n"


FILES = {
    "corpus/a.txt": text(1),
    "corpus/b c.txt.gz": gzip.compress(text(2)),
    "corpus/deep/d.txt": text(3),
    "corpus/.hidden.txt": text(4),
    "other/e.txt": text(5),
}


@pytest.fixture
def server(services):
    services.files = dict(FILES)
    return services


def fetch(address, folder):
    path = Path(*remote.localized([address], folder))
    return files_in(path) if path.is_dir() else path.read_bytes()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_file_a_folder_and_globs_give_their_files(server, tmp_path, scheme):
    root = server.address(scheme)
    assert fetch(f"{root}/corpus/a.txt", tmp_path) == FILES["corpus/a.txt"]
    for pattern, names in {
        "corpus/": ["a.txt", "b c.txt.gz", "deep/d.txt"],
        "corpus/*.txt": ["a.txt"],
        "corpus/**/*.txt": ["a.txt", "deep/d.txt"],
        "corpus/[bd]*": ["b c.txt.gz", "deep/d.txt"],
    }.items():
        expected = {name: FILES[f"corpus/{name}"] for name in names}
        assert fetch(f"{root}/{pattern}", tmp_path) == expected
    with pytest.raises(UserError, match=r"corpus/z\.txt: no such file"):
        fetch(f"{root}/corpus/z.txt", tmp_path)
    with pytest.raises(UserError, match="matches no files"):
        fetch(f"{root}/corpus/*.csv", tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_only_what_has_changed_is_fetched_again(server, tmp_path, scheme):
    address = f"{server.address(scheme)}/corpus/"
    fetch(address, tmp_path)
    server.sent.clear()
    server.files["corpus/a.txt"] = changed = FILES["corpus/a.txt"].replace(b"cat", b"dog")
    del server.files["corpus/deep/d.txt"]
    assert fetch(address, tmp_path) == {"a.txt": changed, "b c.txt.gz": FILES["corpus/b c.txt.gz"]}
    assert {name for name, _, _ in server.sent} == {"corpus/a.txt"}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_download_that_breaks_off_goes_on(server, tmp_path, monkeypatch, scheme):
    def break_the_first_long_answer():
        if server.sent[-1][2] == server.most_bytes:
            server.most_bytes = None

    monkeypatch.setattr(remote, "_CHUNK_BYTES", 1 << 16 if scheme == "gs" else 1 << 21)
    server.files["big.txt"] = text(1, 9) * 900
    server.most_bytes, server.after_download = 2_000_000, break_the_first_long_answer
    assert fetch(f"{server.address(scheme)}/big.txt", tmp_path) == server.files["big.txt"]
    assert server.most_bytes is None and server.sent[-1][1] > 0


def test_a_download_from_cloud_storage_goes_on_in_the_next_command(server, tmp_path, monkeypatch):
    """The second command has its own process, as it holds the GIL that the server needs."""

    def interrupt(*arguments):
        raise KeyboardInterrupt

    address = "gs://bucket/corpus/a.txt"
    monkeypatch.setattr(remote, "_CHUNK_BYTES", 2000)
    monkeypatch.setattr(remote, "progress", lambda title: nullcontext(interrupt))
    with pytest.raises(KeyboardInterrupt):
        fetch(address, tmp_path)
    code = f"from forerun.files.remote import *; localized([{address!r}], Path({str(tmp_path)!r}))"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert server.sent[-1][1] == 2000
    assert fetch(address, tmp_path) == FILES["corpus/a.txt"]


def test_the_next_command_goes_on_unless_the_file_has_changed(server, tmp_path):
    def fail_from_now_on():
        server.statuses = [503] * 99

    address = f"{server.url}/web/big.txt"
    for is_changed in (False, True):
        folder, server.files["big.txt"] = tmp_path / str(is_changed), text(1, 9) * 600
        server.most_bytes, server.after_download = 2_000_000, fail_from_now_on
        with pytest.raises(UserError, match=r"failed 3 times in a row .*503.*goes on from here"):
            fetch(address, folder)
        server.most_bytes, server.after_download, server.statuses = None, lambda: None, []
        if is_changed:
            server.files["big.txt"] = server.files["big.txt"].upper()
        assert fetch(address, folder) == server.files["big.txt"]
        assert (server.sent[-1][1] == 0) == is_changed


def test_a_server_without_ranges_or_versions_is_read_from_the_start(server, tmp_path):
    server.serves_ranges = server.tells_versions = False
    server.files["big.txt"], server.most_bytes = text(1, 9) * 600, 2_000_000
    server.after_download = lambda: setattr(server, "most_bytes", None)
    assert fetch(f"{server.url}/web/big.txt", tmp_path) == server.files["big.txt"]
    server.files["big.txt"] = server.files["big.txt"].upper()
    assert fetch(f"{server.url}/web/big.txt", tmp_path) == server.files["big.txt"]


def test_a_file_that_changes_on_the_way_is_not_used(server, tmp_path):
    server.after_download = lambda: server.files.update({"other/e.txt": text(5).upper()})
    with pytest.raises(UserError, match="changed while it was being downloaded"):
        fetch(f"{server.url}/web/other/", tmp_path)
    assert fetch(f"{server.url}/web/other/", tmp_path) == {"e.txt": text(5).upper()}


def test_an_index_page_is_not_taken_for_the_text(server, tmp_path):
    with pytest.raises(UserError, match="end it with a slash"):
        fetch(f"{server.url}/web/corpus", tmp_path)


def test_a_busy_server_is_asked_again_and_a_refusal_is_not(server, tmp_path):
    server.statuses = [503, 429]
    assert len(fetch(f"{server.url}/web/corpus/", tmp_path)) == 3
    for scheme in SCHEMES:
        server.statuses = [403] * 99
        with pytest.raises(UserError, match="access is denied"):
            fetch(f"{server.address(scheme)}/corpus/a.txt", tmp_path)
        assert len(server.statuses) > 95


def test_a_run_from_addresses_is_that_from_files_and_records_no_credentials(
    server, job, tmp_path, caplog
):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    local = {"input_files": tmp_path / "corpus", "eval_files": tmp_path / "corpus/a.txt"}
    expected = train(job | local, output_dir=tmp_path / "local")

    web = f"{server.url}/web".replace("://", "://me:SECRET@")
    job |= {"input_files": f"{web}/corpus/", "eval_files": f"{web}/corpus/a.txt?sig=a,SECRET"}
    server.statuses = [503]
    train(job, stop_after_step=4)
    summary = train(job, eval_files=f"{web}/corpus/a.txt?sig=SECRET2")
    assert same_weights(job["output_dir"], tmp_path / "local")
    assert summary["masked_lm_loss"] == expected["masked_lm_loss"]
    assert all(each["Authorization"] for each in server.headers)
    with pytest.raises(UserError) as refusal:
        train(job, input_files=f"{web}/none.txt?sig=SECRET")
    written = [name.encode() + data for name, data in files_in(job["output_dir"]).items()]
    assert b"SECRET" not in b"".join(written)
    assert "SECRET" not in caplog.text + str(refusal.value)


def test_a_store_on_s3_mixes_with_text_on_the_hub(server, store, job):
    server.files |= {f"stores/0/{name}": data for name, data in files_in(store.folder).items()}
    files = ["s3://bucket/stores", f"{server.address('hf')}/corpus/*.txt"]
    summary = train(job, input_files=files, input_weights=[1, 1], num_train_steps=1)
    assert [each["name"] for each in summary["inputs"]] == ["stores", "corpus"]


@pytest.mark.parametrize("address", ["s3://key:SEC/RET@bucket/a", "ftp://me:SECRET@127.0.0.1/a"])
def test_an_address_that_cannot_be_used_is_refused_without_its_secret(server, tmp_path, address):
    with pytest.raises(UserError, match=r"credentials go in|another kind") as refusal:
        prepare(address, tmp_path)
    assert "SEC" not in str(refusal.value) and not server.headers


def test_a_missing_extra_names_its_install_command(server, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_services, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'forerun\[http\]'"):
        prepare(f"{server.url}/web/corpus/a.txt", tmp_path)


@given(st.text("ab:@%!", max_size=9), st.text("ab=&,/?@#\n", max_size=9))
def test_a_password_and_a_query_are_hidden_whatever_they_hold(password, query):
    address = f"https://me:{password}@host/a@b.txt?{query}"
    assert redacted(address) == "https://***@host/a@b.txt?***"
    assert split_list(f"a.txt,{address},s3://b/c,d") == ["a.txt", address, "s3://b/c", "d"]


DOCUMENTS = [" ".join(each) for each in make_documents(40)]


def test_strings_and_data_sets_give_the_store_of_the_same_lines(tmp_path, vocab_file):
    import datasets

    (path := tmp_path / "lines.txt").write_text("\n".join(DOCUMENTS))
    expected = prepare(path, tmp_path / "file", vocab_file=vocab_file, input_format="documents")
    dataset = datasets.Dataset.from_dict({"label": range(41), "content": [*DOCUMENTS, None]})
    forms = [Texts(DOCUMENTS), iter(DOCUMENTS), dataset, [dataset["content"]]]
    for number, given_as in enumerate([*forms, dataset.to_iterable_dataset()]):
        found = prepare(given_as, tmp_path / str(number), vocab_file=vocab_file)
        assert contents(found) == contents(expected)
    assert found.manifest["sources"][0]["dropped"] == {"no_text": 1}
    with pytest.raises(UserError, match=r"text itself goes in forerun\.Texts"):
        prepare(["The cat sat on the mat."], tmp_path / "list")


def test_a_run_on_strings_resumes_and_branches_once_they_are_gone(job, tmp_path):
    def texts():
        return {"input_files": Texts(DOCUMENTS[5:]), "eval_files": Texts(DOCUMENTS[:5])}

    expected = train(job | texts(), output_dir=tmp_path / "whole")
    train(job | (first := texts()), stop_after_step=4)
    for each in first.values():
        Path(each).unlink()
    branch = train({"resume_from": job["output_dir"]}, output_dir=tmp_path / "branch")
    assert train(job | texts())["masked_lm_loss"] == expected["masked_lm_loss"]
    assert branch["masked_lm_loss"] == expected["masked_lm_loss"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Texts("one string"), "not a str"),
        (lambda: Texts({"train": DOCUMENTS}), "not a dict"),
        (lambda: Texts(["text", 3]), "document 2 is neither a string nor a record: 3"),
        (lambda: {"The cat.", "The dog."}, "sort the documents"),
        (lambda: iter([__file__]), "names a file; give files as a sorted list"),
        (lambda: Path(__file__).parent.glob("*.py"), "names a file"),
    ],
)
def test_what_is_not_clearly_documents_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        forerun.PrepareSettings(input_files=make(), data_dir="unused")
