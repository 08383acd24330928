import doctest
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch

from nanlab import trace
from nanlab.course import atlas
from nanlab.course.atlas import browser, matching
from nanlab.course.atlas.catalogue import FIDELITY, entries
from nanlab.course.atlas.listing import NO_MATCH

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # detect_anomaly warns with every error
every_entry = pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)


def names(query):
    return [entry.name for entry in atlas.search(query)]


def anomaly_error(entry):
    try:
        with torch.autograd.detect_anomaly():
            entry.program.broken(**entry.program.inputs()).backward()
    except RuntimeError as error:
        return f"RuntimeError: {error}"
    return ""


def test_every_program_is_listed_once():
    files = (ROOT / "nanlab/course/atlas/programs").glob("[a-z]*.py")
    assert sorted(entry.name for entry in entries()) == sorted(file.stem for file in files)
    assert len(entries()) == 34
    assert all(entry.url.startswith("https://") and entry.fidelity in FIDELITY for entry in entries())


@every_entry
def test_detect_anomaly_names_the_listed_node_and_its_error_finds_the_entry(entry):
    error = anomaly_error(entry)
    assert re.findall(r"Function '(\w+)'", error) == ([entry.anomaly] if entry.anomaly else [])
    assert not error or entry in atlas.search(error)


@every_entry
def test_trace_blames_the_listed_op_and_passes_the_fix(entry):
    program = entry.program
    assert {finding.site.op for finding in trace(program.broken, **program.inputs()).findings} == {entry.ops[0]}
    assert trace(program.fixed, **program.inputs()).ok
    assert entry in atlas.search(entry.ops[0])


@every_entry
def test_the_listed_node_is_made_on_the_guilty_line(entry, monkeypatch):
    program = entry.program
    line = trace(program.broken, **program.inputs()).findings[0].site.line
    # A checkpoint hides its nodes until backward.
    monkeypatch.setattr(program, "checkpoint", lambda function, x, **_: function(x), raising=False)
    with torch.autograd.detect_anomaly(check_nan=False):
        loss = program.broken(**program.inputs())
    waiting, made_there = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if f'{entry.name}.py", line {line},' in "".join(node.metadata.get("traceback_", [])):
            made_there.add(node.name())
        waiting += [child for child, _ in node.next_functions if child]
    assert entry.node in made_there if entry.node else not made_there


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("SqrtBackward0", "sqrt_eps_outside"),
        ("sqrtbackward", "sqrt_eps_outside"),
        ("Function ‘LogBackward’ returned nan values in its 0th output", "bce_by_hand_saturated"),
        ("grad_fn=<MulBackward0>\nRuntimeError: Function 'CtcLossBackward0' returned nan", "ctc_input_too_short"),
        ("PowBackward1", "pow_negative_base"),
        ("VarBackward0", "std_of_one_sample"),
        ("torch.linalg.svd", "svd_repeated_values"),
        ("F.cross_entropy", "cross_entropy_all_ignored"),
        ("nn.MultiheadAttention", "mha_fully_padded_sequence"),
        ("NaN in my Adam optimizer", "adam_half_epsilon"),
        ("MIXED precision", "autocast_score_overflow"),
        ("chol", "cholesky_unchecked"),
        ("temperatures", "temperature_after_mask"),
        ("log", "squashed_action_log"),
    ],
)
def test_search_puts_the_best_match_first(query, first):
    assert names(query)[0] == first


def test_an_error_also_finds_the_entries_where_that_node_is_guilty_but_another_is_named():
    assert set(names("SqrtBackward0")) == {entry.name for entry in entries() if entry.ops[0] == "sqrt"}


def test_more_words_narrow_the_search():
    assert set() < set(names("attention padding")) < set(names("attention")) < set(names("  "))
    assert len(names("")) == len(entries())


@pytest.mark.parametrize("query", ["zebra", "sqrt zebra", "ZebraBackward0", "(.*", "<script>alert(1)</script>", "零"])
def test_no_match_says_what_to_try(query):
    matches = atlas.search(query)
    assert not matches
    assert repr(matches) == matches._repr_markdown_() == NO_MATCH


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"str\(error\), not a RuntimeError"):
        atlas.search(RuntimeError("Function 'SqrtBackward0'"))
    with pytest.raises(ValueError, match="no entry named 'rmse_perfect'. Did you mean 'rmse_perfect_fit'"):
        atlas.entry("rmse_perfect")


def test_docstring_examples():
    assert doctest.testmod(matching) == (0, 2)


def test_an_entry_shows_its_code_its_picture_and_its_source():
    entry = atlas.entry("atan2_almost_origin")
    data, _ = entry._repr_mimebundle_()
    assert "Backward of atan2" in data["text/plain"] and data["image/png"]
    assert re.search(r"▶ +angle = torch.atan2\(y, x\)", data["text/html"])
    assert "torch.hypot(y, x) &lt; 1e-6" in data["text/html"]
    assert entry.url in data["text/html"] and entry.changes in data["text/html"]


def test_the_browser_draws_every_entry():
    view = atlas.browse()
    for entry in entries():
        view.matches.value = entry.name
        assert view.card.value.count("<svg") == 2 and entry.url in view.card.value, entry.name
        assert str(ROOT) not in view.card.value


def test_the_browser_follows_the_search_box():
    view = atlas.browse("ctc")
    assert "Flow picture of broken" in str(view) and "ctc_loss" in str(view)
    view.query.value = "Function 'SqrtBackward0' returned nan values in its 0th output."
    assert view.matches.value == "sqrt_eps_outside" and "sqrt_eps_outside" in view.card.value
    assert "4 of 34" in view.status.value
    view.query.value = "<img src=x onerror=alert(1)>"
    assert NO_MATCH in view.status.value and view.card.value == "" and not view.matches.options
    view.query.value = "svd"
    assert "svd_repeated_values" in view.card.value


def test_the_browser_shows_an_error_as_text(monkeypatch):
    def fails(**_):
        raise RuntimeError("<no kernel>")

    monkeypatch.setattr(atlas.entry("softplus_by_hand").program, "broken", fails)
    assert "RuntimeError: &lt;no kernel&gt;" in atlas.browse("softplus").card.value


def test_without_widgets_the_browser_is_a_still_picture(monkeypatch):
    monkeypatch.setattr(browser, "has_widgets", lambda: False)
    data, _ = atlas.browse("svd")._repr_mimebundle_()
    assert set(data) == {"text/html", "image/png", "text/plain"} and "svd" in data["text/plain"]


def test_the_notebook_holds_the_current_index():
    notebook = nbformat.read(ROOT / "notebooks/08_atlas.ipynb", as_version=4)
    (cell,) = (cell for cell in notebook.cells if cell.source == "atlas.index()")
    saved = cell.outputs[0].data["text/markdown"]
    assert saved == atlas.index().markdown, "Run: python run.py refresh 08"
    assert all(text in saved for entry in entries() for text in (entry.fix, entry.changes, entry.url, entry.code))


def test_importing_the_atlas_loads_no_program_and_no_widgets():
    heavy = "m in ('ipywidgets', 'matplotlib') or 'atlas.programs' in m"
    code = f"import sys, nanlab.course.atlas; print([m for m in sys.modules if {heavy}])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).strip() == "[]"
