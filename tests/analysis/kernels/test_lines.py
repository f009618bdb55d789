"""The lines inside kernels, on recordings of tests/gpu/test_kernel_lines.py."""

import pytest
from support.paths import DATA

import cudaviz
from cudaviz.analysis.kernels.lines import ncu_command
from cudaviz.trace.info import TraceInfo


def load(name):
    return cudaviz.load(DATA / "gpu" / f"kernels_lines_{name}.cudaviz")


def test_the_costliest_line_comes_first_and_is_named_in_the_finding():
    trace = load("by_column")
    lines = trace.by_kernel_line()
    first = lines.iloc[0]
    assert first[["source", "stall"]].tolist() == ["y[i] = 2 * x[i];", "waiting for memory"]
    assert lines["share"].sum() == pytest.approx(1)
    assert lines["gpu_ns"].sum() == pytest.approx(trace.by_kernel()["gpu_ns"].max(), abs=10)
    (message,) = trace.findings().query("kind == 'slow_kernel'")["message"]
    assert f"Line {first['line_number']} of the kernel" in message


def test_each_text_of_cupys_kernel_classes_has_its_own_lines():
    lines = load("of_texts").by_kernel_line()
    assert lines.iloc[0][["kernel", "part", "line_number"]].tolist() == ["relax", "preamble", 2]
    reduction = lines[lines["kernel"] == "size"].set_index("part")["source"]
    assert (reduction["map_expr"], reduction["reduce_expr"]) == ("pow(v, (T)1.5)", "a + b")
    assert lines.groupby("listing")["share"].sum().tolist() == pytest.approx([1] * 4)


def test_a_merge_keeps_the_functions_of_its_processes_apart():
    trace = load("by_column")
    one, both = trace.by_kernel_line(), cudaviz.merge([trace, load("of_texts")]).by_kernel_line()
    assert both[both["kernel"] == "by_column"]["samples"].tolist() == one["samples"].tolist()


def test_a_window_has_the_samples_of_its_launches_only():
    trace = load("by_column")
    ran = trace.launches.query("kernel == 'by_column'")
    whole = trace.between(ran["launch_ns"].min(), ran["end_ns"].max())
    assert whole.by_kernel_line()["samples"].sum() == trace.kernel_samples["samples"].sum()
    assert trace.between(None, ran["launch_ns"].min() - 1).by_kernel_line().empty


def test_a_refusal_gives_the_remedy_and_a_command_once(tmp_path):
    load("refused").save(tmp_path / "again.cudaviz")
    trace = cudaviz.load(tmp_path / "again.cudaviz")
    notes = trace.summary()["notes"]
    assert trace.by_kernel_line().empty and trace.by_kernel()["launches"].max() == 30
    assert notes.count("NVreg_Restrict") == notes.count("ncu --set full -k by_column -c 1") == 1


@pytest.mark.parametrize(
    ("kernel", "title", "ending"),
    [
        ("void ns::scan<float, 4>(float*)", "train.py", "-k scan -c 1 python ./train.py"),
        ("(anonymous namespace)::f(int)", "a b;c.py", "-k f -c 1 python './a b;c.py'"),
        ("scale", "Untitled.ipynb", "-k scale -c 1 python ./your_script.py"),
    ],
)
def test_the_command_has_the_bare_name_and_quotes_the_script(kernel, title, ending):
    assert ncu_command(kernel, TraceInfo(source="cudaviz", title=title)).endswith(ending)
