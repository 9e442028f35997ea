"""From run folders to experiments, whatever state the folders are in."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from lit_ceq.errors import UserError
from lit_ceq.report import page, plots
from lit_ceq.report.curves import MAX_POINTS, Curve, band
from lit_ceq.report.experiments import group_seeds, read_records
from lit_ceq.report.skimming import read_matrix, skim_history, skim_results
from tests.report.run_files import lit_ceq, write_run


def experiments_in(*paths):
    return [(e.settings, len(e.runs)) for e in group_seeds(read_records(paths))]


def test_seeds_are_grouped_and_only_keys_that_differ_are_shown(tmp_path):
    for seed in range(3):
        write_run(tmp_path / f"a{seed}", seed, settings={"data.workers": seed})
    write_run(tmp_path / "b", settings={"model.group": "none", "trainer.epochs": 2.0})
    assert experiments_in(tmp_path, tmp_path / "a0") == [
        ({"model.group": "hue3", "trainer.epochs": "10"}, 3),
        ({"model.group": "none", "trainer.epochs": "2"}, 1),
    ]
    assert group_seeds(read_records([tmp_path]))[1].label == "model.group=none"


def test_a_repeated_seed_never_counts_twice(tmp_path):
    for seed in range(2):
        for devices in (1, 2):
            write_run(tmp_path / f"a/{devices}-{seed}", seed, settings={"trainer.devices": devices})
    assert experiments_in(tmp_path) == [({"trainer.devices": d}, 2) for d in "12"]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert [count for _, count in experiments_in(tmp_path)] == [2] * 4


def test_other_data_is_another_experiment_and_moved_data_is_not(tmp_path):
    for seed, root in enumerate(["/here", "/other", "/there", "/there"]):
        run = write_run(tmp_path / str(seed), seed, settings={"data.root": root})
    run.update_record(data="/here")
    assert experiments_in(tmp_path) == [({"data.root": "/here"}, 3), ({"data.root": "/other"}, 1)]


def test_a_run_from_before_a_key_and_the_bins_existed_shows_whole(tmp_path):
    write_run(tmp_path / "new")
    old = write_run(tmp_path / "old", seed=1)
    config, results = yaml.safe_load(old.config_path.read_text()), old.results()
    del config["model"]["frame"], results["metrics"]["test"]["calibration"]
    old.config_path.write_text(yaml.safe_dump(config))
    old.results_path.write_text(json.dumps(results, separators=(",", ":")))
    assert experiments_in(tmp_path) == [({}, 2)]
    html = page.render_page(read_records([tmp_path])).decode()
    assert "summed over 2 seeds" in html
    assert 'id="problems"' not in html


def test_damage_is_named_and_costs_only_its_own_part(tmp_path, capsys):
    damage = [
        *(("config.yaml", text) for text in ("", "a: [", "- 1", "seed: [1]")),
        *(("run.json", text) for text in ("{", "[]")),
        *(("metrics.jsonl", text) for text in ("\0\0\n", "[]\n", '{"step": "x", "val/loss": 1}\n')),
        *(("results.json", text) for text in ("", "null", '{"confusion": [[1,', '{"format": 9}')),
        ("results.json", '{"format": 1, "parameters": 1, "metrics": {"a": {"accuracy": "x"}}}'),
        ("diagnostics/index.json", "{}"),
    ]
    for seed, (name, text) in enumerate(damage):
        path = write_run(tmp_path / f"bad{seed}", seed).path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    killed = write_run(tmp_path / "killed", 99, accuracy=None)
    killed.history.path.write_text(killed.history.path.read_text() + '{"step": 2')
    (tmp_path / "queued").mkdir()
    (tmp_path / "queued/job.txt").write_text("12")

    lit_ceq("report", tmp_path, "--out", tmp_path / "report.html")
    html, warnings = (tmp_path / "report.html").read_text(), capsys.readouterr().err
    for seed, (name, _) in enumerate(damage):
        assert f"bad{seed}</bdi></b>: {name} is damaged" in html
        assert f"bad{seed}: {name} is damaged" in warnings
    assert "queued: It has not started" in warnings
    assert "killed" not in warnings
    assert ">6 <small>of 12</small>" in html


def test_a_page_of_nothing_but_damage_is_still_written(tmp_path):
    write_run(tmp_path / "run").config_path.unlink()
    assert b"config.yaml is damaged" in page.render_page(read_records([tmp_path]))


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(UserError, match="no runs in"):
        lit_ceq("report", tmp_path, "--out", tmp_path / "a.html")
    with pytest.raises(UserError, match="not a folder"):
        lit_ceq("report", tmp_path / "typo", "--out", tmp_path / "a.html")
    run = write_run(tmp_path / "run")
    with pytest.raises(UserError, match=r"must end in \.html"):
        lit_ceq("report", run.path, "--out", run.results_path)


def test_skimming_keeps_rare_validations_and_the_last_row(tmp_path):
    history = write_run(tmp_path / "run").history
    rows = [{"step": k} | ({} if k % 997 else {"val/accuracy": 1}) for k in range(1, 20_001)]
    history.path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    skimmed = skim_history(history)
    assert len(skimmed) < 2 * MAX_POINTS
    assert (skimmed[0], skimmed[-1]) == (rows[0], rows[-1])
    assert [r for r in skimmed if len(r) > 1] == [r for r in rows if len(r) > 1]


def test_an_empty_history_or_a_blank_last_line_is_no_damage(tmp_path):
    history = write_run(tmp_path / "run").history
    history.path.write_text(history.path.read_text() + "\n")
    assert len(skim_history(history)) == 20
    history.path.write_text("")
    assert skim_history(history) == []


def test_skimming_is_not_misled_by_names(tmp_path):
    run = write_run(tmp_path / "run", classes=['"confusion": [', "]"], domain="confusion")
    results = skim_results(run.results_path)
    scores = results["metrics"]["test"]
    scores["confusion"] = read_matrix(run.results_path, scores["confusion"])
    assert results == run.results()


def test_a_band_is_the_sample_deviation_of_the_seeds_that_got_there():
    spread = band([Curve([0, 1, 2], [1, 1, 1]), Curve([0, 1], [3, 1])])
    assert spread.deviation.tolist() == pytest.approx([2**0.5, 0, 0])


def test_many_experiments_share_few_figures_and_matrices_keep_to_a_budget(tmp_path, monkeypatch):
    classes = [f"class {k}" for k in range(40)]
    for k in range(25):
        write_run(tmp_path / f"run{k:02}", 0, k / 25, {"model.width": k}, classes)
    rendered = []
    monkeypatch.setattr(plots, "render", lambda figure, _: rendered.append(figure) or b"")
    monkeypatch.setattr(page, "MAX_CONFUSION_CELLS", 20 * 40**2)
    html = page.render_page(read_records([tmp_path])).decode()
    assert len(rendered) == 3
    (axes,) = rendered[0].axes
    assert (len(axes.lines), len(axes.collections[0].get_segments())) == (10, 15)
    assert html.count("<bdi>class 0</bdi> taken for <bdi>class 1</bdi>: 1") == 20
    assert html.count("report on fewer runs") == 5


def test_the_report_needs_no_torch(tmp_path):
    write_run(tmp_path / "run")
    code = "import sys; from lit_ceq.cli import main; sys.modules['torch'] = None; main()"
    subprocess.run([sys.executable, "-c", code, "report", "run"], cwd=tmp_path, check=True)
    assert "90.00" in (tmp_path / "report.html").read_text()
