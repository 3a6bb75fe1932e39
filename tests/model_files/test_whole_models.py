"""Whole ONNX models, against ONNX Runtime."""

import random
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opwire as ow
from support.cases import ROOT
from support.onnx_models import (
    MODELS,
    Runner,
    assert_same,
    feeds_for,
    path_of,
    peer,
    random_feeds,
)
from support.published_models import PUBLISHED, from_wheel, published
from support.random_onnx import SYMBOLS, random_model

ENTRIES = {entry["id"]: entry for entry in MODELS} | PUBLISHED
DOWNLOADED = {name for name, entry in ENTRIES.items() if "hub" in entry or name in PUBLISHED}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.models] * (name in DOWNLOADED))
        for name in ENTRIES
        if name not in ("kokoro", "skl_forest")
    ],
)
def test_one_graph_matches_at_every_size(client, name):
    entry = ENTRIES[name]
    path = published(name) if name in PUBLISHED else path_of(entry)
    model, judge = client.load(path), peer(path)
    # A quantized activation that rounds the other way moves the result by a whole step.
    tolerance = 0.05 if "quantized" in name else 1e-3 if name == "piper" else 2e-4
    for binding in entry["bindings"]:
        feeds = feeds_for(entry, binding)
        if name == "piper":
            feeds["scales"][::2] = 0  # They scale its noise.
        assert_same(model.run(feeds), judge(feeds), tolerance)
    assert not model._source._specialized


@pytest.mark.models
def test_kokoro_matches_on_both_sides_of_its_phase(client):
    """It takes the phase of bins that hold only rounding noise, on which no two runtimes agree."""
    entry, prefix = ENTRIES["kokoro"], "/decoder/decoder/generator/"
    model, phase = onnx.load(path_of(entry)), f"{prefix}Where_1_output_0"
    [spectrum] = [node.output[0] for node in model.graph.node if node.op_type == "STFT"]
    whole, judge = client.load(path_of(entry)), Runner(model)
    [maker] = [node for node in model.graph.node if phase in node.output]
    maker.output[0] = "unused"
    model.graph.input.append(onnx.helper.make_tensor_value_info(phase, 1, [1, 11, "frames"]))
    model.graph.output.add(name=spectrum)
    cut = client.load(model)
    for length in (7, 24):
        wanted = judge(feeds := feeds_for(entry, {"sequence_length": length}))
        outputs = cut.run({**feeds, phase: wanted[phase]})
        assert_same(outputs, [wanted[name] for name in cut.outputs], 0.02)
        [waveform] = whole.run(feeds)
        assert waveform.shape == outputs[0].shape
        assert np.isfinite(waveform).all()


@pytest.mark.parametrize("batch", range(2))
def test_random_models_match_at_random_sizes(client, batch):
    compared = 0
    for seed in range(100 * batch, 100 * (batch + 1)):
        model = random_model(rng := random.Random(seed))
        try:
            judge = Runner(model, hides_shapes=True)  # Its own inference can abort on odd sizes.
            del model.graph.output[:]
            made = (name for node in model.graph.node for name in node.output if name)
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
        except Exception:
            continue
        loaded = None
        for _ in range(6):
            binding = {name: rng.choice((0, 1, 1, 2, 3, 4, 6, 10)) for name in SYMBOLS}
            feeds = random_feeds(model, binding, np.random.default_rng(seed))
            try:
                wanted = judge(feeds)
            except Exception:
                continue
            try:
                loaded = loaded or client.load(model)
                outputs = loaded.run(feeds)
            except ow.InvalidArgument as error:
                # The runtime skips some of its checks on empty tensors.
                has_empty = any(not array.size for array in (*wanted.values(), *feeds.values()))
                has_empty |= "must not be empty" in str(error)  # It is inside a branch.
                assert has_empty or error.reason == "UNSUPPORTED_OP", (seed, binding, error)  # noqa: PT017
                continue
            try:
                assert_same(outputs, [*wanted.values()])
            except AssertionError as error:
                error.add_note(f"{seed} {binding} {onnx.printer.to_text(model)}")
                raise
            compared += 1
    assert compared > 150


@pytest.mark.models
def test_the_example_reads_a_scanned_page(tmp_path):
    page = {"wheel": "scikit-image==0.26.0", "file": "skimage/data/page.png"}
    from_wheel(page, image := tmp_path / "page.png")
    models = map(published, ("ppocrv6_det", "ppocrv6_rec"))
    command = [sys.executable, ROOT / "examples/ocr.py", image, *models]
    assert subprocess.check_output(command, text=True).splitlines()[:4] == [
        "Region-based segmentation",
        "Let us first determine markers of the coins and the",
        "background. These markers are pixels that we can label",
        "unambiguously as either object or background. Here,",
    ]
