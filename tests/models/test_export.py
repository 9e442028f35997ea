import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from lit_ceq import create_model, load
from lit_ceq.cli import app
from lit_ceq.models import export, exporting
from tests.support import ROOT, train_here

# Between them: each kind of factor, frame, head, encoding, algorithm and backbone.
MODELS = {
    "dense": {"name": "mlp", "group": "hue3-p4", "frame": "hue", "head": "color"},
    "fast": {"name": "mlp", "group": "sat3-lum3", "frame": "stain", "space": "hsl"},
    "reflected": {"name": "z2cnn", "group": "sat2", "edges": "reflect", "encoding": "lab"},
    "timm": {"name": "timm/test_convnext", "group": "p4m", "frame": "familiar", "drop_stages": 2},
    "converted": {"name": "timm/test_resnet", "group": "hue2", "frame": "gray", "drop_stages": 3},
}
BARE = """
import sys, torch
sys.modules["lit_ceq"] = sys.modules["timm"] = None
for folder in sys.argv[1:]:
    images, logits = torch.load(f"{folder}/expected.pt")
    program = torch.export.load(f"{folder}/model.pt2").module()
    print(max(float((program(images[:n]) - logits[:n]).abs().max()) for n in (1, 7)))
"""

pytestmark = pytest.mark.xdist_group("export")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    torch.manual_seed(0)
    folders = {}
    for kind, arguments in MODELS.items():
        model = create_model(**arguments, classes=["a", "b", "ü"], input_size=(29, 32))
        images = F.interpolate(torch.rand(7, 3, 3, 3), (29, 32), mode="bilinear")
        images[1], images[2], images[3, :, :5] = 0.5, 0, 0
        model.frame.fit(images[:3])
        with torch.no_grad():
            for _ in range(3):
                model(images)  # moves the batch norms' statistics
            logits = model.eval()(images)
        assert logits.std(0).max() > 1e-3
        folders[kind] = tmp_path_factory.mktemp(kind)
        export(model, folders[kind])
        torch.save((images, logits), folders[kind] / "expected.pt")
    return folders


@pytest.mark.parametrize("kind", MODELS)
def test_onnx_runtime_gives_the_models_logits_at_any_batch_size(exports, kind):
    images, logits = (part.numpy() for part in torch.load(exports[kind] / "expected.pt"))
    session = onnxruntime.InferenceSession(exports[kind] / "model.onnx")
    for count in (1, 7):
        (actual,) = session.run(["logits"], {"images": images[:count]})
        assert np.abs(actual - logits[:count]).max() < 1e-4
    stored = json.loads(session.get_modelmeta().custom_metadata_map["lit_ceq"])
    assert stored["model"]["classes"] == ["a", "b", "ü"]


def test_programs_run_without_this_package(exports):
    command = [sys.executable, "-c", BARE, *exports.values()]
    errors = list(map(float, subprocess.check_output(command, text=True).split()))
    assert len(errors) == len(MODELS)
    assert max(errors) < 1e-4


@pytest.mark.parametrize("kind", MODELS)
def test_exported_weights_load_exactly_and_no_file_names_this_machine(exports, kind):
    images, logits = torch.load(exports[kind] / "expected.pt")
    model = load(exports[kind])
    assert torch.equal(model(images), logits)
    assert (model.classes, model.input_size) == (["a", "b", "ü"], (29, 32))
    for path in exports[kind].glob("model.*"):
        assert str(ROOT).encode() not in path.read_bytes(), path


def test_the_command_exports_a_run_and_a_failed_export_keeps_the_last(tiny, tmp_path, monkeypatch):
    run = train_here(tmp_path, *tiny, "trainer.max_steps=1")
    words = ["export", str(run.path), "--formats", "safetensors"]
    app(words, result_action="return_value")
    images = torch.rand(2, 3, 28, 28)
    assert torch.equal(load(tmp_path / "export")(images), load(tmp_path)(images))

    before = {path: path.read_bytes() for path in (tmp_path / "export").iterdir()}
    other = create_model("z2cnn", input_size=(28, 28))
    with pytest.raises(ValueError, match="holds another model"):
        export(other, tmp_path / "export", ["pt2"])
    monkeypatch.setattr(exporting, "load", lambda _: load(tmp_path))
    with pytest.raises(ValueError, match="Wrote nothing"):
        export(other, tmp_path / "export", ["safetensors"])
    assert {path: path.read_bytes() for path in (tmp_path / "export").iterdir()} == before


def test_foreign_and_damaged_weights_are_named(exports, tmp_path):
    from safetensors.torch import save_file

    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="not written by lit-ceq"):
        load(tmp_path)
    whole = (exports["dense"] / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-9])
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path)
