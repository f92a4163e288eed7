"""Every kind of page, in a real browser."""

import json
import shutil

import pytest
from samples import train

import forerun
from forerun.cli.main import main
from forerun.reporting.pages.timeline import timeline_part
from forerun.simulator.results import Span

MARKUP = "<img\N{NO-BREAK SPACE}src=x>\"'<b>&amp;{{7*7}}中文"
NETWORK = "--ranks=8", "--bandwidth=100Gbit/s"
GPT = {"layers": 8, "hidden_size": 2048, "attention_heads": 16, "global_batch_size": 16}


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        pytest.skip("needs chromium or google-chrome on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def visit(browser):
    """Opens a page on a phone's screen, and checks what holds for every page."""
    page, requests, complaints = browser.new_page(viewport={"width": 360, "height": 700}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def checked(path):
        page.goto(path.as_uri())
        assert (requests.pop(), requests, complaints) == (path.as_uri(), [], [])
        assert page.locator("script, img, h1 *, td *, th *, title *, mark b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        sizes = page.locator(".plot, .track, .bar").evaluate_all(
            "all => all.map(each => each.getBoundingClientRect().toJSON())"
        )
        assert sizes and all(size["width"] > 100 and size["height"] > 20 for size in sizes)
        return page

    yield checked
    page.close()


def test_a_runs_page(visit, job, tmp_path):
    folder = tmp_path / MARKUP
    train(job, output_dir=folder, eval_steps=4, stop_after_step=5)
    train(job, output_dir=folder, eval_steps=4)
    page = visit(folder / "report.html")
    assert page.inner_text("h1") == MARKUP and page.title().startswith(MARKUP)
    sections = "Filled-in masks", "Speed", "Schedules", "Restarts", "Settings"
    assert page.locator("h2").all_inner_texts() == [*sections]

    chart = page.locator(".main .plot")
    for axis in ("seconds", "tokens", "steps"):
        page.click(f".switch >> text={axis}")
        assert chart.locator("text.x:visible").last.text_content() == axis
        lines, frame = chart.locator("polyline:visible").all(), chart.bounding_box()
        widths = [line.evaluate("each => each.getBBox().width") for line in lines]
        assert len(lines) == 2 and all(0 < width <= 100 for width in widths)
    last = chart.locator("circle:visible").last.bounding_box()
    assert last["x"] == pytest.approx(frame["x"] + frame["width"], abs=6)

    colours = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours[0] != colours[1]
    assert not page.locator(".guesses:visible").count()
    page.locator("mark").first.click()
    assert page.locator(".guesses:visible > span").count() == 5


def test_users_text_stays_text_on_a_page_of_several(visit, job, tmp_path):
    first, second = tmp_path / MARKUP, tmp_path / "other"
    train(job, output_dir=first)
    shutil.copytree(first, second)
    attack = f"</mark></svg><script>console.log(1)</script>{MARKUP}"
    record = json.loads((second / "run.json").read_text())
    record["settings"]["input_files"] = [attack]
    passages = [[attack, {"answer": attack, "guesses": [[attack, 0.5, False]]}]]
    (second / "run.json").write_text(json.dumps(record))
    (second / "guesses.json").write_text(
        json.dumps({"format_version": 1, "step": 1, "passages": passages})
    )
    with (second / "metrics.jsonl").open("a") as log:
        print(json.dumps({"step": 13, "tokens": 9e3, "seconds": 9e3, attack: 1}), file=log)
    forerun.report(forerun.ReportSettings(runs=[first, second], output=tmp_path / "both.html"))
    page = visit(tmp_path / "both.html")
    assert attack in page.locator("td").all_text_contents()
    assert page.locator(".passage").last.text_content().count(attack) == 4
    assert page.locator(".plot").last.get_attribute("aria-label") == attack.replace(".", ": ")


def test_a_simulations_page_and_a_sweeps(visit, tmp_path, capsys):
    name, workload, path = '</title><b>"中文"&lt;', tmp_path / f"{MARKUP}.txt", tmp_path / "a.html"
    workload.write_text(f"DATA\n1\n{name} -1 9000 NONE 0 9000 NONE 0 9000 ALLREDUCE 65536 10\n")
    words = ["simulate", str(workload), *NETWORK, f"--report={path}"]
    assert main([*words, "--json"]) == 0
    result, page = json.loads(capsys.readouterr().out), visit(path)
    assert page.inner_text("h1") == workload.name
    assert page.inner_text("dd").startswith(f"{result['total_ns'] / 1000:.3f} us")
    forward = page.locator(".track rect").first
    assert forward.text_content() == f"{name} fwd: 9 µs"
    assert float(forward.get_attribute("width")[:-1]) == round(9e5 / result["total_ns"], 2)

    assert main([*words, "--sweep=chunks=2,8,64"]) == 1 and "--overwrite" in capsys.readouterr().err
    assert main([*words, "--sweep=chunks=2,8,64", "--overwrite"]) == 0
    assert visit(path).locator(".bars > span").all_inner_texts() == ["2", "8", "64"]


def test_a_plans_page(visit, tmp_path):
    settings = forerun.GptPlanSettings(profile="a100", gpus=8, report=tmp_path / "a.html", **GPT)
    plans, page = forerun.plan(settings), visit(settings.report)
    assert page.text_content("pre") == plans[0].command
    assert page.locator("tbody tr").count() == page.locator(".bar").count() == 12
    assert page.locator(".track rect").count() > 8
    with pytest.raises(forerun.UserError, match="--overwrite"):
        forerun.plan(settings)


def test_a_crowded_timeline_is_merged_and_keeps_its_busy_time():
    spans = [Span("all", "compute", "a fwd", 10 * n, 10 * n + 4) for n in range(20_000)]
    ((track,),) = (each.tracks for each in timeline_part("", spans))
    assert len(track.blocks) <= 6000
    assert sum(block.end - block.start for block in track.blocks) == pytest.approx(80)
