"""The report, on run folders written by hand."""

import base64
import json
import math
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml

from mhc.cli import main
from mhc.diagnostics import plots, report, tables
from mhc.diagnostics.arms import group_arms
from mhc.diagnostics.log import append_reading
from mhc.diagnostics.runs import find_runs
from tests.diagnostics.toys import Net, reading, streams


def write_run(folder, *, seed=0, model=None, loss=2.0, steps=(1, 2, 3, 4), finished=True, **settings):
    """Step s takes 100 tokens and half a second, and has a training loss of `loss + 1 / s`."""
    folder.mkdir(parents=True)
    model = {"connection": "mhc", "layers": 2} | (model or {})
    config = {"seed": seed, "run_dir": str(folder), "resume": None, "model": model, "trainer": {"max_steps": 4}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config | settings))
    rows = [f"{s},{100 * s},{s / 2},{loss + 1 / s},{loss if s % 2 == 0 else ''},1,200,{50 + s}\n" for s in steps]
    header = "step,tokens,seconds,loss,val_loss,grad_norm,tokens_per_s,peak_memory_mb\n"
    (folder / "metrics.csv").write_text(header + "".join(rows))
    if finished:
        (folder / "summary.json").write_text(json.dumps({"val_loss": loss}))
    return folder


def arms_of(*folders):
    return group_arms(find_runs(folders))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_arms_are_labelled_by_what_differs_and_compared_seed_by_seed(tmp_path):
    losses = {"mhc": [1.9, 2.89, 3.91], "residual": [2.0, 3.0, 4.0], "hc": [2.1, 2.9, 4.03]}
    for kind, values in losses.items():
        for seed, loss in enumerate(values):
            folder = tmp_path / f"{kind}{seed}"
            write_run(folder, seed=seed, model={"connection": kind}, loss=loss, health={"every": seed})
    _, residual, hc, mhc = tables.arms_table(arms_of(tmp_path, tmp_path / "hc0"))
    assert residual[:3] == ["model.connection=residual", "3", "3.0000 ± 1.0000"]
    assert residual[4:] == ["1", "1", "200 ± 0", "54 ± 0"]
    assert mhc[3] == "-0.1000 ± 0.0248"  # 4.303 * 0.01 / sqrt(3)
    assert hc[3] == "+0.0100 ± 0.2521 (within noise)"


def test_a_setting_that_one_arm_lacks_is_shown_and_other_data_is_not_compared(tmp_path):
    write_run(tmp_path / "0", model={"routed_scale": 1})
    write_run(tmp_path / "1", model={"routed_scale": 1.0}, data={"path": "007"})
    table = tables.arms_table(arms_of(tmp_path))
    assert [row[0] for row in table[1:]] == ["defaults", "data.path=007"]
    assert table[2][3] == "other data"


def test_unfinished_runs_are_listed_but_not_averaged_with_finished_ones(tmp_path):
    write_run(tmp_path / "0")
    cut = write_run(tmp_path / "1", seed=1, loss=9.0, steps=(1, 2), finished=False)
    with (cut / "metrics.csv").open("a") as file:
        file.write("3,300,1.5,9")
    write_run(tmp_path / "2", seed=2, steps=(), finished=False)
    write_run(tmp_path / "3", seed=3, loss=math.nan, steps=(1,), finished=False)
    arms = arms_of(tmp_path)
    assert tables.arms_table(arms)[1][1:3] == ["1 of 4 finished", "2.0000"]
    assert sorted(row[2:5] for row in tables.runs_table(arms)[1:]) == [
        ["0", "finished", "4 of 4"],
        ["1", "unfinished", "2 of 4"],
        ["2", "no steps yet", "0 of 4"],
        ["3", "diverged", "1 of 4"],
    ]
    assert tables.arms_table(arms_of(cut))[1][2] == "9.0000 so far"


def test_a_resumed_run_is_one_run_with_each_step_once(tmp_path):
    write_run(tmp_path / "first", loss=5.0, steps=(1, 2, 1, 2, 3), finished=False)
    write_run(tmp_path / "second", steps=(3, 4), resume="first")
    ((run,),) = (arm.runs for arm in arms_of(tmp_path))
    assert run.series("loss", "step").tolist() == [[1, 2, 3, 4], [6, 5.5, 2 + 1 / 3, 2.25]]
    assert run.state == "finished"


def test_a_curve_is_the_mean_in_a_band_and_an_unfinished_run_stands_alone(tmp_path):
    pytest.importorskip("matplotlib")
    for seed, loss in enumerate([1.0, 2.0, 6.0]):
        write_run(tmp_path / str(seed), seed=seed, loss=loss, steps=(1, 2, 4))
    write_run(tmp_path / "3", seed=3, loss=9.0, steps=(1, 2), finished=False)
    axes = plots.new_figure(4, 3).subplots()
    plots.draw(axes, arms_of(tmp_path), plots.Panel("", "seconds", plots.over_training("loss", "seconds")))
    mean, alone = (line.get_xydata().tolist() for line in axes.lines)
    assert (mean, alone) == ([[0.5, 4], [1, 3.5], [2, 3.25]], [[0.5, 10], [1, 9.5]])
    band = axes.collections[0].get_paths()[0].vertices
    assert set(band[np.isclose(band[:, 0], 2), 1]) == {1.25, 6.25}


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(report, "LOSS_PANELS", report.LOSS_PANELS[:1])
    monkeypatch.setattr(report, "GAIN_PANELS", report.GAIN_PANELS[:1])
    name = "_<script>a & $\\frac$ é"
    healthy = write_run(tmp_path / "runs" / name, data={"path": name})
    diverged = write_run(tmp_path / "runs/1e3", loss=math.nan, finished=False)
    append_reading(healthy / "health.jsonl", 4, 400, reading(Net(), streams()))
    append_reading(diverged / "health.jsonl", 4, 400, reading(Net(), streams() * math.nan))
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "report.html")]) == 0

    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert {str(healthy), str(diverged), f"data.path={name}", "product of all 3"} <= set(page.texts)
    assert all(link.startswith("data:") for link in page.links)
    images = [base64.b64decode(link.partition(",")[2]).decode() for link in page.links if "svg" in link[:20]]
    assert ["Training loss against tokens" in images[0], "gain through depth" in images[1]] == [True, True]


@pytest.mark.parametrize(
    ("run", "out", "damage", "message"),
    [
        ("absent", "old.html", {}, "absent does not exist"),
        ("old.html", "old.html", {}, "holds no run"),
        ("run", "run/metrics.csv", {}, "ends in .html"),
        ("run", "old.html", {"config.yaml": "a: ["}, "config.yaml is damaged"),
        ("run", "old.html", {"summary.json": "{"}, "summary.json is damaged"),
        ("run", "old.html", {"metrics.csv": "step,loss\n1,oops\n"}, "has 'oops' as its loss"),
    ],
)
def test_a_mistake_is_named_and_an_older_report_stays(tmp_path, capsys, run, out, damage, message):
    write_run(tmp_path / "run")
    (tmp_path / "old.html").write_text("old")
    for name, text in damage.items():
        (tmp_path / "run" / name).write_text(text)
    assert main(["report", str(tmp_path / run), "--out", str(tmp_path / out)]) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "old.html").read_text() == "old"
