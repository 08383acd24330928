import pytest
from nbformat.v4 import new_code_cell

from scripts.run_lesson import run_notebook


def test_cells_share_variables_and_can_read_their_own_source(write_notebook, capsys):
    expected_error = new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]})
    run_notebook(write_notebook("def f(): pass\n", expected_error, "import inspect\nprint(inspect.getsource(f))"))
    assert "def f(): pass" in capsys.readouterr().out


def test_a_cell_s_value_is_drawn_and_an_error_in_that_is_raised(write_notebook):
    with pytest.raises(ZeroDivisionError):
        run_notebook(write_notebook("class View:\n    def _repr_mimebundle_(self): 1 / 0", "View()"))
